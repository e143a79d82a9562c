//! Finds out when a connection stands in the server's queue for a lock.
//!
//! To have sent the request is not enough: each connection has a thread, and a later one may run
//! first. `information_schema.PROCESSLIST` would tell, but both servers build a temporary table on
//! disk for each read of it.

use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::sleep;

use crate::connection::Row;
use crate::keys::Key;
use crate::pool::Pool;

const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// Resolves when the server shows the connection that holds `marker` as waiting, or cannot tell.
pub(crate) async fn seen_waiting(pool: &Pool, marker: &Key) {
    // A look at once would often come too early, and a short wait needs none.
    let mut pause = Duration::from_millis(1);
    loop {
        sleep(pause).await;
        if is_waiting(pool, marker).await != Some(false) {
            return;
        }
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}

async fn is_waiting(pool: &Pool, marker: &Key) -> Option<bool> {
    let waits = |row: &Row| row.text("State") == Some("User lock");
    let must_list = &pool.endpoint.must_list_processes;
    if !must_list.load(Ordering::Relaxed) {
        // Only MySQL has this table, and only with its performance schema on. It has an index.
        let look_up = format!(
            "SET @id = IS_USED_LOCK({marker}); \
             SELECT STATE AS State FROM performance_schema.processlist WHERE ID = @id"
        );
        if let Ok([row]) = pool.shared().ask(look_up).await.as_deref() {
            return Some(waits(row));
        }
    }
    let list = format!("SELECT IS_USED_LOCK({marker}) AS id; SHOW PROCESSLIST");
    let rows = pool.shared().ask(list).await.ok()?;
    let (id, processes) = rows.split_first()?;
    let id = id.text(0)?;
    let row = processes.iter().find(|row| row.text(0) == Some(id))?;
    must_list.store(true, Ordering::Relaxed);
    Some(waits(row))
}
