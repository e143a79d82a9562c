//! Builds the released command, from this repository's history.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use super::cache::Cache;
use super::peers::named_after;
use crate::command::{cargo, output, root};
use crate::scratch::Scratch;

/// Version 0.1.0.
const RELEASE: &str = "697e3f43d833dc39a765fbf5f8f1a559e7f1c891";
const CANDIDATE: &str = "cli/tests/upgrade/candidate.rs";

/// A folder with its `fencelock`, and a `candidate` that uses its library. `None` in a checkout
/// without that history.
pub(crate) fn release() -> Result<Option<PathBuf>> {
    let git = || {
        let mut git = Command::new("git");
        git.current_dir(root());
        git
    };
    if output(git().args(["cat-file", "-e", RELEASE])).is_err() {
        eprintln!(
            "WARNING: the release is NOT TESTED, since this checkout lacks the commit {RELEASE}."
        );
        return Ok(None);
    }
    let name = named_after(RELEASE, &root().join(CANDIDATE))?;
    let folder = Cache::open()?
        .into_part("release")?
        .entry(&name, |folder| {
            eprintln!("Building the released command into {}", folder.display());
            let sources = Scratch::inside(&std::env::temp_dir())?;
            let archive = sources.path.join("release.tar");
            output(git().args(["archive", RELEASE, "--output"]).arg(&archive))?;
            output(
                Command::new("tar")
                    .current_dir(&sources.path)
                    .arg("-xf")
                    .arg(archive),
            )?;
            let programs = sources.path.join("cli/src/bin");
            fs::create_dir(&programs)?;
            fs::copy(root().join(CANDIDATE), programs.join("candidate.rs"))?;

            let build = "build --locked --package fencelock-cli --all-features --target-dir target";
            let mut cargo = cargo();
            cargo
                .current_dir(&sources.path)
                .env("CARGO_PROFILE_DEV_DEBUG", "false");
            output(cargo.args(build.split(' ')))?;
            fs::create_dir(folder)?;
            for program in ["fencelock", "candidate"] {
                fs::copy(
                    sources.path.join("target/debug").join(program),
                    folder.join(program),
                )?;
            }
            Ok(())
        })?;
    Ok(Some(folder))
}
