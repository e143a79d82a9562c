//! A connection, owned by a task of its own.
//!
//! Commands for one claim run in the order in which they were given, and to the end, whether or not
//! anyone still waits for the reply. So a dropped future never abandons a query, and a release never
//! overtakes the attempt that it withdraws.

mod company;

use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Context, Poll};
use std::time::Duration;

use fencelock_core::store::{Inspection, Moment, Released};
use fencelock_core::{Error, Kind, Result};
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::time::{sleep, timeout};

use self::company::Company;
use crate::connection::Row;
use crate::endpoint::Endpoint;
use crate::error::{Failure, unavailable};
use crate::holdings::{Attempt, Entered, Holdings, Turn};
use crate::keys::Key;
use crate::lock::Lock;
use crate::locked;

type Reply<T> = oneshot::Sender<Result<T>>;

enum Command {
    Ready(Reply<()>),
    Take(Vec<Attempt>, Reply<Vec<Option<u64>>>),
    Wait(Lock, Reply<Turn>),
    Enter(Vec<Lock>, Reply<Vec<Entered>>),
    Downgrade(Lock, Reply<()>),
    Inspect(Key, Kind, Reply<Inspection>),
    Release(Vec<Lock>, Reply<Vec<Released>>),
    Ping(Reply<()>),
    Ask(String, Reply<Vec<Row>>),
    Close(Reply<()>),
}

/// A handle to the task, which closes the connection when the last handle is gone. Each method
/// that is not `async` gives its command when it is called, not when its future is polled.
#[derive(Clone)]
pub(crate) struct Session(Arc<Handle>);

struct Handle {
    commands: mpsc::UnboundedSender<Command>,
    state: Arc<State>,
}

struct State {
    marker: Key,
    busy_since: Mutex<Option<Moment>>,
    holds_locks: AtomicBool,
    abandon: Notify,
    /// Why the connection is gone. Set before any command fails for that reason.
    end: OnceLock<Error>,
}

impl Session {
    /// Starts to connect. The session ends by itself after `linger` with no lock and no command.
    pub(crate) fn open(endpoint: Arc<Endpoint>, linger: Duration) -> Self {
        let (commands, inbox) = mpsc::unbounded_channel();
        let state = Arc::new(State {
            marker: Key::marker(),
            busy_since: Mutex::new(Some(Moment::now())),
            holds_locks: AtomicBool::new(false),
            abandon: Notify::new(),
            end: OnceLock::new(),
        });
        let task = Task {
            endpoint,
            state: Arc::clone(&state),
            inbox,
            next: None,
            linger,
        };
        tokio::spawn(task.run());
        Self(Arc::new(Handle { commands, state }))
    }

    /// Resolves once the connection is open, all earlier commands are done, and it owes nothing.
    pub(crate) fn ready(&self) -> impl Future<Output = Result<()>> + use<> {
        self.call(Command::Ready)
    }

    pub(crate) fn take(
        &self,
        attempts: Vec<Attempt>,
    ) -> impl Future<Output = Result<Vec<Option<u64>>>> + use<> {
        self.call(|reply| Command::Take(attempts, reply))
    }

    /// Only for a session that holds nothing: `wait_timeout` does not run during a wait.
    pub(crate) fn wait(&self, lock: Lock) -> impl Future<Output = Result<Turn>> + use<> {
        self.call(|reply| Command::Wait(lock, reply))
    }

    pub(crate) fn enter(
        &self,
        locks: Vec<Lock>,
    ) -> impl Future<Output = Result<Vec<Entered>>> + use<> {
        self.call(|reply| Command::Enter(locks, reply))
    }

    pub(crate) async fn enter_one(&self, lock: &Lock) -> Entered {
        let entered = self.enter(vec![lock.clone()]).await?;
        entered.into_iter().next().unwrap_or(Ok(None))
    }

