//! Taking one or many names at once, without waiting.

use tokio::sync::oneshot;

use super::lane::{Entry, Terms};
use super::outbox::AskId;
use super::state::{Record, Serves, Stage, State};
use crate::clock::Moment;
use crate::error::{Error, Result};
use crate::name::Name;
use crate::owner::Caller;
use crate::store::{Answer, Claim, Request};

/// A try whose caller still waits for the outcome.
pub(super) struct Attempt {
    pub(super) caller: Caller,
    claims: Vec<Claim>,
    /// A clone of the owner has been granted one of the names meanwhile, so a "busy" from the
    /// store may mean the owner itself.
    pub(super) overtaken: bool,
    /// How many of the granted claims still have too little life left.
    unconfirmed: usize,
    reply: oneshot::Sender<Result<Tried>>,
}

pub(crate) enum Tried {
    Taken(Vec<Entry>),
    Busy,
    /// The answer says nothing about now. Start over.
    Again,
}

impl State {
    /// Tries sorted, distinct names that the caller does not hold.
    pub(crate) fn begin_try(
        &mut self,
        names: Vec<Name>,
        terms: &Terms,
        caller: Caller,
    ) -> (AskId, oneshot::Receiver<Result<Tried>>) {
        let claim = |name| terms.claim(name, self.last_claim.advance());
        let claims: Vec<_> = names.into_iter().map(claim).collect();
        let id = self.outbox.submit(Request::Try(claims.clone()));
        if caller.has_clones {
            for claim in &claims {
                let lane = self.lanes.entry(claim.name.clone()).or_default();
                lane.tries.insert((caller.owner, id));
            }
        }
        let (reply, receiver) = oneshot::channel();
        let attempt = Attempt {
            caller,
            unconfirmed: claims.len(),
            claims,
            overtaken: false,
            reply,
        };
        self.tries.insert(id, attempt);
        (id, receiver)
    }

    pub(super) fn try_answered(
        &mut self,
        id: AskId,
        claims: &[Claim],
        answer: Result<Answer>,
        sent: Moment,
    ) {
        let Some(attempt) = self.tries.get(&id) else {
            return;
        };
        match answer {
            Ok(Answer::Granted(numbers, life)) => {
                for (claim, number) in claims.iter().zip(numbers) {
                    let record = Record {
                        name: claim.name.clone(),
                        terms: Terms {
                            share: claim.share,
                            value: claim.value.clone(),
                        },
                        serves: Serves::Try(id),
                        stage: Stage::Confirming(number),
                        deadline: self.timing.deadline(life, sent),
                        failures: 0,
                    };
                    self.claims.insert(claim.id, Box::new(record));
                }
                claims.iter().for_each(|claim| self.confirm(claim.id));
            }
            Ok(_) if attempt.overtaken => self.cancel_try(id),
            Ok(_) => self.end_try(id, Ok(Tried::Busy)),
            Err(error) => self.fail_try(id, error),
        }
    }

    /// One more of a try's claims has life enough. With the last, the caller gets them all.
    pub(super) fn try_confirmed(&mut self, id: AskId) {
        let Some(attempt) = self.tries.get_mut(&id) else {
            return;
        };
        attempt.unconfirmed -= 1;
        if attempt.unconfirmed > 0 {
            return;
        }
        if attempt.overtaken {
            // Both may have been granted to read, and an owner has one hold.
            return self.cancel_try(id);
        }
        let (caller, claims) = (attempt.caller, attempt.claims.clone());
        let mut entries = Vec::with_capacity(claims.len());
        for claim in claims {
            match self.open_first_hold(claim.id, caller) {
                Ok(entry) => {
                    self.admit_clones(&entry.hold, caller);
                    entries.push(entry);
                }
                Err(error) => {
                    entries.iter().for_each(|entry| self.leave(entry));
                    return self.fail_try(id, error);
                }
            }
        }
        self.end_try(id, Ok(Tried::Taken(entries)));
    }

    pub(super) fn fail_try(&mut self, id: AskId, error: Error) {
        self.end_try(id, Err(error));
    }

    /// Gives a try up. A caller that still waits for it starts over.
    pub(crate) fn cancel_try(&mut self, id: AskId) {
        self.end_try(id, Ok(Tried::Again));
    }

    /// Answers the caller, and gives back each claim that did not become a hold. If the request
    /// is still under way, its answer will find no attempt, and be released then.
    fn end_try(&mut self, id: AskId, outcome: Result<Tried>) {
        let Some(attempt) = self.tries.remove(&id) else {
            return;
        };
        self.outbox.recall(id);
        for claim in &attempt.claims {
            let record = self.claims.get(&claim.id);
            if record.is_some_and(|record| matches!(record.stage, Stage::Confirming(_))) {
                self.retire(claim.id, None);
            }
            if attempt.caller.has_clones
                && let Some(lane) = self.lanes.get_mut(&claim.name)
            {
                lane.tries.remove(&(attempt.caller.owner, id));
                if lane.tries.is_empty() {
                    // An emptied set keeps its node, and the lane lasts as long as the hold.
                    lane.tries.clear();
                }
                self.tidy(&claim.name);
            }
        }
        let _ = attempt.reply.send(outcome);
    }
}
