//! Which calls travel together, and which wait for which.

use fencelock_core::ErrorKind::Unavailable;
use fencelock_core::Locks;
use futures_util::future::try_join_all;
use tokio::time::sleep;

use crate::spy::{Behaviour, Call, SpyStore, kind, ms, poll_once, settle};

#[tokio::test(start_paused = true)]
async fn multi_lock_on_free_names_is_one_call() {
    let (spy, locks) = SpyStore::client();
    let _guard = locks.lock_all(["a", "b", "c"]).await.unwrap();
    assert_eq!(spy.count(Call::Acquire), 1);
}

/// The calls in which four such requests reach the store.
async fn sizes<F: Future + Unpin>(request: fn(&Locks) -> F) -> Vec<usize> {
    let (spy, locks) = SpyStore::client();
    spy.set(Call::Acquire, Behaviour::SlowReply(ms(1)));
    let _requests = [(); 4].map(|()| poll_once(request(&locks)));
    sleep(ms(20)).await;
    spy.sizes(Call::Acquire)
}

#[tokio::test(start_paused = true)]
async fn only_readers_and_permits_of_one_name_share_a_call() {
    assert_eq!(sizes(|locks| locks.read("a")).await, [4]);
    assert_eq!(sizes(|locks| locks.semaphore("a", 9).acquire(1)).await, [4]);
    assert_eq!(sizes(|locks| locks.lock("a").fair()).await, [1; 4]);
    assert_eq!(sizes(|locks| locks.write("a")).await, [1; 4]);
}

#[tokio::test(start_paused = true)]
async fn burst_goes_in_calls_of_256_with_2048_under_way() {
    let (spy, locks) = SpyStore::client();
    for call in [Call::Acquire, Call::Release] {
        spy.set(call, Behaviour::SlowReply(ms(100)));
    }
    let requests = Vec::from_iter((0..2400).map(|n| poll_once(locks.read(n.to_string()))));
    settle().await;
    assert_eq!(spy.sizes(Call::Acquire), [256; 8]);
    drop(try_join_all(requests).await.unwrap());
    settle().await;
    assert_eq!(spy.sizes(Call::Release), [256; 8]);
}

#[tokio::test(start_paused = true)]
async fn releases_of_a_burst_are_progress_for_a_try_behind_them() {
    let (spy, locks) = SpyStore::client();
    let requests = (0..4200).map(|n| locks.lock(n.to_string()));
    let guards = try_join_all(requests).await.unwrap();
    spy.set(Call::Release, Behaviour::SlowReply(ms(2000)));
    drop(guards);
    assert_eq!(kind(locks.try_lock("4199").await), None);
}

#[tokio::test(start_paused = true)]
async fn try_that_ends_behind_a_release_is_never_sent() {
    let (spy, locks) = SpyStore::client();
    spy.set(Call::Release, Behaviour::SlowReply(ms(100)));
    drop(locks.lock("a").await.unwrap());
    drop(poll_once(locks.try_lock("a")));
    sleep(ms(200)).await;
    assert_eq!(spy.count(Call::Acquire), 1);

    spy.set(Call::Release, Behaviour::Hang);
    drop(locks.lock("a").await.unwrap());
    assert_eq!(kind(locks.try_lock("a").await), Some(Unavailable));
    assert_eq!(spy.count(Call::Acquire), 2);
}

#[tokio::test(start_paused = true)]
async fn status_sees_the_clients_own_release() {
    let (spy, locks) = SpyStore::client();
    spy.set(Call::Release, Behaviour::SlowRequest(ms(100)));
    drop(locks.lock("a").await.unwrap());
    assert!(!locks.status("a").await.unwrap().held);
}
