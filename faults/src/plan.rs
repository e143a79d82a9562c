use std::path::PathBuf;
use std::time::Duration;

use fencelock_conformance::history::FaultKind;
use serde::{Deserialize, Serialize};

use crate::Store;

pub(crate) const WORKERS: usize = 6;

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

/// What one run is to do.
#[derive(Clone, Debug)]
pub struct Plan {
    /// Where the locks are.
    pub store: Store,
    /// Fixes the order of the faults, their victims and lengths, and each task's choices. The
    /// timing of real processes is beyond it.
    pub seed: u64,
    /// The kinds of fault to draw from. Each strikes once before any strikes twice.
    pub kinds: Vec<FaultKind>,
    /// The fewest faults.
    pub faults: usize,
    /// The fewest acquisitions. The workers are paced to reach it as the faults end. If they
    /// cannot, up to four times as many faults strike.
    pub acquisitions: usize,
    /// The clients' `ttl`.
    pub ttl: Duration,
    /// How long anything may take that must happen. It tells stuck from slow, on a busy machine.
    pub patience: Duration,
    /// Whether to print a line after each round of faults.
    pub shows_progress: bool,
    /// A bug to plant.
    pub bug: Option<Bug>,
    /// Where the history of a failed run goes.
    pub folder: PathBuf,
}

impl Plan {
    /// Each kind of fault that the store can meet, once.
    pub fn short(store: Store, folder: impl Into<PathBuf>) -> Self {
        let kinds = store.kinds();
        Self {
            store,
            seed: 1,
            faults: kinds.len(),
            kinds,
            acquisitions: 200,
            ttl: Duration::from_secs(2),
            patience: Duration::from_secs(60),
            shows_progress: false,
            bug: None,
            folder: folder.into(),
        }
    }
}

/// A deliberate bug, which shows that a run can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Bug {
    /// The resource ignores tokens.
    NoTokenChecks,
    /// Guards never report their loss.
    AlwaysHeld,
    /// One worker's tokens run ahead of the others'. The resource ignores tokens too, or it would
    /// soon refuse all the others.
    SkewedTokens,
    /// One worker never releases its last lock.
    LeakedGuard,
}
