//! Events at the very same moment, and the figures and words of a verdict.

use Style::{Downgrade, Read};

use super::kinds::permits;
use super::*;

#[test]
fn guard_may_begin_at_the_moment_at_which_another_was_last_held() {
    assert_eq!(overlap(1300).broken(), []);

    let mut history = HistoryBuilder::new();
    history.hold_as(permits(4), 0, 10, 1000, 1300);
    history.hold_as(permits(4), 1, 11, 1300, 1310);
    assert_eq!(history.broken(), []);

    let mut history = HistoryBuilder::new();
    let guard = history.hold_as(Downgrade, 0, 10, 1000, 1400);
    history.add(1300, Event::Downgrading { guard });
    history.hold_as(Read, 1, 11, 1300, 1310);
    assert_eq!(history.broken(), []);
}

#[test]
fn permits_that_meet_for_one_moment_may_have_their_tokens_in_any_order() {
    let broken = |from| {
        let mut history = HistoryBuilder::new();
        history.hold_as(permits(4), 0, 11, 1000, 1300);
        history.hold_as(permits(4), 1, 10, from, 1310);
        history.broken()
    };
    assert_eq!(broken(1300), []);
    assert_eq!(broken(1301), [Rule::TokensRise]);
}

#[test]
fn overlap_is_found_behind_guards_that_begin_later() {
    let mut history = HistoryBuilder::new();
    let old = history.hold(0, 10, 1000, 1400);
    history.hold(0, 11, 2000, 2010);
    history.hold(0, 12, 2100, 2110);
    let new = history.hold(1, 13, 1300, 1350);
    let violations = history.verdict().violations;
    let overlap = violations
        .iter()
        .find(|it| it.guards == [old, new])
        .unwrap();
    let words = overlap.to_string();
    assert!(
        words.starts_with("Exclusion: guard") && words.ends_with("for 50ms"),
        "{words}"
    );
}

#[test]
fn fault_excuses_no_permits_that_fit_and_no_more_than_its_guard_had() {
    let verdict = |others: &[u32]| {
        let mut history = HistoryBuilder::new();
        history.hold_as(permits(2), 0, 10, 1000, 1400);
        history.strike(FaultKind::Reset, Some(0), 1200, &[]);
        for (&count, token) in others.iter().zip(11..) {
            history.hold_as(permits(count), 1, token, 1290 + token, 1350);
        }
        history.verdict()
    };
    assert_eq!(verdict(&[2]).outcomes[&FaultKind::Reset].overlaps, 0);
    assert!(!verdict(&[2, 2]).breaks(Rule::Capacity));
    assert!(verdict(&[2, 3]).breaks(Rule::Capacity));
}

#[test]
fn work_counts_from_the_moment_of_the_healing_to_the_last_of_the_patience() {
    let broken = |patience| {
        let mut history = HistoryBuilder::new();
        history.expectations.patience = Duration::from_millis(patience);
        history.strike(FaultKind::Delay, Some(0), 1000, &[]);
        history.broken()
    };
    assert_eq!(broken(4011), []);
    assert_eq!(broken(4010), [Rule::WorkResumes]);

    let mut history = HistoryBuilder::new();
    history.strike(FaultKind::Delay, Some(0), 1000, &[]);
    let guard = history.hold(0, 10, 1000, 1000);
    history.answer(guard, 1000, true);
    history.items.push(guard);
    assert_eq!(
        history.verdict().outcomes[&FaultKind::Delay].recoveries,
        [Duration::ZERO]
    );
}

#[test]
fn downgrades_and_readers_beside_another_count_only_if_they_lasted() {
    let is_lacking = |what: &str, overlap: u64| {
        let mut history = HistoryBuilder::new();
        history.expectations.of_each_kind = 1;
        let guard = history.hold_as(Downgrade, 0, 10, 1000, 1100 + overlap);
        history.add(1100, Event::Downgrading { guard });
        history.hold_as(Read, 0, 11, 1200, 1300 + overlap);
        history.hold_as(Read, 1, 12, 1300, 1310);
        let violations = history.verdict().violations;
        violations.iter().any(|found| found.detail.contains(what))
    };
    for what in ["downgrades", "readers beside another"] {
        assert!(is_lacking(what, 0) && !is_lacking(what, 1), "{what}");
    }
}

#[test]
fn rejected_write_counts_for_a_fault_that_healed_while_its_grant_was_on_the_way() {
    let rejected = |healed| {
        let mut history = HistoryBuilder::new();
        history.strike(FaultKind::Delay, Some(0), healed, &[]);
        let guard = history.hold(0, 10, 1000, 1100);
        history.answer(guard, 1200, false);
        let verdict = history.verdict();
        (
            verdict.rejected,
            verdict.outcomes[&FaultKind::Delay].rejected,
        )
    };
    assert_eq!([900, 899].map(rejected), [(1, 1), (1, 0)]);
}

#[test]
fn faults_and_unknown_outcomes_are_counted() {
    let mut history = HistoryBuilder::new();
    for (at, outcome) in [
        (1000, Release::Unknown),
        (1100, Release::Lost),
        (1200, Release::Dropped),
    ] {
        let guard = history.hold(0, at / 100, at, at + 5);
        history.add(at + 10, Event::Released { guard, outcome });
        history.strike(FaultKind::Delay, None, at, &[]);
    }
    let guard = history.hold(0, 20, 2000, 2010);
    let name = "a".into();
    history.add(2005, Event::Writing { guard, name });
    let error = "no answer".into();
    history.add(2100, Event::Failed { worker: 0, error });
    let verdict = history.verdict();
    assert_eq!(verdict.unknown, 3);
    assert_eq!(verdict.outcomes[&FaultKind::Delay].struck, 3);
}

#[test]
fn styles_and_faults_describe_themselves() {
    assert!(Read.is_shared() && permits(1).is_shared() && !Downgrade.is_shared());
    assert_eq!(FaultKind::FillUp.to_string(), "disk or memory full");
}
