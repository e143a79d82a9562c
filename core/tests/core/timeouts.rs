//! When a request with a timeout ends, and how.

use fencelock_core::ErrorKind::{Busy, Unavailable};
use tokio::time::Instant;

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
