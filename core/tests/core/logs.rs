//! What is logged as a warning.

use std::io::{self, Write};
use std::sync::{Arc, Mutex, Once};

use fencelock_core::store::Settings;
use fencelock_core::{Locks, MemoryStore};
use tokio::time::sleep;

use crate::probe::{TTL, ms};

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

/// The warnings so far about one lock. The subscriber is global because tracing caches, across
/// threads, whether anyone listens.
fn warnings(name: &str) -> Vec<String> {
    static SUBSCRIBE: Once = Once::new();
    SUBSCRIBE.call_once(|| {
        let subscriber = tracing_subscriber::fmt().with_writer(|| Sink);
        subscriber.with_max_level(tracing::Level::WARN).init();
    });
    let log = String::from_utf8(LOG.lock().unwrap().clone()).unwrap();
    let lines = log.lines().filter(|line| line.contains(name));
    lines.map(str::to_owned).collect()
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
    assert!(warning.contains("WARN") && warning.contains("lock lost: the store no longer has it"));
}
