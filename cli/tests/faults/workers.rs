//! All the workers of a run: starting them, pacing them, having them take locks, and their proxies.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use fencelock_conformance::FaultProxy;
use fencelock_conformance::history::{Event, FaultKind, GuardId, Nanos, Style};
use fencelock_testbed::Kind;
use tokio::runtime::Runtime;

use crate::deployment::Deployment;
use crate::journal::{Facts, Journal};
use crate::plan::{BATCH, Plan, WORKERS};
use crate::protocol::{Assignment, ToWorker, WorkerSetup, now};
use crate::schedule::Aim;
use crate::worker_process::WorkerProcess;

/// The limits of a worker's rest between batches.
const SHORTEST_REST: Duration = Duration::from_millis(50);
const LONGEST_REST: Duration = Duration::from_secs(2);

/// The workers, and the means to disturb them.
pub(crate) struct Workers<'a> {
    pub(crate) plan: &'a Plan,
    /// As the store rounded it.
    pub(crate) ttl: Duration,
    pub(crate) journal: Arc<Journal>,
    pub(crate) processes: Vec<WorkerProcess>,
    /// One for each worker, or none.
    proxies: Vec<(FaultProxy, Runtime)>,
    pub(crate) url: String,
    /// For the workers that start from now on.
    pub(crate) mirror: Option<String>,
    ticket_file: PathBuf,
    database_ports: Vec<u16>,
    seeds: Rng,
    rest: Duration,
    /// How many processes have been started.
    started: u64,
    assignments: usize,
    pub(crate) faults: usize,
}

/// An [`Aim`] whose holder is in place.
#[derive(Clone, Copy)]
pub(crate) struct Target {
    pub(crate) aim: Aim,
    guards: [GuardId; 2],
    rival_assignments: [usize; 2],
}

impl Target {
    /// Whether the rival has had both of the holder's locks.
    pub(crate) fn is_taken_over(&self, facts: &Facts) -> bool {
        self.rival_assignments
            .iter()
            .all(|assignment| facts.reached.contains_key(assignment))
    }
}

impl<'a> Workers<'a> {
    /// None runs yet.
    pub(crate) fn new(
        plan: &'a Plan,
        ttl: Duration,
        journal: Arc<Journal>,
        deployment: &Deployment,
        proxies: Vec<(FaultProxy, Runtime)>,
    ) -> Self {
        let is_postgres = plan.store.server_kind() == Some(Kind::Postgres);
        Self {
            plan,
            ttl,
            journal,
            processes: Vec::new(),
            proxies,
            url: deployment.url(),
            mirror: None,
            ticket_file: deployment.file("ticket"),
            database_ports: if is_postgres {
                deployment.ports()
            } else {
                Vec::new()
            },
            seeds: Rng::with_seed(plan.seed).fork(),
            rest: LONGEST_REST,
            started: 0,
            assignments: 0,
            faults: 0,
        }
    }

    pub(crate) fn start_worker(&mut self, worker: usize) -> Result<WorkerProcess> {
        let mut url = self.url.clone();
        if let Some((proxy, _)) = self.proxies.get(worker) {
            let (direct, mut proxies): (Vec<_>, Vec<_>) = proxy.addresses().iter().cloned().unzip();
            // Each worker prefers another node, so that some start on the leader and some do not.
            proxies.rotate_left(worker % direct.len());
            url = url.replacen(&direct.join(","), &proxies.join(","), 1);
            ensure!(url != self.url, "cannot put a proxy into the store's URL");
        }
        if let Some(mirror) = &self.mirror {
            let separator = if url.contains('?') { '&' } else { '?' };
            url += &format!("{separator}mirror={mirror}");
        }
        self.started += 1;
        let setup = WorkerSetup {
            rest: self.plan.store.rest(),
            worker,
            process: self.started,
            url,
            ttl: self.plan.ttl,
            seed: self.seeds.u64(..),
            bug: self.plan.bug,
            ticket_file: self.ticket_file.clone(),
            database_ports: self.database_ports.clone(),
            refusals_until: self.journal.facts().refusals_until,
        };
        let process = WorkerProcess::start(&setup, &self.journal)?;
        process.tell(&ToWorker::Rest(self.rest));
        Ok(process)
    }

