//! One run, from starting the servers to the verdict.

use std::slice;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use fencelock::{Config, ErrorKind, Fault, Guarantees, Locks};
use fencelock_conformance::history::{self, Event, Expectations, GuardId, Rule, Style};
use fencelock_testbed::psql;
use tokio::runtime::{Builder, Runtime};

use crate::deployment::Deployment;
use crate::journal::Journal;
use crate::plan::{ALL_NAMES, Bug, Plan, WHOLE, WORKERS, contended_names, name, name_for};
use crate::plan::{AT_LEAST_ONCE, AT_MOST_ONCE, COMMAND, FENCED, LEAD, TICKET};
use crate::protocol::{ToWorker, now};
use crate::report::Report;
use crate::resource::Resource;
use crate::schedule::{self, Round};
use crate::worker::{FENCED_ITEMS_SQL, FENCED_TABLES_SQL, Holding};
use crate::workers::Workers;

pub(crate) const RETRY: Duration = Duration::from_millis(50);

/// Carries out a plan and judges its history.
///
/// # Errors
/// If it cannot begin, which is a skip when servers are not provided. Whatever goes wrong later is
/// in the report.
pub(crate) fn run(plan: &Plan) -> Result<Report> {
    let runtime = new_runtime()?;
    let mut deployment = Deployment::start(plan.store)?;
    let url = deployment.url();
    let locks = runtime.block_on(connect(&url, plan))?;
    let guarantees = locks.guarantees();
    let ttl = locks.ttl();
    runtime.block_on(locks.close());

    if guarantees.fences_transactions {
        psql(deployment.leader_port()?, FENCED_TABLES_SQL)?;
    }

    let mut proxies = Vec::new();
    for _ in 0..WORKERS {
        // On a busy machine, one thread for all proxies would be a fault that nobody planned.
        let runtime = new_runtime()?;
        if let Some(proxy) = runtime.block_on(deployment.proxy())? {
            proxies.push((proxy, runtime));
        }
    }
    let resource = Resource::new(!matches!(
        plan.bug,
        Some(Bug::NoTokenChecks | Bug::SkewedTokens)
    ));
    let frees_at_once = guarantees
        .token_only_under
        .contains(&Fault::ConnectionReset);
    let journal = Arc::new(Journal::new(resource, frees_at_once));
    let mut workers = Workers::new(plan, ttl, Arc::clone(&journal), &deployment, proxies);
    let mut expectations = Expectations::default();
    expectations.token_only_under = guarantees.token_only_under.clone();
    expectations.marks_lost_under = guarantees.marks_lost_under.clone();
    (expectations.ttl, expectations.patience) = (ttl, plan.wait_limit);
    (expectations.workers, expectations.faults) = (WORKERS, plan.faults);
    expectations.names = contended_names().collect();
    expectations.acquisitions = plan.acquisitions;
    expectations.of_each_kind = plan.of_each_kind();
    let start = Instant::now();
    let outcome = workers.run_rounds(&mut deployment);
    let outcome =
        outcome.and_then(|()| workers.finish(start.elapsed(), &expectations, &guarantees));
    let outcome = outcome.and_then(|()| runtime.block_on(workers.probe_locks()));
    drop(workers);

    let outcome = outcome.and(record_contents(&journal, &deployment, &guarantees));
    drop(deployment);
    let history = std::mem::take(&mut journal.facts().history);
    let jobs = journal.facts().jobs;
    Report::new(
        plan,
        expectations,
        jobs,
        outcome.err(),
        history,
        start.elapsed(),
    )
}

fn record_contents(
    journal: &Journal,
    deployment: &Deployment,
    guarantees: &Guarantees,
) -> Result<()> {
    for (_, name) in all_locks() {
        let items = match name.as_str() {
            FENCED if guarantees.fences_transactions => fenced_items(deployment)?,
            _ => journal.facts().resource.items(&name),
        };
        journal.record(Event::Contents { name, items });
    }
    Ok(())
}

fn fenced_items(deployment: &Deployment) -> Result<Vec<GuardId>> {
    let items = psql(deployment.leader_port()?, FENCED_ITEMS_SQL)?;
    Ok(items.lines().map(str::parse).collect::<Result<_, _>>()?)
}

/// Each lock, with a style that takes all of it.
fn all_locks() -> impl Iterator<Item = (Style, String)> {
    let mutexes = (0..ALL_NAMES).map(|number| (Style::Single, name(number)));
    let jobs = [AT_LEAST_ONCE, AT_MOST_ONCE, TICKET, COMMAND, FENCED];
    mutexes
        .chain(WHOLE.map(|style| (style, name_for(style, 0))))
        .chain(jobs.map(|name| (Style::Single, name.to_owned())))
        .chain([(Style::Campaign, LEAD.to_owned())])
}

