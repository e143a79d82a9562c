//! The order in which one client's tasks get a lock.

use fencelock_core::{Lock, Locks, MemoryStore, Token};
use futures_util::future::join_all;
use tokio::task::JoinHandle;
use tokio::time::sleep;

use crate::spy::{Behaviour, Call, SpyStore, ms, settle};

/// Waits for a lock, and gives it up at once.
fn pass_through(request: Lock) -> JoinHandle<Token> {
    tokio::spawn(async { request.await.unwrap().token() })
}

async fn tokens(tasks: Vec<JoinHandle<Token>>) -> Vec<u64> {
    let tokens = join_all(tasks).await.into_iter();
    tokens.map(|token| token.unwrap().get()).collect()
}

async fn client_whose_renewal_is_about_to_fail() -> Locks {
    let (spy, locks) = SpyStore::client();
    spy.set(Call::Renew, Behaviour::Fail);
    sleep(locks.ttl() / 4 - ms(2)).await;
    locks
}

fn hand_overs(token: Token) -> u64 {
    token.get() % 256
}

#[tokio::test(start_paused = true)]
async fn lock_is_handed_over_for_20_ms_after_the_grant() {
    for (held, expected) in [(19, 1), (20, 0)] {
        let (spy, locks) = SpyStore::client();
        let guard = locks.lock("a").await.unwrap();
        let next = pass_through(locks.lock("a"));
        sleep(ms(held)).await;
        guard.unlock().await.unwrap();
        assert_eq!(hand_overs(next.await.unwrap()), expected);
        assert_eq!(spy.count(Call::Acquire) as u64, 2 - expected);
    }
}

#[tokio::test(start_paused = true)]
async fn another_client_gets_its_turn_after_255_hand_overs() {
    let (spy, locks) = SpyStore::client();
    let guard = locks.lock("a").await.unwrap();
    let first = guard.token().get();
    let own = (0..256).map(|_| pass_through(locks.lock("a"))).collect();
    let rival = pass_through(spy.rival().lock("a"));
    settle().await;
    drop(guard);
    let (own, rival) = (tokens(own).await, rival.await.unwrap().get());
    assert_eq!(own[..255], Vec::from_iter(first + 1..=first + 255));
    assert!(own[254] < rival && rival < own[255]);
}

#[tokio::test(start_paused = true)]
async fn hand_over_does_not_pass_a_fair_waiter() {
    let locks = Locks::new(MemoryStore::new());
    let guard = locks.lock("a").await.unwrap();
    let waiters = [locks.lock("a").fair(), locks.lock("a")].map(pass_through);
    settle().await;
    drop(guard);
    assert!(tokens(waiters.into()).await.is_sorted());
}

#[tokio::test(start_paused = true)]
async fn lock_whose_lease_ran_out_is_not_handed_over() {
    let locks = Locks::new(MemoryStore::new());
    let _guard = locks.lock("a").lease(ms(5)).await.unwrap();
    assert_eq!(hand_overs(locks.lock("a").await.unwrap().token()), 0);
}

#[tokio::test(start_paused = true)]
async fn lock_whose_renewal_failed_is_not_handed_over() {
    let locks = client_whose_renewal_is_about_to_fail().await;
    let guard = locks.lock("a").await.unwrap();
    let next = pass_through(locks.lock("a"));
    sleep(ms(5)).await;
    assert!(guard.is_held());
    drop(guard);
    assert_eq!(hand_overs(next.await.unwrap()), 0);
}

#[tokio::test(start_paused = true)]
async fn lock_is_not_handed_over_once_the_store_has_warned_of_a_loss() {
    let (spy, locks) = SpyStore::client();
    spy.set(Call::Renew, Behaviour::SlowReply(ms(10)));
    let guard = locks.lock("a").await.unwrap();
    let next = pass_through(locks.lock("a"));
    spy.memory.expire("a");
    settle().await;
    drop(guard);
    assert_eq!(hand_overs(next.await.unwrap()), 0);
}

#[tokio::test(start_paused = true)]
async fn fair_waiters_of_one_client_are_granted_in_call_order() {
    let (spy, locks) = SpyStore::client();
    spy.set(Call::Acquire, Behaviour::SlowReply(ms(3)));
    let waiters = (0..50).map(|_| pass_through(locks.lock("a").fair()));
    assert!(tokens(waiters.collect()).await.is_sorted());
}

#[tokio::test(start_paused = true)]
async fn fair_waiters_keep_their_order_when_all_their_claims_expire() {
    let (spy, locks) = SpyStore::client();
    let rival = spy.rival();
    let guard = rival.lock("a").await.unwrap();
    spy.set(Call::Wait, Behaviour::Hang);
    let waiters = (0..20).map(|_| pass_through(locks.lock("a").fair()));
    let waiters = waiters.collect();
    settle().await;
    spy.heal();
    while spy.memory.expire("a") {}
    guard.lost().await;
    assert!(tokens(waiters).await.is_sorted());
}

#[tokio::test(start_paused = true)]
async fn ten_thousand_waiters_on_one_name_are_served_in_order() {
    let requests: [fn(&Locks) -> Lock; 3] = [
        |locks| locks.lock("a"),
        |locks| locks.owner().lock("a"),
        |locks| locks.lock("a").fair(),
    ];
    for request in requests {
        let (spy, locks) = SpyStore::client();
        let guard = locks.lock("a").await.unwrap();
        let waiters = (0..10_000).map(|_| pass_through(request(&locks))).collect();
        settle().await;
        drop(guard);
        assert!(tokens(waiters).await.is_sorted_by(|a, b| a < b));
        assert!(spy.count(Call::Wait) <= 10_000);
        assert!(!locks.status("a").await.unwrap().held);
    }
}

#[tokio::test(start_paused = true)]
async fn waiter_that_comes_after_a_failed_renewal_gets_no_hand_over_either() {
    let locks = client_whose_renewal_is_about_to_fail().await;
    let guard = locks.lock("a").await.unwrap();
    sleep(ms(5)).await;
    let next = pass_through(locks.lock("a"));
    settle().await;
    drop(guard);
    assert_eq!(hand_overs(next.await.unwrap()), 0);
}

#[tokio::test(start_paused = true)]
async fn status_has_the_token_of_the_task_that_the_lock_was_handed_to() {
    let (_, locks) = SpyStore::client();
    let guard = locks.lock("a").await.unwrap();
    let next = tokio::spawn(locks.lock("a"));
    settle().await;
    drop(guard);
    let next = next.await.unwrap().unwrap();
    assert_eq!(hand_overs(next.token()), 1);
    assert_eq!(locks.status("a").await.unwrap().token, Some(next.token()));
}
