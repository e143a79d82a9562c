//! When a request with a timeout ends, and how.

use fencelock_core::ErrorKind::{Busy, Unavailable};
use tokio::time::{Instant, sleep};

use crate::spy::{Behaviour, Call, SpyStore, kind, ms};

#[tokio::test(start_paused = true)]
async fn overdue_waiter_is_busy_as_soon_as_the_store_has_answered() {
    let (spy, locks) = SpyStore::client();
    let _held = spy.rival().lock("held").await.unwrap();
    spy.set(Call::Acquire, Behaviour::SlowReply(ms(100)));
    let start = Instant::now();
    let request = |name| locks.lock(name).timeout(ms(10));
    let (held, first, second) = tokio::join!(biased; request("held"), request("a"), request("a"));
    assert!(first.is_ok());
    assert_eq!([held, second].map(kind), [Some(Busy); 2]);
    assert_eq!(start.elapsed(), ms(100));
}

#[tokio::test(start_paused = true)]
async fn store_that_never_answers_has_the_timeout_and_at_least_half_a_second() {
    for (timeout, limit) in [(10, 500), (800, 800)] {
        for names in [&["a"][..], &["a", "b"]] {
            let (spy, locks) = SpyStore::client();
            spy.set(Call::Acquire, Behaviour::Hang);
            let start = Instant::now();
            let error = locks
                .lock_all(names)
                .timeout(ms(timeout))
                .await
                .unwrap_err();
            assert_eq!((error.kind(), start.elapsed()), (Unavailable, ms(limit)));
            assert_eq!(error.cause(), format!("no answer within {limit}ms"));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn busy_multi_lock_tells_the_name_that_it_waited_for_and_how_long() {
    let (spy, locks) = SpyStore::client();
    let _held = spy.rival().lock("b").await.unwrap();
    let error = locks
        .lock_all(["a", "b", "c"])
        .timeout(ms(1234))
        .await
        .unwrap_err();
    assert_eq!(
        error.to_string(),
        r#"lock "b" on memory://: busy: still taken after 1.234s"#
    );
}

#[tokio::test(start_paused = true)]
async fn multi_lock_whose_try_was_refused_needs_no_second_answer_to_be_busy() {
    let (spy, locks) = SpyStore::client();
    let _held = spy.rival().lock("b").await.unwrap();
    spy.set(Call::Acquire, Behaviour::SlowReply(ms(100)));
    let request = tokio::spawn(locks.lock_all(["a", "b"]).timeout(ms(150)));
    sleep(ms(50)).await;
    spy.set(Call::Acquire, Behaviour::Hang);
    assert_eq!(kind(request.await.unwrap()), Some(Busy));
}

#[tokio::test(start_paused = true)]
async fn renewal_that_fails_after_a_later_one_has_succeeded_is_no_outage() {
    let (spy, locks) = SpyStore::client();
    let _held = spy.rival().lock("a").await.unwrap();
    spy.set(Call::Renew, Behaviour::Hang);
    // The first round is sent after 7.5 s, and given up after 22.5 s.
    let waiter = tokio::spawn(locks.lock("a").timeout(ms(23_000)));
    sleep(ms(8000)).await;
    spy.heal();
    assert_eq!(kind(waiter.await.unwrap()), Some(Busy));
}
