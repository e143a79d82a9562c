//! A worker's end of its pipes.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use fencelock::{Error, ErrorKind, Token};
use fencelock_conformance::history::{Entry, Event, GuardId, Nanos};
use tokio::sync::{mpsc, oneshot};

use super::wall_clock;
use crate::protocol::{Assignment, FromWorker, ToWorker, now, send};
use crate::resource::{Access, Snapshot};

pub(super) fn say(message: &FromWorker) {
    if send(&mut io::stdout().lock(), message).is_err() {
        // The runner has gone.
        std::process::exit(0);
    }
}

pub(super) fn give_up(cause: impl std::fmt::Display) -> ! {
    eprintln!("a worker gives up: {cause}");
    std::process::exit(1)
}

pub(super) fn record(event: Event) {
    say(&FromWorker::Record(Entry { at: now(), event }));
}

pub(super) fn record_grant(guard: GuardId, since: Nanos, at: Nanos, granted: Event) {
    for event in [granted, Event::Asked { guard, since }] {
        say(&FromWorker::Record(Entry { at, event }));
    }
}

pub(super) fn answered(guard: GuardId, name: String, accepted: bool) {
    record(Event::Answered {
        guard,
        name,
        accepted,
    });
}

#[derive(Default)]
pub(super) struct Runner {
    state: Mutex<State>,
    resumes: AtomicU64,
    refusals_until: AtomicU64,
    finishing: AtomicBool,
}

#[derive(Default)]
struct State {
    asking: HashMap<GuardId, oneshot::Sender<Option<Snapshot>>>,
    rest: Duration,
}

impl Runner {
    /// The assignments end when the runner says to finish, and the process when the runner is gone.
    pub(super) fn listen(
        refusals_until: Nanos,
    ) -> (Arc<Self>, mpsc::UnboundedReceiver<Assignment>) {
        let (assignments, received) = mpsc::unbounded_channel();
        let runner = Arc::<Self>::default();
        runner.refusals_until.store(refusals_until, SeqCst);
        // Until the runner sets the pace.
        runner.state().rest = Duration::from_millis(100);
        let listener = Arc::clone(&runner);
        std::thread::spawn(move || {
            let mut assignments = Some(assignments);
            for line in io::stdin().lines().map_while(Result::ok) {
                match serde_json::from_str(&line).unwrap_or_else(|error| give_up(error)) {
                    ToWorker::Answer(guard, answer) => {
                        if let Some(asker) = listener.state().asking.remove(&guard) {
                            let _ = asker.send(answer);
                        }
                    }
                    ToWorker::Assignment(assignment) => {
                        if let Some(assignments) = &assignments {
                            let _ = assignments.send(assignment);
                        }
                    }
                    ToWorker::Resume => {
                        listener.resumes.fetch_add(1, SeqCst);
                    }
                    ToWorker::Rest(rest) => listener.state().rest = rest,
                    ToWorker::SetClock(seconds) => {
                        wall_clock::set_error(seconds).unwrap_or_else(|error| give_up(error));
                    }
                    ToWorker::RefusalsUntil(time) => listener.refusals_until.store(time, SeqCst),
                    ToWorker::Finish => {
                        listener.finishing.store(true, SeqCst);
                        assignments = None;
                    }
                }
            }
            std::process::exit(0);
        });
        (runner, received)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Stamps and reads each set, and returns those that accepted the token.
    pub(super) async fn read(
        &self,
        guard: GuardId,
        tokens: Vec<(String, Token)>,
    ) -> Vec<(Access, Snapshot)> {
        let mut sets = Vec::new();
        for (name, token) in tokens {
            let access = Access { guard, name, token };
            match self.ask(guard, &FromWorker::Read(access.clone())).await {
                Some(set) => sets.push((access, set)),
                None => answered(guard, access.name, false),
            }
        }
        sets
    }

    /// It writes even if the guard is lost, as does a process that was paused after its check.
    pub(super) async fn write(&self, guard: GuardId, sets: Vec<(Access, Snapshot)>) {
        for (access, set) in sets {
            let name = access.name.clone();
            record(Event::Writing {
                guard,
                name: name.clone(),
            });
            let answer = self.ask(guard, &FromWorker::Write(access, set)).await;
            answered(guard, name, answer.is_some());
        }
    }

    /// Sends a read or a write to the resource. `None` if it refuses the token.
    async fn ask(&self, guard: GuardId, question: &FromWorker) -> Option<Snapshot> {
        let (asker, answer) = oneshot::channel();
        self.state().asking.insert(guard, asker);
        say(question);
        answer.await.unwrap_or_else(|error| give_up(error))
    }

    pub(super) fn rest(&self) -> Duration {
        self.state().rest
    }

    /// How often the runner has said to go on.
    pub(super) fn resumes(&self) -> u64 {
        self.resumes.load(SeqCst)
    }

    /// Whether a fault accounts for this error.
    pub(super) fn expects(&self, error: &Error) -> bool {
        match error.kind() {
            ErrorKind::Unavailable | ErrorKind::Lost => true,
            ErrorKind::Denied | ErrorKind::LimitExceeded => {
                now() < self.refusals_until.load(SeqCst)
            }
            _ => false,
        }
    }

    pub(super) fn note(&self, worker: usize, error: &Error) {
        if !self.expects(error) {
            give_up(error);
        }
        let error = error.to_string();
        record(Event::Failed { worker, error });
    }

    pub(super) fn is_finishing(&self) -> bool {
        self.finishing.load(SeqCst)
    }
}
