//! The inside of a client: a synchronous [`State`] under one mutex, and a driver task for its I/O.
//!
//! Callers only change the state. The driver makes the store calls that the state asks for, and
//! brings the answers back. So a dropped future cannot cut a store call short, a guard can be
//! dropped on any thread, and calls that are ready together travel in one batch. An idle client lets
//! the caller make its one call, which the driver can take over at any moment (`lone_call`).
//!
//! # The path of one `lock()`
//!
//! 1. The caller submits a *request* and polls it (`crate::acquire`, `requests`).
//! 2. The request re-enters the name if its owner holds it. Otherwise it becomes a *waiter*, and a
//!    *claim* for it goes into the outbox (`waiters`, `outbox`). A try, and the first attempt of a
//!    multi-lock, put in claims that do not queue (`tries`).
//! 3. The driver sends all that is ready as one batch (`driver`, `batches`). If the store queues
//!    the claim, the driver waits on it there.
//! 4. On the grant the claim gets a *hold*, which knows its token and its deadline. The request
//!    gets an *entry* into that hold, and its caller is woken (`holds`).
//! 5. The caller collects the entry, and wraps it in a guard. Until then the engine can take it
//!    back, as it does when a timeout or a lease ends (`time_limits`).
//!
//! From then on the driver renews the claim (`watchdog`). When the last entry leaves, the claim is
//! handed over to the client's next waiter, or released (`releases`).
//!
//! # The states of a claim
//!
//! ```text
//! Unsent -> Acquiring -> Queued -> Confirming -> Holding
//!               |                      ^
//!               +----------------------+   the name was free
//! ```
//!
//! A claim stays `Unsent` only to pause after a failure, and `Confirming` only while it has too
//! little life left to be handed out. In any state it can be dropped, and is then released if the
//! store may have it. A claim that fails or expires is never sent again: a new one replaces it.

mod batches;
mod claim_record;
mod closing;
mod downgrades;
mod driver;
mod holds;
mod ids;
mod lone_call;
mod name_state;
mod outbox;
mod pending;
mod releases;
mod requests;
mod state;
#[cfg(test)]
mod tests;
mod tickets;
mod time_limits;
mod timing;
mod tries;
mod waiters;
mod watchdog;

use std::slice;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use tokio::runtime::Handle;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::Instrument;

pub(crate) use self::claim_record::ClaimSpec;
pub(crate) use self::closing::{closed, halted};
use self::driver::Driver;
pub(crate) use self::ids::RequestId;
pub(crate) use self::pending::{Order, Progress, RequestSpec};
pub(crate) use self::state::State;
pub(crate) use self::timing::Timing;
use crate::clock::{Moment, Timers};
use crate::error::{Error, ErrorKind, Result};
use crate::kind::Kind;
use crate::name::Name;
use crate::store::Store;
use crate::telemetry::Telemetry;

pub(crate) fn current_runtime() -> Result<Handle> {
    Handle::try_current().map_err(|_| {
        let cause = "fencelock's futures must run on a tokio runtime";
        Error::new(ErrorKind::Unsupported, cause)
    })
}

pub(crate) struct Engine {
    pub(crate) store: Box<dyn Store>,
    pub(crate) timing: Timing,
    pub(crate) telemetry: Arc<Telemetry>,
    state: Mutex<State>,
    wake: Notify,
    /// Tells a driver that is letting other tasks go first to send what it has.
    batch_ready: Notify,
    /// Where the driver runs, once it has been started.
    runtime: OnceLock<Handle>,
    stopped: watch::Sender<bool>,
    /// Set once someone has asked to close the client.
    pub(crate) closing: watch::Sender<bool>,
}

impl Engine {
    pub(crate) fn new(store: Box<dyn Store>) -> Self {
        let timing = Timing::new(store.settings(), store.guarantees().expiry_slack);
        let telemetry = Arc::new(Telemetry::new(&store.describe()));
        Self {
            state: Mutex::new(State::new(&*store, timing, Arc::clone(&telemetry))),
            telemetry,
            store,
            timing,
            wake: Notify::new(),
            batch_ready: Notify::new(),
            runtime: OnceLock::new(),
            stopped: watch::Sender::new(false),
            closing: watch::Sender::new(false),
        }
    }

    /// Starts the driver on the current runtime, unless it has been started.
    pub(crate) fn start(self: &Arc<Self>) -> Result<()> {
        let runtime = current_runtime()?;
        if self.runtime.get().is_none() {
            self.store.settings().check(&self.store.guarantees())?;
            if self.runtime.set(runtime.clone()).is_ok() {
                runtime.spawn(Driver(Arc::clone(self)).run());
            }
        }
        Ok(())
    }

