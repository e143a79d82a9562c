//! The topology: which connection a call travels on, and when that is replaced.
//!
//! Nothing else in this crate knows that there is one server at a fixed address. The client
//! crate's own `ConnectionManager` is not used, since it keeps a connection that has gone silent or
//! leads to a demoted primary.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use fencelock_core::{Error, ErrorKind, Result};
use futures_util::future::join_all;
use redis::{Client, Value};
use tokio::sync::{Notify, OnceCell};

use crate::connection::{Connection, Retirement};
use crate::script::{Caller, Entry, Verb};

/// One primary, connected to on demand.
pub(crate) struct Server {
    client: Client,
    caller: Caller,
    connect_timeout: Duration,
    current: Mutex<Arc<Generation>>,
    broken: Arc<Notify>,
}

/// A connection from before it is opened, so that one that hangs while opening can be retired too.
#[derive(Default)]
struct Generation {
    connection: OnceCell<Arc<Connection>>,
    retirement: Retirement,
}

impl Server {
    pub(crate) fn new(client: Client, caller: Caller, connect_timeout: Duration) -> Self {
        Self {
            client,
            caller,
            connect_timeout,
            current: Mutex::default(),
            broken: Arc::default(),
        }
    }

    pub(crate) fn caller(&self) -> &Caller {
        &self.caller
    }

    /// Runs the script, and returns one result for each entry.
    pub(crate) async fn run(&self, verb: Verb, entries: &[impl Entry]) -> Vec<Result<Value>> {
        let connection = match self.connection().await {
            Ok(connection) => connection,
            Err(error) => return vec![Err(error); entries.len()],
        };
        match self.caller.calls(verb, entries).as_slice() {
            [call] => connection.run(call).await,
            calls => {
                let results = join_all(calls.iter().map(|call| connection.run(call))).await;
                results.into_iter().flatten().collect()
            }
        }
    }

    pub(crate) async fn connection(&self) -> Result<Arc<Connection>> {
        self.open(&self.generation()).await
    }

    /// Makes a round trip. A failure has its effect on the connection, and needs no answer.
    pub(crate) async fn ping(&self) {
        if let Ok(connection) = self.connection().await {
            let _ = connection.query(&redis::cmd("PING")).await;
        }
    }

    /// Runs `work` on the current connection, and starts it again on the next whenever that one
    /// is retired, since notifications may have been lost with it.
    pub(crate) async fn follow<T, F>(&self, work: impl Fn(Arc<Connection>) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        loop {
            let generation = self.generation();
            tokio::select! {
                biased;
                result = async { work(self.open(&generation).await?).await } => return result,
                () = generation.retirement.begun() => {}
            }
        }
    }

    /// Leaves the current connection to the calls that are under way on it.
    pub(crate) fn retire(&self) {
        let old = std::mem::take(&mut *self.current());
        old.retirement.begin();
    }

    /// Resolves when a connection has broken.
    pub(crate) async fn broken(&self) {
        self.broken.notified().await;
    }

    fn current(&self) -> MutexGuard<'_, Arc<Generation>> {
        self.current.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn generation(&self) -> Arc<Generation> {
        let mut current = self.current();
        if current.retirement.has_begun() {
            *current = Arc::default();
        }
        current.clone()
    }

    async fn open(&self, generation: &Generation) -> Result<Arc<Connection>> {
        // Boxed, or every call's future would be as large as that of opening a connection.
        let dial = || Box::pin(self.dial(generation.retirement.clone()));
        generation.connection.get_or_try_init(dial).await.cloned()
    }

    async fn dial(&self, retirement: Retirement) -> Result<Arc<Connection>> {
        let open = Connection::open(&self.client, &self.caller, retirement, self.broken.clone());
        let Ok(connection) = tokio::time::timeout(self.connect_timeout, open).await else {
            let cause = format!("no answer within {:?}", self.connect_timeout);
            return Err(Error::new(ErrorKind::Unavailable, cause));
        };
        connection.map(Arc::new)
    }
}
