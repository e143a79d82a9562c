//! What all parts of one run share: the dice, the true store and the record.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::referee::Referee;
use super::sharing::Shares;
use crate::store::{Moment, Name};
use crate::{MemoryStore, Store};

pub(super) const TTL: Duration = Duration::from_secs(1);
pub(super) const NAMES: [&str; 3] = ["a", "b", "c"];

#[derive(Default)]
pub(super) struct Record {
    pub(super) trace: Vec<String>,
    pub(super) violations: Vec<String>,
    pub(super) counts: BTreeMap<&'static str, u64>,
}

pub(super) struct World {
    /// The truth, reached without faults.
    pub(super) store: MemoryStore,
    pub(super) referee: Referee,
    pub(super) shares: Shares,
    pub(super) disturbance: Notify,
    pub(super) start: Moment,
    /// Each acquire that may yet land has a clone.
    pub(super) in_transit: Arc<()>,
    /// The longest way to or from the store, in milliseconds, when nothing goes wrong.
    pub(super) latency: u64,
    /// How many in a hundred calls go wrong before healing.
    fault_rate: u64,
    healed: AtomicBool,
    dice: Mutex<fastrand::Rng>,
    record: Mutex<Record>,
}

impl World {
    pub(super) fn new(seed: u64) -> Arc<Self> {
        let mut dice = fastrand::Rng::with_seed(seed);
        Arc::new(Self {
            store: MemoryStore::new(),
            referee: Referee::default(),
            shares: Shares::default(),
            disturbance: Notify::new(),
            start: Moment::now(),
            in_transit: Arc::new(()),
            latency: dice.choice([0, 1, 4]).unwrap(),
            fault_rate: dice.choice([0, 3, 15, 40]).unwrap(),
            healed: AtomicBool::new(false),
            dice: Mutex::new(dice),
            record: Mutex::default(),
        })
    }

    pub(super) fn pick(&self, range: RangeInclusive<u64>) -> u64 {
        self.dice.lock().unwrap().u64(range)
    }

    pub(super) fn one_of<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.dice.lock().unwrap().usize(..choices.len())]
    }

    pub(super) fn chance(&self, percent: u64) -> bool {
        self.pick(0..=99) < percent
    }

    pub(super) fn millis(&self, most: u64) -> Duration {
        Duration::from_millis(self.pick(0..=most))
    }

    /// A duration on the scale of a round trip, a hand-over window, a timeout or `ttl`.
    pub(super) fn span(&self) -> Duration {
        self.millis(self.one_of(&[0, 3, 3, 25, 25, 300, 1500]))
    }

    /// Whether this run has no faults at all.
    pub(super) fn is_calm(&self) -> bool {
        self.fault_rate == 0
    }

    pub(super) fn is_stormy(&self) -> bool {
        !self.is_calm() && !self.healed.load(Ordering::Relaxed)
    }

    pub(super) fn goes_wrong(&self) -> bool {
        self.is_stormy() && self.chance(self.fault_rate)
    }

    /// Now and then removes a holder behind its back, until it is time to heal.
    pub(super) async fn storm(&self) {
        for _ in 0..self.pick(1..=6) {
            sleep(self.millis(1000)).await;
            let name = self.one_of(&NAMES);
            if self.goes_wrong()
                && let Some(number) = self.holder_of(name)
            {
                self.note("forced", name);
                self.referee.excuse(number);
                self.store.expire(name);
                if self.chance(50) {
                    self.disturbance.notify_waiters();
                }
            }
        }
    }

    pub(super) fn heal(&self) {
        self.healed.store(true, Ordering::Relaxed);
        self.note("healed", "");
    }

    /// The rising number of the claim that truly holds a name.
    pub(super) fn holder_of(&self, name: &str) -> Option<u64> {
        let name = Name::new(name).unwrap();
        let found = self.store.inspect(&name).now_or_never();
        found.unwrap().unwrap().number
    }

    pub(super) fn note(&self, event: &'static str, detail: impl Display) {
        let line = format!("{:>6} {event} {detail}", self.start.elapsed().as_millis());
        let mut record = self.record.lock().unwrap();
        *record.counts.entry(event).or_default() += 1;
        record.trace.push(line);
    }

    pub(super) fn fail(&self, violation: impl Display) {
        self.note("VIOLATION", &violation);
        let mut record = self.record.lock().unwrap();
        record.violations.push(violation.to_string());
    }

    pub(super) fn check(&self, holds: bool, violation: &str) {
        if !holds {
            self.fail(violation);
        }
    }

    pub(super) fn take_record(&self) -> Record {
        std::mem::take(&mut self.record.lock().unwrap())
    }
}
