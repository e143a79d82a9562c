//! `cargo xtask faults`.

use std::ffi::OsString;
use std::hash::{BuildHasher, RandomState};
use std::num::NonZeroUsize;
use std::path::Path;
use std::process::ExitCode;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use clap::Parser;

use crate::plan::Plan;
use crate::report::TABLE_HEAD;
use crate::run::run;
use crate::store::Store;

/// Runs workers on real servers under a seeded schedule of faults, and judges what they recorded
#[derive(Parser)]
#[command(name = "cargo xtask faults", no_binary_name = true)]
struct Arguments {
    /// The stores to run [default: all]
    #[arg(value_name = "STORE")]
    stores: Vec<Store>,
    /// Fixes the schedule [default: a random one]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// The fewest faults for each store
    #[arg(long, value_name = "N", default_value = "500")]
    faults: NonZeroUsize,
    /// The fewest acquisitions for each store
    #[arg(long, value_name = "N", default_value = "50000")]
    acquisitions: NonZeroUsize,
    /// The clients' ttl
    #[arg(long, value_name = "D", default_value = "2s", value_parser = fencelock::parse_duration)]
    ttl: Duration,
    /// How many stores run at once
    #[arg(long, value_name = "N", default_value = "4")]
    jobs: NonZeroUsize,
}

/// Makes the long runs that `arguments` ask for, and prints their table. The history of a failed
/// one goes into `folder`.
pub(crate) fn command(arguments: impl IntoIterator<Item = OsString>, folder: &Path) -> ExitCode {
    let arguments = Arguments::parse_from(arguments);
    let named = &arguments.stores;
    let is_wanted =
        |store: &&Store| named.is_empty() || named.iter().any(|it| it.name() == store.name());
    let random = || RandomState::new().hash_one(()) % 1_000_000;
    let seed = arguments.seed.unwrap_or_else(random);
    let plan = |&store| {
        let short = Plan::short(store, folder);
        Plan {
            seed,
            faults: arguments.faults.get(),
            acquisitions: arguments.acquisitions.get(),
            ttl: arguments.ttl,
            wait_limit: short.wait_limit.max(arguments.ttl.saturating_mul(10)),
            cuts_last_until_noticed: false,
            shows_progress: true,
            ..short
        }
    };
    let runs: Vec<_> = (Store::all().iter().filter(is_wanted))
        .map(|store| (plan(store), OnceLock::new()))
        .collect();

    let next = AtomicUsize::new(0);
    let work = || {
        while let Some((plan, result)) = runs.get(next.fetch_add(1, Relaxed)) {
            eprintln!("{}: starting with seed {seed}", plan.store);
            match run(plan) {
                Ok(report) => eprintln!("{}", result.get_or_init(|| report)),
                Err(error) => eprintln!("{}: FAILED: {error:#}", plan.store),
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..arguments.jobs.get().min(runs.len()) {
            scope.spawn(work);
        }
    });

    let reports: Vec<_> = runs.iter().filter_map(|(_, result)| result.get()).collect();
    println!("\n{TABLE_HEAD}");
    for report in &reports {
        print!("{}", report.rows());
    }
    let passed = reports.iter().filter(|report| report.passed()).count();
    println!("\n{passed} of {} stores passed.", runs.len());
    ExitCode::from(u8::from(passed < runs.len()))
}
