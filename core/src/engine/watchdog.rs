//! When claims are renewed, and what follows from the answer.

use std::time::Duration;

use foldhash::HashMap;

use super::claim_record::{ClaimRecord, Stage};
use super::name_state::NameState;
use super::pending::{Order, RequestSpec};
use super::state::{Call, State};
use crate::clock::Moment;
use crate::error::{Error, ErrorKind, Result};
use crate::hold::Ending;
use crate::name::Name;
use crate::store::{Claim, ClaimId, Renewed};

/// The schedule of renewals. All of a client's claims are renewed together, in rounds.
pub(super) struct Watchdog {
    due: Moment,
    /// When the latest round was sent, while it is unanswered.
    unanswered: Option<Moment>,
    /// How long that round may take.
    timeout: Duration,
    /// How many claims the client could keep, by the pace of each of the last two rounds. The
    /// greater counts, since one slow round may have met a stall.
    renewable_claims: [usize; 2],
    /// Rounds in a row that failed, or left a granted claim short of life.
    failures: u32,
    /// Granted claims that wait for more life.
    confirming: Vec<ClaimId>,
}

pub(super) struct Round {
    pub(super) claims: Vec<Claim>,
    pub(super) sent: Moment,
    /// The round before it has not been answered in time.
    pub(super) follows_stall: bool,
}

impl Watchdog {
    pub(super) fn new(due: Moment) -> Self {
        Self {
            due,
            unanswered: None,
            timeout: Duration::ZERO,
            renewable_claims: [usize::MAX; 2],
            failures: 0,
            confirming: Vec::new(),
        }
    }

    pub(super) fn next_due(&self) -> Moment {
        self.unanswered.map_or(self.due, |sent| sent + self.timeout)
    }

    pub(super) fn renew_by(&mut self, moment: Moment) {
        self.due = self.due.min(moment);
    }

    pub(super) fn confirm_soon(&mut self, claim: ClaimId, now: Moment) {
        self.confirming.push(claim);
        self.check_by(now);
    }

    /// Asks for an early round.
    pub(super) fn check_by(&mut self, moment: Moment) {
        // While rounds fall short, their back-off sets the pace.
        if self.failures == 0 {
            self.renew_by(moment);
        }
    }
}

impl State {
    /// Refuses a request that needs a new claim, if that would put those at risk that the client has.
    pub(super) fn check_renewable(&self, spec: &RequestSpec) -> Result<()> {
        let claims = self.claims.len();
        let [latest, before] = self.watchdog.renewable_claims;
        let has_claim = |name: &Name| {
            self.names.get(name).is_some_and(|local| {
                spec.order == Order::Grouped || local.hold_of(spec.caller.owner).is_some()
            })
        };
        if claims < latest.max(before) || spec.names.iter().all(has_claim) {
            return Ok(());
        }
        let cause = format!(
            "this client holds or awaits {claims} locks, and the store could not renew more in time; \
             release some, or use a longer ttl"
        );
        Err(Error::new(ErrorKind::LimitExceeded, cause))
    }

    /// Brings the next round forward, because a claim may be gone.
    pub(crate) fn renew_now(&mut self) {
        self.loss_epoch += 1;
        self.watchdog.renew_by(Moment::now());
    }

    pub(super) fn renew_if_due(&mut self, now: Moment) {
        if now < self.watchdog.next_due() {
            return;
        }
        let stall = self.watchdog.unanswered.replace(now).map(|since| {
            let error = Error::no_answer(self.watchdog.timeout);
            self.telemetry.renewal_failed(&error);
            (since, error)
        });
        self.watchdog.due = now + self.timing.renewal_period();
        let mut claims = Vec::with_capacity(self.claims.len());
        let mut over = Vec::new();
        for (&id, record) in &self.claims {
            match &record.stage {
                Stage::Unsent | Stage::Acquiring(_) => continue,
                Stage::Holding(_, hold) if hold.left().is_err() => over.push(id),
                _ => claims.push(record.claim(id)),
            }
            if let Some((since, error)) = &stall {
                note_failed_renewal(&mut self.names, record, *since, error);
            }
        }
        for claim in over {
            self.lose(claim, Ending::NotRenewed);
        }
        self.watchdog.timeout = self.timing.round_timeout(claims.len());
        self.ready.push(Call::Renew(Round {
            claims,
            sent: now,
            follows_stall: stall.is_some(),
        }));
    }

