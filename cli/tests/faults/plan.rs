//! What a run is to do: its workers, its locks, its faults and its amounts.

use std::path::PathBuf;
use std::time::Duration;

use fastrand::Rng;
use fencelock_conformance::history::{FaultKind, Style};
use serde::{Deserialize, Serialize};

use crate::store::Store;

pub(crate) const WORKERS: usize = 6;

/// The contended mutexes.
///
/// Few enough for steady contention, and enough for work to go on beside those that a fault blocks.
pub(crate) const NAMES: usize = 12;

/// Those, and then many that are seldom contended. Their locks cost little and travel in batches,
/// so they make up the traffic that a long run needs.
pub(crate) const ALL_NAMES: usize = NAMES + 200;

/// How many of the latter a worker asks for at once.
pub(crate) const BATCH: usize = 8;

pub(crate) fn name(number: usize) -> String {
    format!("set:{number}")
}

/// One contended lock of each other kind.
pub(crate) const READ_WRITE: &str = "read-write";
pub(crate) const SEMAPHORE: &str = "semaphore";
pub(crate) const ELECTION: &str = "election";

/// One lock for each common job.
pub(crate) const AT_LEAST_ONCE: &str = "at-least-once";
pub(crate) const AT_MOST_ONCE: &str = "at-most-once";
pub(crate) const TICKET: &str = "ticket";
pub(crate) const LEAD: &str = "lead";
pub(crate) const COMMAND: &str = "command";
pub(crate) const FENCED: &str = "fenced";

/// How many of the workers also have `fencelock run` at work, again and again.
pub(crate) const COMMAND_WORKERS: usize = 2;

pub(crate) const CAPACITY: u32 = 4;

pub(crate) const fn permits(permits: u32) -> Style {
    let capacity = CAPACITY;
    Style::Permits { permits, capacity }
}

/// The styles that take all of the read-write lock, the semaphore and the election.
pub(crate) const WHOLE: [Style; 3] = [Style::Write, permits(CAPACITY), Style::Campaign];

/// The lock that a style takes. Of the mutexes, it is the one with this number.
pub(crate) fn name_for(style: Style, number: usize) -> String {
    match style {
        Style::Read | Style::Write | Style::Downgrade => READ_WRITE.to_owned(),
        Style::Permits { .. } => SEMAPHORE.to_owned(),
        Style::Campaign => ELECTION.to_owned(),
        _ => name(number),
    }
}

pub(crate) fn contended_names() -> impl Iterator<Item = String> {
    let others = WHOLE.map(|style| name_for(style, 0));
    (0..NAMES).map(name).chain(others)
}

/// Some way to hold the lock that `whole` takes all of.
pub(crate) fn draw_style(whole: Style, rng: &mut Rng) -> Style {
    use Style::{Downgrade, Read, Write};
    match whole {
        Write => [Read, Read, Read, Write, Downgrade][rng.usize(..5)],
        Style::Permits { .. } => permits([1, 1, 2, 2, 3][rng.usize(..5)]),
        other => other,
    }
}

/// What one run is to do.
#[derive(Clone, Debug)]
pub(crate) struct Plan {
    /// Where the locks are.
    pub(crate) store: Store,
    /// Fixes the order of the faults, their victims and lengths, and each task's choices. The
    /// timing of real processes is beyond it.
    pub(crate) seed: u64,
    /// The kinds of fault to draw from. Each strikes once before any strikes twice.
    pub(crate) kinds: Vec<FaultKind>,
    /// The fewest faults.
    pub(crate) faults: usize,
    /// The fewest acquisitions. The workers are paced to reach it as the faults end. If they
    /// cannot, up to four times as many faults strike.
    pub(crate) acquisitions: usize,
    /// The clients' `ttl`.
    pub(crate) ttl: Duration,
    /// How long anything may take that must happen. It tells stuck from slow, on a busy machine.
    pub(crate) wait_limit: Duration,
    /// Whether a cut between servers goes on until they have noticed it, which shows that it works.
    /// Otherwise a short one may only delay their traffic.
    pub(crate) cuts_last_until_noticed: bool,
    /// Whether to print a line after each round of faults.
    pub(crate) shows_progress: bool,
    /// A bug to plant.
    pub(crate) bug: Option<Bug>,
    /// Where the history of a failed run goes.
    pub(crate) folder: PathBuf,
}

impl Plan {
    /// Each kind of fault that the store can meet, once.
    pub(crate) fn short(store: Store, folder: impl Into<PathBuf>) -> Self {
        let kinds = store.kinds();
        Self {
            store,
            seed: 1,
            faults: kinds.len(),
            kinds,
            acquisitions: 200,
            ttl: Duration::from_secs(2),
            wait_limit: Duration::from_secs(60),
            cuts_last_until_noticed: true,
            shows_progress: false,
            bug: None,
            folder: folder.into(),
        }
    }

    /// The other kinds of lock are not paced, so their traffic grows with the run's length.
    pub(crate) fn of_each_kind(&self) -> usize {
        (self.faults / 2).max(3)
    }
}

/// A deliberate bug, which shows that a run can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Bug {
    /// The resource ignores tokens.
    NoTokenChecks,
    /// Transactions on PostgreSQL outlive their locks, and leave out the fence that would stop them.
    NoFence,
    /// Guards never report their loss.
    AlwaysHeld,
    /// One worker's tokens run ahead of the others'. The resource ignores tokens too, or it would
    /// soon refuse all the others.
    SkewedTokens,
    /// One worker never releases its last lock.
    LeakedGuard,
}
