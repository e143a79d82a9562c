//! Guards of one name follow each other, in the order of their tokens.

use std::collections::BTreeMap;
use std::time::Duration;

use fencelock_core::Token;

use super::digest::{Digest, Strike};
use super::event::{GuardId, Nanos};
use super::verdict::{Rule, Verdict};
use super::{Expectations, nanos};

/// The time for which one guard provably held one name.
struct Span {
    token: Token,
    guard: GuardId,
    worker: usize,
    from: Nanos,
    until: Nanos,
}

pub(super) fn check(digest: &Digest<'_>, expectations: &Expectations, verdict: &mut Verdict) {
    let mut owners = BTreeMap::new();
    let mut spans = BTreeMap::<&str, Vec<Span>>::new();
    for (&id, guard) in &digest.guards {
        for (name, token) in guard.tokens {
            if let Some(other) = owners.insert((name, token), id) {
                let detail = format!("guards {other} and {id} share token {token} of {name:?}");
                verdict.report(Rule::TokensRise, guard.granted, &[other, id], detail);
            }
            if let Some(other) = guard.reentries.iter().find(|&other| other != token) {
                let detail = format!("guard {id} had token {token}, and {other} on re-entry");
                verdict.report(Rule::TokensRise, guard.granted, &[id], detail);
            }
            if let Some(until) = guard.valid_until {
                spans.entry(name).or_default().push(Span {
                    token: *token,
                    guard: id,
                    worker: guard.worker,
                    from: guard.granted,
                    until,
                });
            }
        }
    }
    for (name, mut spans) in spans {
        spans.sort_by_key(|span| (span.token, span.from));
        check_name(name, &spans, digest, expectations, verdict);
    }
}

/// `spans` are in the order of their tokens, so each must end before any further one begins.
fn check_name(
    name: &str,
    spans: &[Span],
    digest: &Digest<'_>,
    expectations: &Expectations,
    verdict: &mut Verdict,
) {
    // The earliest beginning from each place on, which ends the search at once in a sound history.
    let mut earliest: Vec<_> = spans.iter().map(|span| span.from).collect();
    for place in (1..earliest.len()).rev() {
        earliest[place - 1] = earliest[place - 1].min(earliest[place]);
    }
    for (place, old) in spans.iter().enumerate() {
        let intruders = (place + 1..spans.len())
            .take_while(|&next| earliest[next] < old.until)
            .map(|next| &spans[next])
            .filter(|new| new.from < old.until);
        let mut excused_by = None;
        for new in intruders {
            let mut strikes = digest.strikes.values();
            excused_by = strikes.rfind(|strike| excuses(strike, old, new, expectations));
            if excused_by.is_none() {
                report(name, old, new, verdict);
                break;
            }
        }
        if let Some(strike) = excused_by {
            verdict.outcome(strike.kind).overlaps += 1;
        }
    }
}

/// [`Rule::Exclusion`] has this in words.
fn excuses(strike: &Strike<'_>, old: &Span, new: &Span, expectations: &Expectations) -> bool {
    let declared = |fault| expectations.token_only_under.contains(&fault);
    let ttl = nanos(expectations.ttl);
    strike.kind.declared_as().is_some_and(declared)
        && strike.hit(old.worker)
        && old.from <= strike.by.saturating_add(ttl / 8)
        && strike.since <= new.from
        && old.until <= strike.by.saturating_add(ttl)
}

fn report(name: &str, old: &Span, new: &Span, verdict: &mut Verdict) {
    let describe = |span: &Span| {
        let (guard, worker, token) = (span.guard, span.worker, span.token);
        format!("guard {guard} (worker {worker}, token {token})")
    };
    let (lesser, greater) = (describe(old), describe(new));
    let (guards, at) = ([old.guard, new.guard], old.from.max(new.from));
    if old.from <= new.until {
        let both = Duration::from_nanos(old.until.min(new.until) - at);
        let detail = format!("{lesser} and {greater} both held {name:?} for {both:?}");
        verdict.report(Rule::Exclusion, at, &guards, detail);
    } else {
        let detail = format!("{lesser} got {name:?} after {greater}");
        verdict.report(Rule::TokensRise, at, &guards, detail);
    }
}
