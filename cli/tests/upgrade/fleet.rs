//! One store, and processes of either version that take its locks.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fencelock::{Config, Guarantees};
use fencelock_conformance::skip;
use fencelock_testbed::{Kind, Server};
use tempfile::TempDir;

/// The variable that makes this program today's candidate.
pub(crate) const BE_A_CANDIDATE: &str = "FENCELOCK_TEST_CANDIDATE";

/// A waiter that nobody wakes looks again after half of this, which is longer than [`WAIT_LIMIT`].
const LONG_TTL: &str = "120s";
const WAIT_LIMIT: Duration = Duration::from_secs(40);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Version {
    Released,
    Today,
}

/// The arguments of `run` that ask for a lock, or an election's name.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Lock {
    Run(&'static str),
    Election(&'static str),
}

pub(crate) struct Fleet {
    released: PathBuf,
    pub(crate) server: Option<Server>,
    pub(crate) folder: TempDir,
    pub(crate) ttl: &'static str,
    /// A planted bug: today's version keeps its locks in another place, as after a change of format.
    pub(crate) has_moved_its_locks: bool,
}

impl Fleet {
    /// With no kind of server, it has an embedded store.
    pub(crate) fn start(kind: Option<Kind>) -> Result<Self> {
        let released = std::env::var_os("FENCELOCK_RELEASED");
        let released =
            released.ok_or_else(|| skip("needs the release: run `cargo xtask interop`"))?;
        Ok(Self {
            released: released.into(),
            server: kind.map(Server::start).transpose()?,
            folder: TempDir::new()?,
            ttl: LONG_TTL,
            has_moved_its_locks: false,
        })
    }

    fn url(&self, version: Version) -> String {
        let embedded = || format!("file://{}/locks", self.folder.path().display());
        let url = self.server.as_ref().map_or_else(embedded, Server::url);
        let namespace = match version {
            Version::Today if self.has_moved_its_locks => "&namespace=moved",
            _ => "",
        };
        format!("{url}?ttl={}{namespace}", self.ttl)
    }

    /// Today's, from a client that only looks, so that the store stays as the release set it up.
    pub(crate) fn guarantees(&self) -> Result<Guarantees> {
        tokio::runtime::Runtime::new()?.block_on(async {
            let config = Config::from_url(self.url(Version::Today))?.read_only();
            let locks = config.connect().await?;
            let guarantees = locks.guarantees();
            locks.close().await;
            Ok(guarantees)
        })
    }

    /// `arguments` are separated by spaces.
    pub(crate) fn fencelock(&self, version: Version, arguments: &str) -> Command {
        let mut command = Command::new(match version {
            Version::Released => self.released.join("fencelock"),
            Version::Today => env!("CARGO_BIN_EXE_fencelock").into(),
        });
        command
            .args(["--store", &self.url(version)])
            .args(arguments.split(' '));
        command
    }

    /// What it prints. It must succeed.
    pub(crate) fn output(&self, version: Version, arguments: &str) -> Result<String> {
        let output = self.fencelock(version, arguments).output()?;
        ensure!(
            output.status.success(),
            "{version:?} {arguments}: {output:?}"
        );
        Ok(String::from_utf8(output.stdout)?.trim().to_owned())
    }

    pub(crate) fn expect_busy(&self, version: Version, lock: &str) -> Result<()> {
        let output = self
            .fencelock(version, &format!("run -n {lock} -- true"))
            .output()?;
        ensure!(
            output.status.code() == Some(75),
            "{version:?} tried {lock}: {output:?}"
        );
        Ok(())
    }

    pub(crate) fn ask(&self, version: Version, lock: Lock) -> Result<Request> {
        let mut command = match lock {
            Lock::Run(lock) => {
                let mut command = self.fencelock(version, &format!("run {lock} -- sh -c"));
                command.arg("echo $FENCELOCK_TOKEN; cat");
                command
            }
            Lock::Election(name) => {
                let mut command = Command::new(match version {
                    Version::Released => self.released.join("candidate"),
                    Version::Today => std::env::current_exe()?,
                });
                command
                    .env(BE_A_CANDIDATE, "1")
                    .args([&self.url(version), name]);
                command
            }
        };
        let mut process = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let output = BufReader::new(process.stdout.take().context("no output")?);
        let (sender, lines) = channel();
        std::thread::spawn(move || {
            output
                .lines()
                .map_while(Result::ok)
                .try_for_each(|it| sender.send(it))
        });
        Ok(Request {
            about: format!("{version:?} {lock:?}"),
            process,
            lines,
        })
    }
}

/// A process that waits for a lock or holds it. Dropping it kills the process.
pub(crate) struct Request {
    about: String,
    pub(crate) process: Child,
    lines: Receiver<String>,
}

impl Request {
    /// Waits for the grant.
    pub(crate) fn token(&self) -> Result<u64> {
        let line = self.lines.recv_timeout(WAIT_LIMIT);
        Ok(line
            .with_context(|| format!("{} was not granted", self.about))?
            .parse()?)
    }

    pub(crate) fn expect_waiting(&self) -> Result<()> {
        let line = self.lines.recv_timeout(Duration::from_millis(500));
        ensure!(
            line == Err(RecvTimeoutError::Timeout),
            "{} did not wait: {line:?}",
            self.about
        );
        Ok(())
    }

    pub(crate) fn release(mut self) -> Result<()> {
        // Waiting closes its input first.
        let status = self.process.wait()?;
        ensure!(status.success(), "{} ended with {status}", self.about);
        Ok(())
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
