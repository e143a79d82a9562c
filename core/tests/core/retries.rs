//! Which failed calls are made again, and how often.

use fencelock_core::ErrorKind::{Busy, Denied, Unavailable};
use tokio::time::{Instant, sleep};

use crate::spy::{Behaviour, Call, SpyStore, TTL, kind, ms, settle};

#[tokio::test(start_paused = true)]
async fn try_is_sent_up_to_three_times_within_its_limit_and_only_in_an_outage() {
    for (behaviour, error, calls) in [
        (Behaviour::Fail, Unavailable, 3),
        (Behaviour::Refuse(Denied), Denied, 1),
        // The pause before the second is 10 ms.
        (Behaviour::FailAfter(ms(4989)), Unavailable, 2),
        (Behaviour::FailAfter(ms(4990)), Unavailable, 1),
    ] {
        let (spy, locks) = SpyStore::client();
        spy.set(Call::Acquire, behaviour);
        let failure = locks.try_lock("a").await.unwrap_err();
        assert_eq!((failure.kind(), spy.count(Call::Acquire)), (error, calls));
        assert_eq!(failure.cause().starts_with("told to"), calls != 2);
    }
}

#[tokio::test(start_paused = true)]
async fn multi_lock_whose_tries_have_failed_waits_for_its_names() {
    let (spy, locks) = SpyStore::client();
    spy.set(Call::Acquire, Behaviour::Fail);
    let requests = [
        locks.lock_all(["a", "b"]),
        locks.lock_all(["c", "d"]).timeout(ms(3000)),
    ];
    let tasks = requests.map(tokio::spawn);
    sleep(ms(1000)).await;
    spy.heal();
    for task in tasks {
        assert_eq!(kind(task.await.unwrap()), None);
    }
}

#[tokio::test(start_paused = true)]
async fn unlock_is_sent_three_times_before_it_fails_and_only_in_an_outage() {
    for (behaviour, error, calls) in [
        (Behaviour::Fail, Unavailable, 3),
        (Behaviour::Refuse(Denied), Denied, 1),
    ] {
        let (spy, locks) = SpyStore::client();
        let guard = locks.lock("a").await.unwrap();
        spy.set(Call::Release, behaviour);
        assert_eq!(
            (kind(guard.unlock().await), spy.count(Call::Release)),
            (Some(error), calls)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn unlock_whose_first_reply_was_lost_is_no_loss() {
    let (spy, locks) = SpyStore::client();
    let guard = locks.lock("a").await.unwrap();
    spy.set(Call::Release, Behaviour::LoseReply);
    let unlock = tokio::spawn(guard.unlock());
    settle().await;
    spy.heal();
    assert_eq!(
        (kind(unlock.await.unwrap()), spy.count(Call::Release)),
        (None, 2)
    );
}

#[tokio::test(start_paused = true)]
async fn release_is_given_up_once_its_claim_has_expired() {
    let (spy, locks) = SpyStore::client();
    spy.set(Call::Release, Behaviour::Fail);
    drop(locks.lock("a").await.unwrap());
    let mut counts = Vec::new();
    for pause in [
        TTL - ms(1000),
        ms(2000) + locks.guarantees().expiry_slack,
        TTL,
    ] {
        sleep(pause).await;
        counts.push(spy.count(Call::Release));
    }
    assert!(
        counts[0] < counts[1] && counts[1] == counts[2],
        "{counts:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn close_waits_for_failing_releases_only_for_the_request_timeout() {
    let (spy, locks) = SpyStore::client();
    let _guard = locks.lock("a").await.unwrap();
    spy.set(Call::Release, Behaviour::Fail);
    let start = Instant::now();
    locks.close_now().await;
    assert_eq!(start.elapsed(), ms(5000));
}

#[tokio::test(start_paused = true)]
async fn store_is_told_of_each_call_that_went_unanswered() {
    let (spy, locks) = SpyStore::client();
    spy.set(Call::Inspect, Behaviour::Hang);
    assert_eq!(kind(locks.status("a").await), Some(Unavailable));
    assert_eq!(spy.count(Call::Stalled), 1);

    let _guard = locks.lock("a").await.unwrap();
    spy.set(Call::Acquire, Behaviour::Hang);
    assert_eq!(kind(locks.try_lock("b").await), Some(Unavailable));
    settle().await;
    assert_eq!(spy.count(Call::Stalled), 2);

    spy.set(Call::Renew, Behaviour::Hang);
    sleep(TTL / 2).await;
    assert_eq!(spy.count(Call::Stalled), 4);
}

#[tokio::test(start_paused = true)]
async fn newcomers_do_not_prolong_an_outage_for_an_earlier_waiter() {
    let (spy, locks) = SpyStore::client();
    spy.set(Call::Acquire, Behaviour::Fail);
    let first = tokio::spawn(locks.lock("a"));
    sleep(TTL / 2).await;
    let _newcomer = tokio::spawn(locks.lock("a"));
    sleep(TTL / 2 + ms(1)).await;
    assert!(first.is_finished());
}

#[tokio::test(start_paused = true)]
async fn waiter_that_is_refused_fails_at_once() {
    let (spy, locks) = SpyStore::client();
    spy.set(Call::Acquire, Behaviour::Refuse(Denied));
    assert_eq!(
        (kind(locks.lock("a").await), spy.count(Call::Acquire)),
        (Some(Denied), 1)
    );
}

#[tokio::test(start_paused = true)]
async fn owners_try_is_repeated_only_for_a_name_that_its_clone_was_granted_meanwhile() {
    let (spy, locks) = SpyStore::client();
    let _held = spy.rival().lock("b").await.unwrap();
    spy.set(Call::Acquire, Behaviour::SlowReply(ms(1)));
    let me = locks.owner();
    let (first, again, other) =
        tokio::join!(biased; me.lock("a"), me.try_lock("a"), me.try_lock("b"));
    assert_eq!(first.unwrap().token(), again.unwrap().token());
    assert_eq!(kind(other), Some(Busy));
    assert_eq!(spy.sizes(Call::Acquire).iter().sum::<usize>(), 3);
}
