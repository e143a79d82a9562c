//! A worker process: one client, a few tasks that lock at random, one for each common job, an
//! observer, and the tasks that the runner assigns.

mod child;
mod fence;
mod holding;
mod jobs;
mod runner;
mod turn;
mod wall_clock;

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use fencelock::{Config, Locks};
use fencelock_conformance::history::{Event, Style};
use tokio::task::JoinSet;
use tokio::time::sleep;

pub(crate) use self::fence::{FENCED_ITEMS_SQL, FENCED_TABLES_SQL};
pub(crate) use self::holding::Holding;
use self::runner::{Runner, give_up, record, say};
use self::turn::{Request, Turn};
use crate::plan::Bug;
use crate::plan::{ALL_NAMES, BATCH, ELECTION, NAMES, WHOLE, draw_style, name, name_for};
use crate::protocol::{Assignment, CHILD_SETUP, FromWorker, WORKER_SETUP, WorkerSetup};

/// For the mutexes. One more takes the other kinds of lock.
const TASKS: usize = 3;
const MOST_DOUBLINGS: u32 = 7;
const RETRY: Duration = Duration::from_millis(50);

/// Makes up a request, and perhaps a second for the same lock, with waits doubled so many times.
type Draw = fn(&Worker, &mut Rng, u32) -> (Request, Option<Request>);

struct Worker {
    setup: WorkerSetup,
    locks: Locks,
    runner: Arc<Runner>,
    next_guard: AtomicU64,
    paused_assignments: AtomicU64,
}

/// Runs a worker or a command's child, if this process was started as one. Call it first in `main`.
pub(crate) fn work_if_asked() -> Option<ExitCode> {
    match (std::env::var(WORKER_SETUP), std::env::var(CHILD_SETUP)) {
        (Ok(setup), _) => Some(run(async { work(serde_json::from_str(&setup)?).await })),
        (_, Ok(setup)) => Some(run(async {
            child::work(serde_json::from_str(&setup)?).await
        })),
        _ => None,
    }
}

fn run(work: impl Future<Output = Result<()>>) -> ExitCode {
    // A panic in one of the client's background tasks must fail the run too.
    std::panic::set_hook(Box::new(|panic| give_up(panic)));
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    match runtime
        .unwrap_or_else(|error| give_up(error))
        .block_on(work)
    {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => give_up(format!("{error:#}")),
    }
}

async fn work(setup: WorkerSetup) -> Result<()> {
    let (runner, mut assignments) = Runner::listen(setup.refusals_until);
    let worker = Arc::new(Worker {
        locks: connect(&setup, &runner).await?,
        next_guard: AtomicU64::new(setup.process * 1_000_000_000),
        paused_assignments: AtomicU64::new(0),
        setup,
        runner,
    });
    let mut seeds = Rng::with_seed(worker.setup.seed);
    let mut tasks = JoinSet::new();
    for _ in 0..TASKS {
        tasks.spawn(Arc::clone(&worker).lock_at_random(seeds.fork(), Worker::draw_mutexes));
    }
    tasks.spawn(Arc::clone(&worker).lock_at_random(seeds.fork(), Worker::draw_others));
    tokio::spawn(Arc::clone(&worker).observe());
    tasks.spawn(Arc::clone(&worker).take_batches(seeds.fork()));
    tasks.spawn(Arc::clone(&worker).lock_at_random(seeds.fork(), Worker::draw_slot));
    tasks.spawn(Arc::clone(&worker).lead(seeds.fork()));
    if worker.locks.guarantees().detaches {
        tasks.spawn(Arc::clone(&worker).detach_locks(seeds.fork()));
        tasks.spawn(Arc::clone(&worker).resume_tickets(seeds.fork()));
    }
    if !worker.setup.database_ports.is_empty() {
        tasks.spawn(Arc::clone(&worker).fence_transactions(seeds.fork()));
    }
    while let Some(assignment) = assignments.recv().await {
        tasks.spawn(Arc::clone(&worker).run_assignment(assignment));
    }
    tasks.join_all().await;
    if worker.setup.bug == Some(Bug::LeakedGuard) && worker.setup.worker == 0 {
        std::mem::forget(worker.locks.lock(name(0)).await?);
    }
    say(&FromWorker::Idle);
    // The client lives on, so a claim that it has leaked would not expire.
    std::future::pending().await
}

async fn connect(setup: &WorkerSetup, runner: &Runner) -> Result<Locks> {
    let is_skewed = setup.bug == Some(Bug::SkewedTokens) && setup.worker == 0;
    let config = Config::from_url(&setup.url)?.with_ttl(setup.ttl);
    let config = config.with_settings(|settings| {
        settings.request_timeout = setup.ttl;
        settings.token_offset = u64::from(is_skewed) << 40;
    });
    loop {
        match config.connect().await {
            Err(error) if runner.expects(&error) => {
                runner.note(setup.worker, &error);
                sleep(RETRY).await;
            }
            connected => return Ok(connected?),
        }
    }
}

