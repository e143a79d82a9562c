//! The state's dealings with its driver, which no caller can see.

use std::time::Duration;

use tokio::time::advance;

use super::*;
use crate::MemoryStore;
use crate::caller::Caller;
use crate::store::Share;

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

fn state() -> State {
    let engine = Engine::new(Box::new(MemoryStore::new()));
    engine.state.into_inner().unwrap()
}

fn submit(state: &mut State, name: usize) -> RequestId {
    let spec = RequestSpec {
        caller: Caller::new(),
        names: vec![Name::new(&name.to_string()).unwrap()],
        claim: ClaimSpec::of(Share::SOLE),
        order: Order::Grouped,
        timeout: None,
        lease: None,
    };
    state.submit(Arc::new(spec), Moment::now()).unwrap()
}

/// For how long the driver sleeps once it has taken the calls.
fn sleep_after_calls(state: &mut State) -> Duration {
    state.calls().unwrap().1.since(Moment::now())
}

#[tokio::test(start_paused = true)]
async fn driver_is_woken_only_for_a_call_an_earlier_timer_or_the_end() {
    let mut state = state();
    state.calls();
    assert!(!state.needs_driver());
    let request = submit(&mut state, 0);
    assert!(state.needs_driver());
    let alarm = state.calls().unwrap().1;
    state.set_due(request, Some(alarm));
    assert!(!state.needs_driver());
    state.set_due(request, Some(Moment::now()));
    assert!(state.needs_driver());
}

#[tokio::test(start_paused = true)]
async fn driver_looks_at_the_clock_often_while_there_is_a_request_or_a_claim() {
    assert_eq!(sleep_after_calls(&mut state()), ms(7500));
    let forgetting: [fn(&mut State); 2] =
        [|state| state.claims.clear(), |state| state.requests.clear()];
    for forget in forgetting {
        let mut state = state();
        submit(&mut state, 0);
        forget(&mut state);
        assert_eq!(sleep_after_calls(&mut state), ms(400));
        advance(ms(300)).await;
        assert_eq!(
            sleep_after_calls(&mut state),
            ms(100),
            "an alarm is not put off"
        );
        advance(ms(100)).await;
        assert_eq!(sleep_after_calls(&mut state), ms(400));
    }
}

#[tokio::test(start_paused = true)]
async fn batch_is_ready_at_24_calls_or_at_half_of_those_under_way() {
    for (acquiring, releasing, least) in [(0, 0, 24), (60, 40, 50)] {
        let mut state = state();
        state.acquiring = acquiring;
        state.releasing = releasing;
        for name in 0..least {
            assert!(!state.has_batch_ready());
            submit(&mut state, name);
        }
        assert!(state.has_batch_ready());
        assert_eq!(state.backlog(), least + acquiring);
    }
}

#[test]
fn durations_are_these_parts_of_ttl() {
    let timing = state().timing;
    assert_eq!((timing.ttl, timing.request_timeout), (ms(30_000), ms(5000)));
    assert_eq!(
        (timing.min_life(), timing.freeze_threshold()),
        (ms(12_000), ms(3750))
    );
    assert_eq!(timing.wait_restart_period(), ms(15_000));
    assert_eq!(
        [19_999, 20_000].map(|claims| timing.round_timeout(claims)),
        [ms(5000), ms(10_000)]
    );
    assert_eq!(
        [99, 250, 1 << 20].map(|calls| timing.backlog_allowance(calls)),
        [0, 50, 5000].map(ms)
    );
    assert_eq!(
        [1, 3, 99].map(|failures| timing.pause(failures)),
        [10, 40, 640].map(ms)
    );
    assert_eq!(
        Timing {
            ttl: ms(2000),
            ..timing
        }
        .pause(99),
        ms(100)
    );

    let renewable = |(claims, took)| timing.renewable_claims(claims, ms(took));
    let rounds = [(19_999, 9000), (20_000, 2500), (20_000, 9000)];
    assert_eq!(rounds.map(renewable), [usize::MAX, 60_000, 20_000]);
}
