//! `cargo xtask package`: what users get from the packages and from a git URL builds and works.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::command::{self, cargo, output, root, target};
use crate::scratch::Scratch;
use crate::stores::{STORES, libraries};

/// It stands for a user's program, so it must need no crate but fencelock.
const CONSUMER: &str = "examples/blocking.rs";
const COMMAND: &str = "fencelock-cli";
const VERSION: &str = env!("CARGO_PKG_VERSION");

pub(crate) fn run() -> Result<()> {
    let scratch = Scratch::inside(&std::env::temp_dir())?;
    let outside = scratch.path.as_path();
    let store = format!("file://{}", outside.join("locks").display());
    from_packages(outside, &store)?;
    let url = make_repository(&outside.join("repository"))?;
    from_git(outside, &url, &store)?;
    install_from_git(outside, &url, &store)
}

/// One build with every feature stands in for cargo's own verification, which would build the
/// stores' clients again for each package.
fn from_packages(outside: &Path, store: &str) -> Result<()> {
    let package = "package --workspace --locked --allow-dirty --no-verify --quiet";
    command::run(cargo().args(package.split(' ')))?;
    let mut manifest = format!(
        "fencelock = {{ version = '{VERSION}', features = ['full', 'blocking', 'metrics'] }}\n\
         fencelock-conformance = '{VERSION}'\n\
         [workspace]\n\
         members = ['{COMMAND}-{VERSION}']\n\
         exclude = ['libraries']\n\
         [patch.crates-io]\n"
    );
    let folder = outside.join("from-packages");
    for library in libraries() {
        unpack(&library, &folder.join("libraries"))?;
        manifest += &format!("{library}.path = 'libraries/{library}-{VERSION}'\n");
    }
    unpack(COMMAND, &folder)?;
    write_consumer(&folder, &manifest)?;
    command::run(cargo_in(&folder).args(["build", "--workspace"]))?;
    command::run(Command::new(target().join("debug/consumer")).arg(store))
}

fn unpack(package: &str, into: &Path) -> Result<()> {
    let name = format!("{package}-{VERSION}");
    let archive = target().join(format!("package/{name}.crate"));
    fs::create_dir_all(into)?;
    // With today's date on its files, so that cargo does not take an earlier build for this one's.
    output(
        Command::new("tar")
            .arg("-xzmf")
            .arg(archive)
            .arg("-C")
            .arg(into),
    )?;
    for file in ["README.md", "LICENSE-MIT", "LICENSE-APACHE"] {
        let text = fs::read_to_string(into.join(&name).join(file)).unwrap_or_default();
        ensure!(
            text.lines().count() > 1,
            "the package {package} lacks {file}"
        );
    }
    Ok(())
}

/// Commits the checkout as it is now, and returns the URL.
fn make_repository(folder: &Path) -> Result<String> {
    output(
        Command::new("git")
            .args(["init", "--quiet", "--bare"])
            .arg(folder),
    )?;
    for step in [
        "add --all",
        "commit --quiet --no-gpg-sign --no-verify -m Snapshot",
    ] {
        let mut git = Command::new("git");
        git.args(["-c", "user.name=xtask", "-c", "user.email=xtask@localhost"]);
        git.env("GIT_DIR", folder).env("GIT_WORK_TREE", root());
        output(git.current_dir(root()).args(step.split(' ')))?;
    }
    Ok(format!("file://{}", folder.display()))
}

fn from_git(outside: &Path, url: &str, store: &str) -> Result<()> {
    check_no_provider_is_chosen()?;
    let folder = outside.join("from-git");
    let manifest = format!("fencelock = {{ git = '{url}', features = ['redis', 'blocking'] }}\n");
    write_consumer(&folder, &manifest)?;
    let tree = output(cargo_in(&folder).args(["tree", "--prefix", "none"]))?;
    let has = |name: &str| {
        tree.lines()
            .any(|line| line.split(' ').next() == Some(name))
    };
    ensure!(has("redis"), "the feature `redis` brings no client");
    let others = STORES.iter().filter(|store| store.feature != "redis");
    for other in others.flat_map(|store| store.drivers).chain(&["metrics"]) {
        ensure!(!has(other), "a user of Redis alone compiles {other}");
    }
    command::run(cargo_in(&folder).args(["run", "--", store]))
}

/// rustls panics in an application that uses one of these providers if a library turns on the other.
fn check_no_provider_is_chosen() -> Result<()> {
    let arguments = "tree --package fencelock --all-features --edges normal --prefix none";
    let tree = output(cargo().args(arguments.split(' ')))?;
    for provider in ["aws-lc-rs", "ring"] {
        let is_built = tree
            .lines()
            .any(|line| line.split(' ').next() == Some(provider));
        let may_be =
            provider == "ring" && !cfg!(any(target_arch = "x86_64", target_arch = "aarch64"));
        ensure!(
            !is_built || may_be,
            "a user of the library compiles {provider}"
        );
    }
    Ok(())
}

fn install_from_git(outside: &Path, url: &str, store: &str) -> Result<()> {
    let mut install = cargo_in(outside);
    install.args(["install", "--locked", "--debug", "--git", url, COMMAND]);
    // It was built with its default stores from the packages already.
    install.arg("--no-default-features");
    command::run(install.arg("--root").arg(outside))?;
    let mut fencelock = Command::new(outside.join("bin/fencelock"));
    fencelock.args(["--store", store, "run", "installed", "--"]);
    let token = output(fencelock.args(["printenv", "FENCELOCK_TOKEN"]))?;
    token.trim().parse::<u64>().context("no token")?;
    Ok(())
}

/// The workspace's lock file and profile let it reuse the dependencies that are built already.
fn write_consumer(folder: &Path, dependencies: &str) -> Result<()> {
    let manifest = format!(
        "[package]\n\
         name = 'consumer'\n\
         edition = '2024'\n\
         [profile.dev.package.'*']\n\
         debug = false\n\
         [profile.dev.package]\n\
         crypto-bigint.opt-level = 1\n\
         sha2.opt-level = 1\n\
         [dependencies]\n\
         {dependencies}"
    );
    fs::create_dir_all(folder.join("src"))?;
    fs::write(folder.join("Cargo.toml"), manifest)?;
    fs::copy(root().join("Cargo.lock"), folder.join("Cargo.lock"))?;
    fs::copy(root().join(CONSUMER), folder.join("src/main.rs"))?;
    Ok(())
}

fn cargo_in(folder: &Path) -> Command {
    let mut cargo = cargo();
    cargo.current_dir(folder).env("CARGO_TARGET_DIR", target());
    cargo
}
