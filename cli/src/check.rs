//! `check`. Apart from a mirror's offsets, it prints nothing that differs from run to run, so
//! that its output can be compared between hosts.

use std::time::Duration;

use fencelock::{Config, Guarantees, Locks};

use crate::failure::Failure;
use crate::{output, text};

type Rows = Vec<(&'static str, String)>;

pub(crate) async fn check(config: &Config) -> Result<(), Failure> {
    let locks = config.connect().await?;
    let outcome = report(config, &locks).await;
    locks.close().await;
    outcome
}

async fn report(config: &Config, locks: &Locks) -> Result<(), Failure> {
    section("Settings", settings(config, locks))?;
    section("Guarantees", guarantees(&locks.guarantees()))?;

    // A name of its own, so that checks on several hosts at once do not find each other busy.
    let name = format!("fencelock-check.{}", uuid::Uuid::new_v4().simple());
    locks.try_lock(name).await?.unlock().await?;

    if let Some(offsets) = config.token_offsets().await? {
        let lift = |offset, above| format!("token_offset = {offset}, to rise above {above}");
        let rows = vec![
            ("for store", lift(offsets.for_store, &offsets.mirror)),
            ("for mirror", lift(offsets.for_mirror, &offsets.store)),
        ];
        section(
            "Token offsets (set the one for whichever is to be `store`)",
            rows,
        )?;
    }

    let warnings = locks.warnings().await?;
    let mut rows = vec![("test lock", "taken and released".to_owned())];
    if warnings.is_empty() {
        rows.push(("risks", "none found".to_owned()));
    }
    rows.extend(warnings.into_iter().map(|warning| ("warning", warning)));
    section("Result", rows)
}

fn section(heading: &str, rows: Rows) -> Result<(), Failure> {
    let indented = |(key, value)| [format!("  {key}"), value];
    let table = text::table(rows.into_iter().map(indented));
    output::print(&format!("{heading}\n{table}"))
}

fn settings(config: &Config, locks: &Locks) -> Rows {
    let settings = config.settings();
    let mut ttl = span(locks.ttl());
    if locks.ttl() != settings.ttl {
        ttl += &format!(" (the server's answer to {})", span(settings.ttl));
    }
    let label = settings.label.as_ref().map(|label| format!("{label:?}"));
    vec![
        ("store", locks.to_string()),
        ("namespace", format!("{:?}", settings.namespace.as_str())),
        ("ttl", ttl),
        ("request_timeout", span(settings.request_timeout)),
        ("label", label.unwrap_or_else(|| "none".to_owned())),
        ("token_offset", settings.token_offset.to_string()),
    ]
}

fn guarantees(store: &Guarantees) -> Rows {
    let either = |condition, yes: &str, no: &str| if condition { yes } else { no }.to_owned();
    let faults: Vec<_> = store
        .token_only_under
        .iter()
        .map(|f| f.to_string())
        .collect();
    let ordered = store
        .max_ordered_waiters
        .map(|most| format!("{most} per client"));
    vec![
        ("excludes across", store.reach.to_string()),
        ("smallest ttl", span(store.min_ttl)),
        (
            "dead holder replaced within",
            format!("ttl + {}", span(store.expiry_slack)),
        ),
        (
            "only the token protects under",
            either(faults.is_empty(), "no fault", &faults.join(", ")),
        ),
        (
            "tokens rest on the server's clock",
            either(store.tokens_rest_on_clock, "after data loss", "no"),
        ),
        (
            "waiters kept in order",
            ordered.unwrap_or_else(|| "all".to_owned()),
        ),
        (
            "frozen waiters cost",
            either(
                store.frozen_waiters_expire_together,
                "one ttl in all",
                "one ttl each",
            ),
        ),
        (
            "status shows",
            either(
                store.detailed_status,
                "holder, token and waiters",
                "held or free",
            ),
        ),
        (
            "kinds of lock",
            either(store.all_kinds, "all", "only mutexes"),
        ),
        (
            "readers or permits at once",
            (store.max_holders).map_or("any number".to_owned(), |most| most.to_string()),
        ),
        (
            "a new leader is",
            either(store.pushes_leader, "announced", "polled for"),
        ),
        ("list", either(store.lists_names, "yes", "no")),
        ("unlock --force", either(store.forces_unlock, "yes", "no")),
    ]
}

fn span(duration: Duration) -> String {
    humantime::format_duration(duration).to_string()
}
