//! What is logged.

use std::io::{self, Write};
use std::sync::{Arc, Mutex, Once};

use fencelock_core::store::{Name, Settings};
use fencelock_core::{ErrorKind, Locks, MemoryStore, Store};
use tokio::time::sleep;

use crate::spy::{Behaviour, Call, SpyStore, TTL, ms, settle};

static LOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());

struct Sink;

impl Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LOG.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The lines so far that have `text`. The subscriber is global because tracing caches, across
/// threads, whether anyone listens.
fn lines(text: &str) -> Vec<String> {
    static SUBSCRIBE: Once = Once::new();
    SUBSCRIBE.call_once(|| {
        let subscriber = tracing_subscriber::fmt().with_writer(|| Sink);
        subscriber.with_max_level(tracing::Level::DEBUG).init();
    });
    let log = LOG.lock().unwrap();
    let lines = str::from_utf8(&log).unwrap().lines();
    lines.filter(|l| l.contains(text)).map(From::from).collect()
}

fn warnings(name: &str) -> Vec<String> {
    let mut lines = lines(name);
    lines.retain(|line| line.contains("WARN"));
    lines
}

#[track_caller]
fn assert_logged(text: &str, expected: &[&str]) {
    let lines = lines(text);
    let matches = lines.iter().zip(expected).all(|(l, part)| l.contains(part));
    assert!(matches && lines.len() == expected.len(), "{lines:#?}");
}

#[tokio::test(start_paused = true)]
async fn wait_longer_than_ttl_logs_the_holder_once() {
    let name = "long-wait";
    assert!(warnings(name).is_empty());
    let store = MemoryStore::new();
    let mut settings = Settings::default();
    settings.label = Some("checkout".to_owned());
    let holder = Locks::new(store.clone().with_settings(settings));
    let _guard = holder.lock(name).await.unwrap();
    let locks = Locks::new(store);
    let _waiters = [(); 3].map(|()| tokio::spawn(locks.lock(name)));
    sleep(TTL - ms(1)).await;
    assert!(warnings(name).is_empty());
    sleep(TTL * 3).await;
    let [warning] = warnings(name).try_into().unwrap();
    let pid = format!("held by pid {}", std::process::id());
    assert!(warning.contains(&pid) && warning.contains("(checkout)"));
}

#[tokio::test(start_paused = true)]
async fn lost_lock_is_a_warning_and_an_unlock_is_not() {
    let name = "soon-lost";
    assert!(warnings(name).is_empty());
    let store = Arc::new(MemoryStore::new());
    let locks = Locks::new(Arc::clone(&store));
    locks.lock(name).await.unwrap().unlock().await.unwrap();
    let guard = locks.lock(name).await.unwrap();
    store.expire(name);
    guard.lost().await;
    drop(guard);
    locks.close().await;
    let [warning] = warnings(name).try_into().unwrap();
    assert!(warning.contains("lock lost: the store no longer has it"));
}

#[tokio::test(start_paused = true)]
async fn loss_that_only_the_release_finds_is_a_warning_too() {
    let name = "quietly-taken";
    assert!(warnings(name).is_empty());
    let store = MemoryStore::new();
    let locks = Locks::new(store.clone());
    let guard = locks.lock(name).await.unwrap();
    assert!(store.force(&Name::new(name).unwrap()).await.unwrap());
    assert!(guard.is_held());
    drop(guard);
    locks.close().await;
    let [warning] = warnings(name).try_into().unwrap();
    assert!(warning.contains("lock lost: the store no longer has it"));
}

#[tokio::test(start_paused = true)]
async fn request_is_a_span_and_its_steps_are_events() {
    let name = "step-by-step";
    assert_logged(name, &[]);
    let locks = Locks::new(MemoryStore::new());
    let writer = locks.write(name).await.unwrap();
    let reader = tokio::spawn(locks.read(name));
    settle().await;
    drop(writer);
    let _reader = reader.await.unwrap().unwrap();
    let span =
        r#"acquire{lock="step-by-step" kind="read_write" names=1 store="memory://" token=256}"#;
    let steps = [
        span,
        "waiting for the lock",
        "lock released",
        "lock granted",
    ];
    assert_logged(name, &steps);
}

#[tokio::test(start_paused = true)]
async fn outage_is_logged_once_and_so_is_its_end() {
    let name = "memory://comes-back";
    assert_logged(name, &[]);
    let store = MemoryStore::named("comes-back");
    let _guard = Locks::new(store.clone()).lock("a").await.unwrap();
    store.set_available(false);
    sleep(TTL / 2).await;
    store.set_available(true);
    sleep(TTL).await;
    let steps = ["granted", "not answer", "renewal failed", "reconnected"];
    assert_logged(name, &steps);
}

#[tokio::test(start_paused = true)]
async fn refused_downgrade_is_a_warning_and_is_not_repeated() {
    let name = "stays-written";
    assert!(warnings(name).is_empty());
    let (spy, locks) = SpyStore::client();
    spy.set(Call::Downgrade, Behaviour::Refuse(ErrorKind::Denied));
    let outer = locks.write(name).await.unwrap();
    let _reader = outer.owner().read(name).await.unwrap();
    drop(outer);
    sleep(TTL).await;
    assert_eq!(spy.count(Call::Downgrade), 1);
    let [warning] = warnings(name).try_into().unwrap();
    assert!(warning.contains("downgrade failed"));
}
