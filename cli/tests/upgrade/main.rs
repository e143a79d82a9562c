//! The released command and today's, together on each store that the release has.
//!
//! `cargo xtask interop` builds the release. Without it every test shows as ignored.

mod candidate;
mod fleet;
mod scenarios;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use fencelock_conformance::trial;
use fencelock_testbed::Kind;
use libtest_mimic::Arguments;

use crate::fleet::{BE_A_CANDIDATE, Fleet, Version};

/// `None` is the embedded store.
const STORES: [Option<Kind>; 6] = [
    None,
    Some(Kind::Redis),
    Some(Kind::Etcd),
    Some(Kind::ZooKeeper),
    Some(Kind::MariaDb),
    Some(Kind::MySql),
];

type Scenario = fn(&mut Fleet) -> Result<()>;

macro_rules! named {
    ($($name:ident,)*) => { &[$((stringify!($name), scenarios::$name)),*] };
}

const SCENARIOS: &[(&str, Scenario)] = named![
    each_keeps_the_other_out_and_wakes_it_with_a_greater_token,
    readers_and_permits_are_shared_and_counted_together,
    jobs_of_a_mixed_crowd_never_overlap,
    today_opens_what_a_killed_release_left,
    release_works_beside_marks_and_detached_locks,
];

fn main() -> ExitCode {
    if std::env::var_os(BE_A_CANDIDATE).is_some() {
        let outcome = candidate::main().inspect_err(|error| eprintln!("{error}"));
        return ExitCode::from(u8::from(outcome.is_err()));
    }
    let mut trials = Vec::new();
    for &(name, scenario) in SCENARIOS {
        for kind in STORES {
            let store = kind.map_or("file".into(), Kind::key);
            let test = move || scenario(&mut Fleet::start(kind)?);
            trials.push(trial(format!("{store}::{name}"), test));
        }
        let planted = format!("planted::changed_format_fails::{name}");
        trials.push(trial(planted, move || notices_a_changed_format(scenario)));
    }
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(3);
    let skips = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/upgrade/skips.txt");
    fencelock_conformance::run_trials_pinned(skips, &arguments, trials)
}

fn notices_a_changed_format(scenario: Scenario) -> Result<()> {
    let mut fleet = Fleet::start(None)?;
    fleet.has_moved_its_locks = true;
    fleet.output(Version::Today, "run a -- true")?;
    ensure!(scenario(&mut fleet).is_err(), "it passed");
    Ok(())
}
