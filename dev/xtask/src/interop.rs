//! `cargo xtask interop`.

use std::process::ExitCode;

use anyhow::Result;

use crate::install;
use crate::test::{self, FAILED};

/// The tests of one server each. On the newer servers, the conformance suite runs too.
const ON_NEWER_SERVERS: [(&str, &str); 2] = [("etcd", "etcd::"), ("zookeeper", "zookeeper::")];

/// With arguments for the test program, runs only the peers' tests on the usual servers.
pub(crate) fn run(test_args: &[&str]) -> Result<ExitCode> {
    let servers = install::servers()?;
    let peers = install::peers()?;
    let release = install::release()?;
    let mut variables = vec![("FENCELOCK_PEERS", peers.folder.as_path())];
    variables.extend(
        release
            .as_deref()
            .map(|folder| ("FENCELOCK_RELEASED", folder)),
    );

    let mut code = test::cargo_test_on(
        &servers,
        &[
            "--no-fail-fast",
            "--test",
            "interop",
            "--test",
            "upgrade",
            "--",
        ],
        test_args,
        &variables,
    )?;
    if test_args.is_empty() {
        if code <= FAILED {
            let election = ["--test", "kubernetes", "--"];
            code = code.max(test::cargo_test_on(
                &servers,
                &election,
                &["client_go::"],
                &variables,
            )?);
        }
        for (program, filter) in ON_NEWER_SERVERS {
            // It was interrupted.
            if code > FAILED {
                break;
            }
            eprintln!("Again, with the conformance suite, on the newer {program}");
            let targets = [
                "--no-fail-fast",
                "--test",
                "interop",
                "--test",
                program,
                "--",
            ];
            let newer = test::cargo_test_on(&peers.newer_servers, &targets, &[filter], &variables)?;
            code = code.max(newer);
        }
    }
    servers.warn_of_gaps();
    Ok(ExitCode::from(code))
}
