//! A waiter's way from its call to the store's grant.

use futures_util::future::AbortHandle;
use tokio::sync::oneshot;

use super::lane::{Entry, Terms, Ticket, Trouble, Waiter};
use super::state::{Call, Record, Serves, Stage, State, Timer};
use crate::clock::Moment;
use crate::error::{Error, ErrorKind, Result};
use crate::name::Name;
use crate::owner::Caller;
use crate::store::{Answer, Claim, ClaimId, Request, Share, Waited};

/// The order in which a request waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Order {
    /// With the client's other tasks, in one shared place in the store's queue. Only for mutexes.
    Shared,
    /// In a place of its own.
    Fair,
}

/// What a waiter would be told if it gave up now.
pub(crate) enum Outlook {
    Taken,
    Failing(Trouble),
    Unanswered,
}

pub(crate) enum Joined {
    Reentered(Entry),
    Waiting(Ticket, oneshot::Receiver<Result<Entry>>),
}

impl State {
    pub(crate) fn join(
        &mut self,
        name: &Name,
        terms: &Terms,
        caller: Caller,
        order: Order,
    ) -> Result<Joined> {
        self.check_open()?;
        if let Some(entry) = self.reenter(name, terms.share, caller)? {
            return Ok(Joined::Reentered(entry));
        }
        let ticket = self.last_ticket.advance();
        let own_claim =
            (order == Order::Fair).then(|| self.seek(name, terms.clone(), Serves::Fair(ticket), 0));
        let (reply, receiver) = oneshot::channel();
        let lane = self.lanes.entry(name.clone()).or_default();
        lane.forget_stale_trouble();
        if !name.kind().is_shared() && lane.live_hold().is_some() {
            lane.taken_as_of = ticket;
        }
        lane.push(Waiter {
            ticket,
            caller,
            share: terms.share,
            own_claim,
            reply,
        });
        self.seek_for_sharers(name, 0);
        Ok(Joined::Waiting(ticket, receiver))
    }

    /// Removes a waiter, and its claim unless others share that or it holds the lock.
    pub(super) fn dismiss(&mut self, name: &Name, ticket: Ticket) -> Option<Waiter> {
        let lane = self.lanes.get_mut(name)?;
        let waiter = lane.remove(ticket)?;
        let unshared = lane.shared.filter(|_| !lane.has_sharers());
        if let Some(claim) = waiter.own_claim.or(unshared)
            && let Some(record) = self.claims.get(&claim)
            && !matches!(record.stage, Stage::Holding(..))
        {
            self.retire(claim, None);
        }
        self.tidy(name);
        Some(waiter)
    }

    pub(crate) fn cancel_wait(&mut self, name: &Name, ticket: Ticket) {
        self.dismiss(name, ticket);
    }

    pub(super) fn fail_waiters(
        &mut self,
        name: &Name,
        which: impl Fn(&Waiter) -> bool,
        error: &Error,
    ) {
        let waiters = self.lanes.get(name).into_iter().flat_map(|l| l.waiters());
        let tickets: Vec<_> = waiters.filter(|w| which(w)).map(|w| w.ticket).collect();
        for waiter in tickets.into_iter().filter_map(|t| self.dismiss(name, t)) {
            let _ = waiter.reply.send(Err(error.clone()));
        }
    }

    pub(crate) fn outlook(&mut self, name: &Name, ticket: Ticket) -> Outlook {
        let Some(lane) = self.lanes.get_mut(name) else {
            return Outlook::Unanswered;
        };
        if let Some(trouble) = &lane.trouble {
            return Outlook::Failing(Trouble::clone(trouble));
        }
        let own_claim = lane.waiter(ticket).and_then(|waiter| waiter.own_claim);
        let record = own_claim.or(lane.shared).and_then(|c| self.claims.get(&c));
        let queued = record.is_some_and(|record| matches!(record.stage, Stage::Queued(_)));
        if queued || ticket <= lane.taken_as_of {
            Outlook::Taken
        } else {
            Outlook::Unanswered
        }
    }

    /// Has the driver log who holds a name, once for all of its waiters.
    pub(crate) fn report_long_wait(&mut self, name: &Name) {
        if let Some(lane) = self.lanes.get_mut(name)
            && !std::mem::replace(&mut lane.reported, true)
        {
            self.ready.push(Call::Report(name.clone()));
        }
    }

    /// Gives a name's default-order waiters a claim, if they have none.
    pub(super) fn seek_for_sharers(&mut self, name: &Name, failures: u32) {
        let lane = self.lanes.get(name);
        if lane.is_some_and(|lane| lane.has_sharers() && lane.shared.is_none()) {
            let claim = self.seek(name, Terms::of(Share::SOLE), Serves::Sharers, failures);
            self.lanes.entry(name.clone()).or_default().shared = Some(claim);
        }
    }

