//! A hold's life: from the store's grant, through re-entry and hand-over, to its end.

use std::sync::Arc;
use std::time::Duration;

use super::closing::closed;
use super::lane::Entry;
use super::releases::Reply;
use super::state::{Serves, Stage, State, Tenure, Timer};
use super::timing::Timing;
use crate::clock::Moment;
use crate::error::{Error, ErrorKind, Result};
use crate::hold::{Ending, Hold};
use crate::kind::Kind;
use crate::name::Name;
use crate::owner::Caller;
use crate::store::{ClaimId, Share};
use crate::token::Token;

impl State {
    /// Hands out a granted claim, or has the watchdog renew it first if it has little life left.
    pub(super) fn confirm(&mut self, claim: ClaimId) {
        let Some(record) = self.claims.get(&claim) else {
            return;
        };
        let Stage::Confirming(number) = record.stage else {
            return;
        };
        let now = Moment::now();
        let Some(spare) = record
            .deadline
            .since(now)
            .checked_sub(self.timing.reserve())
        else {
            return self.watchdog.confirm_soon(claim, now);
        };
        self.watchdog.renew_by(now + spare);
        match record.serves {
            Serves::Try(attempt) => self.try_confirmed(attempt),
            _ => self.serve(claim, self.tenure(number, now), now),
        }
    }

    fn tenure(&self, number: u64, since: Moment) -> Tenure {
        Tenure {
            number,
            since,
            hand_overs: 0,
            doubts: self.doubts,
        }
    }

    /// Gives the lock to the first waiter whom a claim serves.
    fn serve(&mut self, claim: ClaimId, tenure: Tenure, now: Moment) {
        let Some(record) = self.claims.get(&claim) else {
            return;
        };
        let name = record.name.clone();
        let next = self
            .lanes
            .get_mut(&name)
            .and_then(|lane| match record.serves {
                Serves::Fair(ticket) => lane.waiter(ticket).map(|w| (w.ticket, w.caller)),
                _ => lane.first_sharer().map(|w| (w.ticket, w.caller)),
            });
        let Some((ticket, caller)) = next else {
            self.retire(claim, None);
            return;
        };
        match self.open_hold(claim, caller, tenure, now) {
            Ok(entry) => {
                let waiter = self.dismiss(&name, ticket);
                self.admit_clones(&entry.hold, caller);
                // A waiter is dismissed before its receiver is dropped, so the entry is not lost.
                waiter.map(|waiter| waiter.reply.send(Ok(entry)));
            }
            Err(error) => self.fail_claim(claim, &error),
        }
    }

    pub(super) fn open_first_hold(&mut self, claim: ClaimId, caller: Caller) -> Result<Entry> {
        let now = Moment::now();
        match self.claims.get(&claim).map(|record| &record.stage) {
            Some(&Stage::Confirming(number)) => {
                self.open_hold(claim, caller, self.tenure(number, now), now)
            }
            _ => Err(closed()),
        }
    }

    fn open_hold(
        &mut self,
        claim: ClaimId,
        caller: Caller,
        tenure: Tenure,
        now: Moment,
    ) -> Result<Entry> {
        let record = self.claims.get_mut(&claim).ok_or_else(closed)?;
        let token = Token::compose(tenure.number, tenure.hand_overs, self.token_offset)?;
        let name = record.name.clone();
        let lane = self.lanes.entry(name.clone()).or_default();
        if !name.kind().is_shared() {
            lane.taken_as_of = self.last_ticket;
        }
        let writes = writes(&name, record.terms.share);
        let hold = Arc::new(Hold::new(
            name,
            token,
            caller.owner,
            claim,
            now,
            record.deadline,
        ));
        hold.add_guard(writes);
        self.telemetry.hold_began(&hold);
        record.stage = Stage::Holding(tenure, Arc::clone(&hold));
        lane.forget_stale_trouble();
        if lane.holds.is_empty() {
            lane.holds.reserve_exact(1);
        }
        lane.holds.push(Arc::clone(&hold));
        lane.reported = false;
        Ok(Entry {
            hold,
            outermost: true,
            writes,
        })
    }

    /// An owner's clones do not exclude each other, so those that wait for the name enter too.
    pub(super) fn admit_clones(&mut self, hold: &Arc<Hold>, caller: Caller) {
        if !caller.has_clones {
            return;
        }
        let Some(lane) = self.lanes.get(&hold.name) else {
            return;
        };
        for id in lane.tries_of(caller.owner) {
            if let Some(attempt) = self.tries.get_mut(&id) {
                attempt.overtaken = true;
            }
        }
        for ticket in lane.tickets_of(caller.owner) {
            if let Some(waiter) = self.dismiss(&hold.name, ticket) {
                let _ = waiter.reply.send(enter(hold, waiter.share));
            }
        }
    }

