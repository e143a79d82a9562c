//! Ends a blocking `GET_LOCK`, and makes sure that its connection is left without the lock.

use std::time::Duration;

use fencelock_core::Result;
use tokio::time::{sleep, timeout};

use crate::error::unavailable;
use crate::lock::Lock;
use crate::pool::Pool;
use crate::session::Session;

/// How long `KILL QUERY` is given to take effect. Too little costs only a new connection.
const GRACE: Duration = Duration::from_millis(50);

/// What had to be killed.
pub(crate) enum Interrupted {
    /// The session can be used again.
    Query,
    Connection,
}

/// After an error the session has hung up, which the server notices within a second of hearing it.
pub(crate) async fn interrupt(pool: &Pool, session: &Session, lock: &Lock) -> Result<Interrupted> {
    let escalation = async {
        if kill_query(pool, session, lock).await {
            return Ok(Interrupted::Query);
        }
        kill_connection(pool, session, lock).await?;
        Ok(Interrupted::Connection)
    };
    let patience = pool.config().patience();
    let outcome = timeout(patience, escalation).await.unwrap_or_else(|_| {
        // It may well be the shared connection that is silent, and the next one will do.
        drop(pool.shared().ask(kill("CONNECTION", session)));
        Err(unavailable(format!(
            "the server did not end a wait within {patience:?}"
        )))
    });
    if !matches!(outcome, Ok(Interrupted::Query)) {
        session.abandon();
    }
    outcome
}

/// Tells whether it worked. A kill can come before the wait has begun, and be lost. It can also
/// fall between the flight's two statements: the server then announces a second result that it
/// never sends.
async fn kill_query(pool: &Pool, session: &Session, lock: &Lock) -> bool {
    // Follows the wait, in case the grant comes first.
    let released = session.release(vec![lock.clone()]);
    // Awaited in full, or it could hit the next claim that waits on this connection.
    if pool.shared().ask(kill("QUERY", session)).await.is_err() {
        return false;
    }
    // A kill that found the connection idle may still fail its next statement.
    let settled = async { released.await.is_ok() && session.ping().await.is_ok() };
    timeout(GRACE, settled).await.unwrap_or(false)
}

/// Costs no other lock, since a connection that waits holds none.
async fn kill_connection(pool: &Pool, session: &Session, lock: &Lock) -> Result<()> {
    let (marker, key) = (session.marker(), &lock.key);
    let find = format!("SELECT IS_USED_LOCK({marker}) AS id");
    let rows = pool.shared().ask(find).await?;
    let Some(id) = rows.first().and_then(|row| row.number::<u64>(0)) else {
        return Ok(());
    };
    // This fails if the connection has ended meanwhile, so only the check below counts.
    drop(pool.shared().ask(kill("CONNECTION", session)));
    // `KILL` returns before its victim has let go of its locks.
    let is_gone =
        format!("SELECT IS_FREE_LOCK({marker}) AND NOT (IS_USED_LOCK({key}) <=> {id}) AS is_gone");
    let mut pause = Duration::from_millis(1);
    loop {
        let rows = pool.shared().ask(is_gone.clone()).await?;
        if rows.first().and_then(|row| row.text(0)) == Some("1") {
            return Ok(());
        }
        sleep(pause).await;
        pause *= 2;
    }
}

fn kill(what: &str, session: &Session) -> String {
    format!("KILL {what} IS_USED_LOCK({})", session.marker())
}
