//! A history, gathered by guard, fault and write.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fencelock_core::{Fault, Token};

use super::event::{Entry, Event, FaultKind, GuardId, Nanos, Release, Style, nanos};
use super::expectations::Expectations;
use super::verdict::{Rule, Verdict};

#[derive(Default)]
pub(super) struct Digest<'a> {
    pub(super) guards: BTreeMap<GuardId, Guard<'a>>,
    pub(super) fault_records: BTreeMap<usize, FaultRecord<'a>>,
    pub(super) writes: BTreeMap<(&'a str, GuardId), Write>,
    pub(super) observations: Vec<Observation<'a>>,
    pub(super) contents: BTreeMap<&'a str, BTreeSet<GuardId>>,
    pub(super) free: BTreeMap<&'a str, bool>,
    pub(super) end: Nanos,
}

pub(super) struct Guard<'a> {
    pub(super) worker: usize,
    pub(super) style: Style,
    pub(super) tokens: &'a [(String, Token)],
    pub(super) reentries: Vec<Token>,
    /// The same as `granted`, if the history does not say.
    pub(super) asked: Nanos,
    pub(super) granted: Nanos,
    pub(super) downgraded: Option<Nanos>,
    pub(super) slot_done: Option<Nanos>,
    /// `None` if it was never seen to be held.
    pub(super) valid_until: Option<Nanos>,
}

/// The time for which one guard provably held one name.
pub(super) struct Span {
    pub(super) token: Token,
    pub(super) guard: GuardId,
    pub(super) worker: usize,
    pub(super) style: Style,
    pub(super) from: Nanos,
    pub(super) downgraded: Option<Nanos>,
    pub(super) until: Nanos,
}

pub(super) struct Observation<'a> {
    pub(super) at: Nanos,
    pub(super) worker: usize,
    pub(super) stream: u64,
    pub(super) name: &'a str,
    pub(super) term: Token,
    pub(super) value: &'a str,
}

pub(super) struct FaultRecord<'a> {
    pub(super) kind: FaultKind,
    pub(super) worker: Option<usize>,
    /// It took effect between `since` and `by`.
    pub(super) since: Nanos,
    pub(super) by: Nanos,
    pub(super) healed: Option<Nanos>,
    pub(super) aimed_at: &'a [GuardId],
}

impl FaultRecord<'_> {
    pub(super) fn hit(&self, worker: usize) -> bool {
        self.worker.is_none_or(|victim| victim == worker)
    }

    pub(super) fn is_among(&self, declared: &[Fault]) -> bool {
        let fault = self.kind.declared_as();
        fault.is_some_and(|fault| declared.contains(&fault))
    }
}

/// The last that is known of a write.
pub(super) struct Write {
    pub(super) at: Nanos,
    pub(super) accepted: Option<bool>,
}

impl<'a> Digest<'a> {
    pub(super) fn of(history: &'a [Entry], verdict: &mut Verdict) -> Self {
        let mut entries: Vec<_> = history.iter().collect();
        entries.sort_by_key(|entry| entry.at);
        let mut digest = Self::default();
        for entry in entries {
            digest.end = entry.at;
            if digest.add(entry, verdict).is_none() {
                let detail = format!("{:?} is out of place", entry.event);
                verdict.report(Rule::WellFormed, entry.at, &[], detail);
            }
        }
        digest
    }

