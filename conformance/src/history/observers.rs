//! Those who watch an election see its leaders as they were, and in order.

use std::collections::BTreeMap;

use super::digest::Digest;
use super::event::Style;
use super::expectations::Expectations;
use super::verdict::{Rule, Verdict};

pub(super) fn check(digest: &Digest<'_>, expectations: &Expectations, verdict: &mut Verdict) {
    let mut leaders = BTreeMap::new();
    for (&id, guard) in &digest.guards {
        for (name, term) in guard
            .tokens
            .iter()
            .filter(|_| guard.style == Style::Campaign)
        {
            leaders.insert((name.as_str(), *term), id);
        }
    }
    let declared = &expectations.token_only_under;
    let mut latest = BTreeMap::new();
    for seen in &digest.observations {
        let worker = seen.worker;
        let name = seen.name;
        let term = seen.term;
        let saw = format!("worker {worker} saw term {term} of {name:?}");
        // A term may be missing, since a candidate can give up before it hears of its grant.
        if let Some(&id) = leaders.get(&(name, term))
            && seen.value != id.to_string()
        {
            let detail = format!("{saw} with the value {:?}, not {id}", seen.value);
            verdict.report(Rule::ObservedTermsRise, seen.at, &[id], detail);
        }
        if let Some(before) = latest.insert((seen.stream, name), seen)
            && term <= before.term
            && !digest.may_have_forgotten(before.at, seen.at, declared, expectations.ttl)
        {
            let guards = [before.term, term].map(|term| leaders.get(&(name, term)).copied());
            let guards: Vec<_> = guards.into_iter().flatten().collect();
            let detail = format!("{saw} after term {}", before.term);
            verdict.report(Rule::ObservedTermsRise, seen.at, &guards, detail);
        }
    }
}
