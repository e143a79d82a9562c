//! The MySQL and MariaDB store for fencelock.
//!
//! A claim is a `GET_LOCK`, and lives as long as its connection, which the server closes after
//! `ttl` of silence. Free locks are taken on one shared connection. A claim that has to wait
//! gets a connection to itself, and stands in the server's own queue. Read-write locks and
//! semaphores are made of several such locks, and an election of one and a row.
//!
//! Applications use this through the crate `fencelock`, with a `mysql://` URL.

mod config;
mod connection;
mod endpoint;
mod error;
mod holdings;
mod interrupt;
mod keys;
mod leaders;
mod lines;
mod lock;
mod places;
mod pool;
mod renewal;
mod server;
mod session;
mod sighting;
mod slots;
mod table;
mod tokens;
mod waiter;

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use fencelock_core::store::{
    Answer, Claim, Inspection, Life, Name, Released, Renewed, Request, Settings, StoreUrl, Waited,
    async_trait,
};
use fencelock_core::{Error, ErrorKind, Guarantees, Kind, Result, Store};
use futures_util::future::{join_all, join3};
use tokio::time::timeout;

use crate::config::Config;
use crate::error::unavailable;
use crate::holdings::{Attempt, KEYS_PER_FLIGHT};
use crate::keys::Key;
use crate::lines::Lines;
use crate::lock::Lock;
use crate::places::{Place, Places};
use crate::pool::{Pool, Seat};
use crate::session::Session;
use crate::waiter::{Spot, Waiter};

/// An attempt on slots names each of them, in up to 13 KB of SQL.
const ENTRIES_PER_FLIGHT: usize = 32;

/// How a request first reaches the server.
enum Route {
    /// As a try for mutexes.
    Take,
    /// As a try for a lock of another kind.
    Enter,
    /// As a wait.
    Seat,
}

/// Locks on one MySQL or MariaDB server.
pub struct MySqlStore {
    description: String,
    pool: Arc<Pool>,
    lines: Lines,
    places: Places,
}

impl MySqlStore {
    /// Connects to `mysql://user[:password]@host[:port]/database[?max_connections=16]`, and
    /// creates the token table in that database if it is missing. `ttl` is rounded up to whole
    /// seconds. The parameters of [`Tls`](fencelock_core::store::Tls) ask for TLS, but `tls_ca`
    /// adds to the system's authorities rather than replacing them.
    ///
    /// Lock names belong to the whole server, and the token table to one database. So all clients
    /// that share a namespace must name the same database.
    ///
    /// # Errors
    /// - [`ErrorKind::InvalidConfig`] for a bad URL or setting, an unknown database, a replica, a
    ///   Galera node, or a server whose certificate fails.
    /// - [`ErrorKind::Denied`] for wrong credentials or a refused client certificate, or if the
    ///   token table cannot be created or used. The message then has the statement for an
    ///   administrator.
    /// - [`ErrorKind::Unavailable`] if the server does not answer within `request_timeout`.
    pub async fn connect(url: StoreUrl, settings: Settings) -> Result<Self> {
        let description = url.to_string();
        let named = |error: Error| error.on_store(&description);
        let pool = Pool::new(Config::new(url, settings).map_err(named)?);
        pool.shared().ready().await.map_err(named)?;
        Ok(Self {
            description,
            pool: Arc::new(pool),
            lines: Lines::default(),
            places: Places::default(),
        })
    }

    fn lock(&self, claim: &Claim) -> Lock {
        Lock::new(&self.settings().namespace, claim)
    }

    /// Records that a request is about to be tried on `session`, and says which locks to try.
    fn attempt(&self, request: &Request, session: &Session) -> Attempt {
        let locks: Attempt = request.claims().iter().map(|c| self.lock(c)).collect();
        for lock in &locks {
            let place = Place::Shared(session.clone());
            self.places.insert(lock.claim, place);
        }
        // The server would let it pass waiters of ours that it does not know of.
        let must_yield = locks.iter().any(|lock| self.lines.has(&lock.key));
        if must_yield { Vec::new() } else { locks }
    }

    async fn acquire_mutexes(&self, requests: &[&Request]) -> Vec<Result<Answer>> {
        let mut keys = requests.first().map_or(0, |first| first.claims().len());
        let flights = requests.chunk_by(|_, next| {
            keys += next.claims().len();
            let fits = keys <= KEYS_PER_FLIGHT;
            if !fits {
                keys = next.claims().len();
            }
            fits
        });
        let flights = join_all(flights.map(|flight| self.take_together(flight)));
        flights.await.into_iter().flatten().collect()
    }

