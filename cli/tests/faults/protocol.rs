//! What the runner and a worker tell each other, as lines of JSON on the worker's standard streams.
//!
//! A line is written to the pipe whole and at once, so SIGKILL loses nothing that a worker has said.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use fencelock_conformance::history::{Entry, GuardId, Nanos, Style};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::plan::Bug;
use crate::resource::{Access, Snapshot};

/// The variable that makes a process a worker. It holds a [`WorkerSetup`].
pub(crate) const WORKER_SETUP: &str = "FENCELOCK_FAULTS_WORKER";

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct WorkerSetup {
    pub(crate) worker: usize,
    /// Differs for each process of a run.
    pub(crate) process: u64,
    pub(crate) url: String,
    pub(crate) ttl: Duration,
    /// About how long a task rests between turns.
    pub(crate) rest: Duration,
    pub(crate) seed: u64,
    pub(crate) bug: Option<Bug>,
    /// The file in which a worker offers a ticket to all.
    pub(crate) ticket_file: PathBuf,
    /// Where PostgreSQL is, if that is the store.
    pub(crate) database_ports: Vec<u16>,
    /// As in [`ToWorker::RefusalsUntil`].
    pub(crate) refusals_until: Nanos,
}

/// The variable that makes a process the child of a `fencelock run`. It holds a [`ChildSetup`].
pub(crate) const CHILD_SETUP: &str = "FENCELOCK_FAULTS_CHILD";

#[derive(Serialize, Deserialize)]
pub(crate) struct ChildSetup {
    pub(crate) worker: usize,
    pub(crate) guard: GuardId,
    pub(crate) asked: Nanos,
    /// Between its read and its write.
    pub(crate) pause: Duration,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum FromWorker {
    Record(Entry),
    /// Stamp the token on a set, and read it.
    Read(Access),
    /// Write back what was read, with the guard's id added.
    Write(Access, Snapshot),
    /// The assignment with this number has come as far as it was told to.
    Reached(usize, GuardId),
    /// All tasks have ended. The client stays connected.
    Idle,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum ToWorker {
    /// The set after a read or a write, or `None` if the token was refused.
    Answer(GuardId, Option<Snapshot>),
    /// Take a lock, however long that takes, and do one turn of work under it.
    Assignment(Assignment),
    /// Let paused assignments write.
    Resume,
    /// How long to rest between batches, on average.
    Rest(Duration),
    /// Make the wall clock wrong by so many seconds.
    SetClock(i64),
    /// Until then, a fault accounts for a refused login or a full store.
    RefusalsUntil(Nanos),
    Finish,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Assignment {
    pub(crate) number: usize,
    /// Which mutex, if the style takes one.
    pub(crate) name: usize,
    pub(crate) style: Style,
    /// Stop between the read and the write, or as a shared holder, until [`ToWorker::Resume`].
    pub(crate) pauses: bool,
}

pub(crate) fn send(pipe: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    pipe.write_all(&line)
}

/// The same for every process of this machine.
pub(crate) fn now() -> Nanos {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec.unsigned_abs() * 1_000_000_000 + time.tv_nsec.unsigned_abs()
}
