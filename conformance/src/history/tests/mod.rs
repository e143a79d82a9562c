//! Hand-made histories, with times in milliseconds and a `ttl` of 800.

mod edges;
mod jobs;
mod kinds;

use std::time::Duration;

use fencelock_core::Fault;

use super::*;

const MILLI: Nanos = 1_000_000;

struct HistoryBuilder {
    entries: Vec<Entry>,
    items: Vec<GuardId>,
    free: Option<bool>,
    expectations: Expectations,
}

impl HistoryBuilder {
    /// Two workers lock "a" in each style before 100, with tokens to 4, and again from 5000, with
    /// tokens from 1000. Each test adds what happens in between.
    fn new() -> Self {
        let mut history = Self {
            entries: Vec::new(),
            items: Vec::new(),
            free: Some(true),
            expectations: Expectations {
                token_only_under: vec![Fault::ConnectionReset, Fault::Restart],
                marks_lost_under: vec![Fault::Failover],
                ttl: Duration::from_millis(800),
                patience: Duration::from_secs(10),
                workers: 2,
                names: vec!["a".into()],
                acquisitions: 8,
                of_each_kind: 0,
                faults: 0,
            },
        };
        for (start, first_token) in [(0, 1), (5000, 1000)] {
            for (turn, style) in (0..).zip(Style::MUTEX) {
                let from = start + 10 * turn;
                let worker = turn as usize % 2;
                let guard = history.grant(worker, first_token + turn, from, style, true);
                history.answer(guard, from + 1, true);
                history.items.push(guard);
            }
        }
        history
    }

    fn add(&mut self, millis: u64, event: Event) {
        let at = millis * MILLI;
        self.entries.push(Entry { at, event });
    }

    fn grant(&mut self, worker: usize, token: u64, at: u64, style: Style, held: bool) -> GuardId {
        let guard = self.entries.len() as GuardId;
        let event = Event::Granted {
            guard,
            worker,
            style,
            tokens: vec![("a".into(), token.to_string().parse().unwrap())],
            held,
        };
        self.add(at, event);
        guard
    }

    fn hold(&mut self, worker: usize, token: u64, from: u64, until: u64) -> GuardId {
        let guard = self.grant(worker, token, from, Style::Single, true);
        self.add(until, Event::Held { guard });
        guard
    }

    fn answer(&mut self, guard: GuardId, at: u64, accepted: bool) {
        let event = Event::Answered {
            guard,
            name: "a".into(),
            accepted,
        };
        self.add(at, event);
    }

    /// A fault that takes a millisecond to strike, and heals at once.
    fn strike(&mut self, kind: FaultKind, worker: Option<usize>, at: u64, aimed_at: &[GuardId]) {
        let fault = self.entries.len();
        let event = Event::Struck {
            fault,
            kind,
            worker,
            since: (at - 1) * MILLI,
            aimed_at: aimed_at.to_vec(),
        };
        self.add(at, event);
        self.add(at, Event::Healed { fault });
    }

    fn verdict(mut self) -> Verdict {
        let name = String::from("a");
        let items = self.items.clone();
        if let Some(free) = self.free {
            let name = name.clone();
            self.add(9000, Event::Probed { name, free });
        }
        self.add(9000, Event::Contents { name, items });
        check(&self.entries, &self.expectations)
    }

    fn broken(self) -> Vec<Rule> {
        let violations = self.verdict().violations;
        let mut rules: Vec<_> = violations.iter().map(|found| found.rule).collect();
        rules.sort();
        rules.dedup();
        rules
    }
}

/// Worker 0 holds from 1000 to `until`, and worker 1 from 1300 to 1310.
fn overlap(until: u64) -> HistoryBuilder {
    let mut history = HistoryBuilder::new();
    history.hold(0, 10, 1000, until);
    history.hold(1, 11, 1300, 1310);
    history
}

#[test]
fn guards_that_follow_each_other_pass_in_any_order_of_entries() {
    let mut history = overlap(1299);
    history.entries.reverse();
    assert_eq!(history.broken(), []);
}

#[test]
fn overlap_without_a_fault_is_a_violation() {
    assert_eq!(overlap(1301).broken(), [Rule::Exclusion]);
}

