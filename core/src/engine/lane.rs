use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use tokio::sync::oneshot;

use super::outbox::AskId;
use crate::clock::Moment;
use crate::error::{Error, Result};
use crate::hold::Hold;
use crate::name::Name;
use crate::owner::{Caller, OwnerId};
use crate::store::{Claim, ClaimId, Share};

/// Numbers a client's waiters in the order in which they came.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket(u64);

impl Ticket {
    pub(super) fn advance(&mut self) -> Self {
        self.0 += 1;
        *self
    }
}

/// One guard's share of a hold.
pub(crate) struct Entry {
    pub(crate) hold: Arc<Hold>,
    /// False for a re-entry.
    pub(crate) outermost: bool,
    /// It is a writer's. When the last such goes and readers stay, the hold is downgraded.
    pub(crate) writes: bool,
}

/// What a request asks for, beside the name.
#[derive(Clone)]
pub(crate) struct Terms {
    pub(crate) share: Share,
    pub(crate) value: Option<Arc<str>>,
}

impl Terms {
    pub(crate) fn of(share: Share) -> Self {
        Self { share, value: None }
    }

    pub(super) fn claim(&self, name: Name, id: ClaimId) -> Claim {
        let mut claim = Claim::new(name, id);
        (claim.share, claim.value) = (self.share, self.value.clone());
        claim
    }
}

/// A task that waits for a name.
pub(super) struct Waiter {
    pub(super) ticket: Ticket,
    pub(super) caller: Caller,
    pub(super) share: Share,
    /// A fair waiter has a claim to itself. The others share [`Lane::shared`].
    pub(super) own_claim: Option<ClaimId>,
    pub(super) reply: oneshot::Sender<Result<Entry>>,
}

/// The store has failed for this name, and has not answered since.
#[derive(Clone)]
pub(crate) struct Trouble {
    pub(crate) since: Moment,
    pub(crate) error: Error,
}

/// A lane's waiters, of whom there is at least one.
#[derive(Default)]
struct Waiters {
    /// In ticket order.
    all: VecDeque<Waiter>,
    /// Those of them whose owners may have clones.
    by_owner: BTreeSet<(OwnerId, Ticket)>,
    /// How many wait in the default order.
    sharers: usize,
}

impl Waiters {
    fn position(&self, ticket: Ticket) -> Option<usize> {
        self.all.binary_search_by_key(&ticket, |w| w.ticket).ok()
    }
}

/// All that one client has to do with one name. It exists only while there is something.
///
/// It lasts as long as a hold, and a client may have very many of those. So what only a wait or an
/// outage needs is boxed.
#[derive(Default)]
pub(super) struct Lane {
    waiters: Option<Box<Waiters>>,
    /// The claim that the waiters in the default order share, from when it is sought until it is released.
    pub(super) shared: Option<ClaimId>,
    /// Every hold that still has a guard, lost ones too.
    pub(super) holds: Vec<Arc<Hold>>,
    /// Unanswered tries by owners that may have clones.
    pub(super) tries: BTreeSet<(OwnerId, AskId)>,
    /// Every waiter up to this one was seen to have to wait, after it had come.
    pub(super) taken_as_of: Ticket,
    pub(super) trouble: Option<Box<Trouble>>,
    /// Whether a long wait has been logged since the last grant.
    pub(super) reported: bool,
}

impl Lane {
    pub(super) fn is_empty(&self) -> bool {
        self.waiters.is_none() && self.holds.is_empty() && self.tries.is_empty()
    }

    pub(super) fn has_sharers(&self) -> bool {
        self.waiters
            .as_ref()
            .is_some_and(|waiters| waiters.sharers > 0)
    }

    pub(super) fn waiters(&self) -> impl Iterator<Item = &Waiter> {
        self.waiters.iter().flat_map(|waiters| &waiters.all)
    }

    pub(super) fn first_sharer(&self) -> Option<&Waiter> {
        self.waiters().find(|waiter| waiter.own_claim.is_none())
    }

    /// A hand-over serves the first waiter, and so never passes a fair one.
    pub(super) fn first_is_sharer(&self) -> bool {
        let first = self.waiters().next();
        first.is_some_and(|waiter| waiter.own_claim.is_none())
    }

    pub(super) fn push(&mut self, waiter: Waiter) {
        let waiters = self.waiters.get_or_insert_default();
        waiters.sharers += usize::from(waiter.own_claim.is_none());
        if waiter.caller.has_clones {
            waiters
                .by_owner
                .insert((waiter.caller.owner, waiter.ticket));
        }
        waiters.all.push_back(waiter);
    }

    pub(super) fn tickets_of(&self, owner: OwnerId) -> Vec<Ticket> {
        let first = (owner, Ticket::default());
        let from = self.waiters.iter().flat_map(|w| w.by_owner.range(first..));
        let own = from.take_while(|(other, _)| *other == owner);
        own.map(|(_, ticket)| *ticket).collect()
    }

    pub(super) fn tries_of(&self, owner: OwnerId) -> impl Iterator<Item = AskId> {
        let from = self.tries.range((owner, AskId::default())..);
        let own = from.take_while(move |(other, _)| *other == owner);
        own.map(|(_, id)| *id)
    }

    pub(super) fn waiter(&mut self, ticket: Ticket) -> Option<&mut Waiter> {
        let waiters = self.waiters.as_mut()?;
        let position = waiters.position(ticket)?;
        waiters.all.get_mut(position)
    }

    pub(super) fn remove(&mut self, ticket: Ticket) -> Option<Waiter> {
        let waiters = self.waiters.as_mut()?;
        let position = waiters.position(ticket)?;
        let waiter = waiters.all.remove(position)?;
        waiters.sharers -= usize::from(waiter.own_claim.is_none());
        waiters.by_owner.remove(&(waiter.caller.owner, ticket));
        self.waiters.take_if(|waiters| waiters.all.is_empty());
        Some(waiter)
    }

    pub(super) fn hold_of(&self, owner: OwnerId) -> Option<&Arc<Hold>> {
        self.holds.iter().find(|hold| hold.owner == owner)
    }

    pub(super) fn live_hold(&self) -> Option<&Arc<Hold>> {
        self.holds.iter().find(|hold| hold.left().is_ok())
    }

    /// Forgets trouble that no claim is left to clear. A lost guard may keep the lane for long.
    pub(super) fn forget_stale_trouble(&mut self) {
        if self.trouble.is_some() && self.waiters.is_none() && self.live_hold().is_none() {
            self.trouble = None;
        }
    }

    pub(super) fn note_trouble(&mut self, since: Moment, error: &Error) {
        let since = self.trouble.as_ref().map_or(since, |trouble| trouble.since);
        let error = error.clone();
        self.trouble = Some(Box::new(Trouble { since, error }));
    }
}
