//! `fencelock run`, again and again, with a child that reads and writes as a worker does.
//!
//! All that the history knows of these locks is what the children wrote while they lived.

use std::io::{self, BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{JoinHandle, sleep};

use anyhow::{Context, Result, bail};
use fastrand::Rng;
use fencelock_conformance::history::{Entry, Event, Nanos, Release};
use rustix::process::{Pid, Signal, kill_process};

use crate::journal::Journal;
use crate::plan::COMMAND;
use crate::protocol::{CHILD_SETUP, ChildSetup, FromWorker, WorkerSetup, now, send};
use crate::worker_process::this_program;

/// Dropping it kills the `fencelock` that runs, and not its child.
pub(crate) struct Commands {
    state: Arc<Mutex<State>>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct State {
    /// It is not reaped while it is here.
    running: Option<Pid>,
    killed: Option<Nanos>,
}

fn locked(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Commands {
    pub(crate) fn start(setup: &WorkerSetup, journal: &Arc<Journal>) -> Self {
        let state = Arc::default();
        let repeater = Repeater {
            setup: setup.clone(),
            journal: Arc::clone(journal),
            state: Arc::clone(&state),
        };
        let thread = std::thread::spawn(move || {
            if let Err(error) = repeater.run() {
                repeater.journal.facts().broken = Some(format!("{error:#}"));
            }
        });
        Self {
            state,
            thread: Some(thread),
        }
    }

    pub(crate) fn signal(&self, signal: Signal) {
        if let Some(pid) = locked(&self.state).running {
            let _ = kill_process(pid, signal);
        }
    }

    pub(crate) fn has_finished(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }
}

impl Drop for Commands {
    fn drop(&mut self) {
        locked(&self.state).killed = Some(now());
        self.signal(Signal::KILL);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

struct Repeater {
    setup: WorkerSetup,
    journal: Arc<Journal>,
    state: Arc<Mutex<State>>,
}

impl Repeater {
    fn run(&self) -> Result<()> {
        let mut rng = Rng::with_seed(self.setup.seed);
        // Above the ids of the worker's own guards.
        for guard in self.setup.process * 1_000_000_000 + 900_000_000.. {
            let child = ChildSetup {
                worker: self.setup.worker,
                guard,
                asked: now(),
                pause: self.setup.ttl.mul_f64(rng.f64() / 2.0),
            };
            let is_finishing = self.journal.facts().is_finishing;
            let mut state = locked(&self.state);
            if is_finishing || state.killed.is_some() {
                break;
            }
            let mut process = self.spawn(&child)?;
            state.running = Some(Pid::from_child(&process));
            drop(state);
            let served = self.serve(&mut process);
            locked(&self.state).running = None;
            served?;
            self.check_exit(process)?;
            sleep(self.setup.rest.mul_f64(rng.f64() / 4.0));
        }
        Ok(())
    }

    fn spawn(&self, child: &ChildSetup) -> Result<Child> {
        let ttl = self.setup.ttl.as_secs_f64().to_string();
        Command::new(env!("CARGO_BIN_EXE_fencelock"))
            .args(["--store", &self.setup.url, "--ttl", &ttl])
            .args(["run", "-w", &ttl, COMMAND, "--"])
            .arg(this_program()?)
            .env(CHILD_SETUP, serde_json::to_string(child)?)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0)
            .spawn()
            .context("cannot start fencelock")
    }

    /// Returns when `fencelock` and all that it started have ended.
    fn serve(&self, process: &mut Child) -> Result<()> {
        let mut input = process.stdin.take().context("no input")?;
        let output = process.stdout.take().context("no output")?;
        for line in BufReader::new(output).lines() {
            let mut message = serde_json::from_str(&line?)?;
            let killed = locked(&self.state).killed;
            let mut facts = self.journal.facts();
            if let Some(killed) = killed.filter(|_| facts.frees_at_once) {
                discount_after(killed, &mut message);
            }
            let answer = facts.receive(self.setup.worker, message);
            drop(facts);
            // The child may be killed at any time.
            let _ = answer.map_or(Ok(()), |answer| send(&mut input, &answer));
        }
        Ok(())
    }

    fn check_exit(&self, mut process: Child) -> Result<()> {
        let complaint = io::read_to_string(process.stderr.take().context("no output")?)?;
        let status = process.wait()?;
        let was_killed = locked(&self.state).killed.is_some();
        let mut facts = self.journal.facts();
        match status.code() {
            Some(0 | 69 | 75) => {}
            Some(76) => facts.jobs.commands_stopped += 1,
            Some(77 | 78) if now() < facts.refusals_until => {}
            None if was_killed => {}
            _ => bail!("`fencelock run` ended with {status}: {complaint}"),
        }
        Ok(())
    }
}

/// The manual says that a child outlives such a lock by the moment that it takes to kill it.
fn discount_after(killed: Nanos, message: &mut FromWorker) {
    if let FromWorker::Record(Entry { at, event }) = message
        && *at > killed
    {
        match event {
            Event::Granted { held, .. } => *held = false,
            Event::Held { guard } => {
                *event = Event::Released {
                    guard: *guard,
                    outcome: Release::Dropped,
                };
            }
            _ => {}
        }
    }
}
