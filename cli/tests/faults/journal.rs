//! All that the runner hears from its workers.

use std::collections::{HashMap, HashSet};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use fencelock_conformance::history::{Entry, Event, GuardId, Nanos, Style};

use crate::job_counts::JobCounts;
use crate::plan::{FENCED, SEMAPHORE, WORKERS, contended_names};
use crate::protocol::{FromWorker, ToWorker, now};
use crate::resource::Resource;

const POLL: Duration = Duration::from_millis(10);

pub(crate) struct Journal(Mutex<Facts>);

pub(crate) struct Facts {
    pub(crate) history: Vec<Entry>,
    pub(crate) resource: Resource,
    pub(crate) acquisitions: usize,
    /// The guard of each assignment that has come as far as it was told to.
    pub(crate) reached: HashMap<usize, GuardId>,
    pub(crate) idle: HashSet<usize>,
    /// Why the run cannot go on.
    pub(crate) broken: Option<String>,
    /// As in [`ToWorker::RefusalsUntil`].
    pub(crate) refusals_until: Nanos,
    /// Whether a killed client's locks are free at once, and not only after `ttl`.
    pub(crate) frees_at_once: bool,
    pub(crate) is_finishing: bool,
    pub(crate) jobs: JobCounts,
    granted: HashMap<GuardId, (Nanos, Style)>,
    /// When the newest guard with an acknowledged write was granted, by worker and by name. For the
    /// semaphore, any valid guard counts.
    worked: [Nanos; WORKERS],
    written: HashMap<String, Nanos>,
    /// When each worker last reported a leader.
    observed: [Nanos; WORKERS],
}

impl Journal {
    pub(crate) fn new(resource: Resource, frees_at_once: bool) -> Self {
        Self(Mutex::new(Facts {
            history: Vec::new(),
            resource,
            acquisitions: 0,
            reached: HashMap::new(),
            idle: HashSet::new(),
            broken: None,
            refusals_until: 0,
            frees_at_once,
            is_finishing: false,
            jobs: JobCounts::default(),
            granted: HashMap::new(),
            worked: [0; WORKERS],
            written: HashMap::new(),
            observed: [0; WORKERS],
        }))
    }

    pub(crate) fn facts(&self) -> MutexGuard<'_, Facts> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn record(&self, event: Event) {
        self.facts().history.push(Entry { at: now(), event });
    }

    /// Returns whether `condition` came true within `limit`.
    pub(crate) fn wait(&self, limit: Duration, condition: impl Fn(&Facts) -> bool) -> Result<bool> {
        let start = Instant::now();
        loop {
            let facts = self.facts();
            if let Some(cause) = &facts.broken {
                bail!("{cause}");
            }
            let is_true = condition(&facts);
            if is_true || start.elapsed() >= limit {
                return Ok(is_true);
            }
            drop(facts);
            sleep(POLL);
        }
    }
}

impl Facts {
    /// Takes in a worker's message, and returns the answer if it needs one.
    pub(crate) fn receive(&mut self, worker: usize, message: FromWorker) -> Option<ToWorker> {
        match message {
            FromWorker::Read(access) => {
                return Some(ToWorker::Answer(access.guard, self.resource.read(access)));
            }
            FromWorker::Write(access, read) => {
                let guard = access.guard;
                return Some(ToWorker::Answer(guard, self.resource.write(access, read)));
            }
            FromWorker::Record(entry) => {
                self.follow(worker, &entry);
                self.history.push(entry);
            }
            FromWorker::Reached(assignment, guard) => {
                self.reached.insert(assignment, guard);
            }
            FromWorker::Idle => {
                self.idle.insert(worker);
            }
        }
        None
    }

    fn follow(&mut self, worker: usize, entry: &Entry) {
        match &entry.event {
            Event::Granted {
                guard, held, style, ..
            } => {
                self.acquisitions += usize::from(*held);
                self.granted.insert(*guard, (entry.at, *style));
                self.jobs.resumes += usize::from(matches!(style, Style::Resumed { .. }));
                if *held && matches!(style, Style::Permits { .. }) {
                    self.note_work(SEMAPHORE, entry.at);
                }
            }
            Event::Observed { .. } => self.observed[worker] = entry.at,
            Event::Answered {
                guard,
                name,
                accepted: true,
            } => {
                let Some(&(granted, style)) = self.granted.get(guard) else {
                    return;
                };
                self.note_work(name, granted);
                self.jobs.count_write(style);
                if style != Style::Command {
                    self.worked[worker] = granted.max(self.worked[worker]);
                }
            }
            Event::Answered { name, .. } if name == FENCED => self.jobs.fences_refused += 1,
            Event::SlotDone { .. } => self.jobs.slots += 1,
            _ => {}
        }
    }

    fn note_work(&mut self, name: &str, granted: Nanos) {
        let written = self.written.entry(name.to_owned()).or_default();
        *written = granted.max(*written);
    }

    pub(crate) fn all_observed_after(&self, time: Nanos) -> bool {
        self.observed.iter().all(|&at| at > time)
    }

    /// Whether every worker and every name has been at work under a guard granted after `time`.
    pub(crate) fn all_worked_after(&self, time: Nanos) -> bool {
        self.worked.iter().all(|&granted| granted > time)
            && contended_names().all(|name| self.written.get(&name) > Some(&time))
    }
}
