//! Extreme durations and sizes.

use std::time::Duration;

use fencelock_core::ErrorKind::{Busy, Denied, InvalidConfig, LimitExceeded, Lost};
use fencelock_core::store::Settings;
use fencelock_core::{Locks, MemoryStore};
use futures_util::future::try_join_all;
use tokio::time::{Instant, sleep};

use crate::spy::{Behaviour, Call, SpyStore, TTL, kind, ms, settle};

fn client(change: impl FnOnce(&mut Settings)) -> Locks {
    let mut settings = Settings::default();
    change(&mut settings);
    Locks::new(MemoryStore::new().with_settings(settings))
}

#[tokio::test(start_paused = true)]
async fn huge_timeout_and_lease_mean_never() {
    let locks = Locks::new(MemoryStore::new());
    let guard = locks.lock("a").lease(Duration::MAX).await.unwrap();
    guard.extend(Duration::MAX).unwrap();
    let waiter = tokio::spawn(locks.lock_all(["a", "b"]).timeout(Duration::MAX));
    sleep(TTL * 10).await;
    guard.unlock().await.unwrap();
    assert!(waiter.await.unwrap().unwrap().is_held());
}

/// On the real clock, since the sum that could overflow needs some time to have passed.
#[tokio::test]
async fn huge_request_timeout_means_never() {
    let locks = client(|settings| settings.request_timeout = Duration::MAX);
    locks.try_lock("a").await.unwrap().unlock().await.unwrap();
    assert!(!locks.status("a").await.unwrap().held);
    locks.close().await;
}

#[tokio::test(start_paused = true)]
async fn ttl_out_of_range_is_refused() {
    for ttl in [Duration::ZERO, Duration::MAX] {
        let locks = client(|settings| settings.ttl = ttl);
        assert_eq!(kind(locks.lock("a").await), Some(InvalidConfig));
        locks.close().await;
    }
}

#[tokio::test(start_paused = true)]
async fn zero_timeout_is_a_try() {
    let (spy, locks) = SpyStore::client();
    let start = Instant::now();
    let _guard = locks.lock("a").timeout(Duration::ZERO).await.unwrap();
    assert_eq!(kind(locks.lock("a").timeout(ms(0)).await), Some(Busy));
    assert_eq!((start.elapsed(), spy.count(Call::Wait)), (ms(0), 0));
}

#[tokio::test(start_paused = true)]
async fn zero_lease_is_refused_before_the_store_is_asked() {
    let (spy, locks) = SpyStore::client();
    let outcome = locks.lock("a").lease(Duration::ZERO).await;
    assert_eq!(kind(outcome), Some(InvalidConfig));
    assert_eq!(spy.count(Call::Acquire), 0);
}

#[tokio::test(start_paused = true)]
async fn lease_extended_by_zero_ends_now() {
    let locks = Locks::new(MemoryStore::new());
    let guard = locks.lock("a").lease(TTL).await.unwrap();
    guard.extend(Duration::ZERO).unwrap();
    assert_eq!(kind(guard.extend(TTL)), Some(Lost));
    settle().await;
    assert!(!locks.status("a").await.unwrap().held);
}

#[tokio::test(start_paused = true)]
async fn twenty_thousand_holds_are_renewed_in_one_call_a_round() {
    let (spy, locks) = SpyStore::client();
    let mut guards = Vec::new();
    for group in 0..20 {
        let names = (0..1000).map(|n| format!("{group}:{n}"));
        guards.push(locks.lock_all(names).await.unwrap());
    }
    sleep(TTL + ms(1)).await;
    assert!(guards.iter().all(|guard| guard.is_held()));
    assert_eq!(spy.count(Call::Renew), 4);
    drop(guards);
    locks.close().await;
    assert_eq!(spy.rival().list().await.unwrap(), []);
}

#[tokio::test(start_paused = true)]
async fn client_that_can_hardly_renew_its_locks_keeps_them_and_refuses_more() {
    let (spy, locks) = SpyStore::client();
    let names = (0..21_000).map(|index| locks.lock(index.to_string()));
    let mut guards = try_join_all(names).await.unwrap();
    sleep(TTL / 3).await;
    guards.push(locks.lock("while renewals are quick").await.unwrap());

    spy.set(Call::Renew, Behaviour::SlowReply(TTL / 4 + ms(1000)));
    let rounds = spy.count(Call::Renew);
    sleep(TTL + ms(1000)).await;
    assert!(guards.iter().all(|guard| guard.is_held()));
    assert_eq!(spy.count(Call::Renew) - rounds, 4, "rounds overlapped");
    assert_eq!(kind(locks.lock("more").await), Some(LimitExceeded));

    let again = guards[0].owner().lock("0").fair().await;
    assert!(again.is_ok(), "a re-entry needs no claim");
    let waiting = locks.lock("1").timeout(ms(10)).await;
    assert_eq!(kind(waiting), Some(Busy));
    let in_a_place_of_its_own = locks.lock("1").fair().timeout(ms(10)).await;
    assert_eq!(kind(in_a_place_of_its_own), Some(LimitExceeded));

    drop(again);
    guards.truncate(20_000);
    assert_eq!(kind(locks.lock("more").await), Some(LimitExceeded));
    guards.pop();
    assert!(locks.lock("more").await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn one_slow_round_of_renewals_refuses_nothing() {
    let (spy, locks) = SpyStore::client();
    let names = (0..21_000).map(|index| locks.lock(index.to_string()));
    let _guards = try_join_all(names).await.unwrap();
    spy.set(Call::Renew, Behaviour::SlowReply(TTL / 4 + ms(1000)));
    sleep(TTL / 2 + ms(1100)).await;
    assert_eq!(spy.count(Call::Renew), 2, "one is answered, and one is not");
    assert!(locks.lock("more").await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn read_only_client_looks_and_changes_nothing() {
    let locks = client(|settings| settings.read_only = true);
    assert_eq!(kind(locks.status("a").await), None);
    assert_eq!(kind(locks.lock("a").await), Some(Denied));
    assert_eq!(kind(locks.force_unlock("a").await), Some(Denied));
}