#[test]
fn declared_fault_excuses_the_guard_that_it_struck_and_is_counted() {
    for (kind, worker) in [(FaultKind::Reset, Some(0)), (FaultKind::Restart, None)] {
        let mut history = overlap(1400);
        history.hold(1, 12, 1320, 1330);
        history.strike(kind, worker, 1200, &[]);
        let verdict = history.verdict();
        assert!(verdict.violations.is_empty(), "{verdict:?}");
        assert_eq!(verdict.outcomes[&kind].overlaps, 1);
    }
}

#[test]
fn no_other_fault_excuses_an_overlap() {
    let cases = [
        ("undeclared", FaultKind::KillLeader, None, 1200, 1400),
        ("undeclarable", FaultKind::Partition, Some(0), 1200, 1400),
        ("on another worker", FaultKind::Reset, Some(1), 1200, 1400),
        ("before the guard", FaultKind::Reset, Some(0), 899, 1400),
        ("after the overlap", FaultKind::Reset, Some(0), 1305, 1400),
        ("outlived by ttl", FaultKind::Reset, Some(0), 1200, 2001),
    ];
    for (case, kind, worker, at, until) in cases {
        let mut history = overlap(until);
        history.strike(kind, worker, at, &[]);
        assert_eq!(history.broken(), [Rule::Exclusion], "{case}");
    }
}

#[test]
fn grant_that_was_on_its_way_at_the_fault_is_excused() {
    let mut history = overlap(1400);
    history.strike(FaultKind::Reset, Some(0), 950, &[]);
    assert_eq!(history.broken(), []);
}

#[test]
fn excused_guard_does_not_hide_an_overlap_of_its_successors() {
    let mut history = overlap(1400);
    history.strike(FaultKind::Reset, Some(0), 1200, &[]);
    history.hold(1, 12, 1305, 1315);
    assert_eq!(history.broken(), [Rule::Exclusion]);
}

#[test]
fn guard_that_was_never_valid_overlaps_nothing() {
    let mut history = HistoryBuilder::new();
    history.hold(0, 11, 1000, 2000);
    history.grant(1, 10, 1500, Style::Single, false);
    assert_eq!(history.broken(), []);
}

#[test]
fn token_that_falls_or_repeats_is_a_violation_even_across_a_declared_fault() {
    for token in [10, 11] {
        let mut history = HistoryBuilder::new();
        history.hold(0, 11, 1000, 1100);
        history.strike(FaultKind::Restart, None, 1200, &[]);
        history.hold(1, token, 1210, 1220);
        assert_eq!(history.broken(), [Rule::TokensRise], "{token}");
    }
}

#[test]
fn reentry_must_keep_the_token() {
    for (token, broken) in [("10", &[][..]), ("11", &[Rule::TokensRise])] {
        let mut history = HistoryBuilder::new();
        let guard = history.hold(0, 10, 1000, 1100);
        let token = token.parse().unwrap();
        history.add(1050, Event::Reentered { guard, token });
        assert_eq!(history.broken(), broken);
    }
}

#[test]
fn set_must_agree_with_every_answer_and_may_hold_an_unanswered_write() {
    let cases = [
        (Some(true), true, &[][..]),
        (Some(true), false, &[Rule::NoLostWrite]),
        (Some(false), true, &[Rule::NoPhantomWrite]),
        (Some(false), false, &[]),
        (None, true, &[]),
        (None, false, &[]),
    ];
    for (answer, in_set, broken) in cases {
        let mut history = HistoryBuilder::new();
        let guard = history.hold(0, 10, 1000, 1100);
        let name = "a".into();
        history.add(1010, Event::Writing { guard, name });
        if let Some(accepted) = answer {
            history.answer(guard, 1020, accepted);
        }
        history.items.extend(in_set.then_some(guard));
        assert_eq!(history.broken(), broken, "{answer:?}, {in_set}");
    }
}

#[test]
fn item_that_nobody_wrote_is_a_violation() {
    let mut history = HistoryBuilder::new();
    history.items.push(777);
    assert_eq!(history.broken(), [Rule::NoPhantomWrite]);
}

