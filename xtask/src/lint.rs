//! `cargo xtask lint`.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::command::{self, cargo};

const PROTOC_MANIFEST: &str = "tools/protoc/Cargo.toml";
const FACADE_FEATURES: [&str; 7] = ["", "file", "redis", "etcd", "zookeeper", "mysql", "full"];

/// Runs every check, also after one has failed.
pub(crate) fn run() -> Result<()> {
    let mut checks = vec![
        check("fmt --all --check"),
        check(&format!("fmt --manifest-path {PROTOC_MANIFEST} --check")),
        clippy("--workspace --all-targets --all-features"),
        clippy(&format!("--manifest-path {PROTOC_MANIFEST}")),
    ];
    // As users build them. With the tests, a development dependency could lend a missing feature.
    checks.extend(FACADE_FEATURES.map(|feature| {
        clippy(&format!(
            "--package fencelock --no-default-features --features={feature}"
        ))
    }));
    checks.push(clippy("--package fencelock-cli"));
    checks.push(clippy("--package fencelock --all-targets"));
    // Libraries only: the command has the facade's name, and would overwrite its pages.
    let mut rustdoc = check("doc --locked --workspace --lib --all-features --no-deps");
    rustdoc.env("RUSTDOCFLAGS", "-D warnings");
    checks.push(rustdoc);

    let failures: Vec<String> = checks
        .iter_mut()
        .filter_map(|check| command::run(check).err())
        .map(|error| format!("{error:#}"))
        .collect();
    ensure!(
        failures.is_empty(),
        "these checks failed:\n  {}",
        failures.join("\n  ")
    );
    Ok(())
}

fn clippy(selection: &str) -> Command {
    check(&format!("clippy --locked {selection} -- -D warnings"))
}

fn check(args: &str) -> Command {
    let mut cargo = cargo();
    cargo.args(args.split(' '));
    cargo
}
