//! What a client does around a detach and a resume.

use fencelock_core::ErrorKind::{Busy, Lost, Unavailable, Unsupported};
use fencelock_core::Ticket;
use tokio::time::{Instant, sleep};

use crate::spy::{Behaviour, Call, SpyStore, TTL, kind, ms, settle};

async fn rivals_ticket(spy: &SpyStore) -> Ticket {
    let guard = spy.rival().lock("a").await.unwrap();
    guard.detach(TTL).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn only_an_owners_last_guard_detaches() {
    let (spy, locks) = SpyStore::client();
    let outer = locks.lock("a").await.unwrap();
    let inner = outer.owner().lock("a").await.unwrap();
    assert_eq!(kind(outer.detach(TTL).await), Some(Unsupported));
    drop(inner);
    let ticket = outer.detach(TTL).await.unwrap();
    assert!(!outer.is_held());
    assert_eq!(kind(locks.try_lock("a").await), Some(Busy));
    assert_eq!(
        spy.rival().resume(&ticket).await.unwrap().token(),
        outer.token()
    );
}

#[tokio::test(start_paused = true)]
async fn clients_own_waiter_queues_behind_the_ticket() {
    let (_, locks) = SpyStore::client();
    let guard = locks.lock("a").await.unwrap();
    let waiter = tokio::spawn(locks.lock("a").timeout(TTL));
    settle().await;
    let start = Instant::now();
    guard.detach(ms(1000)).await.unwrap();
    assert_eq!(
        (kind(waiter.await.unwrap()), start.elapsed()),
        (None, ms(1000))
    );
}

#[tokio::test(start_paused = true)]
async fn resumed_lock_is_renewed_and_its_ticket_is_used_up() {
    let (spy, locks) = SpyStore::client();
    let ticket = rivals_ticket(&spy).await;
    let guard = locks.resume(&ticket).await.unwrap();
    assert_eq!(kind(locks.resume(&ticket).await), Some(Lost));
    sleep(TTL * 2).await;
    guard.unlock().await.unwrap();
    assert_eq!(kind(locks.try_lock("a").await), None);
}

#[tokio::test(start_paused = true)]
async fn resume_whose_replies_were_lost_leaves_no_lock_behind() {
    let (spy, locks) = SpyStore::client();
    let ticket = rivals_ticket(&spy).await;
    spy.set(Call::Resume, Behaviour::LoseReply);
    assert_eq!(kind(locks.resume(&ticket).await), Some(Unavailable));
    assert_eq!(kind(locks.try_lock("a").await), None);
}
