//! A worker process: one client, a few tasks that lock at random, and the runner's errands.

mod runner;
mod turn;

use std::process::{self, ExitCode};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use fencelock::{Config, ErrorKind, Locks};
use fencelock_conformance::history::{Event, Style};
use tokio::task::JoinSet;
use tokio::time::sleep;

use self::runner::{Runner, record, say};
use self::turn::{Request, Turn};
use crate::Bug;
use crate::plan::{ALL_NAMES, BATCH, NAMES, name};
use crate::protocol::{Errand, FromWorker, ROLE, Role};

const TASKS: usize = 3;
const MOST_DOUBLINGS: u32 = 7;
const REST: Duration = Duration::from_millis(250);
const RETRY: Duration = Duration::from_millis(50);

struct Worker {
    role: Role,
    locks: Locks,
    runner: Arc<Runner>,
    next_guard: AtomicU64,
}

/// Plays a worker, if this process was started as one. Call it first in `main`.
pub fn work_if_asked() -> Option<ExitCode> {
    let role = std::env::var(ROLE).ok()?;
    // A panic in one of the client's background tasks must fail the run too.
    std::panic::set_hook(Box::new(|panic| give_up(panic)));
    let play = || -> Result<()> {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_all().build()?;
        runtime.block_on(work(serde_json::from_str(&role)?))
    };
    Some(play().map_or_else(
        |error| give_up(format!("{error:#}")),
        |()| ExitCode::SUCCESS,
    ))
}

fn give_up(cause: impl std::fmt::Display) -> ! {
    eprintln!("a worker gives up: {cause}");
    process::exit(1)
}

async fn work(role: Role) -> Result<()> {
    let (runner, mut errands) = Runner::listen();
    let worker = Arc::new(Worker {
        locks: connect(&role).await?,
        next_guard: AtomicU64::new(role.process * 1_000_000_000),
        role,
        runner,
    });
    let mut seeds = Rng::with_seed(worker.role.seed);
    let mut tasks = JoinSet::new();
    for _ in 0..TASKS {
        tasks.spawn(Arc::clone(&worker).roam(seeds.fork()));
    }
    tasks.spawn(Arc::clone(&worker).take_batches(seeds.fork()));
    while let Some(errand) = errands.recv().await {
        tasks.spawn(Arc::clone(&worker).run_errand(errand));
    }
    tasks.join_all().await;
    if worker.role.bug == Some(Bug::LeakedGuard) && worker.role.worker == 0 {
        std::mem::forget(worker.locks.lock(name(0)).await?);
    }
    say(&FromWorker::Idle);
    // The client lives on, so a claim that it has leaked would not expire.
    std::future::pending().await
}

async fn connect(role: &Role) -> Result<Locks> {
    let is_skewed = role.bug == Some(Bug::SkewedTokens) && role.worker == 0;
    let config = Config::from_url(&role.url)?.with_ttl(role.ttl);
    let config = config.with_settings(|settings| {
        settings.request_timeout = role.ttl;
        settings.token_offset = u64::from(is_skewed) << 40;
    });
    loop {
        match config.connect().await {
            Err(error) if error.kind() == ErrorKind::Unavailable => {
                let (worker, error) = (role.worker, error.to_string());
                record(Event::Failed { worker, error });
                sleep(RETRY).await;
            }
            connected => return Ok(connected?),
        }
    }
}

impl Worker {
    async fn roam(self: Arc<Self>, mut rng: Rng) {
        // A cancelled request still costs the store work, so short waits alone would swamp a slow
        // one for good. Longer waits shed that load, and unlike longer rests delay no recovery.
        let mut doublings = 0;
        while !self.runner.is_finishing() {
            let first = rng.usize(..NAMES);
            let request = self.draw(&mut rng, first, doublings);
            let second = self.draw(&mut rng, first, doublings);
            let outcome = if rng.u8(..5) == 0 {
                // Two tasks of one client, which may hand the lock to each other.
                tokio::join!(self.turn(&request), self.turn(&second)).0
            } else {
                self.turn(&request).await
            };
            doublings = match outcome {
                Turn::Wrote => doublings / 2,
                Turn::Busy => MOST_DOUBLINGS.min(doublings + 1),
                Turn::Failed => MOST_DOUBLINGS,
            };
            sleep(REST.mul_f64(0.5 + rng.f64())).await;
        }
    }

    async fn take_batches(self: Arc<Self>, mut rng: Rng) {
        while !self.runner.is_finishing() {
            let mut turns = JoinSet::new();
            for _ in 0..BATCH {
                let request = Request {
                    style: [Style::Single, Style::Fair, Style::Reentrant][rng.usize(..3)],
                    names: vec![name(rng.usize(NAMES..ALL_NAMES))],
                    wait: Some(self.role.ttl / 4),
                    pause: Duration::ZERO,
                    unlocks: true,
                    errand: None,
                };
                let worker = Arc::clone(&self);
                turns.spawn(async move { worker.turn(&request).await });
            }
            turns.join_all().await;
            sleep(self.runner.rest().mul_f64(0.5 + rng.f64())).await;
        }
    }

    fn draw(&self, rng: &mut Rng, first: usize, doublings: u32) -> Request {
        let style = Style::ALL[rng.usize(..Style::ALL.len())];
        let others = if style == Style::Multi { 2 } else { 0 };
        let mut names = vec![name(first)];
        names.extend((0..others).map(|_| name(rng.usize(..NAMES))));
        Request {
            style,
            names,
            // Mostly short, so that waits are cancelled often and a blocked name stops nobody.
            wait: match (rng.u8(..100), rng.u64(10..100)) {
                (0, _) => Some(self.role.ttl),
                (1..15, _) if style != Style::Fair => None,
                (_, millis) => Some(Duration::from_millis(millis << doublings)),
            },
            pause: Duration::from_millis(rng.u64(..5)),
            unlocks: rng.u8(..4) != 0,
            errand: None,
        }
    }

    async fn run_errand(self: Arc<Self>, errand: Errand) {
        let mut names = vec![name(errand.name)];
        if errand.style == Style::Multi {
            names.push(name(errand.name + 1));
        }
        let request = Request {
            style: errand.style,
            names,
            wait: Some(self.role.ttl * 4),
            pause: Duration::ZERO,
            unlocks: true,
            errand: Some(errand),
        };
        while self.turn(&request).await != Turn::Wrote && !self.runner.is_finishing() {
            sleep(RETRY).await;
        }
    }

    fn new_guard_id(&self) -> u64 {
        self.next_guard.fetch_add(1, Relaxed)
    }
}
