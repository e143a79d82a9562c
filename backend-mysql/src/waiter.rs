//! A claim whose lock was busy, from joining the queue to its release.
//!
//! A task of its own does the waiting, so the claim keeps its place whatever happens to the
//! futures that watch it. With a seat it blocks in `GET_LOCK` on that connection. Without one it
//! polls on the shared connection, which cannot pass anyone in the server's queue, and takes the
//! first seat that it is offered.
//!
//! A claim that wants slots wins only their gate by that wait. It is then the head of the queue, and
//! polls on its own connection until it fits.

use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fencelock_core::store::{Moment, Released, Waited};
use fencelock_core::{ErrorKind, Result};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::error::unavailable;
use crate::holdings::Turn;
use crate::interrupt::{Interrupted, interrupt};
use crate::lines::{Lines, Ticket};
use crate::lock::{Lock, Role};
use crate::pool::{Pool, Seat};
use crate::session::Session;
use crate::sighting::seen_waiting;

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How long a claim polls after the server has refused it a connection.
const SEAT_RETRY: Duration = Duration::from_secs(1);

/// Where the server may know of a claim.
#[derive(Clone, Default)]
pub(crate) enum Spot {
    #[default]
    Nowhere,
    /// On a session that answers pings: the claim holds its lock there, or is trying to.
    On(Session),
    /// On a session that is inside `GET_LOCK`.
    Blocked(Session),
}

#[derive(Default)]
struct Progress {
    spot: Spot,
    /// No later claim of this client can pass it any more.
    has_place: bool,
    outcome: Option<Result<Waited>>,
    released: Option<Result<Released>>,
}

/// Dropping it withdraws the claim.
pub(crate) struct Waiter {
    pub(crate) lock: Lock,
    /// From when the claim is sure to live for one `ttl`.
    pub(crate) life: Mutex<Moment>,
    progress: watch::Receiver<Progress>,
    withdrawn: watch::Sender<bool>,
}

impl Waiter {
    pub(crate) fn start(pool: Arc<Pool>, lines: Lines, lock: Lock, seat: Option<Seat>) -> Self {
        let (report, progress) = watch::channel(Progress::default());
        let (withdrawn, withdrawal) = watch::channel(false);
        let life = Mutex::new(Moment::now());
        let ticket = lines.join(lock.key.clone());
        let task = Task {
            pool,
            lines,
            lock: lock.clone(),
            report,
            seat,
        };
        tokio::spawn(task.run(ticket, withdrawal));
        Self {
            lock,
            life,
            progress,
            withdrawn,
        }
    }

    /// Resolves once the claim has its place, or with the outcome if that comes first.
    pub(crate) async fn joined(&self) -> Option<Result<Waited>> {
        let read = |now: &Progress| match &now.outcome {
            None => now.has_place.then_some(None),
            outcome => Some(outcome.clone()),
        };
        self.until(read).await.unwrap_or(Some(Ok(Waited::Gone)))
    }

    pub(crate) async fn outcome(&self) -> Result<Waited> {
        match self.until(|now| now.outcome.clone()).await {
            Some(Ok(granted)) if self.spot().is_some() => Ok(granted),
            // The place is lost, so there is nothing to wait for when the outage is over.
            Some(Err(error)) if error.kind() != ErrorKind::Unavailable => Err(error),
            _ => Ok(Waited::Gone),
        }
    }

    /// `None` if the claim is gone.
    pub(crate) fn spot(&self) -> Option<Spot> {
        let now = self.progress.borrow();
        let is_over = match (&now.outcome, &now.spot) {
            (None, _) => false,
            (Some(Ok(Waited::Granted(_))), Spot::On(session)) => session.has_ended(),
            (Some(_), _) => true,
        };
        let spot = now.spot.clone();
        drop(now);
        (!is_over && !*self.withdrawn.borrow()).then_some(spot)
    }

    pub(crate) fn withdraw(&self) {
        self.withdrawn.send_replace(true);
    }

    pub(crate) async fn released(&self) -> Result<Released> {
        let released = self.until(|now| now.released.clone()).await;
        released.unwrap_or(Ok(Released::Absent))
    }

    /// `None` if the task was stopped first, as by the end of its runtime.
    async fn until<T>(&self, read: impl Fn(&Progress) -> Option<T>) -> Option<T> {
        let mut progress = self.progress.clone();
        let now = progress.wait_for(|now| read(now).is_some()).await.ok()?;
        read(&now)
    }
}

struct Task {
    pool: Arc<Pool>,
    lines: Lines,
    lock: Lock,
    report: watch::Sender<Progress>,
    seat: Option<Seat>,
}