    /// A lock that went with the connection needs none.
    pub(crate) async fn downgrade(&self, lock: Lock) -> Result<()> {
        match self.call(|reply| Command::Downgrade(lock, reply)).await {
            Err(_) if self.has_ended() => Ok(()),
            outcome => outcome,
        }
    }

    pub(crate) fn inspect(
        &self,
        key: Key,
        kind: Kind,
    ) -> impl Future<Output = Result<Inspection>> + use<> {
        self.call(|reply| Command::Inspect(key, kind, reply))
    }

    /// Locks that went with the connection are [`Released::Absent`].
    pub(crate) fn release(
        &self,
        locks: Vec<Lock>,
    ) -> impl Future<Output = Result<Vec<Released>>> + use<> {
        let count = locks.len();
        let reply = self.call(|reply| Command::Release(locks, reply));
        let session = self.clone();
        async move {
            match reply.await {
                Err(_) if session.has_ended() => Ok(vec![Released::Absent; count]),
                outcome => outcome,
            }
        }
    }

    pub(crate) fn ping(&self) -> impl Future<Output = Result<()>> + use<> {
        self.call(Command::Ping)
    }

    /// Runs statements that neither take nor release a lock.
    pub(crate) fn ask(&self, sql: String) -> impl Future<Output = Result<Vec<Row>>> + use<> {
        self.call(|reply| Command::Ask(sql, reply))
    }

    /// Resolves once the connection is closed.
    pub(crate) async fn close(&self) {
        // The task answers by ending, which every command sees as an error.
        let _ended = self.call(Command::Close).await;
    }

    /// Hangs up without waiting for a reply, as soon as the session holds no granted lock.
    pub(crate) fn abandon(&self) {
        self.0.state.abandon.notify_one();
    }

    /// The lock that the connection holds for as long as the server knows it.
    pub(crate) fn marker(&self) -> &Key {
        &self.0.state.marker
    }

    /// When the command that is under way began.
    pub(crate) fn busy_since(&self) -> Option<Moment> {
        *locked(&self.0.state.busy_since)
    }

    pub(crate) fn holds_locks(&self) -> bool {
        self.0.state.holds_locks.load(Ordering::Relaxed)
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.0.state.end.get().is_some() || self.0.commands.is_closed()
    }

    pub(crate) fn is_only_handle(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }

    fn call<T, F>(&self, command: F) -> Pending<T>
    where
        F: FnOnce(Reply<T>) -> Command,
    {
        let (reply, answer) = oneshot::channel();
        // If the task is gone, this drops `reply`, which is reported below.
        let _ = self.0.commands.send(command(reply));
        let state = Arc::clone(&self.0.state);
        Pending { answer, state }
    }
}

impl PartialEq for Session {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

/// The reply to a command, or else the reason why the session ended.
struct Pending<T> {
    answer: oneshot::Receiver<Result<T>>,
    state: Arc<State>,
}

impl<T> Future for Pending<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let answer = Pin::new(&mut self.answer).poll(context);
        let end = || self.state.end.get_or_init(closed).clone();
        answer.map(|answer| answer.unwrap_or_else(|_| Err(end())))
    }
}

fn closed() -> Error {
    unavailable("the connection was closed")
}

struct Task {
    endpoint: Arc<Endpoint>,
    state: Arc<State>,
    inbox: mpsc::UnboundedReceiver<Command>,
    /// Taken from the inbox, and not begun.
    next: Option<Command>,
    linger: Duration,
}

impl Task {
    async fn run(mut self) {
        let opened = tokio::select! {
            opened = self.endpoint.connect(&self.state.marker) => opened,
            () = self.state.abandon.notified() => Err(closed()),
        };
        let mut holdings = match opened {
            Ok(holdings) => holdings,
            Err(error) => return self.state.end(error),
        };
        match self.serve(&mut holdings).await {
            Ok(_closer) => {
                self.state.end(closed());
                let _ = timeout(self.endpoint.config.patience(), holdings.close()).await;
            }
            Err(error) => {
                tracing::debug!(%error, "lost a MySQL connection");
                self.state.end(error);
                self.endpoint.disturbance.notify_one();
            }
        }
    }

