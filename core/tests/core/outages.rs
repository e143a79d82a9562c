//! Slow, failing and faulty stores.

use fencelock_core::ErrorKind::{Busy, Closed, Lost, Unavailable, Unsupported};
use fencelock_core::store::Moment;
use tokio::time::{Instant, sleep};

use crate::probe::{Call, Probe, Quirk, TTL, kind, ms, settle};

#[tokio::test(start_paused = true)]
async fn validity_is_ttl_less_a_twentieth_from_when_the_acquire_was_sent() {
    let (probe, locks) = Probe::client();
    probe.set(Call::Acquire, Quirk::SlowReply(ms(2000)));
    probe.set(Call::Renew, Quirk::Hang);
    let sent = Instant::now();
    let guard = locks.lock("a").await.unwrap();
    assert_eq!(guard.valid_for(), TTL - TTL / 20 - ms(2000));
    guard.lost().await;
    assert_eq!(sent.elapsed(), TTL - TTL / 20);
    assert_eq!(kind(guard.unlock().await), Some(Lost));
}

#[tokio::test(start_paused = true)]
async fn validity_is_counted_from_when_the_renewal_was_sent() {
    let (probe, locks) = Probe::client();
    probe.set(Call::Renew, Quirk::SlowReply(ms(2000)));
    let guard = locks.lock("a").await.unwrap();
    sleep(TTL / 4 + ms(2001)).await;
    assert_eq!(guard.valid_for(), TTL - TTL / 20 - ms(2001));
}

#[tokio::test(start_paused = true)]
async fn renewals_that_add_no_life_are_paced() {
    let (probe, locks) = Probe::client();
    probe.set(Call::Renew, Quirk::StuckAt(Moment::now()));
    let guard = locks.lock("a").await.unwrap();
    guard.lost().await;
    assert!(probe.count(Call::Renew) < 50);
    assert_eq!(kind(locks.try_lock("b").await), None);
}

#[tokio::test(start_paused = true)]
async fn one_failed_wait_does_not_turn_busy_into_unavailable() {
    let (probe, locks) = Probe::client();
    let _guard = probe.rival().lock("a").await.unwrap();
    probe.set(Call::Wait, Quirk::Fail);
    let waiter = tokio::spawn(locks.lock("a").timeout(ms(2000)));
    settle().await;
    probe.heal();
    assert_eq!(kind(waiter.await.unwrap()), Some(Busy));
}

#[tokio::test(start_paused = true)]
async fn outage_that_lost_an_old_guard_does_not_fail_a_new_request() {
    let (probe, locks) = Probe::client();
    let old = locks.lock("a").await.unwrap();
    probe.set(Call::Renew, Quirk::Fail);
    sleep(TTL * 2).await;
    assert!(!old.is_held());
    probe.heal();
    probe.set(Call::Acquire, Quirk::SlowReply(ms(10)));
    assert_eq!(kind(locks.lock("a").timeout(ms(5)).await), None);
}

#[tokio::test(start_paused = true)]
async fn timeout_at_the_end_of_a_local_lease_is_busy() {
    let (_, locks) = Probe::client();
    let _guard = locks.lock("a").lease(ms(5)).await.unwrap();
    assert_eq!(kind(locks.lock("a").timeout(ms(5)).await), Some(Busy));
}

#[tokio::test(start_paused = true)]
async fn requests_during_an_outage_do_not_multiply_the_retries_of_a_release() {
    let (probe, locks) = Probe::client();
    let guard = locks.lock("a").await.unwrap();
    probe.set(Call::Release, Quirk::Fail);
    drop(guard);
    for _ in 0..100 {
        assert_eq!(kind(locks.try_lock("a").await), Some(Unavailable));
    }
    let before = probe.count(Call::Release);
    sleep(ms(6401)).await;
    // One in every 640 ms.
    assert_eq!(probe.count(Call::Release) - before, 10);
}

#[tokio::test(start_paused = true)]
async fn waiter_without_a_timeout_rides_out_an_outage_for_one_ttl() {
    let (probe, locks) = Probe::client();
    probe.set(Call::Acquire, Quirk::Fail);
    let start = Instant::now();
    assert_eq!(kind(locks.lock("a").await), Some(Unavailable));
    assert_eq!(start.elapsed(), TTL);
}

#[tokio::test(start_paused = true)]
async fn status_is_not_retried_on_a_closed_store() {
    let (probe, locks) = Probe::client();
    probe.set(Call::Inspect, Quirk::Fail);
    let close = async {
        settle().await;
        locks.close().await;
    };
    let (status, ()) = tokio::join!(locks.status("a"), close);
    assert_eq!(kind(status), Some(Closed));
    assert_eq!(probe.count(Call::Close), 1);
    assert_eq!(probe.count(Call::Inspect), 1);
}

#[tokio::test(start_paused = true)]
async fn store_that_panics_loses_the_guards_and_stops_the_client() {
    let (probe, locks) = Probe::client();
    let guard = locks.lock("a").await.unwrap();
    probe.set(Call::Acquire, Quirk::Panic);
    let error = locks.lock("b").await.unwrap_err();
    assert_eq!(error.kind(), Closed);
    assert!(error.cause().contains("store panicked"), "{error}");
    assert!(!guard.is_held());
    locks.close().await;
}

#[tokio::test(start_paused = true)]
async fn unlock_that_was_never_confirmed_is_no_success() {
    let (probe, locks) = Probe::client();
    let guard = locks.lock("a").await.unwrap();
    probe.set(Call::Release, Quirk::Panic);
    assert_eq!(kind(guard.unlock().await), Some(Closed));
}

#[tokio::test(start_paused = true)]
async fn answer_in_the_wrong_shape_is_an_error_and_its_claim_is_withdrawn() {
    for quirk in [Quirk::NoResults, Quirk::NoNumbers] {
        let (probe, locks) = Probe::client();
        probe.set(Call::Acquire, quirk);
        assert_eq!(kind(locks.lock("a").await), Some(Unsupported));
        assert_eq!(
            kind(locks.try_lock_all(["a", "b"]).await),
            Some(Unsupported)
        );
        probe.heal();
        assert_eq!(kind(locks.try_lock_all(["a", "b"]).await), None);
    }
}

#[tokio::test(start_paused = true)]
async fn renewal_in_the_wrong_shape_prolongs_nothing() {
    let (probe, locks) = Probe::client();
    probe.set(Call::Renew, Quirk::NoResults);
    let guard = locks.lock("a").await.unwrap();
    sleep(TTL).await;
    assert!(!guard.is_held());
}

#[tokio::test(start_paused = true)]
async fn waiter_frozen_with_a_renewal_under_way_sees_no_outage() {
    let (probe, locks) = Probe::client();
    let _held = probe.rival().lock("a").await.unwrap();
    let waiter = tokio::spawn(locks.lock("a"));
    probe.set(Call::Renew, Quirk::Hang);
    probe.set(Call::Wait, Quirk::Hang);
    sleep(TTL / 4 + ms(1)).await;
    // The clock jumps, and no task runs meanwhile. The store takes a moment to answer again.
    tokio::time::advance(TTL * 2).await;
    sleep(TTL / 3).await;
    probe.heal();
    assert_eq!(kind(waiter.await.unwrap()), None);
}
