//! `cargo xtask test`, `cargo xtask faults`, `cargo xtask model` and `cargo xtask env`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::command::{cargo, output, quote};
use crate::install::{self, Servers};
use crate::on_exit::KillOnExit;
use crate::scratch::Scratch;

pub(crate) const FAILED: u8 = 1;
const POLL: Duration = Duration::from_millis(50);
const SHARED_MEMORY: &str = "/dev/shm";
const ROOMY_KIB: u64 = 4 << 20;

pub(crate) fn run(test_args: &[&str]) -> Result<ExitCode> {
    cargo_test(&["--no-fail-fast", "--"], test_args)
}

/// The test program `faults` makes the long runs too, in an optimised build.
pub(crate) fn faults(args: &[&str]) -> Result<ExitCode> {
    let program = ["--profile", "faults", "--test", "faults", "--", "--long"];
    cargo_test(&program, args)
}

pub(crate) fn model() -> Result<()> {
    let arguments = "test --release --package fencelock-kit --features records --lib -- --ignored --nocapture large_model";
    crate::command::run(cargo().args(arguments.split(' ')))
}

fn cargo_test(cargo_args: &[&str], test_args: &[&str]) -> Result<ExitCode> {
    let servers = install::servers()?;
    servers.warn_of_gaps();
    let code = cargo_test_on(&servers, cargo_args, test_args, &[])?;
    servers.warn_of_gaps();
    Ok(ExitCode::from(code))
}

/// Returns 0, [`FAILED`], or 128 plus the signal that interrupted it.
pub(crate) fn cargo_test_on(
    servers: &Servers,
    cargo_args: &[&str],
    test_args: &[&str],
    variables: &[(&str, &Path)],
) -> Result<u8> {
    let signal = Arc::new(AtomicUsize::new(0));
    for number in [SIGHUP, SIGINT, SIGTERM] {
        signal_hook::flag::register_usize(number, Arc::clone(&signal), number as usize)?;
    }
    let data = Scratch::inside(&data_parent())?;
    let temp = Scratch::inside(&std::env::temp_dir())?;
    // Dropped before the folders. It takes with it whatever a failed test left running.
    let group = KillOnExit::new().context("cannot start a shell")?;

    // With all features, so that the facade's own tests meet every store.
    let mut tests = cargo();
    tests
        .args(["test", "--workspace", "--all-features"])
        .args(cargo_args)
        .args(test_args)
        .envs(environment(servers, &data.path))
        .envs(variables.iter().copied())
        .env("TMPDIR", &temp.path);
    let mut tests = group.spawn(&mut tests).context("cannot run cargo")?;
    let code = loop {
        if let Some(status) = tests.try_wait()? {
            break if status.success() { 0 } else { FAILED };
        }
        match signal.load(Ordering::Relaxed) {
            0 => sleep(POLL),
            number => break 128 + number as u8,
        }
    };
    drop(group);
    tests.wait()?;
    Ok(code)
}

pub(crate) fn print_environment() -> Result<()> {
    let servers = install::servers()?;
    servers.warn_of_gaps();
    for (name, value) in environment(&servers, &data_parent()) {
        println!("export {name}={}", quote(value));
    }
    Ok(())
}

/// What the testbed reads.
fn environment(servers: &Servers, data: &Path) -> Vec<(String, OsString)> {
    let mut variables = vec![
        ("FENCELOCK_TESTBED".into(), servers.folder.clone().into()),
        ("FENCELOCK_TESTBED_DATA".into(), data.into()),
        (
            "FENCELOCK_PORCUPINE".into(),
            servers.porcupine.clone().unwrap_or_default().into(),
        ),
    ];
    variables.extend(servers.absence_variables());
    variables
}

/// Memory if there is plenty: a busy disk can stall an fsync for longer than a test's lease.
fn data_parent() -> PathBuf {
    let free_kib = || -> Option<u64> {
        let table = output(Command::new("df").args(["-Pk", SHARED_MEMORY])).ok()?;
        table
            .lines()
            .nth(1)?
            .split_whitespace()
            .nth(3)?
            .parse()
            .ok()
    };
    if free_kib().is_some_and(|free| free >= ROOMY_KIB) {
        SHARED_MEMORY.into()
    } else {
        std::env::temp_dir()
    }
}
