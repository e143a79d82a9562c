//! The job's process group.

use std::ffi::OsString;
use std::io;
use std::process::Child;

use rustix::io::Errno;
use rustix::process::{self, Pid, Signal, WaitOptions, WaitStatus};
use tokio::signal::unix::{SignalKind, signal};

use super::helpers;
use crate::failure::{Exit, Failure};
use crate::output;

/// The exit status by which a shell reports death by a signal.
pub(super) fn signal_code(signal: i32) -> u8 {
    u8::try_from(128 + signal).unwrap_or(u8::MAX)
}

pub(super) struct Job {
    /// Also the id of its first process.
    group: Pid,
    /// How the first process ended.
    status: Option<WaitStatus>,
    gone: bool,
    keeper: Option<Child>,
    children: tokio::signal::unix::Signal,
}

impl Job {
    /// Makes a job that is stopped just short of running `command`. SIGCONT starts it.
    pub(super) async fn prepare(
        command: &[OsString],
        environment: &[(&str, String)],
    ) -> Result<Self, Failure> {
        Self::spawn(command, environment).await.map_err(|error| {
            Failure::new(Exit::CannotRun, format!("cannot start the job: {error}"))
        })
    }

    async fn spawn(command: &[OsString], environment: &[(&str, String)]) -> io::Result<Self> {
        // The job's orphans must be reaped for its group to be gone, and a container's first
        // process often does not do that.
        #[cfg(target_os = "linux")]
        let _ = process::set_child_subreaper(Some(process::getpid()));
        let children = signal(SignalKind::child())?;
        let gate = helpers::gate(command)?
            .envs(environment.iter().cloned())
            .spawn()?;
        let mut job = Self {
            group: Pid::from_child(&gate),
            status: None,
            gone: false,
            keeper: None,
            children,
        };
        job.keeper = Some(helpers::keeper(job.group)?.spawn()?);
        while job.reap().is_none() && job.status.is_none() {
            job.changed().await;
        }
        Ok(job)
    }

    pub(super) fn group(&self) -> Pid {
        self.group
    }

    pub(super) fn status(&self) -> Option<WaitStatus> {
        self.status
    }

    pub(super) fn signal(&self, signal: Signal) {
        // It fails if the group is gone, or if all of it belongs to another user.
        let _ = process::kill_process_group(self.group, signal);
    }

    /// Resolves when a child may have stopped or ended.
    pub(super) async fn changed(&mut self) {
        self.children.recv().await;
    }

    /// Collects the children that ended, and returns the signal that has just stopped the job.
    pub(super) fn reap(&mut self) -> Option<Signal> {
        let mut stop = None;
        while let Ok(Some((pid, status))) =
            process::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED)
        {
            if let Some(signal) = status.stopping_signal() {
                if pid == self.group || process::getpgid(Some(pid)) == Ok(self.group) {
                    stop = stop.or(Signal::from_named_raw(signal));
                }
            } else if pid == self.group {
                self.status = Some(status);
            } else if self.keeper.as_ref().map(Pid::from_child) == Some(pid) {
                self.replace_keeper(status);
            }
        }
        stop
    }

    fn replace_keeper(&mut self, status: WaitStatus) {
        // One that exits by itself would do so again.
        let killed = status.signaled();
        let keeper = killed.then(|| helpers::keeper(self.group).and_then(|mut new| new.spawn()));
        self.keeper = keeper.and_then(Result::ok);
        if self.keeper.is_none() {
            output::say(
                "warning: the job's keeper is gone; if fencelock is killed, the job may run on",
            );
        }
    }

    /// Whether every process of the group has ended, as of the last [`reap`](Self::reap).
    pub(super) fn is_gone(&mut self) -> bool {
        self.gone |= self.status.is_some()
            && process::test_kill_process_group(self.group) == Err(Errno::SRCH);
        self.gone
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if !self.gone {
            self.signal(Signal::KILL);
        }
        // It must not see its pipe close: the group's id may be someone else's by then.
        if let Some(keeper) = &mut self.keeper {
            let _ = keeper.kill();
            let _ = keeper.wait();
        }
    }
}
