//! Guards of one name that cannot hold together follow each other, in the order of their tokens.

use std::collections::BTreeMap;
use std::time::Duration;

use super::digest::{Digest, Span};
use super::event::{Nanos, Style};
use super::expectations::Expectations;
use super::verdict::{Rule, Verdict};

pub(super) fn check(digest: &Digest<'_>, expectations: &Expectations, verdict: &mut Verdict) {
    let mut owners = BTreeMap::new();
    for (&id, guard) in &digest.guards {
        let keeps_its_token = matches!(guard.style, Style::Resumed { .. });
        for (name, token) in guard.tokens {
            if !keeps_its_token && let Some(other) = owners.insert((name, token), id) {
                let detail = format!("guards {other} and {id} share token {token} of {name:?}");
                verdict.report(Rule::TokensRise, guard.granted, &[other, id], detail);
            }
            if let Some(other) = guard.reentries.iter().find(|&other| other != token) {
                let detail = format!("guard {id} had token {token}, and {other} on re-entry");
                verdict.report(Rule::TokensRise, guard.granted, &[id], detail);
            }
        }
    }
    for (name, mut spans) in digest.spans() {
        spans.sort_by_key(|span| (span.token, span.from));
        check_name(name, &spans, digest, expectations, verdict);
    }
}

/// `spans` are in the order of their tokens, so each must make way before any further one begins.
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
            .filter_map(|new| Some((new, keeps_out(old, new)?)))
            .filter(|&(new, until)| new.from < until);
        let mut excused_by = None;
        for (new, until) in intruders {
            excused_by = digest.excuse(old, new.from, expectations);
            if excused_by.is_none() {
                report(name, old, until, new, verdict);
                break;
            }
        }
        if let Some(record) = excused_by {
            verdict.outcome(record.kind).overlaps += 1;
        }
    }
}

/// Until when `old` leaves no room for `new`, if ever.
fn keeps_out(old: &Span, new: &Span) -> Option<Nanos> {
    match (old.style, new.style) {
        (Style::Read, Style::Read) => None,
        (_, Style::Read) => Some(old.until.min(old.downgraded.unwrap_or(Nanos::MAX))),
        // Only their order is judged here. If they overlap, the capacity is exceeded.
        (Style::Permits { permits, capacity }, Style::Permits { permits: more, .. }) => {
            (more > capacity.saturating_sub(permits) && new.until < old.from).then_some(old.until)
        }
        _ => Some(old.until),
    }
}

fn report(name: &str, old: &Span, until: Nanos, new: &Span, verdict: &mut Verdict) {
    let describe = |span: &Span| {
        let guard = span.guard;
        let worker = span.worker;
        let token = span.token;
        format!(
            "guard {guard} (worker {worker}, {:?}, token {token})",
            span.style
        )
    };
    let lesser = describe(old);
    let greater = describe(new);
    let guards = [old.guard, new.guard];
    let at = old.from.max(new.from);
    if old.from <= new.until {
        let both = Duration::from_nanos(until.min(new.until) - at);
        let detail = format!("{lesser} and {greater} both held {name:?} for {both:?}");
        verdict.report(Rule::Exclusion, at, &guards, detail);
    } else {
        let detail = format!("{lesser} got {name:?} after {greater}");
        verdict.report(Rule::TokensRise, at, &guards, detail);
    }
}
