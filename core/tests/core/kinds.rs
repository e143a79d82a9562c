//! What core alone decides about read-write locks, semaphores and elections.

use fencelock_core::ErrorKind::{Busy, Closed, InvalidConfig, Unavailable, Unsupported};
use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use crate::spy::{Behaviour, Call, SpyStore, TTL, kind, ms, settle};

#[tokio::test(start_paused = true)]
async fn reader_reenters_past_a_waiting_writer_and_cannot_upgrade() {
    let (spy, locks) = SpyStore::client();
    let me = locks.owner();
    let outer = me.read("a").await.unwrap();
    let writer = tokio::spawn(spy.rival().write("a"));
    settle().await;
    let inner = me.read("a").now_or_never().unwrap().unwrap();
    assert_eq!((inner.token(), inner.hold_count()), (outer.token(), 2));
    assert_eq!(kind(me.write("a").await), Some(Unsupported));
    assert_eq!(kind(me.try_write("a").await), Some(Unsupported));
    assert!(outer.is_held() && !writer.is_finished());
}

#[tokio::test(start_paused = true)]
async fn lock_is_downgraded_when_the_owners_last_write_guard_goes() {
    let (spy, locks) = SpyStore::client();
    let outer = locks.write("a").await.unwrap();
    let mut stopped_writing = outer.lost().boxed();
    let inner = outer.owner().write("a").await.unwrap();
    let reader = inner.downgrade().await.unwrap();
    assert_eq!(kind(spy.rival().try_read("a").await), Some(Busy));
    assert!((&mut stopped_writing).now_or_never().is_none());

    drop(outer);
    assert_eq!(kind(locks.try_read("a").await), None);
    assert!(stopped_writing.now_or_never().is_some());
    assert!(reader.is_held() && reader.lost().now_or_never().is_none());
    assert_eq!(kind(spy.rival().try_write("a").await), Some(Busy));
}

#[tokio::test(start_paused = true)]
async fn unanswered_downgrade_keeps_the_lock_and_is_repeated() {
    let (spy, locks) = SpyStore::client();
    let writer = locks.write("a").await.unwrap();
    spy.set(Call::Downgrade, Behaviour::Fail);
    let reader = writer.downgrade().await.unwrap();
    let other = tokio::spawn(spy.rival().read("a"));
    sleep(TTL).await;
    assert!(reader.is_held() && !other.is_finished());
    assert!(spy.count(Call::Downgrade) < 100);
    spy.heal();
    sleep(TTL / 20).await;
    assert!(other.is_finished());
}

#[tokio::test(start_paused = true)]
async fn one_answer_refuses_only_the_tries_that_it_leaves_no_room_for() {
    let (spy, locks) = SpyStore::client();
    let semaphore = locks.semaphore("a", 5);
    let tries = [3, 3, 3, 1, 2, 1, 1, 1].map(|permits| semaphore.try_acquire(permits));
    let outcomes = join_all(tries).await;
    let won: Vec<_> = outcomes.iter().map(|o| u8::from(o.is_ok())).collect();
    assert_eq!(won, [1, 0, 0, 1, 0, 1, 0, 0]);
    assert!(spy.count(Call::Acquire) < won.len());
}

#[tokio::test(start_paused = true)]
async fn local_reader_is_no_proof_that_the_lock_is_busy() {
    let (spy, locks) = SpyStore::client();
    let _reader = locks.read("a").await.unwrap();
    spy.set(Call::Acquire, Behaviour::Hang);
    let second = locks.read("a").timeout(ms(10)).await;
    assert_eq!(kind(second), Some(Unavailable));
}

#[tokio::test(start_paused = true)]
async fn changes_report_each_ttl_of_an_outage_and_end_with_the_client() {
    let (spy, locks) = SpyStore::client();
    let mut changes = locks.election("a").changes();
    assert_eq!(changes.next().await.unwrap().unwrap(), None);

    spy.set(Call::Inspect, Behaviour::Fail);
    let start = Instant::now();
    assert_eq!(kind(changes.next().await.unwrap()), Some(Unavailable));
    assert!((TTL..TTL * 2).contains(&start.elapsed()));
    assert!(spy.count(Call::Inspect) < 1000);

    spy.heal();
    let _leader = spy.rival().election("a").campaign("b").await.unwrap();
    assert_eq!(changes.next().await.unwrap().unwrap().unwrap().value, "b");
    let (last, ()) = tokio::join!(changes.next(), locks.close());
    assert_eq!(kind(last.unwrap()), Some(Closed));
    assert!(changes.next().await.is_none());
}

#[tokio::test(start_paused = true)]
async fn owners_concurrent_reads_are_one_hold() {
    let me = SpyStore::client().1.owner();
    let (a, b, c) = tokio::join!(me.read("a"), me.try_read("a"), me.try_read("a"));
    let guards = [a, b, c].map(Result::unwrap);
    for guard in &guards {
        assert_eq!((guard.token(), guard.hold_count()), (guards[0].token(), 3));
    }
}

#[tokio::test(start_paused = true)]
async fn waiter_believes_a_disagreement_only_the_second_time() {
    let (spy, locks) = SpyStore::client();
    let held = spy.rival().semaphore("a", 1).acquire(1).await.unwrap();
    spy.set(Call::Wait, Behaviour::Refuse(InvalidConfig));
    let semaphore = locks.semaphore("a", 1);
    assert_eq!(kind(semaphore.acquire(1).await), Some(InvalidConfig));
    let waiter = tokio::spawn(semaphore.acquire(1));
    settle().await;
    spy.heal();
    drop(held);
    assert_eq!(kind(waiter.await.unwrap()), None);
    assert_eq!(spy.count(Call::Wait), 3);
}

#[tokio::test(start_paused = true)]
async fn store_that_keeps_only_mutexes_is_not_asked_for_another_kind() {
    let (spy, locks) = SpyStore::client();
    spy.all_kinds.set(false).unwrap();
    assert_eq!(kind(locks.read("a").await), Some(Unsupported));
    assert_eq!(kind(locks.lock("a").await), None);
    assert_eq!(spy.count(Call::Acquire), 1);
}
