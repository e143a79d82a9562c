//! Grants with too little life left to be handed out.

use std::sync::Arc;

use fencelock_core::ErrorKind::Busy;
use fencelock_core::Locks;
use fencelock_core::store::Moment;
use tokio::time::sleep;

use crate::spy::{Behaviour, Call, SpyStore, TTL, kind, ms, settle};

/// A client whose new claims have lived since the moment that is returned.
async fn client_with_old_claims() -> (Arc<SpyStore>, Locks, Moment) {
    let old = Moment::now();
    sleep(TTL * 2 / 3).await;
    let (spy, locks) = SpyStore::client();
    spy.set(Call::Acquire, Behaviour::StuckAt(old));
    (spy, locks, old)
}

#[tokio::test(start_paused = true)]
async fn grant_waits_for_a_renewal_that_adds_life_and_those_are_paced() {
    let (spy, locks, old) = client_with_old_claims().await;
    spy.set(Call::Renew, Behaviour::StuckAt(old));
    let request = tokio::spawn(locks.lock("a"));
    sleep(ms(2000)).await;
    assert!(!request.is_finished() && spy.count(Call::Renew) < 12);
    spy.heal();
    assert!(request.await.unwrap().unwrap().valid_for() > TTL * 9 / 10);
}

#[tokio::test(start_paused = true)]
async fn multi_lock_waits_until_each_of_its_names_has_life() {
    let (spy, locks, _) = client_with_old_claims().await;
    spy.set(Call::Renew, Behaviour::OnlyFirst);
    let request = tokio::spawn(locks.lock_all(["a", "b"]));
    sleep(ms(2000)).await;
    assert!(!request.is_finished());
    spy.heal();
    assert!(request.await.unwrap().unwrap().valid_for() > TTL * 9 / 10);
}

#[tokio::test(start_paused = true)]
async fn waiter_behind_such_a_grant_is_busy() {
    let (spy, locks, _) = client_with_old_claims().await;
    spy.set(Call::Renew, Behaviour::SlowReply(ms(3000)));
    let _held = spy.rival().lock("a").lease(ms(100)).await.unwrap();
    let _first = tokio::spawn(locks.lock("a"));
    settle().await;
    assert_eq!(kind(locks.lock("a").timeout(ms(1000)).await), Some(Busy));
}
