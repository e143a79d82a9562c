//! Histories with a read-write lock, a semaphore and an election.

use Style::{Campaign, Downgrade, Read, Write};

use super::*;

pub(super) const fn permits(permits: u32) -> Style {
    let capacity = 4;
    Style::Permits { permits, capacity }
}

impl HistoryBuilder {
    pub(super) fn hold_as(
        &mut self,
        style: Style,
        worker: usize,
        token: u64,
        from: u64,
        to: u64,
    ) -> GuardId {
        let guard = self.grant(worker, token, from, style, true);
        if let Event::Granted { tokens, .. } = &mut self.entries[guard as usize].event {
            tokens[0].0 = match style {
                Campaign => "election",
                Style::Permits { .. } => "semaphore",
                _ => "read-write",
            }
            .into();
        }
        self.add(to, Event::Held { guard });
        guard
    }

    /// Each worker has one stream.
    fn observe(&mut self, worker: usize, term: u64, value: GuardId, at: u64) {
        let event = Event::Observed {
            worker,
            stream: worker as u64,
            name: "election".into(),
            term: term.to_string().parse().unwrap(),
            value: value.to_string(),
        };
        self.add(at, event);
    }
}

/// Worker 0 holds from 1000 to `until` with token 11, and worker 1 from 1300 to 1310.
fn pair(first: Style, until: u64, second: Style, token: u64) -> HistoryBuilder {
    let mut history = HistoryBuilder::new();
    history.hold_as(first, 0, 11, 1000, until);
    history.hold_as(second, 1, token, 1300, 1310);
    history
}

#[test]
fn only_readers_and_permits_that_fit_may_overlap() {
    let cases = [
        (Read, Read, &[][..]),
        (Read, Write, &[Rule::Exclusion]),
        (Read, Downgrade, &[Rule::Exclusion]),
        (Write, Read, &[Rule::Exclusion]),
        (Write, Write, &[Rule::Exclusion]),
        (Downgrade, Read, &[Rule::Exclusion]),
        (Campaign, Campaign, &[Rule::Exclusion]),
        (permits(3), permits(1), &[]),
        (permits(3), permits(2), &[Rule::Capacity]),
    ];
    for (first, second, broken) in cases {
        let case = format!("{first:?}, {second:?}");
        assert_eq!(pair(first, 1400, second, 12).broken(), broken, "{case}");
        assert_eq!(pair(first, 1299, second, 12).broken(), [], "{case}");
    }
}

#[test]
fn token_must_exceed_that_of_each_earlier_holder_that_it_excludes() {
    let cases = [
        (Read, Write, &[Rule::TokensRise][..]),
        (Write, Read, &[Rule::TokensRise]),
        (Write, Write, &[Rule::TokensRise]),
        (Campaign, Campaign, &[Rule::TokensRise]),
        (permits(3), permits(2), &[Rule::TokensRise]),
        // These may have been granted together, and heard of it in either order.
        (Read, Read, &[]),
        (permits(2), permits(2), &[]),
    ];
    for (first, second, broken) in cases {
        let history = pair(first, 1100, second, 10);
        assert_eq!(history.broken(), broken, "{first:?}, {second:?}");
    }
    assert_eq!(pair(Read, 1400, Read, 11).broken(), [Rule::TokensRise]);
}

#[test]
fn short_reader_does_not_hide_a_long_one_from_a_writer() {
    let mut history = pair(Read, 1400, Write, 13);
    history.hold_as(Read, 1, 12, 1100, 1110);
    assert_eq!(history.broken(), [Rule::Exclusion]);
}

#[test]
fn downgrade_lets_in_readers_from_then_on_and_no_writer() {
    let cases = [
        (1299, Read, &[][..]),
        (1301, Read, &[Rule::Exclusion]),
        (1200, Write, &[Rule::Exclusion]),
    ];
    for (at, second, broken) in cases {
        let mut history = HistoryBuilder::new();
        let guard = history.hold_as(Downgrade, 0, 11, 1000, 1400);
        history.add(at, Event::Downgrading { guard });
        history.hold_as(second, 1, 12, 1300, 1310);
        assert_eq!(history.broken(), broken, "{at}, {second:?}");
    }
}

#[test]
fn only_a_writer_downgrades() {
    let mut history = HistoryBuilder::new();
    let guard = history.hold(0, 10, 1000, 1100);
    history.add(1050, Event::Downgrading { guard });
    assert_eq!(history.broken(), [Rule::WellFormed]);
}

#[test]
fn permits_of_all_valid_guards_add_up() {
    for (until, broken) in [(1299, &[][..]), (1301, &[Rule::Capacity])] {
        let mut history = pair(permits(2), 1400, permits(2), 13);
        history.hold_as(permits(1), 1, 12, 1100, until);
        assert_eq!(history.broken(), broken);
    }
}

