//! This program, started again as a client that spends all its time inside store calls.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{ExitCode, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fencelock_core::store::Settings;
use fencelock_core::{ErrorKind, Locks};
use fencelock_file::FileStore;
use rustix::fs::Mode;
use rustix::process::{Pid, Signal, getppid, kill_process, umask};
use tokio::process::{Child, Command};

use crate::disk::url;

const FOLDER: &str = "FENCELOCK_FILE_TEST_FOLDER";
const NAME: &str = "FENCELOCK_FILE_TEST_NAME";

/// Each turn adds a line to the file `log` in the folder. Dropping it kills the process.
pub(crate) struct Worker(pub(crate) Child);

impl Worker {
    pub(crate) fn command(program: &Path, folder: &Path, name: &str) -> Command {
        let mut command = Command::new(program);
        command.env(FOLDER, folder).env(NAME, name);
        command.stdin(Stdio::null()).kill_on_drop(true);
        command
    }

    pub(crate) fn start(folder: &Path, name: &str) -> Result<Self> {
        let program = std::env::current_exe()?;
        Ok(Self(Self::command(&program, folder, name).spawn()?))
    }

    pub(crate) fn pid(&self) -> Result<u32> {
        self.0.id().context("the worker ended")
    }

    pub(crate) fn signal(&self, signal: Signal) -> Result<()> {
        let pid = Pid::from_raw(self.pid()?.try_into()?).context("no pid")?;
        Ok(kill_process(pid, signal)?)
    }

    pub(crate) async fn kill(mut self) -> Result<()> {
        ensure!(self.0.try_wait()?.is_none(), "a worker failed");
        Ok(self.0.kill().await?)
    }
}

/// One line of the log.
#[derive(Debug)]
pub(crate) struct Turn {
    pub(crate) pid: u32,
    pub(crate) token: u64,
    /// The guard was still held after the line was written.
    pub(crate) sure: bool,
}

pub(crate) fn turns(folder: &Path) -> Result<Vec<Turn>> {
    let text = fs::read_to_string(folder.join("log"))?;
    let mut turns: Vec<Turn> = Vec::new();
    for line in text.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [pid, token] => turns.push(Turn {
                pid: pid.parse()?,
                token: token.parse()?,
                sure: false,
            }),
            [pid] => {
                let pid: u32 = pid.parse()?;
                let turn = turns.iter_mut().rfind(|turn| turn.pid == pid);
                turn.context("no turn to confirm")?.sure = true;
            }
            _ => anyhow::bail!("the log has the line {line:?}"),
        }
    }
    Ok(turns)
}

pub(crate) fn work_if_asked() -> Option<ExitCode> {
    let folder = PathBuf::from(std::env::var_os(FOLDER)?);
    let run = || {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_all().build()?.block_on(work(&folder))
    };
    if let Err(error) = run() {
        eprintln!("worker: {error:#}");
    }
    Some(ExitCode::FAILURE)
}

async fn work(folder: &Path) -> Result<()> {
    umask(Mode::RWXG | Mode::RWXO);
    let (parent, pid, name) = (getppid(), std::process::id(), std::env::var(NAME)?);
    let mut settings = Settings::default();
    settings.ttl = Duration::from_millis(300);
    settings.request_timeout = Duration::from_secs(60);
    let locks = Locks::new(FileStore::connect(url(folder)?, settings).await?);
    let mut log = File::options().append(true).open(folder.join("log"))?;
    // Lines of one length never straddle a page, where a kill could cut them.
    let mut write = |line: String| log.write_all(format!("{line:<63}\n").as_bytes());
    while getppid() == parent {
        let guard = match locks.lock(&name).fair().await {
            // A freeze makes calls time out. Any other error ends the worker, and fails the case.
            Err(e) if e.kind() == ErrorKind::Unavailable && !e.cause().contains("cannot") => {
                ensure!(!e.cause().contains("damaged"), e);
                continue;
            }
            guard => guard?,
        };
        write(format!("{pid} {}", guard.token()))?;
        tokio::task::yield_now().await;
        if guard.is_held() {
            write(pid.to_string())?;
        }
        let _ = guard.unlock().await;
    }
    Ok(())
}