    /// Tries as many requests for mutexes as fit one flight.
    async fn take_together(&self, requests: &[&Request]) -> Vec<Result<Answer>> {
        let session = self.pool.shared();
        let attempts = requests.iter().map(|r| self.attempt(r, &session)).collect();
        match session.take(attempts).await {
            Ok(numbers) => {
                join_all(requests.iter().zip(numbers).map(|(r, n)| self.answer(r, n))).await
            }
            Err(error) => vec![Err(error); requests.len()],
        }
    }

    /// Tries requests of the other kinds, which have one claim each.
    async fn enter_together(&self, requests: &[&Request]) -> Vec<Result<Answer>> {
        let session = self.pool.shared();
        let locks = requests.iter().map(|r| self.attempt(r, &session).pop());
        let locks: Vec<_> = locks.collect();
        let mut entered = match session
            .enter(locks.iter().flatten().cloned().collect())
            .await
        {
            Ok(entered) => entered.into_iter(),
            Err(error) => return vec![Err(error); requests.len()],
        };
        let answers = requests.iter().zip(locks).map(|(request, lock)| {
            let number = lock.and_then(|_| entered.next()).unwrap_or(Ok(None));
            async move { self.answer(request, number?).await }
        });
        join_all(answers).await
    }

    async fn answer(&self, request: &Request, number: Option<u64>) -> Result<Answer> {
        match (request, number) {
            (_, Some(number)) => {
                let numbers = vec![number; request.claims().len()];
                Ok(Answer::Granted(numbers, Life::Fresh))
            }
            (Request::Try(claims), None) => {
                claims.iter().for_each(|claim| self.places.remove(claim.id));
                Ok(Answer::Busy)
            }
            (Request::Queue(claim), None) => self.queue(claim, None).await,
        }
    }

    /// A mutex that this client has just had to wait for is probably busy again. So its next claim
    /// skips the try, and waits on the same connection.
    fn shortcut<'a>(&self, request: &'a Request) -> Option<(&'a Claim, Seat)> {
        let Request::Queue(claim) = request else {
            return None;
        };
        let key = self.lock(claim).key;
        if self.lines.has(&key) {
            return None;
        }
        Some((claim, self.pool.seat_last_used_for(&key)?))
    }

    async fn queue(&self, claim: &Claim, seat: Option<Seat>) -> Result<Answer> {
        let (pool, lines) = (Arc::clone(&self.pool), self.lines.clone());
        let waiter = Arc::new(Waiter::start(pool, lines, self.lock(claim), seat));
        let place = Place::Waiter(Arc::clone(&waiter));
        self.places.insert(claim.id, place);
        // Short of core's limit, which would fail the rest of the batch too.
        let limit = self.settings().request_timeout / 2;
        match timeout(limit, waiter.joined()).await.map(Option::transpose) {
            Ok(Ok(None)) => Ok(Answer::Queued(Life::Fresh)),
            Ok(Ok(Some(Waited::Granted(number)))) => Ok(Answer::Granted(vec![number], Life::Fresh)),
            Ok(Ok(Some(Waited::Gone))) => Err(unavailable("the server ended the wait")),
            Ok(Err(error)) => Err(error),
            Err(_) => Err(unavailable(format!(
                "the server did not queue the claim within {limit:?}"
            ))),
        }
    }
}

#[async_trait]
impl Store for MySqlStore {
    fn describe(&self) -> String {
        self.description.clone()
    }

    fn settings(&self) -> &Settings {
        &self.pool.config().settings
    }

    fn guarantees(&self) -> Guarantees {
        config::guarantees(self.pool.config().max_waiters)
    }

    async fn acquire(&self, requests: &[Request]) -> Vec<Result<Answer>> {
        let (mut seated, mut mutexes, mut others) = (Vec::new(), Vec::new(), Vec::new());
        let mut routes = Vec::with_capacity(requests.len());
        for request in requests {
            let kind = request.claims().first().map(|claim| claim.name.kind());
            if kind != Some(Kind::Mutex) {
                others.push(request);
                routes.push(Route::Enter);
            } else if let Some((claim, seat)) = self.shortcut(request) {
                seated.push(self.queue(claim, Some(seat)));
                routes.push(Route::Seat);
            } else {
                mutexes.push(request);
                routes.push(Route::Take);
            }
        }
        let others = others.chunks(ENTRIES_PER_FLIGHT);
        let others = join_all(others.map(|flight| self.enter_together(flight)));
        let (mutexes, others, seated) =
            join3(self.acquire_mutexes(&mutexes), others, join_all(seated)).await;
        let (mut mutexes, mut seated) = (mutexes.into_iter(), seated.into_iter());
        let mut others = others.into_iter().flatten();
        let answer = |route| match route {
            Route::Take => mutexes.next(),
            Route::Enter => others.next(),
            Route::Seat => seated.next(),
        };
        routes.into_iter().filter_map(answer).collect()
    }

