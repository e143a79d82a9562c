//! A slot that is done is not run again, and a ticket is used once.

use std::collections::BTreeMap;

use super::digest::Digest;
use super::event::Style;
use super::expectations::Expectations;
use super::verdict::{Rule, Verdict};

pub(super) fn check(digest: &Digest<'_>, expectations: &Expectations, verdict: &mut Verdict) {
    check_slots(digest, expectations, verdict);
    check_tickets(digest, expectations, verdict);
}

fn check_slots(digest: &Digest<'_>, expectations: &Expectations, verdict: &mut Verdict) {
    let mut runs = Vec::new();
    for (&id, guard) in &digest.guards {
        if let (Style::Once { slot }, [(name, token)]) = (guard.style, guard.tokens) {
            runs.push((name, token, id, slot, guard));
        }
    }
    runs.sort_by_key(|&(name, token, ..)| (name, token));
    let declared = &expectations.marks_lost_under;
    // Each name's highest slot that is done, with its guard and its time.
    let mut marks = BTreeMap::new();
    for (name, _, id, slot, guard) in runs {
        match marks.get(name) {
            Some(&(mark, other, done)) if slot <= mark => {
                if !digest.may_have_forgotten(done, guard.granted, declared, expectations.ttl) {
                    let detail = format!(
                        "guard {id} ran slot {slot} of {name:?}, after guard {other} had done {mark}"
                    );
                    verdict.report(Rule::SlotsRunOnce, guard.granted, &[other, id], detail);
                }
            }
            _ => marks.extend(guard.slot_done.map(|done| (name, (slot, id, done)))),
        }
    }
}

fn check_tickets(digest: &Digest<'_>, expectations: &Expectations, verdict: &mut Verdict) {
    let mut guards = Vec::from_iter(&digest.guards);
    guards.sort_by_key(|(_, guard)| guard.granted);
    let declared = &expectations.token_only_under;
    let mut winners = BTreeMap::new();
    for (&id, guard) in guards {
        let Style::Resumed { from } = guard.style else {
            continue;
        };
        if digest.guards.get(&from).map(|it| it.tokens) != Some(guard.tokens) {
            let detail = format!("guard {id} resumed guard {from}, with another name or token");
            verdict.report(Rule::OneResumeWins, guard.granted, &[from, id], detail);
        }
        if let Some((other, won)) = winners.insert(from, (id, guard.asked))
            && !digest.may_have_forgotten(won, guard.granted, declared, expectations.ttl)
        {
            let detail = format!("guards {other} and {id} both resumed guard {from}");
            verdict.report(Rule::OneResumeWins, guard.granted, &[other, id], detail);
        }
    }
}
