//! The rules that a history is judged by, and what the judging found.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use super::event::{FaultKind, GuardId, Nanos};

/// What [`check`](super::check) found.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Verdict {
    /// In order of time. The history passes if there is none.
    pub violations: Vec<Violation>,
    /// What came of each kind of fault that struck.
    pub outcomes: BTreeMap<FaultKind, Outcome>,
    /// Guards that were valid when they were returned.
    pub acquisitions: usize,
    /// Those for which another guard of the same name was valid at some time between the
    /// [request](super::Event::Asked) and the grant.
    pub contended: usize,
    /// Writes that the resource acknowledged.
    pub acknowledged: usize,
    /// Writes that it rejected for their token, under a fault or not.
    pub rejected: usize,
    /// Requests, writes and releases whose outcome the worker never learned.
    pub unknown: usize,
}

/// What came of one kind of fault.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Outcome {
    /// How many struck.
    pub struck: usize,
    /// How many holds of a name were still valid when a later one began, as the store declares.
    pub overlaps: usize,
    /// Rejected writes of guards whose worker was last hit by such a fault, while they lived.
    pub rejected: usize,
    /// Each time to recover, shortest first.
    ///
    /// It runs from the healing until every worker that the fault hit, and every lock that it was
    /// aimed at, has had a write acknowledged under a guard granted after the healing, or for a
    /// semaphore just such a guard. For a lock whose guard stayed valid past the healing, it runs
    /// from the end of that guard.
    pub recoveries: Vec<Duration>,
}

/// One breach of a rule.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Violation {
    /// The rule.
    pub rule: Rule,
    /// Where in the history to look.
    pub at: Nanos,
    /// The guards concerned.
    pub guards: Vec<GuardId>,
    /// What happened, in words.
    pub detail: String,
}

/// What must hold of a history.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Rule {
    /// No two guards of one name are valid at once, unless both read or both have permits. A writer
    /// that downgrades keeps readers out until then, and writers to its end.
    ///
    /// A fault that the store declares excuses an overlap only if it hit the earlier guard's worker
    /// while that guard was valid, the later guard came after it, and the earlier one ended within
    /// `ttl` of it. A guard returned within `ttl`/8 of the fault counts as valid at the fault,
    /// because its grant may have been on the way.
    Exclusion,
    /// A semaphore's valid guards never have more permits than its capacity. Those of a guard that
    /// a fault excuses, as under [`Exclusion`](Self::Exclusion), do not count.
    Capacity,
    /// Each holder of a name has a greater token than those before it that it could not have held
    /// together with. No token repeats, and re-entry and a resume keep it.
    TokensRise,
    /// Each leader that a stream reports has a greater term than the one before, and the value
    /// that it campaigned with.
    ///
    /// A declared fault on the servers excuses one step back, if the step spans the fault or began
    /// within `ttl` of it: a server that has forgotten a change shows an earlier leader again.
    ObservedTermsRise,
    /// Every acknowledged item is in its set at the end. No fault excuses a loss.
    NoLostWrite,
    /// A set has no item that was rejected or never written.
    NoPhantomWrite,
    /// Every lock is free at the end.
    NothingStaysLocked,
    /// Every fault heals, and then every worker and every name has a write acknowledged again, or
    /// for a semaphore a valid guard. Where there are elections, every worker observes a leader.
    WorkResumes,
    /// There are enough valid guards, half as many acknowledged writes, and some mutexes in each
    /// style. There are [enough](super::Expectations::of_each_kind) writers, downgrades, readers
    /// and holders of permits that came in beside another, leaders, and reports of a leader.
    EnoughTraffic,
    /// Enough faults struck.
    EnoughFaults,
    /// Each guard and fault begins once, before all else that is said of it.
    WellFormed,
    /// No guard from `once` has a slot at or below one that a holder with a lesser token recorded.
    ///
    /// A fault on the servers that can lose marks excuses it, if it began before the later guard,
    /// and the slot was recorded at most `ttl` after it.
    SlotsRunOnce,
    /// At most one resume of a ticket succeeds, and it has the detached guard's name and token.
    ///
    /// A declared fault on the servers excuses a second one, as under
    /// [`ObservedTermsRise`](Self::ObservedTermsRise).
    OneResumeWins,
}

impl Verdict {
    /// Whether any violation is of this rule.
    pub fn breaks(&self, rule: Rule) -> bool {
        self.violations.iter().any(|found| found.rule == rule)
    }

    pub(super) fn report(&mut self, rule: Rule, at: Nanos, guards: &[GuardId], detail: String) {
        self.violations.push(Violation {
            rule,
            at,
            guards: guards.to_vec(),
            detail,
        });
    }

    pub(super) fn outcome(&mut self, kind: FaultKind) -> &mut Outcome {
        self.outcomes.entry(kind).or_default()
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.rule, self.detail)
    }
}
