//! Enough happened for the other rules to mean something.

use std::collections::{BTreeMap, BTreeSet};

use super::digest::{Digest, Span};
use super::event::Style;
use super::expectations::Expectations;
use super::verdict::{Rule, Verdict};

pub(super) fn check(digest: &Digest<'_>, expectations: &Expectations, verdict: &mut Verdict) {
    let valid = || {
        digest
            .guards
            .values()
            .filter(|guard| guard.valid_until.is_some())
    };
    verdict.acquisitions = valid().count();
    let spans = digest.spans();
    verdict.contended = contended(digest, &spans);
    let guards = verdict.acquisitions;
    let writes = verdict.acknowledged;
    let mut demand = |rule, what: &str, found: usize, least: usize| {
        if found < least {
            let detail = format!("{found} {what}, where the least is {least}");
            verdict.report(rule, digest.end, &[], detail);
        }
    };
    let traffic = Rule::EnoughTraffic;
    let least = expectations.acquisitions;
    demand(traffic, "acquisitions", guards, least);
    demand(traffic, "acknowledged writes", writes, least / 2);
    let of_style = |style| valid().filter(|guard| guard.style == style).count();
    for style in Style::MUTEX {
        demand(
            traffic,
            &format!("guards of style {style:?}"),
            of_style(style),
            1,
        );
    }

    let joined = |counts: fn(Style) -> bool| spans.values().map(|s| joiners(s, counts)).sum();
    let has_permits = |style| matches!(style, Style::Permits { .. });
    // One counts once it was seen to be held as a reader's guard.
    let downgrades = valid().filter(|g| g.downgraded.is_some() && g.downgraded < g.valid_until);
    let amounts = [
        ("writers", of_style(Style::Write)),
        ("downgrades", downgrades.count()),
        ("readers beside another", joined(|s| s == Style::Read)),
        ("holders of permits beside another", joined(has_permits)),
        ("leaders", of_style(Style::Campaign)),
        ("observed leaders", digest.observations.len()),
    ];
    for (what, found) in amounts {
        demand(traffic, what, found, expectations.of_each_kind);
    }
    let faults = digest.fault_records.len();
    demand(Rule::EnoughFaults, "faults", faults, expectations.faults);
}

/// How many of a name's spans in some style began while an earlier one lasted.
fn joiners(spans: &[Span], counts: fn(Style) -> bool) -> usize {
    let mut joiners = 0;
    let mut latest_end = 0;
    for span in spans.iter().filter(|span| counts(span.style)) {
        joiners += usize::from(span.from < latest_end);
        latest_end = latest_end.max(span.until);
    }
    joiners
}

/// How many guards were asked for before an earlier one of some name of theirs had ended.
fn contended(digest: &Digest<'_>, spans: &BTreeMap<&str, Vec<Span>>) -> usize {
    let mut guards = BTreeSet::new();
    for spans in spans.values() {
        let mut latest_end = 0;
        for span in spans {
            if digest.guards[&span.guard].asked < latest_end {
                guards.insert(span.guard);
            }
            latest_end = latest_end.max(span.until);
        }
    }
    guards.len()
}
