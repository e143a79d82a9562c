//! The sets that the locks protect. Each is a row with a fence, and is read and written whole.

use std::collections::HashMap;
use std::iter::successors;

use fencelock::Token;
use fencelock_conformance::history::GuardId;
use serde::{Deserialize, Serialize};

/// Who reads or writes which set, with which token.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Access {
    pub(crate) guard: GuardId,
    pub(crate) name: String,
    pub(crate) token: Token,
}

/// Stands for a set's items at one time, so that a long run need not copy them at every turn.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Snapshot(usize);

#[derive(Default)]
struct Row {
    fence: Option<Token>,
    set: Snapshot,
}

pub(crate) struct Resource {
    checks_tokens: bool,
    rows: HashMap<String, Row>,
    /// Every snapshot, as one item and the snapshot with the rest. They count from 1; 0 is empty.
    snapshots: Vec<(GuardId, Snapshot)>,
}

impl Resource {
    pub(crate) fn new(checks_tokens: bool) -> Self {
        Self {
            checks_tokens,
            rows: HashMap::new(),
            snapshots: Vec::new(),
        }
    }

    /// `SET fence = $token WHERE fence <= $token`, and then a read.
    pub(crate) fn read(&mut self, access: Access) -> Option<Snapshot> {
        let row = self.rows.entry(access.name).or_default();
        if self.checks_tokens && row.fence > Some(access.token) {
            return None;
        }
        row.fence = Some(access.token);
        Some(row.set)
    }

    /// `SET items = $read + $guard WHERE fence = $token`.
    pub(crate) fn write(&mut self, access: Access, read: Snapshot) -> Option<Snapshot> {
        let row = self.rows.entry(access.name).or_default();
        if self.checks_tokens && row.fence != Some(access.token) {
            return None;
        }
        self.snapshots.push((access.guard, read));
        row.set = Snapshot(self.snapshots.len());
        Some(row.set)
    }

    pub(crate) fn items(&self, name: &str) -> Vec<GuardId> {
        let open = |snapshot: Snapshot| self.snapshots.get(snapshot.0.checked_sub(1)?);
        let newest = self.rows.get(name).and_then(|row| open(row.set));
        let chain = successors(newest, |(_, rest)| open(*rest));
        chain.map(|(item, _)| *item).collect()
    }
}