    /// Makes a fresh claim, and sends it at once or after a pause.
    fn seek(&mut self, name: &Name, terms: Terms, serves: Serves, failures: u32) -> ClaimId {
        let claim = self.last_claim.advance();
        let record = Record {
            name: name.clone(),
            terms,
            serves,
            stage: Stage::Resting,
            deadline: self.born,
            failures,
        };
        self.claims.insert(claim, Box::new(record));
        if failures == 0 {
            self.resume(claim);
        } else {
            let due = Moment::now() + self.timing.pause(failures);
            self.timers.insert((due, Timer::Resume(claim)));
        }
        claim
    }

    /// Makes the call that a claim needs next.
    pub(super) fn resume(&mut self, id: ClaimId) {
        let Some(record) = self.claims.get_mut(&id) else {
            return;
        };
        let claim = record.claim(id);
        match record.stage {
            Stage::Resting => {
                record.stage = Stage::Asking(self.outbox.submit(Request::Queue(claim)));
            }
            Stage::Queued(None) => {
                let (handle, registration) = AbortHandle::new_pair();
                record.stage = Stage::Queued(Some(handle));
                self.ready.push(Call::Wait(claim, registration));
            }
            _ => {}
        }
    }

    pub(super) fn queue_answered(&mut self, id: ClaimId, answer: Result<Answer>, sent: Moment) {
        let Some(record) = self.claims.get_mut(&id) else {
            return;
        };
        let lane = self.lanes.entry(record.name.clone()).or_default();
        match answer {
            Ok(Answer::Granted(numbers, life)) => {
                lane.trouble = None;
                record.deadline = self.timing.deadline(life, sent);
                record.stage = Stage::Confirming(numbers[0]);
                self.confirm(id);
            }
            Ok(Answer::Queued(life)) => {
                self.telemetry.queued(&record.name);
                lane.trouble = None;
                lane.taken_as_of = self.last_ticket;
                record.deadline = self.timing.deadline(life, sent);
                record.stage = Stage::Queued(None);
                self.resume(id);
            }
            Err(error) if error.is_outage() => {
                lane.note_trouble(sent, &error);
                self.requeue(id);
            }
            Err(error) => self.fail_claim(id, &error),
            Ok(Answer::Busy) => self.requeue(id),
        }
    }

    /// Takes the end of a wait. `None` means that core itself cut it short.
    pub(super) fn waited(&mut self, claim: Claim, outcome: Option<Result<Waited>>) {
        let id = claim.id;
        let Some(record) = self.claims.get_mut(&id) else {
            // It was retired meanwhile, and its release was left until the wait had been dropped.
            return self.send_release(claim, None, None);
        };
        record.stage = Stage::Queued(None);
        let is_exclusive = !claim.name.kind().is_shared();
        let lane = self.lanes.entry(claim.name).or_default();
        match outcome {
            None => self.resume(id),
            Some(Ok(Waited::Granted(number))) => {
                lane.trouble = None;
                if is_exclusive {
                    lane.taken_as_of = self.last_ticket;
                }
                record.stage = Stage::Confirming(number);
                self.confirm(id);
            }
            Some(Ok(Waited::Gone)) => self.requeue(id),
            Some(Err(error)) if error.is_outage() => {
                let now = Moment::now();
                lane.note_trouble(now, &error);
                record.failures = record.failures.saturating_add(1);
                let due = now + self.timing.pause(record.failures);
                self.timers.insert((due, Timer::Resume(id)));
                // A wait that works again is silent, so only a renewal can end the trouble.
                self.watchdog.check_by(due);
            }
            // The claim that is first by now may be another client's with a wrong capacity, which
            // is being withdrawn. A disagreement that is real comes up again.
            Some(Err(error))
                if error.kind() == ErrorKind::InvalidConfig && record.failures == 0 =>
            {
                self.requeue(id);
            }
            Some(Err(error)) => self.fail_claim(id, &error),
        }
    }

    /// Replaces a claim that failed or expired. Its waiters go to the back of the store's queue.
    pub(super) fn requeue(&mut self, id: ClaimId) {
        let Some(record) = self.retire(id, None) else {
            return;
        };
        let (name, failures) = (&record.name, record.failures.saturating_add(1));
        match record.serves {
            Serves::Sharers => self.seek_for_sharers(name, failures),
            Serves::Fair(ticket) => {
                let claim = self.seek(name, record.terms, record.serves, failures);
                if let Some(waiter) = self.lanes.get_mut(name).and_then(|l| l.waiter(ticket)) {
                    waiter.own_claim = Some(claim);
                }
            }
            Serves::Try(attempt) => self.cancel_try(attempt),
        }
    }

    /// Gives up a claim that does not hold, and passes the error to all whom it serves.
    pub(super) fn fail_claim(&mut self, id: ClaimId, error: &Error) {
        let Some(record) = self.retire(id, None) else {
            return;
        };
        match record.serves {
            Serves::Sharers => self.fail_waiters(&record.name, |w| w.own_claim.is_none(), error),
            Serves::Fair(ticket) => {
                if let Some(waiter) = self.dismiss(&record.name, ticket) {
                    let _ = waiter.reply.send(Err(error.clone()));
                }
            }
            Serves::Try(attempt) => self.fail_try(attempt, error.clone()),
        }
    }
}
