//! The inside of a client: a synchronous [`State`], and a driver task that does its I/O.

mod closing;
mod downgrades;
mod driver;
mod holds;
mod lane;
mod outbox;
mod releases;
mod state;
mod timing;
mod tries;
mod waiters;
mod watchdog;

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tracing::Instrument;

use self::driver::Driver;
pub(crate) use self::lane::{Entry, Terms, Ticket};
pub(crate) use self::outbox::AskId;
pub(crate) use self::state::State;
pub(crate) use self::timing::Timing;
pub(crate) use self::tries::Tried;
pub(crate) use self::waiters::{Joined, Order, Outlook};
use crate::clock::Timers;
use crate::error::{Error, ErrorKind, Result};
use crate::kind::Kind;
use crate::name::Name;
use crate::store::Store;
use crate::telemetry::Telemetry;

pub(crate) struct Engine {
    pub(crate) store: Box<dyn Store>,
    pub(crate) timing: Timing,
    pub(crate) telemetry: Arc<Telemetry>,
    state: Mutex<State>,
    wake: Notify,
    /// Where the driver runs, once it has been started.
    runtime: OnceLock<Handle>,
    stopped: watch::Sender<bool>,
}

impl Engine {
    pub(crate) fn new(store: Box<dyn Store>) -> Self {
        let timing = Timing::new(store.settings(), store.guarantees().expiry_slack);
        let telemetry = Arc::new(Telemetry::new(&store.describe()));
        let offset = store.settings().token_offset;
        Self {
            state: Mutex::new(State::new(timing, offset, Arc::clone(&telemetry))),
            telemetry,
            store,
            timing,
            wake: Notify::new(),
            runtime: OnceLock::new(),
            stopped: watch::Sender::new(false),
        }
    }

    /// Starts the driver on the current runtime, unless it has been started.
    pub(crate) fn start(self: &Arc<Self>) -> Result<()> {
        let runtime = Handle::try_current().map_err(|_| {
            let cause = "fencelock's futures must run on a tokio runtime";
            Error::new(ErrorKind::Unsupported, cause)
        })?;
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
        self.start()?;
        let engine = Arc::clone(self);
        let checked = async move {
            engine.state().check_open()?;
            Ok(call(engine).await)
        };
        // Dropping the set ends the task.
        let mut task = JoinSet::new();
        if let Some(runtime) = self.runtime.get() {
            task.spawn_on(checked.in_current_span(), runtime);
        }
        let outcome = task.join_next().await.and_then(Result::ok);
        outcome.unwrap_or_else(|| Err(closing::halted()))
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

    /// Timers for a guard's futures, which any executor may poll.
    pub(crate) fn timers(&self) -> Timers {
        Timers(self.runtime.get().cloned())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Changes the state, and wakes the driver if that gave it work.
    pub(crate) fn with<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state();
        let result = change(&mut state);
        let needs_driver = state.needs_driver();
        drop(state);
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

    /// Names this client's store in an error.
    pub(crate) fn blame(&self, error: Error) -> Error {
        error.on_store(self.store.describe())
    }
}

pub(crate) fn no_answer(limit: Duration) -> Error {
    Error::new(
        ErrorKind::Unavailable,
        format!("no answer within {limit:?}"),
    )
}
