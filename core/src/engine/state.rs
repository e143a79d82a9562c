use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::HashMap;
use futures_util::future::{AbortHandle, AbortRegistration};

use super::closing::Phase;
use super::downgrades::Downgrade;
use super::lane::{Lane, Terms, Ticket};
use super::outbox::{AskId, Outbox, Release};
use super::timing::Timing;
use super::tries::Attempt;
use super::watchdog::{Round, Watchdog};
use crate::clock::Moment;
use crate::error::{Error, ErrorKind, Result};
use crate::hold::{Ending, Hold};
use crate::name::Name;
use crate::store::{Answer, Claim, ClaimId, Request};
use crate::telemetry::Telemetry;

/// The most claims in one call, unless a single multi-lock has more.
const BATCH: usize = 256;

/// The most claims being taken, and again being released, at once. A greater burst waits here,
/// where no request timeout is running.
const IN_FLIGHT: usize = 2048;

/// Every decision of one client, made without I/O.
///
/// Callers and the driver take turns at it under one mutex. What it wants from the store comes
/// out of [`State::calls`], and the driver brings the results back. Its methods are spread over
/// the sibling files by subject.
pub(crate) struct State {
    pub(super) timing: Timing,
    pub(super) token_offset: u64,
    /// A deadline that has passed, for a claim that has no life yet.
    pub(super) born: Moment,
    pub(super) telemetry: Arc<Telemetry>,
    /// Lanes and records are boxed, since a map keeps room for as many again as it has.
    pub(super) lanes: HashMap<Name, Box<Lane>>,
    /// Every claim that is still wanted, except those of unanswered tries. They are ordered by age,
    /// so fair waiters whose claims expired together queue again in their old order.
    pub(super) claims: BTreeMap<ClaimId, Box<Record>>,
    pub(super) tries: BTreeMap<AskId, Attempt>,
    pub(super) outbox: Outbox,
    pub(super) watchdog: Watchdog,
    pub(super) timers: BTreeSet<(Moment, Timer)>,
    /// Calls other than requests and releases that are ready to be made.
    pub(super) ready: Vec<Call>,
    pub(super) last_claim: ClaimId,
    pub(super) last_ticket: Ticket,
    /// How often there has been reason to think that claims are gone.
    pub(super) doubts: u64,
    pub(super) releasing: usize,
    asking: usize,
    last_answered: usize,
    pub(super) phase: Phase,
    /// When the driver wakes by itself.
    alarm: Moment,
}

/// What the client knows of one claim.
pub(super) struct Record {
    pub(super) name: Name,
    pub(super) terms: Terms,
    pub(super) serves: Serves,
    pub(super) stage: Stage,
    /// Until when the claim is sure to be in the store.
    pub(super) deadline: Moment,
    pub(super) failures: u32,
}

impl Record {
    pub(super) fn claim(&self, id: ClaimId) -> Claim {
        self.terms.claim(self.name.clone(), id)
    }
}

/// Who gets the lock when a claim is granted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Serves {
    Sharers,
    Fair(Ticket),
    Try(AskId),
}

pub(super) enum Stage {
    /// Not yet sent: it pauses after its predecessor's failure.
    Resting,
    Asking(AskId),
    /// In the store's queue. There is a handle while a wait is under way.
    Queued(Option<AbortHandle>),
    /// Granted this number, with too little life left to be handed out.
    Confirming(u64),
    Holding(Tenure, Arc<Hold>),
}

/// One grant by the store, which may serve several holds in turn.
#[derive(Clone, Copy)]
pub(super) struct Tenure {
    pub(super) number: u64,
    pub(super) since: Moment,
    pub(super) hand_overs: u8,
    /// [`State::doubts`] at the grant.
    pub(super) doubts: u64,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    /// Ask or wait again for this claim.
    Resume(ClaimId),
    /// Try this name's failed releases again.
    Unpark(Name),
    /// The fixed lease on this claim's hold ends.
    Lease(ClaimId),
    /// Try this claim's failed downgrade again.
    Downgrade(ClaimId),
}

/// Something for the driver to do at the store.
pub(super) enum Call {
    Acquire(Batch),
    Wait(Claim, AbortRegistration),
    Release(Vec<Release>),
    Renew(Round),
    Downgrade(Downgrade),
    /// Renew whenever the store says that claims may be gone.
    Listen,
    /// Log who holds this name.
    Report(Name),
}

pub(super) struct Batch {
    pub(super) ids: Vec<AskId>,
    pub(super) requests: Vec<Request>,
    pub(super) sent: Moment,
    horizon: AskId,
    claims: usize,
}

impl State {
    pub(super) fn new(timing: Timing, token_offset: u64, telemetry: Arc<Telemetry>) -> Self {
        let now = Moment::now();
        Self {
            timing,
            token_offset,
            born: now,
            telemetry,
            lanes: HashMap::default(),
            claims: BTreeMap::new(),
            tries: BTreeMap::new(),
            outbox: Outbox::default(),
            watchdog: Watchdog::new(now + timing.renewal_period()),
            timers: BTreeSet::new(),
            ready: Vec::new(),
            last_claim: ClaimId::random(),
            last_ticket: Ticket::default(),
            doubts: 0,
            releasing: 0,
            asking: 0,
            last_answered: 0,
            phase: Phase::Open,
            alarm: now,
        }
    }

    /// Whether the driver has something to do before its alarm.
    pub(super) fn needs_driver(&self) -> bool {
        self.outbox.has_work()
            || !self.ready.is_empty()
            || !matches!(self.phase, Phase::Open)
            || self.next_due() < self.alarm
    }

