//! Work went on after each fault, and nothing was left locked.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::digest::{Digest, FaultRecord};
use super::event::{Nanos, Style, nanos};
use super::expectations::Expectations;
use super::verdict::{Rule, Verdict};

pub(super) fn check(digest: &Digest<'_>, expectations: &Expectations, verdict: &mut Verdict) {
    let work = Work::of(digest);
    for (number, record) in &digest.fault_records {
        verdict.outcome(record.kind).struck += 1;
        let fault = format!("fault {number} ({})", record.kind);
        let Some(healed) = record.healed else {
            let detail = format!("{fault} never healed");
            verdict.report(Rule::WorkResumes, record.by, &[], detail);
            continue;
        };
        let limit = healed.saturating_add(nanos(expectations.patience));
        let workers = (0..expectations.workers).map(Party::Worker);
        let observers = (0..expectations.workers).filter(|_| expectations.of_each_kind > 0);
        let idle: Vec<_> = workers
            .chain(observers.map(Party::Observer))
            .chain(expectations.names.iter().map(|name| Party::Name(name)))
            .filter(|&party| work.resumed(party, healed).is_none_or(|at| at > limit))
            .collect();
        if !idle.is_empty() {
            let patience = expectations.patience;
            let detail = format!("no work for {idle:?} within {patience:?} of healing {fault}");
            verdict.report(Rule::WorkResumes, healed, &[], detail);
        } else if let Some(time) = recovery(record, healed, digest, &work, expectations.workers) {
            verdict.outcome(record.kind).recoveries.push(time);
        }
    }
    for outcome in verdict.outcomes.values_mut() {
        outcome.recoveries.sort();
    }
    let expected = expectations.names.iter().map(String::as_str);
    let names: BTreeSet<_> = expected.chain(digest.free.keys().copied()).collect();
    for name in names {
        if digest.free.get(name) != Some(&true) {
            let detail = format!("{name:?} was not found free at the end");
            verdict.report(Rule::NothingStaysLocked, digest.end, &[], detail);
        }
    }
}

/// [`Outcome::recoveries`](super::Outcome::recoveries) has this in words.
fn recovery(
    record: &FaultRecord<'_>,
    healed: Nanos,
    digest: &Digest<'_>,
    work: &Work<'_>,
    workers: usize,
) -> Option<Duration> {
    let mut longest = 0;
    for worker in (0..workers).filter(|&worker| record.hit(worker)) {
        longest = longest.max(work.resumed(Party::Worker(worker), healed)? - healed);
    }
    for id in record.aimed_at {
        let guard = digest.guards.get(id)?;
        let start = healed.max(guard.valid_until.unwrap_or(0));
        for (name, _) in guard.tokens {
            let resumed = work.resumed(Party::Name(name), healed)?;
            longest = longest.max(resumed.saturating_sub(start));
        }
    }
    Some(Duration::from_nanos(longest))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Party<'a> {
    Worker(usize),
    Observer(usize),
    Name(&'a str),
}

/// Each party's acknowledged writes in order of time: when, and when the guard was granted. For
/// a semaphore, a valid guard stands for a write, and for an observer, a leader that it reported.
struct Work<'a>(BTreeMap<Party<'a>, Vec<(Nanos, Nanos)>>);

impl<'a> Work<'a> {
    fn of(digest: &Digest<'a>) -> Self {
        let mut work = BTreeMap::<_, Vec<_>>::new();
        for (&(name, id), write) in &digest.writes {
            if let (Some(true), Some(guard)) = (write.accepted, digest.guards.get(&id)) {
                // A command is a client of its own, and says nothing of its worker's.
                let worker = (guard.style != Style::Command).then_some(Party::Worker(guard.worker));
                for party in worker.into_iter().chain([Party::Name(name)]) {
                    let writes = work.entry(party).or_default();
                    writes.push((write.at, guard.granted));
                }
            }
        }
        for guard in digest.guards.values() {
            if let (Style::Permits { .. }, Some(_)) = (guard.style, guard.valid_until) {
                for (name, _) in guard.tokens {
                    let grants = work.entry(Party::Name(name)).or_default();
                    grants.push((guard.granted, guard.granted));
                }
            }
        }
        for seen in &digest.observations {
            let reports = work.entry(Party::Observer(seen.worker)).or_default();
            reports.push((seen.at, seen.at));
        }
        work.values_mut().for_each(|writes| writes.sort_unstable());
        Self(work)
    }

    /// The first acknowledged write under a guard that was granted after `healed`.
    fn resumed(&self, party: Party<'a>, healed: Nanos) -> Option<Nanos> {
        let writes = self.0.get(&party)?;
        let later = &writes[writes.partition_point(|&(at, _)| at < healed)..];
        let first = later.iter().find(|&&(_, granted)| granted >= healed);
        first.map(|&(at, _)| at)
    }
}
