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
use crate::error::{translate, unavailable};
use crate::keys;
use crate::ledger::Ledger;
use crate::life::Proof;

/// So many claims, with three of the longest paths each, fit the server's 1 MB for one request.
pub(crate) const CLAIMS_PER_REQUEST: usize = 100;

/// A session. Dropping it closes it, which removes its nodes.
///
/// The client leaves Nagle's algorithm on, so a request that is sent behind an unanswered one
/// often waits for that answer. Whatever must take one round trip is therefore one request.
pub(crate) struct Session {
    pub(crate) client: zk::Client,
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
        let (client, dialled) = config.dial(ttl).await.map_err(translate)?;
        let states = client.state_watcher();
        let session = Arc::new(Self {
            proof: Mutex::new(Proof::new(dialled, client.session_timeout())),
            client,
            config: config.clone(),
            ledger: Mutex::default(),
            littered: Arc::default(),
        });
        let (littered, disturbed) = (session.littered.clone(), disturbed.clone());
        tokio::spawn(tend(Arc::downgrade(&session), states, littered, disturbed));
        Ok(session)
    }

    /// The timeout that the server granted.
    pub(crate) fn ttl(&self) -> Duration {
        self.client.session_timeout()
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.client.state().is_terminated()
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
        mut writer: zk::MultiWriter<'_>,
    ) -> Result<Vec<zk::MultiWriteResult>, zk::MultiWriteError> {
        use zk::Error::{NoAuth, NoNode, NodeExists, NotEmpty};
        let sent = Moment::now();
        let outcome = writer.commit().await;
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
        let mut writer = self.client.new_multi_writer();
        writer.add_check_version("/", -1).map_err(translate)?;
        match self.commit(writer).await.map_err(zk::Error::from) {
            Ok(_) | Err(zk::Error::NoAuth) => {}
            Err(error) => return Err(translate(error)),
        }
        let present = self.sweep().await?;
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
    async fn sweep(&self) -> Result<HashSet<ClaimId>> {
        let paths = self.client.list_ephemerals("/").await.map_err(translate)?;
        let (kept, strays): (Vec<_>, Vec<_>) = {
            let ledger = self.ledger();
            (paths.iter())
                .filter_map(|path| Some((keys::claim_id(keys::split(path).1)?, path)))
                .partition(|(id, _)| ledger.contains(*id))
        };
        // The next sweep finds again what this one fails to remove.
        join_all((strays.iter()).map(|(_, path)| self.client.delete(path, None))).await;
        Ok(kept.into_iter().map(|(id, _)| id).collect())
    }

    pub(crate) fn sweep_soon(&self) {
        self.littered.notify_one();
    }
}

/// Runs as long as the session. The client pings by itself, so without this a claim that is no
/// longer renewed would live as long as the process.
async fn tend(
    session: Weak<Session>,
    mut states: zk::StateWatcher,
    littered: Arc<Notify>,
    disturbed: Arc<Notify>,
) {
    let mut due = Moment::now();
    while !states.peek_state().is_terminated() {
        let mut sweep = tokio::select! {
            state = states.changed() => {
                let reconnected = state == zk::SessionState::SyncConnected;
                if reconnected {
                    disturbed.notify_one();
                }
                reconnected
            }
            () = littered.notified() => true,
            () = due.reached() => false,
        };
        let Some(session) = session.upgrade() else {
            return;
        };
        {
            let (mut ledger, now) = (session.ledger(), Moment::now());
            sweep |= ledger.lapse(session.ttl(), now);
            due = ledger.next_lapse(session.ttl(), now);
        }
        if sweep
            && states.peek_state() == zk::SessionState::SyncConnected
            && let Err(error) = session.sweep().await
        {
            tracing::debug!(%error, "stray nodes stay until the session reconnects");
        }
    }
    if session.strong_count() > 0 {
        disturbed.notify_one();
    }
}

/// The current session, and its replacement when it ends. Claims never move to a new session.
pub(crate) struct Sessions {
    config: Arc<Config>,
    /// The timeout that the first session was granted.
    pub(crate) ttl: Duration,
    current: Mutex<Option<Arc<Session>>>,
    opening: tokio::sync::Mutex<()>,
    pub(crate) disturbed: Arc<Notify>,
}

impl Sessions {
    pub(crate) async fn connect(config: Config, asked: Duration) -> Result<Self> {
        let (config, disturbed) = (Arc::new(config), Arc::default());
        let mut session = Session::open(&config, asked, &disturbed).await?;
        if session.ttl().as_millis() < asked.as_millis() {
            // The client would be too patient with a silent connection for this shorter timeout.
            session = Session::open(&config, session.ttl(), &disturbed).await?;
        }
        Ok(Self {
            config,
            ttl: session.ttl(),
            current: Mutex::new(Some(session)),
            opening: tokio::sync::Mutex::default(),
            disturbed,
        })
    }

    /// The session that has all living claims, if there is one.
    pub(crate) fn current(&self) -> Option<Arc<Session>> {
        let mut current = lock(&self.current);
        // The client doubles its pause between attempts to reconnect, without limit. With no claim
        // to save, a new session is back sooner.
        current.take_if(|session| match session.client.state() {
            zk::SessionState::Disconnected => session.ledger().retire_if_empty(),
            state => state.is_terminated(),
        });
        current.clone()
    }

    /// The current session, or else a new one.
    pub(crate) async fn get(&self) -> Result<Arc<Session>> {
        if let Some(session) = self.current() {
            return Ok(session);
        }
        let _opening = self.opening.lock().await;
        if let Some(session) = self.current() {
            return Ok(session);
        }
        let session = Session::open(&self.config, self.ttl, &self.disturbed).await?;
        if session.ttl() < self.ttl {
            return Err(unavailable(format!(
                "the server now grants a session timeout of {:?}, and this client counts on {:?}; \
                 raise maxSessionTimeout, or connect anew",
                session.ttl(),
                self.ttl
            )));
        }
        *lock(&self.current) = Some(session.clone());
        Ok(session)
    }

    /// Ends the session, and waits for a connected server to confirm that.
    pub(crate) async fn close(&self) {
        let Some(session) = lock(&self.current).take() else {
            return;
        };
        let mut states = session.client.state_watcher();
        drop(session);
        let closed = async {
            while states.state() == zk::SessionState::SyncConnected {
                states.changed().await;
            }
        };
        if (tokio::time::timeout(self.config.request_timeout, closed).await).is_err() {
            tracing::debug!("the server did not confirm the session's end, so it will expire");
        }
    }
}

/// No update under these mutexes can be left half done.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