    /// Makes a call that takes no claim on the driver's runtime, unless the client is closed by then.
    ///
    /// A store that reconnects starts its connection's tasks wherever it is called. On the caller's
    /// runtime, they would make renewals depend on that one too.
    pub(crate) async fn call<T, F>(
        self: &Arc<Self>,
        call: impl FnOnce(Arc<Self>) -> F + Send + 'static,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = T> + Send + 'static,
    {
        let checked = |engine: Arc<Self>| async move {
            engine.with(|state| state.check_open())?;
            Ok(call(engine).await)
        };
        self.on_runtime(checked).await?
    }

    /// Like [`call`](Self::call), also on a client that is closing.
    pub(crate) async fn on_runtime<T, F>(
        self: &Arc<Self>,
        call: impl FnOnce(Arc<Self>) -> F,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = T> + Send + 'static,
    {
        self.start()?;
        // Dropping the set ends the task.
        let mut task = JoinSet::new();
        if let Some(runtime) = self.runtime.get() {
            task.spawn_on(call(Arc::clone(self)).in_current_span(), runtime);
        }
        let outcome = task.join_next().await.and_then(Result::ok);
        outcome.ok_or_else(halted)
    }

    /// Runs `work` to its end on the driver's runtime, whatever becomes of the caller.
    pub(crate) fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        if let Some(runtime) = self.runtime.get() {
            runtime.spawn(work.in_current_span());
        }
    }

    /// Makes a call that is safe to repeat, and again after an outage, within `request_timeout`.
    pub(crate) async fn promptly<T, F>(&self, what: &'static str, call: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        self.attempts(what, Timing::PROMPT_ATTEMPTS, call).await
    }

    /// Like [`promptly`](Self::promptly), with at most so many attempts.
    pub(crate) async fn attempts<T, F>(
        &self,
        what: &'static str,
        attempts: u32,
        call: impl Fn() -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let calls = async {
            let mut failures = 0;
            loop {
                let result = call().await;
                self.telemetry.called(what, slice::from_ref(&result));
                failures += 1;
                if failures >= attempts || !result.as_ref().is_err_and(Error::is_outage) {
                    return result;
                }
                sleep(self.timing.pause(failures)).await;
            }
        };
        let limit = self.timing.request_timeout;
        timeout(limit, calls).await.unwrap_or_else(|_| {
            let unanswered = Err(Error::no_answer(limit));
            self.telemetry.called(what, slice::from_ref(&unanswered));
            self.stalled();
            unanswered
        })
    }

    /// Tells the store, unless it has been closed, that a caller's call went unanswered.
    pub(crate) fn stalled(&self) {
        let _context = self.runtime.get().map(Handle::enter);
        if self.with(|state| state.check_open()).is_ok() {
            self.store.stalled();
        }
    }

    /// Refuses a kind of lock that the store does not keep.
    pub(crate) fn check_kind(&self, kind: Kind) -> Result<()> {
        if kind == Kind::Mutex || self.store.guarantees().all_kinds {
            return Ok(());
        }
        let cause = "this store keeps only mutexes";
        Err(Error::new(ErrorKind::Unsupported, cause))
    }

    /// Refuses a call that would write, if the client only looks.
    pub(crate) fn check_writable(&self) -> Result<()> {
        if self.store.settings().read_only {
            return Err(Error::new(ErrorKind::Denied, "this client is read-only"));
        }
        Ok(())
    }

    /// Timers for a guard's futures, which any executor may poll.
    pub(crate) fn timers(&self) -> Timers {
        Timers(self.runtime.get().cloned())
    }

    /// Changes the state, as the driver does.
    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let result = change(&mut state);
        state.deliver_outcomes();
        result
    }

    /// Changes the state, and wakes the driver if that gave it work.
    pub(crate) fn with<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let (result, needs_driver, has_batch_ready) = self.update(|state| {
            let result = change(state);
            state.deliver_outcomes();
            (result, state.needs_driver(), state.has_batch_ready())
        });
        if has_batch_ready {
            self.batch_ready.notify_waiters();
        }
        if needs_driver {
            self.wake.notify_one();
        }
        result
    }

    /// Resolves once the store has answered all that is now outstanding for these names.
    pub(crate) async fn settled(&self, names: &[Name]) {
        let watches: Vec<_> = self.with(|s| names.iter().filter_map(|n| s.watch(n)).collect());
        for watch in watches {
            let _ = watch.await;
        }
    }

    /// Resolves once the driver has ended, or at once if it was never started.
    pub(crate) async fn stopped(&self) {
        if self.runtime.get().is_some() {
            let _ = self.stopped.subscribe().wait_for(|stopped| *stopped).await;
        }
    }

    /// Like [`stopped`](Self::stopped), but gives up on a driver that does not run for `ttl`. Its
    /// claims have expired by then.
    pub(crate) async fn stopped_or_stuck(&self) {
        let start = Moment::now();
        while self.runtime.get().is_some() {
            let stuck_at = start.max(self.update(|state| state.driver_ran)) + self.timing.ttl;
            let stopped = self.timers().limit(stuck_at, self.stopped());
            if stuck_at <= Moment::now() || stopped.await.is_ok() {
                return;
            }
        }
    }

    /// Names this client's store in an error.
    pub(crate) fn with_store(&self, error: Error) -> Error {
        error.on_store(self.store.describe())
    }
}
