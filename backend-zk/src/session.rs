//! One ZooKeeper session, and its upkeep.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use fencelock_core::Result;
use fencelock_core::store::{Claim, ClaimId, Life, Moment, Renewed};
use futures_util::future::join_all;
use tokio::sync::Notify;
use zookeeper_client as zk;

use crate::config::Config;
use crate::connection::Connection;
use crate::dial::{Terms, dial};
use crate::error::translate;
use crate::ledger::Ledger;
use crate::life::Proof;
use crate::line::Line;
use crate::{entry, keys};

/// So many claims, with three of the longest paths each, fit the server's 1 MB for one request.
pub(crate) const CLAIMS_PER_REQUEST: usize = 100;

/// A session. Dropping it closes it, which removes its nodes.
///
/// The client leaves Nagle's algorithm on, so a request that is sent behind an unanswered one
/// often waits for that answer. Whatever must take one round trip is therefore one request.
pub(crate) struct Session {
    pub(crate) line: Line,
    ttl: Duration,
    pub(crate) config: Arc<Config>,
    ledger: Mutex<Ledger>,
    proof: Mutex<Proof>,
    /// Asks for a sweep ahead of the next renewal.
    littered: Arc<Notify>,
}

impl Session {
    /// Asks for a session with the timeout `ttl`; the server may grant another. `disturbed` is
    /// notified when the session reconnects or ends.
    pub(crate) async fn open(
        config: &Arc<Config>,
        ttl: Duration,
        disturbed: &Arc<Notify>,
    ) -> Result<Arc<Self>> {
        let (connection, dialled) = dial(config, Terms::new(ttl)).await?;
        let (ttl, littered) = (connection.session_timeout(), Arc::<Notify>::default());
        let listeners = [littered.clone(), disturbed.clone()];
        let session = Arc::new(Self {
            line: Line::new(config.clone(), connection, listeners),
            ttl,
            config: config.clone(),
            ledger: Mutex::default(),
            proof: Mutex::new(Proof::new(dialled, ttl)),
            littered: littered.clone(),
        });
        tokio::spawn(tend(Arc::downgrade(&session), littered));
        Ok(session)
    }

    /// The timeout that the server granted.
    pub(crate) fn ttl(&self) -> Duration {
        self.ttl
    }

    /// The session's connection, once it has one.
    pub(crate) async fn client(&self) -> Result<Arc<Connection>> {
        self.line.connection().await.map_err(translate)
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.line.has_ended()
    }

    pub(crate) fn ledger(&self) -> MutexGuard<'_, Ledger> {
        lock(&self.ledger)
    }

    /// Keeps these claims for another `ttl`, and tells the life to report for them. `None` if one
    /// has lapsed or is being released.
    pub(crate) fn vouch(&self, claims: &[Claim]) -> Option<Life> {
        let since = lock(&self.proof).since();
        let (mut ledger, now) = (self.ledger(), Moment::now());
        let kept = claims.iter().all(|claim| ledger.touch(claim.id, now));
        kept.then_some(Life::Since(since))
    }

    /// Commits a transaction, which is also evidence of the session's life.
    pub(crate) async fn commit(
        &self,
        client: &Connection,
        mut writer: zk::MultiWriter<'_>,
    ) -> Result<Vec<zk::MultiWriteResult>, zk::MultiWriteError> {
        use zk::Error::{NoAuth, NoNode, NodeExists, NotEmpty};
        let sent = Moment::now();
        let outcome = client.promptly(writer.commit()).await;
        // The leader gives these refusals after it has checked the session, and commits them too.
        if let Ok(_)
        | Err(zk::MultiWriteError::OperationFailed {
            source: NoAuth | NoNode | NodeExists | NotEmpty,
            ..
        }) = outcome
        {
            lock(&self.proof).record(sent, Moment::now());
        }
        outcome
    }

    /// Proves the session's life, and tells for each claim whether its node is still there.
    pub(crate) async fn renew(&self, claims: &[Claim]) -> Result<Vec<Renewed>> {
        // Unlike `sync`, an empty write needs a quorum, so a deposed leader cannot answer it.
        // `Proof` needs two in a row.
        let client = self.client().await?;
        for _ in 0..2 {
            let mut writer = client.new_multi_writer();
            writer.add_check_version("/", -1).map_err(translate)?;
            match self.commit(&client, writer).await.map_err(zk::Error::from) {
                Ok(_) | Err(zk::Error::NoAuth) => {}
                Err(error) => return Err(translate(error)),
            }
        }
        let present = self.sweep(&client).await?;
        let renewed = claims.iter().map(|claim| {
            let alive = present
                .contains(&claim.id)
                .then_some(std::slice::from_ref(claim));
            let life = alive.and_then(|claim| self.vouch(claim));
            life.map_or(Renewed::Gone, Renewed::Alive)
        });
        Ok(renewed.collect())
    }

    /// Removes the session's nodes that belong to no claim, and returns the claims that have one.
    async fn sweep(&self, client: &zk::Client) -> Result<HashSet<ClaimId>> {
        let paths = client.list_ephemerals("/").await.map_err(translate)?;
        let (kept, strays): (Vec<_>, Vec<_>) = {
            let ledger = self.ledger();
            (paths.iter())
                .filter_map(|path| Some((entry::id(keys::split(path).1)?, path)))
                .partition(|(id, _)| ledger.contains(*id))
        };
        // The next sweep finds again what this one fails to remove.
        join_all((strays.iter()).map(|(_, path)| client.delete(path, None))).await;
        Ok(kept.into_iter().map(|(id, _)| id).collect())
    }

    pub(crate) fn sweep_soon(&self) {
        self.littered.notify_one();
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // So that `tend` ends.
        self.littered.notify_one();
    }
}

/// Runs as long as the session. The client pings by itself, so without this a claim that is no
/// longer renewed would live as long as the process.
async fn tend(session: Weak<Session>, littered: Arc<Notify>) {
    let mut due = Moment::now();
    loop {
        let mut sweep = tokio::select! {
            () = littered.notified() => true,
            () = due.reached() => false,
        };
        let Some(session) = session.upgrade().filter(|session| !session.has_ended()) else {
            return;
        };
        {
            let (mut ledger, now) = (session.ledger(), Moment::now());
            sweep |= ledger.lapse(session.ttl(), now);
            due = ledger.next_lapse(session.ttl(), now);
        }
        if sweep
            && let Some(client) = session.line.now()
            && let Err(error) = session.sweep(&client).await
        {
            tracing::debug!(%error, "stray nodes stay until the session reconnects");
        }
    }
}

/// No update under these mutexes can be left half done.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
