//! A second opinion on a history, from Porcupine. Its model of the locks is in `dev/tools/porcupine`.

use std::fmt;
use std::io::{BufWriter, Write};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use fencelock_conformance::history::{Entry, Expectations};
use serde::Deserialize;

use crate::protocol::send;

/// The variable in which xtask names the program.
const PROGRAM: &str = "FENCELOCK_PORCUPINE";

#[derive(Deserialize)]
pub(crate) struct Opinion {
    checked: usize,
    /// Guards that a declared fault hit.
    left_out: usize,
    /// The locks whose operations have no legal order.
    pub(crate) illegal: Vec<String>,
    /// Those for which it gave up the search.
    undecided: Vec<String>,
}

impl Opinion {
    pub(crate) fn accepts(&self) -> bool {
        self.checked > 0 && self.illegal.is_empty() && self.undecided.is_empty()
    }
}

impl fmt::Display for Opinion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Porcupine checked {} guards, and left out {}",
            self.checked, self.left_out
        )?;
        if !self.accepts() {
            write!(
                f,
                ". ILLEGAL: {:?}. Undecided: {:?}",
                self.illegal, self.undecided
            )?;
        }
        Ok(())
    }
}

pub(crate) fn judge(history: &[Entry], expectations: &Expectations) -> Result<Option<Opinion>> {
    let Some(program) = std::env::var_os(PROGRAM).filter(|program| !program.is_empty()) else {
        return Ok(None);
    };
    let mut porcupine = Command::new(program)
        .arg(format!("-ttl={}ns", expectations.ttl.as_nanos()))
        .arg(format!(
            "-declared={}",
            serde_json::to_string(&expectations.token_only_under)?
        ))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .context("cannot start Porcupine")?;
    let mut input = BufWriter::new(porcupine.stdin.take().context("no input")?);
    history
        .iter()
        .try_for_each(|entry| send(&mut input, entry))?;
    input.flush()?;
    drop(input);
    let output = porcupine.wait_with_output()?;
    ensure!(
        output.status.success(),
        "Porcupine ended with {}",
        output.status
    );
    Ok(Some(serde_json::from_slice(&output.stdout)?))
}
