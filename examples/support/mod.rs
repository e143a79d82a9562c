//! Starts a short example: on the store that its argument names, or as a test.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Parser;
use libtest_mimic::Trial;

/// It has a name, so that all clients in this process share it.
const MEMORY: &str = "memory://example";

/// An example of fencelock, which checks its own outcome.
#[derive(Parser)]
struct Arguments {
    /// The store
    #[arg(default_value = MEMORY)]
    url: String,
}

pub(crate) fn run(story: impl AsyncFn(&str) -> Result<()> + Send + 'static) -> Result<ExitCode> {
    let tell = move |url: &str| {
        let story = async { tokio::time::timeout(Duration::from_secs(120), story(url)).await };
        let outcome = tokio::runtime::Runtime::new()?.block_on(story);
        outcome.context("the example did not finish")?
    };
    if !cfg!(test) {
        return tell(&Arguments::parse().url).map(|()| ExitCode::SUCCESS);
    }
    // Under `cargo test` the arguments are filters and flags.
    let name = concat!("example::", env!("CARGO_CRATE_NAME"));
    let trial = Trial::test(
        name,
        move || Ok(tell(MEMORY).map_err(|e| format!("{e:#}"))?),
    );
    let arguments = libtest_mimic::Arguments::from_args();
    Ok(libtest_mimic::run(&arguments, vec![trial]).exit_code())
}
