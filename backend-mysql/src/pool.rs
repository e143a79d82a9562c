//! Decides which connection does what, within `max_connections`.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use fencelock_core::store::Moment;
use futures_util::future::join_all;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::config::{Config, SHARED_CONNECTIONS};
use crate::endpoint::Endpoint;
use crate::keys::Key;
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
    spare: Vec<Spare>,
    stalled_at: Option<Moment>,
}

/// An empty session, kept for the next waiter.
struct Spare {
    session: Session,
    since: Moment,
    /// The lock for which its last claim had to stand in the queue.
    contended: Option<Key>,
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

    /// The seat of a claim that has just had to wait for this lock, if that is still there.
    pub(crate) fn seat_last_used_for(&self, key: &Key) -> Option<Seat> {
        let spare = &mut locked(&self.sessions).spare;
        let fits = |spare: &Spare| spare.contended.as_ref() == Some(key) && self.is_usable(spare);
        let index = spare.iter().rposition(fits)?;
        let permit = Arc::clone(&self.seats).try_acquire_owned().ok()?;
        Some(Seat {
            session: spare.remove(index).session,
            _permit: permit,
        })
    }

    fn furnish(&self, permit: OwnedSemaphorePermit) -> Seat {
        let spare = &mut locked(&self.sessions).spare;
        spare.retain(|spare| self.is_usable(spare));
        let session = match spare.pop() {
            Some(spare) => spare.session,
            None => Session::open(Arc::clone(&self.endpoint), self.spare_life() * 2),
        };
        Seat {
            session,
            _permit: permit,
        }
    }

    /// A spare is passed over well before it ends by itself, or the server ends it.
    fn spare_life(&self) -> Duration {
        SPARE_LIFE.min(self.config().settings.ttl / 2)
    }

    fn is_usable(&self, spare: &Spare) -> bool {
        spare.since.elapsed() < self.spare_life() && !spare.session.has_ended()
    }

    /// Keeps the seat's connection, which must hold nothing, for the next waiter.
    pub(crate) fn give_back(&self, seat: Seat, contended: Option<Key>) {
        locked(&self.sessions).spare.push(Spare {
            session: seat.session,
            since: Moment::now(),
            contended,
        });
    }

    pub(crate) async fn close(&self) {
        self.seats.close();
        let Sessions { shared, spare, .. } = std::mem::take(&mut *locked(&self.sessions));
        let all = shared
            .iter()
            .chain(spare.iter().map(|spare| &spare.session));
        join_all(all.map(Session::close)).await;
    }
}
