//! The runner's end of the worker processes.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;

use anyhow::{Context, Result};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

use crate::commands::Commands;
use crate::journal::Journal;
use crate::plan::COMMAND_WORKERS;
use crate::protocol::{ToWorker, WORKER_SETUP, WorkerSetup, send};

/// Dropping it kills the process.
pub(crate) struct WorkerProcess {
    child: Child,
    input: Arc<Input>,
    listener: Option<JoinHandle<()>>,
    /// Whatever kills or freezes the worker does the same to its `fencelock run`.
    commands: Option<Commands>,
}

struct Input {
    pipe: Mutex<ChildStdin>,
    is_killed: AtomicBool,
}

impl Input {
    fn tell(&self, message: &ToWorker) {
        let mut pipe = self.pipe.lock().unwrap_or_else(PoisonError::into_inner);
        // The listener reports a worker that has died.
        let _ = send(&mut *pipe, message);
    }
}

impl WorkerProcess {
    pub(crate) fn start(setup: &WorkerSetup, journal: &Arc<Journal>) -> Result<Self> {
        let mut child = Command::new(this_program()?)
            .env(WORKER_SETUP, serde_json::to_string(setup)?)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            // If the runner dies, a running worker sees its pipe close, and a frozen one is sent
            // SIGHUP because its group is orphaned.
            .process_group(0)
            .spawn()
            .context("cannot start a worker")?;
        let output = child.stdout.take().context("a worker has no output")?;
        let input = Arc::new(Input {
            pipe: Mutex::new(child.stdin.take().context("a worker has no input")?),
            is_killed: AtomicBool::new(false),
        });
        let worker = setup.worker;
        let commands = (worker < COMMAND_WORKERS).then(|| Commands::start(setup, journal));
        let journal = Arc::clone(journal);
        let back = Arc::clone(&input);
        let listener = std::thread::spawn(move || {
            for text in BufReader::new(output).lines().map_while(Result::ok) {
                let Ok(message) = serde_json::from_str(&text) else {
                    journal.facts().broken = Some(format!("worker {worker} said {text:?}"));
                    return;
                };
                let answer = journal.facts().receive(worker, message);
                if let Some(answer) = answer {
                    back.tell(&answer);
                }
            }
            if !back.is_killed.load(SeqCst) {
                journal.facts().broken = Some(format!("worker {worker} ended by itself"));
            }
        });
        Ok(Self {
            child,
            input,
            listener: Some(listener),
            commands,
        })
    }

    pub(crate) fn tell(&self, message: &ToWorker) {
        self.input.tell(message);
    }

    /// Returns when the journal has all that the worker ever said.
    pub(crate) fn kill(&mut self) {
        self.input.is_killed.store(true, SeqCst);
        let _ = self.child.kill();
        self.commands = None;
        let _ = self.child.wait();
        if let Some(listener) = self.listener.take() {
            let _ = listener.join();
        }
    }

    pub(crate) fn freeze(&self) -> Result<()> {
        let pid = Pid::from_child(&self.child);
        kill_process(pid, Signal::STOP)?;
        self.signal_command(Signal::STOP);
        let events = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        retry_on_intr(|| waitid(WaitId::Pid(pid), events))?;
        Ok(())
    }

    pub(crate) fn thaw(&self) -> Result<()> {
        self.signal_command(Signal::CONT);
        Ok(kill_process(Pid::from_child(&self.child), Signal::CONT)?)
    }

    fn signal_command(&self, signal: Signal) {
        if let Some(commands) = &self.commands {
            commands.signal(signal);
        }
    }

    pub(crate) fn has_running_command(&self) -> bool {
        self.commands.as_ref().is_some_and(|it| !it.has_finished())
    }
}

impl Drop for WorkerProcess {
    fn drop(&mut self) {
        self.kill();
    }
}

pub(crate) fn this_program() -> Result<PathBuf> {
    if cfg!(target_os = "linux") {
        // This still works when a build has replaced the file during a long run.
        return Ok(format!("/proc/{}/exe", std::process::id()).into());
    }
    Ok(std::env::current_exe()?)
}
