//! One turn of work: lock, read, pause, write back, release. A shared holder only pauses.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fencelock::{Error, ErrorKind};
use fencelock_conformance::history::{Entry, Event, GuardId, Nanos, Release, Style};
use tokio::time::sleep;

use super::runner::{give_up, record, record_grant, say};
use super::{Holding, Worker};
use crate::plan::Bug;
use crate::protocol::{Assignment, FromWorker, now};

/// How often a paused holder looks at its guard. An overlap shorter than this can go unseen.
pub(super) const CHECK_INTERVAL: Duration = Duration::from_millis(5);

pub(super) struct Request {
    pub(super) style: Style,
    pub(super) names: Vec<String>,
    /// `None` for a try.
    pub(super) wait: Option<Duration>,
    pub(super) pause: Duration,
    /// Otherwise the guard is dropped.
    pub(super) unlocks: bool,
    pub(super) assignment: Option<Assignment>,
}

#[derive(PartialEq)]
pub(super) enum Turn {
    /// It came as far as writing, whatever the resource said to that, or it had a valid share.
    Worked,
    Busy,
    Failed,
}

impl Worker {
    /// Takes a lock, and records the grant.
    pub(super) async fn begin(&self, request: &Request) -> Result<(GuardId, Holding), Turn> {
        let guard = self.new_guard_id();
        let asked = now();
        let taking = Holding::take(
            &self.locks,
            request.style,
            &request.names,
            request.wait,
            guard,
        );
        match taking.await {
            Ok(holding) => {
                self.record_holding(guard, request.style, asked, &holding);
                Ok((guard, holding))
            }
            Err(error) if error.kind() == ErrorKind::Busy => Err(Turn::Busy),
            Err(error) => {
                self.note(&error);
                Err(Turn::Failed)
            }
        }
    }

    pub(super) fn record_holding(
        &self,
        guard: GuardId,
        style: Style,
        asked: Nanos,
        holding: &Holding,
    ) {
        let at = now();
        let event = Event::Granted {
            guard,
            worker: self.setup.worker,
            style,
            tokens: holding.tokens(),
            held: self.is_held(holding),
        };
        record_grant(guard, asked, at, event);
    }

    pub(super) async fn turn(&self, request: &Request) -> Turn {
        let (guard, mut holding) = match self.begin(request).await {
            Ok(granted) => granted,
            Err(turn) => return turn,
        };
        let style = request.style;
        let mut worked = self.is_held(&holding);
        if style == Style::Reentrant {
            self.reenter(guard, &mut holding).await;
        }

        if !style.is_shared() {
            let sets = self.runner.read(guard, holding.tokens()).await;
            worked = !sets.is_empty();
            if style != Style::Downgrade {
                self.pause(request, worked, guard, &holding).await;
            }
            self.runner.write(guard, sets).await;
        }
        if style == Style::Downgrade {
            self.glance(guard, &holding);
            record(Event::Downgrading { guard });
            holding = match holding.downgrade().await {
                Ok(reading) => reading,
                Err(error) => {
                    self.note(&error);
                    let outcome = Release::Lost;
                    record(Event::Released { guard, outcome });
                    return Turn::Failed;
                }
            };
        }
        if style.is_shared() || style == Style::Downgrade {
            self.pause(request, worked, guard, &holding).await;
        }
        self.glance(guard, &holding);
        if let Some(assignment) = request
            .assignment
            .filter(|assignment| !assignment.pauses && worked)
        {
            say(&FromWorker::Reached(assignment.number, guard));
        }
        self.release(guard, holding, request.unlocks).await;
        if worked { Turn::Worked } else { Turn::Failed }
    }

    async fn pause(&self, request: &Request, works: bool, guard: GuardId, holding: &Holding) {
        match request.assignment {
            Some(assignment) if assignment.pauses && works => {
                self.linger(assignment, guard, holding).await
            }
            _ if matches!(request.style, Style::Once { .. }) => {
                self.stay(request.pause, guard, holding).await;
            }
            _ => sleep(request.pause).await,
        }
    }

    /// Pauses for this long, and then while a fault is aimed at this worker.
    pub(super) async fn stay(&self, pause: Duration, guard: GuardId, holding: &Holding) {
        sleep(pause).await;
        while self.is_aimed_at() {
            self.glance(guard, holding);
            sleep(CHECK_INTERVAL * 2).await;
        }
        self.glance(guard, holding);
    }

    pub(super) fn is_aimed_at(&self) -> bool {
        self.paused_assignments.load(Relaxed) > 0
    }

    /// Swaps the guard for an inner one, which must keep the lock when the outer one goes.
    async fn reenter(&self, guard: GuardId, holding: &mut Holding) {
        let Holding::One(outer) = holding else { return };
        match outer.owner().lock(outer.name()).await {
            Ok(inner) => {
                let token = inner.token();
                record(Event::Reentered { guard, token });
                *outer = inner;
            }
            Err(error) => self.note(&error),
        }
    }

    async fn linger(&self, assignment: Assignment, guard: GuardId, holding: &Holding) {
        let before = self.runner.resumes();
        say(&FromWorker::Reached(assignment.number, guard));
        self.paused_assignments.fetch_add(1, Relaxed);
        while self.runner.resumes() == before {
            sleep(CHECK_INTERVAL).await;
            self.glance(guard, holding);
        }
        self.paused_assignments.fetch_sub(1, Relaxed);
    }

    fn glance(&self, guard: GuardId, holding: &Holding) {
        let at = now();
        if self.is_held(holding) {
            let event = Event::Held { guard };
            say(&FromWorker::Record(Entry { at, event }));
        }
    }

    fn is_held(&self, holding: &Holding) -> bool {
        self.setup.bug == Some(Bug::AlwaysHeld) || holding.is_held()
    }

    pub(super) async fn release(&self, guard: GuardId, holding: Holding, unlocks: bool) {
        let mut outcome = Release::Dropped;
        if unlocks {
            if let Holding::Slot(run) = &holding {
                match run.record().await {
                    Ok(()) => record(Event::SlotDone { guard }),
                    Err(error) => self.note(&error),
                }
            }
            outcome = match holding.unlock().await {
                Ok(()) => Release::Confirmed,
                Err(error) if error.kind() == ErrorKind::Lost => Release::Lost,
                Err(error) if self.runner.expects(&error) => Release::Unknown,
                Err(error) => give_up(error),
            };
        }
        record(Event::Released { guard, outcome });
    }

    pub(super) fn note(&self, error: &Error) {
        self.runner.note(self.setup.worker, error);
    }
}