    /// Takes the store's answers to a round. A late round counts too, from when it was sent.
    pub(super) fn renewed(&mut self, round: Round, results: Vec<Result<Renewed>>) {
        let is_latest = self.watchdog.unanswered == Some(round.sent);
        if results.iter().all(Result::is_ok) {
            let (claims, took) = (round.claims.len(), round.sent.elapsed());
            let [before, _] = self.watchdog.renewable_claims;
            self.watchdog.renewable_claims = [self.timing.renewable_claims(claims, took), before];
        }
        let mut failure = None;
        let mut soonest = None;
        for (claim, result) in round.claims.iter().zip(results) {
            match result {
                Ok(Renewed::Alive(life)) => {
                    let deadline = self.prolong(claim, self.timing.deadline(life, round.sent));
                    soonest = soonest.into_iter().chain(deadline).min();
                }
                Ok(Renewed::Gone) => match self.claims.get(&claim.id).map(|r| &r.stage) {
                    Some(Stage::Holding(..)) => self.lose(claim.id, Ending::Removed),
                    _ => self.requeue(claim.id),
                },
                Err(error) if is_latest => {
                    self.renewal_failed(claim, &error, round.sent);
                    failure = Some(error);
                }
                Err(_) => {}
            }
        }
        if is_latest {
            self.watchdog.unanswered = None;
            self.schedule(failure, soonest);
        }
        for claim in std::mem::take(&mut self.watchdog.confirming) {
            self.confirm(claim);
        }
    }

    /// Sets the next round early if this one failed, or left a granted claim short of life.
    fn schedule(&mut self, failure: Option<Error>, soonest: Option<Moment>) {
        let now = Moment::now();
        let spare = soonest.map(|end| end.since(now).saturating_sub(self.timing.min_life()));
        if let Some(error) = &failure
            && self.watchdog.failures == 0
        {
            self.telemetry.renewal_failed(error);
        }
        if failure.is_some() || spare.is_some_and(|spare| spare.is_zero()) {
            self.watchdog.failures = self.watchdog.failures.saturating_add(1);
            let pause = self.timing.pause(self.watchdog.failures);
            self.watchdog.renew_by(now + pause);
        } else {
            self.watchdog.failures = 0;
            if let Some(spare) = spare {
                self.watchdog.renew_by(now + spare);
            }
        }
    }

    /// Moves a claim's deadline on, and returns it if the claim has been granted.
    fn prolong(&mut self, claim: &Claim, deadline: Moment) -> Option<Moment> {
        let record = self.claims.get_mut(&claim.id)?;
        record.deadline = record.deadline.max(deadline);
        if let Some(local) = self.names.get_mut(&claim.name) {
            local.outage = None;
        }
        match &record.stage {
            Stage::Confirming(_) => Some(record.deadline),
            Stage::Holding(_, hold) => match hold.prolong(deadline) {
                Ok(()) => Some(record.deadline),
                Err(ending) => {
                    self.lose(claim.id, ending);
                    None
                }
            },
            _ => None,
        }
    }

    fn renewal_failed(&mut self, claim: &Claim, error: &Error, sent: Moment) {
        let Some(record) = self.claims.get(&claim.id) else {
            return;
        };
        // A holder stays safe until its deadline, whatever the error.
        if !error.is_outage() && !matches!(record.stage, Stage::Holding(..)) {
            self.fail_claim(claim.id, error);
        } else {
            note_failed_renewal(&mut self.names, record, sent, error);
        }
    }
}

fn note_failed_renewal(
    names: &mut HashMap<Name, Box<NameState>>,
    record: &ClaimRecord,
    sent: Moment,
    error: &Error,
) {
    if let Stage::Holding(_, hold) = &record.stage {
        hold.note_renewal_error(error);
    }
    if let Some(local) = names.get_mut(&record.name) {
        local.note_outage(sent, error);
    }
}