    /// Enters the owner's hold on a name, if it has one.
    pub(crate) fn reenter(
        &mut self,
        name: &Name,
        share: Share,
        caller: Caller,
    ) -> Result<Option<Entry>> {
        let lane = caller.has_clones.then(|| self.lanes.get(name)).flatten();
        let Some(hold) = lane.and_then(|lane| lane.hold_of(caller.owner)) else {
            return Ok(None);
        };
        hold.left().map_err(|ending| ending.error(name))?;
        enter(hold, share).map(Some)
    }

    /// Adds a reader's guard to a writer's hold.
    pub(crate) fn enter_to_read(&mut self, hold: &Arc<Hold>) -> Result<Entry> {
        enter(hold, Share::READ)
    }

    /// A guard is dropped.
    pub(crate) fn leave(&mut self, entry: &Entry) {
        self.unlock(entry, None);
    }

    /// A guard goes. Returns why the hold was over already, if it was. Otherwise `reply` gets the
    /// outcome, at once if the store has nothing to do.
    pub(crate) fn unlock(
        &mut self,
        Entry { hold, writes, .. }: &Entry,
        reply: Reply,
    ) -> Option<Ending> {
        if !hold.remove_guard(*writes) {
            let ending = hold.left().err();
            if *writes && !hold.has_writer() && ending.is_none() {
                self.downgrade(hold.claim, reply);
            } else {
                reply.map(|reply| reply.send(Ok(())));
            }
            return ending;
        }
        let ending = hold.end(Ending::Unlocked);
        self.vacate(hold, ending, reply);
        if let Some(lane) = self.lanes.get_mut(&hold.name) {
            lane.holds.retain(|other| !Arc::ptr_eq(other, hold));
        }
        self.tidy(&hold.name);
        (ending != Ending::Unlocked).then_some(ending)
    }

    /// Ends the hold on a claim while its guards still live.
    pub(super) fn lose(&mut self, claim: ClaimId, ending: Ending) {
        if let Some(Stage::Holding(_, hold)) = self.claims.get(&claim).map(|r| &r.stage) {
            let hold = Arc::clone(hold);
            self.vacate(&hold, hold.end(ending), None);
        }
    }

    /// Passes an ended hold's claim to the next local waiter, or else back to the store.
    fn vacate(&mut self, hold: &Arc<Hold>, ending: Ending, reply: Reply) {
        let (Some(record), Some(lane)) =
            (self.claims.get(&hold.claim), self.lanes.get_mut(&hold.name))
        else {
            return;
        };
        let tenure = match &record.stage {
            Stage::Holding(tenure, current) if Arc::ptr_eq(current, hold) => *tenure,
            _ => return,
        };
        if let Some(end) = hold.lease_end() {
            self.timers.remove(&(end, Timer::Lease(hold.claim)));
        }
        self.telemetry.hold_ended(hold, ending);
        let now = Moment::now();
        let trusted = ending == Ending::Unlocked
            && lane.trouble.is_none()
            && tenure.doubts == self.doubts
            && record.deadline.since(now) >= self.timing.reserve();
        let may_pass = trusted && record.serves == Serves::Sharers && lane.first_is_sharer();
        match tenure.passed_on(now).filter(|_| may_pass) {
            Some(tenure) => {
                self.serve(hold.claim, tenure, now);
                reply.map(|reply| reply.send(Ok(())));
            }
            None => {
                self.retire(hold.claim, reply);
                self.seek_for_sharers(&hold.name, 0);
            }
        }
    }

    /// Makes a hold end `length` from now.
    pub(crate) fn set_lease(&mut self, hold: &Hold, length: Duration) -> Result<(), Ending> {
        let (old, new) = (hold.lease_end(), Moment::now() + length);
        hold.set_lease_end(new)?;
        if let Some(old) = old {
            self.timers.remove(&(old, Timer::Lease(hold.claim)));
        }
        self.timers.insert((new, Timer::Lease(hold.claim)));
        Ok(())
    }

    /// The token of this client's present holder, if it holds by the store's grant of `number`.
    pub(crate) fn local_token(&self, name: &Name, number: u64) -> Option<Token> {
        let hold = self.lanes.get(name)?.live_hold()?;
        match self.claims.get(&hold.claim)?.stage {
            Stage::Holding(tenure, _) if tenure.number == number => Some(hold.token),
            _ => None,
        }
    }
}

fn writes(name: &Name, share: Share) -> bool {
    name.kind() == Kind::ReadWrite && share == Share::WRITE
}

fn enter(hold: &Arc<Hold>, share: Share) -> Result<Entry> {
    let writes = writes(&hold.name, share);
    if writes && !hold.has_writer() {
        let cause = "this owner holds it for reading, and would wait for itself; unlock first";
        return Err(Error::new(ErrorKind::Unsupported, cause));
    }
    hold.add_guard(writes);
    Ok(Entry {
        hold: Arc::clone(hold),
        outermost: false,
        writes,
    })
}

impl Tenure {
    /// The tenure after one more hand-over, unless other clients are due a turn.
    fn passed_on(self, now: Moment) -> Option<Self> {
        let hand_overs = self.hand_overs.checked_add(1)?;
        (now.since(self.since) < Timing::HAND_OVER_WINDOW).then_some(Self { hand_overs, ..self })
    }
}
