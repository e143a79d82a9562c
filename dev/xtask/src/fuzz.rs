//! `cargo xtask fuzz`.

use std::fs;

use anyhow::{Context, Result, ensure};

use crate::command::{self, cargo, root, target};

/// The parsers have no `unsafe`, so a sanitizer would find nothing, and a stable compiler will do.
const RUN: &str = "fuzz run parsers --fuzz-dir dev/fuzz --features full --sanitizer none --dev";
const LIMITS: &str =
    "-max_len=65536 -timeout=5 -rss_limit_mb=1024 -print_final_stats=1 -verbosity=0";

/// With no `names`, it runs every parser that has samples.
pub(crate) fn run(seconds: &str, names: &[&str]) -> Result<()> {
    let seconds: u32 = seconds
        .parse()
        .context("give the seconds for each parser")?;
    let mut failed = Vec::new();
    let mut count = 0;
    for entry in fs::read_dir(root().join("dev/fuzz/samples"))? {
        let samples = entry?.path();
        let name = samples.file_stem().unwrap_or_default().to_string_lossy();
        if !names.is_empty() && !names.contains(&&*name) {
            continue;
        }
        count += 1;
        let corpus = target().join("fuzz/corpus").join(&*name);
        fs::create_dir_all(&corpus)?;
        for (number, line) in fs::read_to_string(&samples)?.lines().enumerate() {
            let sample = line.replace("\\n", "\n").replace("\\r", "\r");
            fs::write(corpus.join(number.to_string()), sample)?;
        }
        let mut fuzz = cargo();
        fuzz.args(RUN.split(' '))
            .arg("--target-dir")
            .arg(target().join("fuzz"));
        fuzz.arg(corpus).arg("--").args(LIMITS.split(' '));
        fuzz.arg(format!("-max_total_time={seconds}"));
        // Reading the system's authorities for each URL with TLS would take nearly all the time.
        fuzz.env("SSL_CERT_FILE", "/dev/null")
            .env_remove("SSL_CERT_DIR");
        if command::run(fuzz.env("FENCELOCK_PARSER", &*name)).is_err() {
            failed.push(name.into_owned());
        }
    }
    ensure!(
        count >= names.len(),
        "each name must be that of a file in dev/fuzz/samples"
    );
    ensure!(failed.is_empty(), "these failed: {failed:?}");
    Ok(())
}
