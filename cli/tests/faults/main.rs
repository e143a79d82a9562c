//! Fault runs: worker processes lock and write while a seeded schedule breaks things around them.
//! The checker in `fencelock_conformance::history` then judges what they recorded.
//!
//! The tests are a short run on each store, and runs with a planted bug, which must fail. With
//! `--long` as its first argument, this program is `cargo xtask faults` instead, and it is also the
//! workers. A program of its own would be built without the tests' features, and so compile every
//! client a second time.

mod admin;
mod client_faults;
mod commands;
mod deployment;
mod job_counts;
mod journal;
mod long_runs;
mod plan;
mod porcupine;
mod protocol;
mod report;
mod resource;
mod run;
mod schedule;
mod server_faults;
mod store;
mod switching;
mod worker;
mod worker_process;
mod workers;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::RwLock;

use anyhow::{Context, Result, ensure};
use fencelock_conformance::history::{Entry, FaultKind, Rule, Violation};
use fencelock_conformance::trial;
use fencelock_testbed::{Kind, Trait};
use libtest_mimic::Arguments;

use crate::plan::{Bug, Plan};
use crate::report::Report;
use crate::run::run;
use crate::store::Store;
use crate::worker::work_if_asked;

/// One run for each of two cores. On a machine so starved that a round trip takes a good part of the
/// short `ttl`, leases lapse and work stops with no fault at all.
const THREADS: usize = 2;

fn main() -> ExitCode {
    if let Some(exit) = work_if_asked() {
        return exit;
    }
    let mut arguments = std::env::args_os().skip(1);
    if arguments.next().is_some_and(|first| first == "--long") {
        return long_runs::command(arguments, &folder());
    }

    let mut trials = Vec::new();
    for &store in Store::all() {
        let name = format!("{store}::keeps_its_guarantees_under_each_kind_of_fault");
        trials.push(trial(&name, move || survives(store)));
    }
    let planted = [
        (
            "without_token_checks_acknowledged_items_are_lost",
            Bug::NoTokenChecks,
            Rule::NoLostWrite,
        ),
        (
            "without_the_fence_committed_items_are_lost",
            Bug::NoFence,
            Rule::NoLostWrite,
        ),
        (
            "guard_that_never_reports_loss_overlaps_the_next",
            Bug::AlwaysHeld,
            Rule::Exclusion,
        ),
        (
            "tokens_that_fall_are_caught",
            Bug::SkewedTokens,
            Rule::TokensRise,
        ),
        (
            "lock_that_is_never_released_is_caught",
            Bug::LeakedGuard,
            Rule::NothingStaysLocked,
        ),
    ];
    for (name, bug, rule) in planted {
        let name = format!("planted::{name}");
        trials.push(trial(&name, move || is_caught(bug, rule)));
    }
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(THREADS);
    let skips = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/faults/skips.txt");
    fencelock_conformance::run_trials_pinned(skips, &arguments, trials)
}

fn folder() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("faults")
}

/// A run on a slow store has the machine to itself.
fn run_with_enough_cores(plan: &Plan) -> Result<Report> {
    static MACHINE: RwLock<()> = RwLock::new(());
    let is_slow = plan.store.has(Trait::Slow);
    let _alone = is_slow.then(|| MACHINE.write());
    let _shared = (!is_slow).then(|| MACHINE.read());
    run(plan)
}

fn survives(store: Store) -> Result<()> {
    let plan = Plan::short(store, folder());
    let report = run_with_enough_cores(&plan)?;
    ensure!(report.passed(), "{report}");
    for kind in &plan.kinds {
        let outcome = report.verdict.outcomes.get(kind);
        let outcome = outcome.with_context(|| format!("\"{kind}\" never struck"))?;
        ensure!(
            outcome.recoveries.len() == outcome.struck,
            "{}",
            report.rows()
        );
        // These last until a rival has written, and then the old holder writes too.
        if matches!(kind, FaultKind::FreezeClient | FaultKind::Partition) {
            ensure!(outcome.rejected > 0, "{}", report.rows());
        }
    }
    Ok(())
}

fn is_caught(bug: Bug, rule: Rule) -> Result<()> {
    let store = match bug {
        Bug::NoFence => Store::Served(Kind::Postgres, &Kind::Postgres.topologies()[0]),
        _ => Store::File,
    };
    let folder = tempfile::tempdir()?;
    let plan = Plan {
        // These strike together, and each is aimed at another kind of lock beside a mutex.
        kinds: vec![FaultKind::FreezeClient; 3],
        faults: 3,
        acquisitions: 100,
        bug: Some(bug),
        ..Plan::short(store, folder.path())
    };
    let report = run_with_enough_cores(&plan)?;
    ensure!(report.stopped.is_none(), "{report}");
    ensure!(!report.passed() && report.verdict.breaks(rule), "{report}");
    // Nothing else is blamed. Without token checks, the lock itself still did its part.
    // The checker orders slots by their tokens, so skewed ones put those out of order too.
    let is_due = |found: &Violation| {
        found.rule == rule
            || bug == Bug::SkewedTokens && found.rule == Rule::NoLostWrite
            || bug == Bug::SkewedTokens && found.rule == Rule::SlotsRunOnce
            || bug == Bug::AlwaysHeld && found.rule == Rule::Capacity
    };
    ensure!(report.verdict.violations.iter().all(is_due), "{report}");
    if let Some(opinion) = &report.second_opinion {
        // Its model has the locks and their tokens, but neither the sets nor the end of the run.
        let is_in_the_model = matches!(bug, Bug::AlwaysHeld | Bug::SkewedTokens);
        ensure!(opinion.illegal.is_empty() != is_in_the_model, "{report}");
    }
    if bug == Bug::AlwaysHeld {
        for lock in ["\"set:", "\"read-write\"", "\"semaphore\"", "\"election\""] {
            let is_named = |found: &Violation| found.detail.contains(lock);
            let is_caught = report.verdict.violations.iter().any(is_named);
            ensure!(is_caught, "no overlap was found on {lock}: {report}");
        }
    }

    let text = report.to_string();
    ensure!(text.contains("seed 1") && text.contains(&format!("{rule:?}")));
    let history = std::fs::read_to_string(report.file.context("no history was kept")?)?;
    ensure!(!history.is_empty(), "the history is empty");
    for line in history.lines() {
        serde_json::from_str::<Entry>(line)?;
    }
    Ok(())
}