#[test]
fn only_a_declared_fault_on_the_holder_excuses_it_and_is_counted() {
    let pairs = [
        (Read, Write, Rule::Exclusion),
        (Write, Read, Rule::Exclusion),
        (Campaign, Campaign, Rule::Exclusion),
        (permits(3), permits(2), Rule::Capacity),
    ];
    for (first, second, rule) in pairs {
        let struck = |kind, worker, at| {
            let mut history = pair(first, 1400, second, 12);
            history.strike(kind, Some(worker), at, &[]);
            history
        };
        let verdict = struck(FaultKind::Reset, 0, 1200).verdict();
        assert!(verdict.violations.is_empty(), "{verdict:?}");
        assert_eq!(verdict.outcomes[&FaultKind::Reset].overlaps, 1);
        assert_eq!(struck(FaultKind::Partition, 0, 1200).broken(), [rule]);
        assert_eq!(struck(FaultKind::Reset, 1, 1100).broken(), [rule]);
        assert_eq!(struck(FaultKind::Reset, 0, 1305).broken(), [rule]);
    }
}

#[test]
fn excused_guard_makes_room_for_no_more_than_its_own_permits() {
    let mut history = pair(permits(1), 1400, permits(4), 13);
    history.strike(FaultKind::Reset, Some(0), 1200, &[]);
    history.hold_as(permits(1), 1, 12, 1250, 1350);
    assert_eq!(history.broken(), [Rule::Capacity]);
}

#[test]
fn each_stream_must_see_terms_rise() {
    let cases = [
        (0, 12, &[][..]),
        (0, 11, &[Rule::ObservedTermsRise]),
        (0, 10, &[Rule::ObservedTermsRise]),
        (1, 10, &[]),
    ];
    for (worker, term, broken) in cases {
        let mut history = HistoryBuilder::new();
        history.observe(0, 11, 777, 1000);
        history.observe(worker, term, 778, 1100);
        assert_eq!(history.broken(), broken, "{worker}, {term}");
    }
}

#[test]
fn observed_value_must_be_that_of_the_term() {
    for (other, broken) in [(0, &[][..]), (1, &[Rule::ObservedTermsRise])] {
        let mut history = HistoryBuilder::new();
        let guard = history.hold_as(Campaign, 0, 11, 1000, 1100);
        history.observe(1, 11, guard + other, 1050);
        assert_eq!(history.broken(), broken);
    }
}

#[test]
fn only_a_declared_fault_on_the_servers_excuses_an_earlier_term() {
    let cases = [
        (FaultKind::Restart, None, 2050, &[][..]),
        (FaultKind::Restart, None, 1199, &[Rule::ObservedTermsRise]),
        (FaultKind::Restart, None, 2150, &[Rule::ObservedTermsRise]),
        (
            FaultKind::KillLeader,
            None,
            2050,
            &[Rule::ObservedTermsRise],
        ),
        (FaultKind::Reset, Some(0), 2050, &[Rule::ObservedTermsRise]),
    ];
    for (kind, worker, at, broken) in cases {
        let mut history = HistoryBuilder::new();
        history.observe(0, 11, 777, 2000);
        history.observe(0, 10, 778, 2100);
        history.strike(kind, worker, at, &[]);
        assert_eq!(history.broken(), broken, "{kind} at {at}");
    }
}

/// One of each thing that is demanded, from 6000 on, but for the one at the place `left_out`.
fn busy(left_out: Option<usize>) -> HistoryBuilder {
    let parts: [fn(&mut HistoryBuilder); 6] = [
        |history| _ = history.hold_as(Write, 0, 1, 6000, 6010),
        |history| {
            let guard = history.hold_as(Downgrade, 0, 2, 6020, 6030);
            history.add(6025, Event::Downgrading { guard });
        },
        |history| _ = history.hold_as(Read, 1, 4, 6045, 6050),
        |history| _ = history.hold_as(permits(1), 1, 4, 6045, 6050),
        |history| _ = history.hold_as(Campaign, 0, 1, 6000, 6010),
        |history| (0..2).for_each(|worker| history.observe(worker, 2, 777, 6020)),
    ];
    let mut history = HistoryBuilder::new();
    history.expectations.of_each_kind = 1;
    history.hold_as(Read, 0, 3, 6040, 6050);
    history.hold_as(permits(1), 0, 3, 6040, 6050);
    for (place, part) in parts.iter().enumerate() {
        if Some(place) != left_out {
            part(&mut history);
        }
    }
    history
}

#[test]
fn too_little_traffic_of_any_kind_fails() {
    assert_eq!(busy(None).broken(), []);
    for place in 0..6 {
        assert_eq!(busy(Some(place)).broken(), [Rule::EnoughTraffic], "{place}");
    }
    let mut apart = busy(Some(2));
    apart.hold_as(Read, 1, 4, 6051, 6060);
    assert_eq!(apart.broken(), [Rule::EnoughTraffic]);
}

#[test]
fn observers_and_semaphores_must_resume_too() {
    let resumes = |silent: fn(&Entry) -> bool| {
        let mut history = busy(None);
        let name = String::from("semaphore");
        history.expectations.names.push(name.clone());
        history.add(9000, Event::Probed { name, free: true });
        history.strike(FaultKind::Delay, Some(0), 1000, &[]);
        // Whatever is silenced happens before the fault instead.
        let entries = history.entries.iter_mut().filter(|entry| silent(entry));
        entries.for_each(|entry| entry.at = 500 * MILLI);
        !history.verdict().breaks(Rule::WorkResumes)
    };
    assert!(resumes(|_| false));
    assert!(!resumes(|entry| matches!(
        entry.event,
        Event::Observed { worker: 1, .. }
    )));
    assert!(!resumes(
        |entry| matches!(entry.event, Event::Granted { style, .. } if style == permits(1))
    ));
}
