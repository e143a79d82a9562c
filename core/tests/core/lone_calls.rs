//! Calls that an idle client's caller makes itself, and claims that follow an unlock at once.

use std::sync::Arc;

use fencelock_core::Locks;
use futures_util::future::try_join_all;
use tokio::runtime::Builder;
use tokio::time::{Instant, sleep};

use crate::spy::{Behaviour, Call, SpyStore, ms, poll_once, settle};

#[tokio::test(start_paused = true)]
async fn lone_lock_and_unlock_go_out_before_any_other_task_has_run() {
    let (spy, locks) = SpyStore::client();
    for round in 1..=3 {
        let request = poll_once(locks.lock("a"));
        assert_eq!(spy.count(Call::Acquire), round);
        let unlock = poll_once(Box::pin(request.await.unwrap().unlock()));
        assert_eq!(spy.count(Call::Release), round);
        unlock.await.unwrap();
    }
}

#[test]
fn caller_on_another_runtime_leaves_its_call_to_the_clients_own() {
    let runtime = || Builder::new_current_thread().enable_time().build().unwrap();
    let (own, other) = (runtime(), runtime());
    let (spy, locks) = SpyStore::client();
    let _guard = own.block_on(locks.lock("a")).unwrap();
    let _context = other.enter();
    let _request = poll_once(locks.lock("b"));
    assert_eq!(spy.count(Call::Acquire), 1);
}

#[tokio::test(start_paused = true)]
async fn call_of_a_dropped_request_is_finished_and_its_grant_released() {
    let (spy, locks) = SpyStore::client();
    spy.set(Call::Acquire, Behaviour::SlowReply(ms(2)));
    drop(poll_once(locks.lock("a")));
    assert!(spy.rival().try_lock("a").await.is_err());
    sleep(ms(3)).await;
    assert!(spy.rival().try_lock("a").await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn unlock_that_is_no_longer_polled_holds_up_nobody_for_long() {
    let (spy, locks) = SpyStore::client();
    let guard = locks.lock("a").await.unwrap();
    spy.set(Call::Release, Behaviour::SlowReply(ms(2)));
    let unlock = poll_once(Box::pin(guard.unlock()));
    let start = Instant::now();
    let _next = locks.try_lock("a").await.unwrap();
    assert!(start.elapsed() <= ms(11), "{:?}", start.elapsed());
    unlock.await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn loop_of_locks_on_a_store_that_answers_at_once_lets_other_tasks_run() {
    let (_, locks) = SpyStore::client();
    let other = tokio::spawn(async {});
    for _ in 0..100 {
        locks.lock("a").await.unwrap().unlock().await.unwrap();
    }
    assert!(other.is_finished());
}

/// How long a request takes right after a guard was dropped, when every reply takes 100 ms.
async fn time_after_a_drop(spy: SpyStore, is_try: bool) -> u128 {
    let spy = Arc::new(spy);
    let locks = Locks::new(Arc::clone(&spy));
    let guard = locks.lock("a").await.unwrap();
    settle().await;
    spy.set(Call::Release, Behaviour::SlowReply(ms(100)));
    spy.set(Call::Acquire, Behaviour::SlowReply(ms(100)));
    let start = Instant::now();
    drop(guard);
    let next = if is_try {
        locks.try_lock("a").await
    } else {
        locks.lock("a").await
    };
    assert!(next.unwrap().is_held());
    start.elapsed().as_millis()
}

#[tokio::test(start_paused = true)]
async fn next_lock_travels_with_a_dropped_guards_release_only_where_that_is_safe() {
    let ordered = SpyStore::keeping_order_of_calls;
    assert_eq!(time_after_a_drop(ordered(), false).await, 100);
    assert_eq!(time_after_a_drop(ordered(), true).await, 200);
    assert_eq!(time_after_a_drop(SpyStore::default(), false).await, 200);
}

/// Only the runtime for several threads runs a woken task ahead of those that were ready before.
#[test]
fn part_of_a_crowd_goes_to_the_store_before_the_rest_has_asked() {
    let runtime = Builder::new_multi_thread()
        .worker_threads(1)
        .event_interval(u32::MAX)
        .enable_time()
        .build()
        .unwrap();
    let calls_before_each_task = runtime.spawn(async {
        let (spy, locks) = SpyStore::client();
        let _driver_runs = locks.lock("first").await.unwrap();
        settle().await;
        spy.set(Call::Acquire, Behaviour::SlowReply(ms(2)));
        let tasks = (0..40).map(|index| {
            let (spy, request) = (Arc::clone(&spy), locks.lock(format!("n{index}")));
            tokio::spawn(async move { (spy.count(Call::Acquire), request.await.unwrap()).0 })
        });
        try_join_all(tasks).await.unwrap()
    });
    let calls = runtime.block_on(calls_before_each_task).unwrap();
    // The first lock, the crowd's lone call, and one batch.
    assert_eq!(calls.iter().max(), Some(&3), "{calls:?}");
}
