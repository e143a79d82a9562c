//! Carrying one session from connection to connection.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, watch};
use zookeeper_client as zk;

use crate::config::Config;
use crate::connection::Connection;
use crate::dial::{Terms, dial};

/// A session's connection, if it has one. The channel closes when the session ends.
pub(crate) struct Line(watch::Receiver<Option<Arc<Connection>>>);

impl Line {
    /// `listeners` are notified when the session reconnects or ends.
    pub(crate) fn new(config: Arc<Config>, first: Connection, listeners: [Arc<Notify>; 2]) -> Self {
        let first = Arc::new(first);
        let (sender, receiver) = watch::channel(Some(first.clone()));
        tokio::spawn(keep(config, first, sender, listeners));
        Self(receiver)
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.0.has_changed().is_err()
    }

    pub(crate) fn now(&self) -> Option<Arc<Connection>> {
        self.0.borrow().clone().filter(|c| !c.has_ended())
    }

    /// Waits for a connection, or for the session's end.
    pub(crate) async fn connection(&self) -> Result<Arc<Connection>, zk::Error> {
        let mut changes = self.0.clone();
        loop {
            if let Some(connection) = self.now() {
                return Ok(connection);
            }
            (changes.changed().await).map_err(|_| zk::Error::SessionExpired)?;
        }
    }
}

/// A line that is dropped while it is down still reconnects, so as to close its session.
async fn keep(
    config: Arc<Config>,
    mut connection: Arc<Connection>,
    sender: watch::Sender<Option<Arc<Connection>>>,
    listeners: [Arc<Notify>; 2],
) {
    let (session, ttl) = (connection.session().clone(), connection.session_timeout());
    let notify = || listeners.iter().for_each(|listener| listener.notify_one());
    loop {
        tokio::select! {
            biased;
            () = connection.ended() => {}
            () = sender.closed() => return,
        }
        sender.send_replace(None);
        // Past `ttl`, only a new leader may still have the session, and its waiters' places.
        let resumed = tokio::time::timeout(ttl * 7 / 5, resume(&config, &session, ttl)).await;
        let Ok(Some(resumed)) = resumed else {
            break;
        };
        connection = Arc::new(resumed);
        sender.send_replace(Some(connection.clone()));
        notify();
    }
    let wanted = !sender.is_closed();
    drop(sender);
    if wanted {
        notify();
    }
}

async fn resume(config: &Config, session: &zk::SessionInfo, ttl: Duration) -> Option<Connection> {
    let terms = Terms {
        resumed: Some(session),
        ..Terms::new(ttl)
    };
    loop {
        let (connection, _) = dial(config, terms).await.ok()?;
        if connection.session_timeout() < ttl {
            tracing::warn!("a server shortened the session's timeout, so its locks are given up");
            return None;
        }
        // This server may be behind the last one, and lack a node that we know of.
        match connection.promptly(connection.sync("/")).await {
            Ok(()) => return Some(connection),
            Err(_) => connection.abandon().await,
        }
    }
}
