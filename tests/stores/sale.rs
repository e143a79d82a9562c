use std::ffi::OsStr;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use fencelock_conformance::skip;
use fencelock_testbed::Kind;

/// Makes this program the example, which is compiled into it, so that it cannot be out of date.
pub(crate) const BE_THE_EXAMPLE: &str = "FENCELOCK_TEST_BE_THE_FLASH_SALE";

pub(crate) fn sells_exactly_the_stock_by_default() -> Result<()> {
    match cfg!(feature = "file") {
        true => check_sale(&[]),
        false => Err(skip("this needs `--features file`")),
    }
}

pub(crate) fn sells_exactly_the_stock_on(kind: Kind) -> Result<()> {
    let (url, _server) = crate::serve(kind)?;
    let config = tempfile::NamedTempFile::new()?;
    std::fs::write(&config, format!("store = '{url}'"))?;
    check_sale(&["--config".as_ref(), config.path().as_os_str()])
}

fn check_sale(arguments: &[&OsStr]) -> Result<()> {
    let mut example = Command::new(std::env::current_exe()?);
    let output = example.env(BE_THE_EXAMPLE, "1").args(arguments).output()?;
    ensure!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let report = String::from_utf8(output.stdout)?;
    let figures = |start: &str| -> Result<Vec<usize>> {
        let line = report.lines().find(|line| line.starts_with(start));
        let words = line.with_context(|| report.clone())?.split_whitespace();
        Ok(words.filter_map(|word| word.parse().ok()).collect())
    };
    // Whether the last item goes twice is up to the scheduler. That some buyer gets two is not.
    ensure!(
        figures("With a mutex")?[1] > 0,
        "the sale is safe without a lock:\n{report}"
    );
    ensure!(figures("With fencelock")? == [50, 0], "{report}");
    Ok(())
}
