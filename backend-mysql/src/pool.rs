//! Decides which connection does what, within `max_connections`.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use fencelock_core::store::Moment;
use futures_util::future::join_all;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::config::{Config, SHARED_CONNECTIONS};
use crate::endpoint::Endpoint;
use crate::locked;
use crate::session::Session;

/// How long a connection that has waited is kept for the next wait.
const SPARE_LIFE: Duration = Duration::from_secs(1);

pub(crate) struct Pool {
    pub(crate) endpoint: Arc<Endpoint>,
    /// One for each connection that may wait. They are given out in the order of asking.
    seats: Arc<Semaphore>,
    sessions: Mutex<Sessions>,
}

#[derive(Default)]
struct Sessions {
    /// Those that never wait, oldest first.
    shared: Vec<Session>,
    /// Empty ones for waiters, and since when.
    spare: Vec<(Session, Moment)>,
    stalled_at: Option<Moment>,
}

/// The use of a connection for one claim alone.
pub(crate) struct Seat {
    pub(crate) session: Session,
    _permit: OwnedSemaphorePermit,
}

impl Pool {
    pub(crate) fn new(config: Config) -> Self {
        Self {
            seats: Arc::new(Semaphore::new(config.max_waiters)),
            endpoint: Arc::new(Endpoint::new(config)),
            sessions: Mutex::default(),
        }
    }

    pub(crate) fn config(&self) -> &Config {
        &self.endpoint.config
    }

    /// The session for everything but waiting: the oldest that answers, or else a new one.
    pub(crate) fn shared(&self) -> Session {
        let mut sessions = locked(&self.sessions);
        let stalled_at = sessions.stalled_at;
        let shared = &mut sessions.shared;
        shared.retain(|session| !session.has_ended());
        if let Some(chosen) = shared.iter().find(|s| !self.is_silent(s, stalled_at)) {
            let chosen = chosen.clone();
            // A stand-in that no claim refers to has done its work.
            if shared.first() == Some(&chosen) {
                shared.retain(|session| !session.is_only_handle());
            }
            return chosen;
        }
        if shared.len() >= SHARED_CONNECTIONS {
            match shared.iter().rposition(|session| !session.holds_locks()) {
                Some(empty) => shared.remove(empty).abandon(),
                None => return shared[SHARED_CONNECTIONS - 1].clone(),
            }
        }
        let session = Session::open(Arc::clone(&self.endpoint), self.config().settings.ttl);
        shared.push(session.clone());
        session
    }

    fn is_silent(&self, session: &Session, stalled_at: Option<Moment>) -> bool {
        session.busy_since().is_some_and(|since| {
            Some(since) <= stalled_at || since.elapsed() >= self.config().patience()
        })
    }

    /// Passes over the shared sessions that are busy now, until they answer.
    pub(crate) fn stalled(&self) {
        locked(&self.sessions).stalled_at = Some(Moment::now());
    }

    /// Hangs up on a silent session if that costs no lock, which withdraws what was sent on it.
    pub(crate) fn abandon_if_silent(&self, session: &Session) {
        let mut sessions = locked(&self.sessions);
        if self.is_silent(session, sessions.stalled_at) && !session.holds_locks() {
            sessions.shared.retain(|other| other != session);
            session.abandon();
        }
    }

    pub(crate) fn try_seat(&self) -> Option<Seat> {
        let permit = Arc::clone(&self.seats).try_acquire_owned().ok()?;
        Some(self.furnish(permit))
    }

    /// Waits for a seat. `None` once the pool is closed.
    pub(crate) async fn seat(&self) -> Option<Seat> {
        let permit = Arc::clone(&self.seats).acquire_owned().await.ok()?;
        Some(self.furnish(permit))
    }

    fn furnish(&self, permit: OwnedSemaphorePermit) -> Seat {
        // A spare is passed over well before it ends by itself, or the server ends it.
        let ttl = self.config().settings.ttl;
        let usable = SPARE_LIFE.min(ttl / 2);
        let spare = &mut locked(&self.sessions).spare;
        spare.retain(|(session, since)| since.elapsed() < usable && !session.has_ended());
        let session = match spare.pop() {
            Some((session, _)) => session,
            None => Session::open(Arc::clone(&self.endpoint), usable * 2),
        };
        Seat {
            session,
            _permit: permit,
        }
    }

    /// Keeps the seat's connection, which must hold nothing, for the next waiter.
    pub(crate) fn give_back(&self, seat: Seat) {
        let spare = (seat.session, Moment::now());
        locked(&self.sessions).spare.push(spare);
    }

    pub(crate) async fn close(&self) {
        self.seats.close();
        let Sessions { shared, spare, .. } = std::mem::take(&mut *locked(&self.sessions));
        let all = shared
            .iter()
            .chain(spare.iter().map(|(session, _)| session));
        join_all(all.map(Session::close)).await;
    }
}