    async fn wait(&self, claim: &Claim) -> Result<Waited> {
        match self.places.get(claim.id) {
            Some(Place::Waiter(waiter)) => waiter.outcome().await,
            Some(Place::Shared(_)) | None => Ok(Waited::Gone),
        }
    }

    async fn release(&self, claims: &[Claim]) -> Vec<Result<Released>> {
        // Everything is under way before the first await, so dropping this future stops nothing.
        let mut sessions = Vec::new();
        let mut groups: Vec<Vec<(usize, Lock)>> = Vec::new();
        let mut waiters = Vec::new();
        for (index, claim) in claims.iter().enumerate() {
            match self.places.begin_release(claim.id) {
                Some(Place::Shared(session)) => {
                    let group = index_of(&mut sessions, &session);
                    groups.resize_with(sessions.len(), Vec::new);
                    groups[group].push((index, self.lock(claim)));
                }
                Some(Place::Waiter(waiter)) => {
                    waiter.withdraw();
                    waiters.push((index, waiter));
                }
                None => {}
            }
        }
        let flights = sessions.iter().zip(&groups).map(|(session, group)| {
            self.pool.abandon_if_silent(session);
            session.release(group.iter().map(|(_, lock)| lock.clone()).collect())
        });
        let replies = join_all(flights).await;

        let mut results = vec![Ok(Released::Absent); claims.len()];
        for (group, reply) in groups.iter().zip(replies) {
            for (position, (index, lock)) in group.iter().enumerate() {
                results[*index] = reply
                    .as_ref()
                    .map(|all| all[position])
                    .map_err(Clone::clone);
                if reply.is_ok() {
                    self.places.remove(lock.claim);
                    self.lines.ring(&lock.key);
                }
            }
        }
        for (index, waiter) in waiters {
            results[index] = waiter.released().await;
            self.places.remove(waiter.lock.claim);
        }
        results
    }

    async fn renew(&self, claims: &[Claim]) -> Vec<Result<Renewed>> {
        self.places.sweep(self.settings().ttl * 2);
        let places = claims.iter().map(|claim| self.places.get(claim.id));
        renewal::renew(&self.pool, places.collect()).await
    }

    async fn downgrade(&self, claim: &Claim) -> Result<()> {
        let session = match self.places.get(claim.id) {
            Some(Place::Shared(session)) => session,
            Some(Place::Waiter(waiter)) => match waiter.spot() {
                Some(Spot::On(session)) => session,
                _ => return Ok(()),
            },
            None => return Ok(()),
        };
        let lock = self.lock(claim);
        session.downgrade(lock.clone()).await?;
        self.lines.ring(&lock.key);
        Ok(())
    }

    async fn inspect(&self, name: &Name) -> Result<Inspection> {
        let key = Key::new(&self.settings().namespace, name);
        self.pool.shared().inspect(key, name.kind()).await
    }

    async fn force(&self, _name: &Name) -> Result<bool> {
        Err(Error::new(
            ErrorKind::Unsupported,
            "MySQL frees another client's lock only by killing its connection, with every other \
             lock on it",
        ))
    }

    async fn warnings(&self) -> Result<Vec<String>> {
        server::warnings(&self.pool.shared()).await
    }

    fn stalled(&self) {
        self.pool.stalled();
    }

    async fn disturbed(&self) {
        self.pool.endpoint.disturbance.notified().await;
    }

    async fn close(&self) {
        let leave = |place| async move {
            if let Place::Waiter(waiter) = place {
                waiter.withdraw();
                let _ = waiter.released().await;
            }
        };
        let close = async {
            join_all(self.places.drain().into_iter().map(leave)).await;
            self.pool.close().await;
        };
        // Whatever a silent server keeps, it frees after `ttl`.
        let _ = timeout(self.pool.config().patience(), close).await;
    }
}

impl fmt::Debug for MySqlStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MySqlStore")
            .field(&self.description)
            .finish()
    }
}

/// No critical section in this crate can panic half-way through a change.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The index of `session` in `sessions`, to which it is added if it is new.
fn index_of(sessions: &mut Vec<Session>, session: &Session) -> usize {
    let known = sessions.iter().position(|other| other == session);
    known.unwrap_or_else(|| {
        sessions.push(session.clone());
        sessions.len() - 1
    })
}