pub(crate) fn new_runtime() -> Result<Runtime> {
    Ok((Builder::new_multi_thread().worker_threads(1).enable_all()).build()?)
}

/// A client of the runner's own, which no proxy disturbs.
async fn connect(url: &str, plan: &Plan) -> Result<Locks> {
    let config = Config::from_url(url)?.with_ttl(plan.ttl);
    let start = Instant::now();
    loop {
        match config.connect().await {
            Err(error) if may_pass(&error) && start.elapsed() < plan.wait_limit => {}
            connected => return Ok(connected?),
        }
        tokio::time::sleep(RETRY).await;
    }
}

pub(crate) fn may_pass(error: &fencelock::Error) -> bool {
    matches!(error.kind(), ErrorKind::Busy | ErrorKind::Unavailable)
}

impl Workers<'_> {
    fn run_rounds(&mut self, deployment: &mut Deployment) -> Result<()> {
        for worker in 0..WORKERS {
            let process = self.start_worker(worker)?;
            self.processes.push(process);
        }
        self.await_work()?;
        let mut planned = 0;
        let start = Instant::now();
        for round in schedule::rounds(self.plan) {
            let is_short = self.journal.facts().acquisitions < self.plan.acquisitions;
            if planned
                >= self
                    .plan
                    .faults
                    .saturating_mul(if is_short { 4 } else { 1 })
            {
                break;
            }
            planned += round.faults();
            // A tenth ahead, since the last rounds may be outages.
            let due = self.plan.acquisitions as f64 * 1.1 * planned as f64;
            self.pace((due / self.plan.faults as f64) as usize);
            match &round {
                Round::Clients(faults) => self.hit_clients(faults)?,
                Round::Servers(kind, length, aims) => {
                    self.hit_servers(deployment, *kind, *length, aims)?;
                }
            }
            self.await_work()?;
            if self.plan.shows_progress {
                let store = self.plan.store;
                let faults = self.faults;
                let time = start.elapsed().as_secs();
                let guards = self.journal.facts().acquisitions;
                eprintln!("{store}: {time} s, {faults} faults, {guards} acquisitions ({round})");
            }
        }
        Ok(())
    }

    fn finish(
        &mut self,
        elapsed: Duration,
        expectations: &Expectations,
        guarantees: &Guarantees,
    ) -> Result<()> {
        // Traffic after the last fault proves little, so it may make up only a small shortfall.
        let due = self.plan.acquisitions;
        let wait_limit = self.plan.wait_limit;
        self.pace(due);
        let grace = wait_limit.max(elapsed / 5);
        let start = Instant::now();
        let time = now();
        self.journal.wait(grace, |facts| {
            facts.acquisitions >= due && facts.all_observed_after(time)
        })?;
        while start.elapsed() < grace && self.lacks_traffic(expectations) {
            self.journal.wait(self.ttl / 8, |_| false)?;
        }

        self.expect("enough of each common job", |facts| {
            facts.jobs.fewest(guarantees) >= expectations.of_each_kind
        })?;

        self.journal.facts().is_finishing = true;
        self.tell_all(&ToWorker::Finish);
        self.expect("the workers to finish", |facts| {
            facts.idle.len() == WORKERS && !self.processes.iter().any(|it| it.has_running_command())
        })
    }

    async fn probe_locks(&self) -> Result<()> {
        let locks = connect(&self.url, self.plan).await?;
        let mut limit = self.plan.wait_limit;
        for (number, (style, name)) in all_locks().enumerate() {
            // The planted leak is certain, so there is no slow machine to allow for.
            let is_leaked = self.plan.bug == Some(Bug::LeakedGuard) && number == 0;
            let wait = if is_leaked { self.ttl * 2 } else { limit };
            let start = Instant::now();
            let free = loop {
                match Holding::take(&locks, style, slice::from_ref(&name), None, 0).await {
                    Ok(_guard) => break true,
                    Err(error) if !may_pass(&error) => return Err(error.into()),
                    Err(_) if start.elapsed() > wait => break false,
                    Err(_) => tokio::time::sleep(RETRY).await,
                }
            };
            if !free && !is_leaked {
                // The others have had as long.
                limit = Duration::ZERO;
            }
            self.journal.record(Event::Probed { name, free });
        }
        locks.close().await;
        Ok(())
    }

    fn lacks_traffic(&self, expectations: &Expectations) -> bool {
        // A copy, so that the workers do not wait for the checker.
        let history = self.journal.facts().history.clone();
        history::check(&history, expectations).breaks(Rule::EnoughTraffic)
    }
}
