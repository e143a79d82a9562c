//! Slots, tickets, and the count of contended guards.

use super::*;

/// Each run is a token, a time, a slot, and whether it was recorded.
fn runs(runs: &[(u64, u64, u64, bool)]) -> HistoryBuilder {
    let mut history = HistoryBuilder::new();
    for &(token, at, slot, is_done) in runs {
        let guard = history.grant(0, token, at, Style::Once { slot }, true);
        if is_done {
            history.add(at + 1, Event::SlotDone { guard });
        }
    }
    history
}

#[test]
fn slot_may_run_again_until_it_is_done() {
    let history = runs(&[
        (10, 1000, 7, false),
        (11, 1100, 7, true),
        (12, 1200, 8, true),
    ]);
    assert_eq!(history.broken(), []);
}

#[test]
fn slot_at_or_below_the_mark_is_a_violation() {
    for slot in [7, 8] {
        let history = runs(&[
            (10, 1000, 6, true),
            (11, 1100, 8, true),
            (12, 1200, slot, false),
        ]);
        assert_eq!(history.broken(), [Rule::SlotsRunOnce]);
    }
}

#[test]
fn only_a_fault_that_loses_marks_excuses_a_slot_that_runs_again() {
    let broken = |kind, at| {
        let mut history = runs(&[(10, 2000, 7, true), (11, 3000, 7, true)]);
        history.strike(kind, None, at, &[]);
        history.broken()
    };
    for at in [1201, 2500, 3001] {
        assert_eq!(broken(FaultKind::KillLeader, at), []);
    }
    for at in [1200, 3002] {
        assert_eq!(broken(FaultKind::KillLeader, at), [Rule::SlotsRunOnce]);
    }
    assert_eq!(broken(FaultKind::Restart, 2500), [Rule::SlotsRunOnce]);
}

/// A guard with token 10 is detached at 1010, and resumed with each token at each time.
fn resumes(resumes: &[(u64, u64)]) -> HistoryBuilder {
    let mut history = HistoryBuilder::new();
    let from = history.hold(0, 10, 1000, 1010);
    for &(token, at) in resumes {
        history.grant(1, token, at, Style::Resumed { from }, true);
    }
    history
}

#[test]
fn one_resume_wins_and_keeps_the_token() {
    assert_eq!(resumes(&[(10, 1100)]).broken(), []);
    assert_eq!(resumes(&[(11, 1100)]).broken(), [Rule::OneResumeWins]);
    let twice = || resumes(&[(10, 1100), (10, 1300)]);
    assert_eq!(twice().broken(), [Rule::OneResumeWins]);
    let mut history = twice();
    history.strike(FaultKind::Restart, None, 1200, &[]);
    assert_eq!(history.broken(), []);
}

#[test]
fn holder_between_a_detach_and_its_resume_is_a_violation() {
    let mut history = resumes(&[(10, 1100)]);
    history.hold(1, 11, 1050, 1060);
    assert_eq!(history.broken(), [Rule::TokensRise]);
}

#[test]
fn guard_is_contended_if_another_was_valid_after_its_request_began() {
    let contended = |since: u64| {
        let mut history = HistoryBuilder::new();
        history.hold(0, 10, 1000, 1100);
        let guard = history.hold(1, 11, 1200, 1210);
        let since = since * MILLI;
        history.add(1200, Event::Asked { guard, since });
        history.verdict().contended
    };
    assert_eq!([1099, 1100].map(contended), [1, 0]);
}

#[test]
fn command_does_not_count_as_its_worker_being_at_work() {
    let broken = |style| {
        let mut history = HistoryBuilder::new();
        history.strike(FaultKind::Delay, Some(0), 6000, &[]);
        for (worker, style) in [(0, style), (1, Style::Single)] {
            let at = 7000 + worker as u64 * 10;
            let guard = history.grant(worker, at, at, style, true);
            history.answer(guard, at + 1, true);
            history.items.push(guard);
        }
        history.broken()
    };
    assert_eq!(broken(Style::Single), []);
    assert_eq!(broken(Style::Command), [Rule::WorkResumes]);
}