impl Worker {
    async fn lock_at_random(self: Arc<Self>, mut rng: Rng, draw: Draw) {
        // A cancelled request still costs the store work, so short waits alone would swamp a slow
        // one for good. Longer waits shed that load, and unlike longer rests delay no recovery.
        let mut doublings = 0;
        while !self.runner.is_finishing() {
            let outcome = match draw(&self, &mut rng, doublings) {
                (request, Some(second)) => tokio::join!(self.turn(&request), self.turn(&second)).0,
                (request, None) => self.turn(&request).await,
            };
            doublings = match outcome {
                Turn::Worked => doublings / 2,
                Turn::Busy => MOST_DOUBLINGS.min(doublings + 1),
                Turn::Failed => MOST_DOUBLINGS,
            };
            sleep(self.setup.rest.mul_f64(0.5 + rng.f64())).await;
        }
    }

    async fn take_batches(self: Arc<Self>, mut rng: Rng) {
        while !self.runner.is_finishing() {
            let mut turns = JoinSet::new();
            for _ in 0..BATCH {
                let request = Request {
                    style: [Style::Single, Style::Fair, Style::Reentrant][rng.usize(..3)],
                    names: vec![name(rng.usize(NAMES..ALL_NAMES))],
                    wait: Some(self.setup.ttl / 4),
                    pause: Duration::ZERO,
                    unlocks: true,
                    assignment: None,
                };
                let worker = Arc::clone(&self);
                turns.spawn(async move { worker.turn(&request).await });
            }
            turns.join_all().await;
            sleep(self.runner.rest().mul_f64(0.5 + rng.f64())).await;
        }
    }

    /// Two tasks of one client may hand a mutex to each other.
    fn draw_mutexes(&self, rng: &mut Rng, doublings: u32) -> (Request, Option<Request>) {
        let first = rng.usize(..NAMES);
        let is_pair = rng.u8(..5) == 0;
        let mut draw = || {
            let style = Style::MUTEX[rng.usize(..Style::MUTEX.len())];
            let others = if style == Style::Multi { 2 } else { 0 };
            let mut names = vec![name(first)];
            names.extend((0..others).map(|_| name(rng.usize(..NAMES))));
            let pause = rng.u64(..5);
            self.request(rng, style, names, pause, doublings)
        };
        (draw(), is_pair.then(draw))
    }

    /// These are held for longer, so that holders meet, and observers that poll see leaders.
    fn draw_others(&self, rng: &mut Rng, doublings: u32) -> (Request, Option<Request>) {
        let whole = WHOLE[rng.usize(..WHOLE.len())];
        let longest = if whole == Style::Campaign { 200 } else { 80 };
        let mut draw = || {
            let style = draw_style(whole, rng);
            let pause = rng.u64(..longest);
            self.request(rng, style, vec![name_for(style, 0)], pause, doublings)
        };
        (draw(), (whole != Style::Campaign).then(draw))
    }

    fn request(
        &self,
        rng: &mut Rng,
        style: Style,
        names: Vec<String>,
        pause: u64,
        doublings: u32,
    ) -> Request {
        Request {
            style,
            names,
            // Mostly short, so that waits are cancelled often and a blocked name stops nobody.
            wait: match (rng.u8(..100), rng.u64(10..100)) {
                (0, _) => Some(self.setup.ttl),
                (1..15, _) if style != Style::Fair => None,
                (_, millis) => Some(Duration::from_millis(millis << doublings)),
            },
            pause: Duration::from_millis(pause),
            unlocks: rng.u8(..4) != 0,
            assignment: None,
        }
    }

    async fn run_assignment(self: Arc<Self>, assignment: Assignment) {
        let mut names = vec![name_for(assignment.style, assignment.name)];
        if assignment.style == Style::Multi {
            names.push(name(assignment.name + 1));
        }
        let request = Request {
            style: assignment.style,
            names,
            wait: Some(self.setup.ttl * 4),
            pause: Duration::ZERO,
            unlocks: true,
            assignment: Some(assignment),
        };
        while self.turn(&request).await != Turn::Worked && !self.runner.is_finishing() {
            sleep(RETRY).await;
        }
    }

    async fn observe(self: Arc<Self>) {
        let mut changes = self.locks.election(ELECTION).changes();
        while let Some(change) = changes.next().await {
            match change {
                Ok(Some(leader)) => {
                    record(Event::Observed {
                        worker: self.setup.worker,
                        stream: self.setup.process,
                        name: ELECTION.to_owned(),
                        term: leader.term,
                        value: leader.value,
                    });
                    // Every worker following every term would be most of the store's load.
                    sleep(self.setup.rest * 2).await;
                }
                Ok(None) => {}
                Err(error) => self.note(&error),
            }
        }
        give_up("the stream of leaders ended");
    }

    fn new_guard_id(&self) -> u64 {
        self.next_guard.fetch_add(1, Relaxed)
    }
}