    /// The spans of each name, in the order in which they began.
    pub(super) fn spans(&self) -> BTreeMap<&'a str, Vec<Span>> {
        let mut spans = BTreeMap::<_, Vec<_>>::new();
        for (&id, guard) in &self.guards {
            let Some(until) = guard.valid_until else {
                continue;
            };
            for (name, token) in guard.tokens {
                spans.entry(name.as_str()).or_default().push(Span {
                    token: *token,
                    guard: id,
                    worker: guard.worker,
                    style: guard.style,
                    from: guard.granted,
                    downgraded: guard.downgraded,
                    until,
                });
            }
        }
        for spans in spans.values_mut() {
            spans.sort_by_key(|span| span.from);
        }
        spans
    }

    /// The last fault by which the store may have given `old`'s place to a guard that came at
    /// `intruded`. [`Rule::Exclusion`] has this in words.
    pub(super) fn excuse(
        &self,
        old: &Span,
        intruded: Nanos,
        expectations: &Expectations,
    ) -> Option<&FaultRecord<'a>> {
        let ttl = nanos(expectations.ttl);
        self.fault_records.values().rfind(|record| {
            record.is_among(&expectations.token_only_under)
                && record.hit(old.worker)
                && old.from <= record.by.saturating_add(ttl / 8)
                && record.since <= intruded
                && old.until <= record.by.saturating_add(ttl)
        })
    }

    /// Whether a declared fault on the servers may have undone by `later` what they did at `earlier`.
    pub(super) fn may_have_forgotten(
        &self,
        earlier: Nanos,
        later: Nanos,
        declared: &[Fault],
        ttl: Duration,
    ) -> bool {
        self.fault_records.values().any(|record| {
            record.is_among(declared)
                && record.worker.is_none()
                && record.since <= later
                && earlier <= record.by.saturating_add(nanos(ttl))
        })
    }

    /// `None` if the entry does not fit those before it.
    fn add(&mut self, entry: &'a Entry, verdict: &mut Verdict) -> Option<()> {
        let at = entry.at;
        match &entry.event {
            Event::Granted {
                guard: id,
                worker,
                style,
                tokens,
                held,
            } => {
                let guard = Guard {
                    worker: *worker,
                    style: *style,
                    tokens,
                    reentries: Vec::new(),
                    asked: at,
                    granted: at,
                    downgraded: None,
                    slot_done: None,
                    valid_until: held.then_some(at),
                };
                self.guards.insert(*id, guard).is_none().then_some(())?;
            }
            Event::Asked { guard, since } => self.guards.get_mut(guard)?.asked = *since,
            Event::SlotDone { guard } => self.guards.get_mut(guard)?.slot_done = Some(at),
            Event::Reentered { guard, token } => self.guards.get_mut(guard)?.reentries.push(*token),
            Event::Downgrading { guard } => {
                let guard = self.guards.get_mut(guard)?;
                let is_first = guard.downgraded.replace(at).is_none();
                (is_first && guard.style == Style::Downgrade).then_some(())?;
            }
            Event::Held { guard } => self.guards.get_mut(guard)?.valid_until = Some(at),
            Event::Writing { guard, name } => self.write(*guard, name, at, None)?,
            Event::Answered {
                guard,
                name,
                accepted,
            } => self.write(*guard, name, at, Some(*accepted))?,
            Event::Released { guard, outcome } => {
                self.guards.get(guard)?;
                verdict.unknown += usize::from(*outcome == Release::Unknown);
            }
            Event::Observed {
                worker,
                stream,
                name,
                term,
                value,
            } => self.observations.push(Observation {
                at,
                worker: *worker,
                stream: *stream,
                name,
                term: *term,
                value,
            }),
            Event::Failed { .. } => verdict.unknown += 1,
            Event::Struck {
                fault,
                kind,
                worker,
                since,
                aimed_at,
            } => {
                let record = FaultRecord {
                    kind: *kind,
                    worker: *worker,
                    since: *since,
                    by: at,
                    healed: None,
                    aimed_at,
                };
                let is_new = self.fault_records.insert(*fault, record).is_none();
                is_new.then_some(())?;
            }
            Event::Healed { fault } => self.fault_records.get_mut(fault)?.healed = Some(at),
            Event::Probed { name, free } => {
                self.free.insert(name, *free);
            }
            Event::Contents { name, items } => {
                self.contents.insert(name, items.iter().copied().collect());
            }
        }
        Some(())
    }

    fn write(
        &mut self,
        guard: GuardId,
        name: &'a str,
        at: Nanos,
        accepted: Option<bool>,
    ) -> Option<()> {
        self.guards.get(&guard)?;
        let before = self.writes.insert((name, guard), Write { at, accepted });
        let was_open = before.is_none_or(|write| write.accepted.is_none());
        was_open.then_some(())
    }
}