    /// Whether more calls are likely to come at any moment: others are under way, or the last
    /// batch answered several callers.
    pub(super) fn is_crowded(&self) -> bool {
        self.asking + self.releasing > 0 || self.last_answered > 1
    }

    fn next_due(&self) -> Moment {
        let watchdog = self.watchdog.next_due(&self.timing);
        let timer = self.timers.first().map_or(watchdog, |(due, _)| *due);
        match self.phase {
            Phase::Flushing { until } => watchdog.min(timer).min(until),
            _ => watchdog.min(timer),
        }
    }

    /// What to send now, and when to look again. `None` once the client has finished closing.
    pub(super) fn calls(&mut self) -> Option<(Vec<Call>, Moment)> {
        let now = Moment::now();
        while self.timers.first().is_some_and(|(due, _)| *due <= now) {
            match self.timers.pop_first() {
                Some((_, Timer::Resume(claim))) => self.resume(claim),
                Some((_, Timer::Unpark(name))) => self.outbox.unpark(&name, now),
                Some((_, Timer::Lease(claim))) => self.lose(claim, Ending::LeaseOver),
                Some((_, Timer::Downgrade(claim))) => self.downgrade(claim, None),
                None => {}
            }
        }
        self.renew_if_due(now);
        if self.has_finished(now) {
            return None;
        }
        let mut calls = std::mem::take(&mut self.ready);
        while self.releasing < IN_FLIGHT {
            let releases = self.outbox.pop_releases(BATCH);
            if releases.is_empty() {
                break;
            }
            self.releasing += releases.len();
            calls.push(Call::Release(releases));
        }
        while self.asking < IN_FLIGHT
            && let Some(batch) = self.next_batch(now)
        {
            self.asking += batch.claims;
            calls.push(Call::Acquire(batch));
        }
        self.alarm = self.next_due();
        Some((calls, self.alarm))
    }

    fn next_batch(&mut self, now: Moment) -> Option<Batch> {
        let mut batch = Batch {
            ids: Vec::new(),
            requests: Vec::new(),
            sent: now,
            horizon: self.outbox.horizon(),
            claims: 0,
        };
        while batch.claims < BATCH
            && let Some((id, request)) = self.outbox.pop_ask()
        {
            if matches!(&request, Request::Try(claims) if self.outbox.is_refuted(id, claims)) {
                self.try_answered(id, request.claims(), Ok(Answer::Busy), now);
                self.outbox.finish(id, &request);
            } else {
                batch.claims += request.claims().len();
                batch.ids.push(id);
                batch.requests.push(request);
            }
        }
        (batch.claims > 0).then_some(batch)
    }

    /// Takes the store's answers to a batch, one for each request.
    pub(super) fn acquired(&mut self, batch: Batch, answers: Vec<Result<Answer>>) {
        self.asking -= batch.claims;
        self.last_answered = batch.ids.len();
        for ((id, request), answer) in batch.ids.into_iter().zip(batch.requests).zip(answers) {
            let answer = answer.and_then(|answer| check_shape(&request, answer));
            let wanted = match &request {
                Request::Try(_) => self.tries.contains_key(&id),
                Request::Queue(claim) => self.claims.contains_key(&claim.id),
            };
            let may_be_stored = !matches!(answer, Ok(Answer::Busy));
            if may_be_stored && (!wanted || answer.is_err()) {
                for claim in request.claims() {
                    self.release(claim.clone(), None, None);
                }
            } else if let ([claim], Ok(answer)) = (request.claims(), &answer) {
                self.outbox
                    .note_answer(claim, answer, batch.horizon, batch.sent);
            }
            self.answered(id, &request, answer, batch.sent);
            self.outbox.finish(id, &request);
        }
    }

    /// Passes an answer to whoever still wants it. After an error, nothing is left to release.
    pub(super) fn answered(
        &mut self,
        id: AskId,
        request: &Request,
        answer: Result<Answer>,
        sent: Moment,
    ) {
        match request {
            Request::Try(claims) => self.try_answered(id, claims, answer, sent),
            Request::Queue(claim) => self.queue_answered(claim.id, answer, sent),
        }
    }

    /// While a shared lock has requests outstanding: when the last answered one was sent.
    ///
    /// They go to the store one at a time, and unlike a mutex's, one's answer does not stand for the
    /// others. So the last of a crowd can go unsent for long, although the store is well.
    pub(crate) fn progress(&self, name: &Name) -> Option<Moment> {
        let is_shared = name.kind().is_shared();
        is_shared.then(|| self.outbox.last_answered(name)).flatten()
    }

    /// Forgets a name that nobody here holds or wants.
    pub(super) fn tidy(&mut self, name: &Name) {
        if self.lanes.get(name).is_some_and(|lane| lane.is_empty()) {
            self.lanes.remove(name);
        }
    }
}

/// A store may be anyone's code, so an answer that does not fit its request becomes an error.
fn check_shape(request: &Request, answer: Answer) -> Result<Answer> {
    match (request, &answer) {
        (_, Answer::Granted(numbers, _)) if numbers.len() == request.claims().len() => Ok(answer),
        (Request::Try(_), Answer::Busy) | (Request::Queue(_), Answer::Queued(_)) => Ok(answer),
        _ => Err(Error::new(
            ErrorKind::Unsupported,
            format!("the store's answer {answer:?} does not fit the request"),
        )),
    }
}

#[cfg(test)]
impl State {
    /// Whether anything at all is remembered about any name.
    pub(crate) fn is_blank(&self) -> bool {
        self.lanes.is_empty()
            && self.claims.is_empty()
            && self.tries.is_empty()
            && self.timers.is_empty()
            && self.outbox.is_idle()
    }
}
