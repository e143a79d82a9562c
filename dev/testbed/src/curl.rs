//! Requests to a server on loopback, by curl.

use std::process::Command;

use anyhow::{Context, Result, ensure};

/// Returns the reply's body. It does not verify a certificate, since the server is the testbed's own.
///
/// # Errors
/// If there is no reply, or it is an error.
pub fn curl(url: &str, arguments: &[&str]) -> Result<String> {
    let output = Command::new("curl")
        .args([
            "--disable",
            "--silent",
            "--show-error",
            "--fail-with-body",
            "--insecure",
        ])
        .args(["--noproxy", "*", "--max-time", "30"])
        .args(arguments)
        .arg(url)
        .output()
        .context("cannot run curl")?;
    let [body, complaint] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    ensure!(output.status.success(), "{complaint}{body}");
    Ok(body.into_owned())
}