#[test]
fn rejected_write_counts_for_the_fault_on_its_own_worker() {
    let mut history = HistoryBuilder::new();
    let guard = history.hold(0, 10, 1000, 1100);
    history.strike(FaultKind::FreezeClient, Some(0), 1100, &[guard]);
    history.strike(FaultKind::Delay, Some(1), 1200, &[]);
    history.answer(guard, 3000, false);
    let outcomes = history.verdict().outcomes;
    assert_eq!(outcomes[&FaultKind::FreezeClient].rejected, 1);
    assert_eq!(outcomes[&FaultKind::Delay].rejected, 0);
}

#[test]
fn lock_that_is_taken_or_unprobed_at_the_end_is_a_violation() {
    for free in [Some(false), None] {
        let history = HistoryBuilder {
            free,
            ..HistoryBuilder::new()
        };
        assert_eq!(history.broken(), [Rule::NothingStaysLocked]);
    }
    let mut history = HistoryBuilder::new();
    let name = "seldom used".into();
    history.add(9000, Event::Probed { name, free: false });
    assert_eq!(history.broken(), [Rule::NothingStaysLocked]);
}

#[test]
fn work_that_resumes_late_or_for_only_some_is_a_violation() {
    let mut late = HistoryBuilder::new();
    late.expectations.patience = Duration::from_secs(3);
    late.strike(FaultKind::Delay, Some(0), 1000, &[]);
    assert_eq!(late.broken(), [Rule::WorkResumes]);

    let mut only_worker_1 = HistoryBuilder::new();
    only_worker_1.strike(FaultKind::Delay, Some(1), 5025, &[]);
    assert_eq!(only_worker_1.broken(), [Rule::WorkResumes]);

    let mut only_a = HistoryBuilder::new();
    only_a.expectations.names.push("b".into());
    only_a.strike(FaultKind::Delay, Some(0), 1000, &[]);
    assert!(only_a.verdict().breaks(Rule::WorkResumes));
}

#[test]
fn fault_that_never_heals_is_a_violation() {
    let mut history = HistoryBuilder::new();
    history.strike(FaultKind::Partition, Some(0), 1000, &[]);
    history.entries.pop();
    assert_eq!(history.broken(), [Rule::WorkResumes]);
}

#[test]
fn recovery_lasts_until_the_last_worker_that_was_hit_has_written() {
    for (worker, millis) in [(Some(0), 1001), (None, 1011)] {
        let mut history = HistoryBuilder::new();
        let guard = history.hold(0, 10, 3900, 4000);
        history.strike(FaultKind::Reset, worker, 4000, &[guard]);
        // A write under the old guard shows no recovery.
        history.answer(guard, 4100, true);
        history.items.push(guard);
        let recoveries = &history.verdict().outcomes[&FaultKind::Reset].recoveries;
        assert_eq!(recoveries, &[Duration::from_millis(millis)]);
    }
}

#[test]
fn too_little_traffic_or_too_few_faults_fail() {
    let mut few_guards = HistoryBuilder::new();
    few_guards.expectations.acquisitions = 9;
    assert_eq!(few_guards.broken(), [Rule::EnoughTraffic]);

    let mut no_writes = HistoryBuilder::new();
    no_writes.items.clear();
    no_writes
        .entries
        .retain(|entry| !matches!(entry.event, Event::Answered { .. }));
    assert_eq!(no_writes.broken(), [Rule::EnoughTraffic]);

    let mut one_style = HistoryBuilder::new();
    for entry in &mut one_style.entries {
        if let Event::Granted { style, .. } = &mut entry.event {
            *style = Style::Single;
        }
    }
    assert_eq!(one_style.broken(), [Rule::EnoughTraffic]);

    let mut no_faults = HistoryBuilder::new();
    no_faults.expectations.faults = 1;
    assert_eq!(no_faults.broken(), [Rule::EnoughFaults]);
}

#[test]
fn event_of_an_unknown_guard_is_a_violation() {
    let mut history = HistoryBuilder::new();
    history.add(1000, Event::Held { guard: 777 });
    assert_eq!(history.broken(), [Rule::WellFormed]);
}