    pub(crate) fn proxy(&self, worker: usize) -> Result<&FaultProxy> {
        let proxy = self.proxies.get(worker).map(|(proxy, _)| proxy);
        proxy.with_context(|| format!("{} has no proxy", self.plan.store))
    }

    pub(crate) fn tell_all(&self, message: &ToWorker) {
        self.processes
            .iter()
            .for_each(|worker| worker.tell(message));
    }

    /// Lets the store refuse the workers during `fault`, and for as long as a request may then last.
    pub(crate) fn despite_refusals<T>(
        &mut self,
        fault: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.allow_refusals_until(Nanos::MAX);
        let outcome = fault(self);
        self.allow_refusals_until(now() + Nanos::try_from(self.ttl.as_nanos() * 2)?);
        outcome
    }

    fn allow_refusals_until(&self, time: Nanos) {
        self.journal.facts().refusals_until = time;
        self.tell_all(&ToWorker::RefusalsUntil(time));
    }

    pub(crate) fn pace(&mut self, due: usize) {
        // A round gives the workers about one `ttl` in which to catch up.
        let missing = due.saturating_sub(self.journal.facts().acquisitions);
        let batches = u32::try_from(missing / (WORKERS * BATCH)).unwrap_or(u32::MAX);
        self.rest = (self.ttl / batches.max(1)).clamp(SHORTEST_REST, LONGEST_REST);
        self.tell_all(&ToWorker::Rest(self.rest));
    }

    pub(crate) fn expect(&self, what: &str, condition: impl Fn(&Facts) -> bool) -> Result<()> {
        let wait_limit = self.plan.wait_limit;
        let came = self.journal.wait(wait_limit, condition)?;
        ensure!(came, "waited {wait_limit:?} for {what}");
        Ok(())
    }

    pub(crate) fn await_work(&self) -> Result<()> {
        let time = now();
        self.expect("work by every worker and on every name", |facts| {
            facts.all_worked_after(time)
        })
    }

    /// Has each holder lock, read and pause, and then sends its rival after the same locks.
    pub(crate) fn place_holders(&mut self, aims: &[Aim]) -> Result<Vec<Target>> {
        let holders: Vec<_> = aims
            .iter()
            .map(|aim| {
                [aim.style, aim.other.0].map(|style| self.assign(aim.holder, aim.name, style, true))
            })
            .collect();
        self.expect("the holders to take their locks", |facts| {
            holders
                .iter()
                .flatten()
                .all(|assignment| facts.reached.contains_key(assignment))
        })?;
        let target = |(&aim, assignments): (&Aim, [usize; 2])| Target {
            aim,
            guards: assignments.map(|assignment| self.journal.facts().reached[&assignment]),
            rival_assignments: [Style::Fair, aim.other.1]
                .map(|style| self.assign(aim.rival, aim.name, style, false)),
        };
        Ok(aims.iter().zip(holders).map(target).collect())
    }

    fn assign(&mut self, worker: usize, name: usize, style: Style, pauses: bool) -> usize {
        self.assignments += 1;
        self.processes[worker].tell(&ToWorker::Assignment(Assignment {
            number: self.assignments,
            name,
            style,
            pauses,
        }));
        self.assignments
    }

    /// Records a fault that took effect between `since` and now, and returns its number.
    pub(crate) fn struck(
        &mut self,
        kind: FaultKind,
        worker: Option<usize>,
        since: Nanos,
        targets: &[Target],
    ) -> usize {
        self.faults += 1;
        self.journal.record(Event::Struck {
            fault: self.faults,
            kind,
            worker,
            since,
            aimed_at: targets.iter().flat_map(|target| target.guards).collect(),
        });
        self.faults
    }
}
