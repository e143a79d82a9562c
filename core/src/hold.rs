use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::Notify;

use crate::clock::{Moment, Timers};
use crate::error::{Error, ErrorKind};
use crate::name::Name;
use crate::owner::OwnerId;
use crate::store::ClaimId;
use crate::token::Token;

/// One owner's possession of one name, shared by all of its guards for that name.
///
/// It answers "is this still mine?" from the clock alone, so the answer is right even if no
/// background task has run.
#[derive(Debug)]
pub(crate) struct Hold {
    pub(crate) name: Name,
    pub(crate) token: Token,
    pub(crate) owner: OwnerId,
    pub(crate) claim: ClaimId,
    pub(crate) since: Moment,
    /// Changed only under the engine's lock.
    guards: AtomicUsize,
    /// How many of the guards are a writer's. Likewise.
    writers: AtomicUsize,
    validity: Mutex<Validity>,
    changed: Notify,
}

/// Why a hold is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    Unlocked,
    LeaseOver,
    NotRenewed,
    Removed,
    Closed,
}

impl Ending {
    pub(crate) fn cause(self) -> &'static str {
        match self {
            Self::Unlocked => "it was unlocked",
            Self::LeaseOver => "its fixed lease ran out",
            Self::NotRenewed => "no renewal was confirmed within ttl",
            Self::Removed => "the store no longer has it",
            Self::Closed => "the client was closed",
        }
    }

    pub(crate) fn error(self, name: &Name) -> Error {
        Error::new(ErrorKind::Lost, self.cause()).on_lock(name)
    }
}

#[derive(Debug)]
struct Validity {
    deadline: Moment,
    lease_end: Option<Moment>,
    ended: Option<Ending>,
}

impl Validity {
    /// The clock is read under the hold's lock, so once any caller has seen the time run out, no
    /// later renewal or extension can bring the hold back.
    fn left(&mut self) -> Result<Duration, Ending> {
        if let Some(ending) = self.ended {
            return Err(ending);
        }
        let (end, ending) = match self.lease_end {
            Some(lease_end) if lease_end <= self.deadline => (lease_end, Ending::LeaseOver),
            _ => (self.deadline, Ending::NotRenewed),
        };
        match end.since(Moment::now()) {
            Duration::ZERO => Err(*self.ended.insert(ending)),
            left => Ok(left),
        }
    }
}

impl Hold {
    /// A hold with no guard yet.
    pub(crate) fn new(
        name: Name,
        token: Token,
        owner: OwnerId,
        claim: ClaimId,
        since: Moment,
        deadline: Moment,
    ) -> Self {
        Self {
            name,
            token,
            owner,
            claim,
            since,
            guards: AtomicUsize::new(0),
            writers: AtomicUsize::new(0),
            validity: Mutex::new(Validity {
                deadline,
                lease_end: None,
                ended: None,
            }),
            changed: Notify::new(),
        }
    }

    fn validity(&self) -> MutexGuard<'_, Validity> {
        self.validity.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// How long the hold stays safe if nothing more is heard, or why it is over.
    pub(crate) fn left(&self) -> Result<Duration, Ending> {
        self.validity().left()
    }

    /// Moves the deadline on, unless the hold is over.
    pub(crate) fn prolong(&self, deadline: Moment) -> Result<(), Ending> {
        let mut validity = self.validity();
        validity.left()?;
        validity.deadline = validity.deadline.max(deadline);
        Ok(())
    }

    pub(crate) fn lease_end(&self) -> Option<Moment> {
        self.validity().lease_end
    }

    /// Fixes the end of the hold, unless it is over.
    pub(crate) fn set_lease_end(&self, end: Moment) -> Result<(), Ending> {
        let mut validity = self.validity();
        validity.left()?;
        validity.lease_end = Some(end);
        drop(validity);
        self.changed.notify_waiters();
        Ok(())
    }

    /// Ends the hold and returns why: `ending`, unless it was over already.
    pub(crate) fn end(&self, ending: Ending) -> Ending {
        let mut validity = self.validity();
        let ending = validity.left().err().unwrap_or(ending);
        validity.ended = Some(ending);
        drop(validity);
        self.changed.notify_waiters();
        ending
    }

    /// Resolves when the hold is over, or for one who `writes`, downgraded. It has its own timer,
    /// so it needs no background task.
    pub(crate) async fn ended(&self, writes: bool, timers: Timers) {
        loop {
            let changed = pin!(self.changed.notified());
            let now = Moment::now();
            let Ok(left) = self.left() else { return };
            if writes && !self.has_writer() {
                return;
            }
            let _ = timers.limit(now + left, changed).await;
        }
    }

    pub(crate) fn guards(&self) -> usize {
        self.guards.load(Ordering::Relaxed)
    }

    pub(crate) fn has_writer(&self) -> bool {
        self.writers.load(Ordering::SeqCst) > 0
    }

    pub(crate) fn add_guard(&self, writes: bool) {
        if writes {
            self.writers.fetch_add(1, Ordering::SeqCst);
        }
        self.guards.fetch_add(1, Ordering::Relaxed);
    }

    /// Returns whether that was the last guard.
    pub(crate) fn remove_guard(&self, writes: bool) -> bool {
        if writes && self.writers.fetch_sub(1, Ordering::SeqCst) == 1 {
            self.changed.notify_waiters();
        }
        self.guards.fetch_sub(1, Ordering::Relaxed) == 1
    }
}