impl Task {
    async fn run(mut self, ticket: Ticket, mut withdrawal: watch::Receiver<bool>) {
        let mut withdrawn = pin!(async move { drop(withdrawal.wait_for(|yes| *yes).await) });
        let outcome = tokio::select! {
            biased;
            () = &mut withdrawn => None,
            outcome = self.contend(ticket) => Some(outcome),
        };
        let was_waiting = outcome.is_none();
        let outcome = outcome.unwrap_or(Ok(Waited::Gone));
        let is_granted = matches!(outcome, Ok(Waited::Granted(_)));
        self.report.send_modify(|now| now.outcome = Some(outcome));
        if is_granted {
            withdrawn.await;
        }
        let released = match self.leave().await {
            Ok(_) if was_waiting => Ok(Released::Removed),
            released => released,
        };
        self.report.send_modify(|now| {
            now.spot = Spot::Nowhere;
            now.released = Some(released);
        });
    }

    /// May be dropped at any point: `leave` needs only the spot and the seat.
    async fn contend(&mut self, ticket: Ticket) -> Result<Waited> {
        while !ticket.is_first() {
            self.take_place();
            ticket.rung().await;
            // The claim ahead may have come in with room to spare, so the first poll is due now.
            if ticket.is_first() {
                self.lines.ring(&self.lock.key);
            }
        }
        self.seat = self.seat.take().or_else(|| self.pool.try_seat());
        loop {
            let mut delay = Duration::ZERO;
            if let Some(session) = self.seat.as_ref().map(|seat| seat.session.clone()) {
                let Err(error) = session.ready().await else {
                    return self.block(session, ticket).await;
                };
                tracing::debug!(%error, "no connection to wait on; polling for the lock");
                self.seat = None;
                delay = SEAT_RETRY;
            }
            self.take_place();
            let pool = Arc::clone(&self.pool);
            let mut offer = pin!(async {
                sleep(delay).await;
                pool.seat().await
            });
            // The offer is not raced with a poll, whose grant would then go unnoticed.
            while self.seat.is_none() {
                // A millisecond for each name keeps all polls under a thousand a second.
                let interval = POLL_INTERVAL + Duration::from_millis(self.lines.len() as u64);
                tokio::select! {
                    biased;
                    seat = &mut offer => {
                        self.seat = Some(seat.ok_or_else(|| unavailable("the store is closed"))?);
                    }
                    _ = timeout(interval, ticket.rung()) => {
                        if let Some(number) = self.poll().await? {
                            return Ok(Waited::Granted(number));
                        }
                    }
                }
            }
        }
    }

    async fn poll(&self) -> Result<Option<u64>> {
        let session = self.pool.shared();
        self.move_to(Spot::On(session.clone()));
        let number = session.enter_one(&self.lock).await?;
        if number.is_none() {
            self.move_to(Spot::Nowhere);
        }
        Ok(number)
    }

    async fn block(&self, session: Session, ticket: Ticket) -> Result<Waited> {
        self.move_to(Spot::Blocked(session.clone()));
        let mut grant = pin!(session.wait(self.lock.clone()));
        let mut ticket = Some(ticket);
        let turn = tokio::select! {
            biased;
            turn = &mut grant => turn,
            () = seen_waiting(&self.pool, session.marker()) => {
                ticket = None;
                self.take_place();
                grant.await
            }
        };
        drop(ticket);
        self.move_to(Spot::On(session.clone()));
        let number = match (turn?, &self.lock.role) {
            (Turn::Interrupted, _) => return Ok(Waited::Gone),
            (Turn::First, _) => self.come_in(&session).await?,
            // This opens the gate to the next.
            (Turn::Holds(number), Role::Sharer(_)) => session.ready().await.map(|()| number)?,
            (Turn::Holds(number), _) => number,
        };
        Ok(Waited::Granted(number))
    }

    /// The server cannot wait for whichever slot comes free first. And between polls
    /// `wait_timeout` runs, so a frozen head loses the gate.
    async fn come_in(&self, session: &Session) -> Result<u64> {
        let since = Moment::now();
        loop {
            if let Some(number) = session.enter_one(&self.lock).await? {
                return Ok(number);
            }
            self.take_place();
            sleep((since.elapsed() / 4).min(POLL_INTERVAL)).await;
        }
    }

    /// Takes the claim off the server, and gives up the seat.
    async fn leave(&mut self) -> Result<Released> {
        let spot = self.report.borrow().spot.clone();
        let released = match spot {
            Spot::Nowhere => Ok(Released::Absent),
            Spot::On(session) => {
                let released = session.release(vec![self.lock.clone()]).await;
                released.map(|all| all.first().copied().unwrap_or(Released::Absent))
            }
            Spot::Blocked(session) => {
                let ended = interrupt(&self.pool, &session, &self.lock).await;
                if !matches!(ended, Ok(Interrupted::Query)) {
                    self.seat = None;
                }
                ended.map(|_| Released::Removed)
            }
        };
        // After an error the seat is dropped instead, which closes its connection.
        if let Some(seat) = self.seat.take().filter(|_| released.is_ok()) {
            let had_to_wait = self.report.borrow().has_place;
            let contended = had_to_wait.then(|| self.lock.key.clone());
            self.pool.give_back(seat, contended);
        }
        self.lines.ring(&self.lock.key);
        released
    }

    fn take_place(&self) {
        self.report.send_modify(|now| now.has_place = true);
    }

    fn move_to(&self, spot: Spot) {
        self.report.send_modify(|now| now.spot = spot);
    }
}