    /// Runs commands until the connection fails or is no longer wanted. Returns whoever asked
    /// for it to be closed.
    async fn serve(&mut self, holdings: &mut Holdings) -> Result<Option<Reply<()>>> {
        // Hanging up frees the locks at once. So a connection that holds any is given up only a
        // whole `ttl` after it last answered, when no holder counts on them any more.
        let ttl = self.endpoint.config.settings.ttl;
        loop {
            *locked(&self.state.busy_since) = None;
            let is_empty = holdings.is_empty();
            self.state.holds_locks.store(!is_empty, Ordering::Relaxed);
            let idle = if is_empty { self.linger } else { ttl };
            let command = match self.next.take() {
                Some(command) => Some(command),
                None => timeout(idle, self.inbox.recv()).await.ok().flatten(),
            };
            let command = match command {
                Some(Command::Close(closer)) => return Ok(Some(closer)),
                Some(command) => command,
                None => return Ok(None),
            };
            *locked(&self.state.busy_since) = Some(Moment::now());
            let may_block = matches!(command, Command::Wait(..));
            let mut company = Company::default();
            let alone = company.admit(command);
            while alone.is_none()
                && self.next.is_none()
                && let Ok(command) = self.inbox.try_recv()
            {
                self.next = company.admit(command);
            }
            let work = async {
                match alone {
                    Some(command) => self.state.execute(command, holdings).await,
                    None => company.travel(&self.state, holdings).await,
                }
            };
            tokio::select! {
                biased;
                done = work => done?,
                () = self.state.abandon.notified(), if is_empty => return Err(closed()),
                () = sleep(ttl), if !may_block => {
                    return Err(unavailable(format!("the server did not answer for {ttl:?}")));
                }
            }
        }
    }
}

impl State {
    /// Fails if the connection is of no further use.
    async fn execute(&self, command: Command, holdings: &mut Holdings) -> Result<()> {
        match command {
            Command::Ready(reply) => self.answer(reply, holdings.settle().await, holdings),
            Command::Close(reply) => self.answer(reply, Ok(()), holdings),
            Command::Take(attempts, reply) => {
                self.answer(reply, holdings.take(&attempts).await, holdings)
            }
            Command::Wait(lock, reply) => self.answer(reply, holdings.wait(lock).await, holdings),
            Command::Enter(locks, reply) => {
                self.answer(reply, holdings.enter(&locks).await, holdings)
            }
            Command::Downgrade(lock, reply) => {
                self.answer(reply, holdings.downgrade(&lock).await, holdings)
            }
            Command::Inspect(key, kind, reply) => {
                self.answer(reply, holdings.inspect(&key, kind).await, holdings)
            }
            Command::Release(locks, reply) => {
                self.answer(reply, holdings.release(&locks).await, holdings)
            }
            Command::Ping(reply) => self.answer(reply, holdings.ping().await, holdings),
            Command::Ask(sql, reply) => self.answer(reply, holdings.ask(sql).await, holdings),
        }
    }

    fn answer<T>(
        &self,
        reply: Reply<T>,
        outcome: Result<T, Failure>,
        holdings: &Holdings,
    ) -> Result<()> {
        let _ = reply.send(self.survive(outcome, holdings)?);
        Ok(())
    }

    /// What to reply, unless the outcome ends the session.
    fn survive<T>(&self, outcome: Result<T, Failure>, holdings: &Holdings) -> Result<Result<T>> {
        let fatal = match &outcome {
            Err(failure @ Failure::Broken(_)) => Some(failure.error()),
            // The same address may lead to the new primary.
            Err(failure @ Failure::Demoted) if holdings.is_empty() => Some(failure.error()),
            _ => None,
        };
        if let Some(error) = fatal {
            self.end(error.clone());
            return Err(error);
        }
        Ok(outcome.map_err(|failure| failure.error()))
    }

    fn end(&self, cause: Error) {
        self.end.get_or_init(|| cause);
    }
}
