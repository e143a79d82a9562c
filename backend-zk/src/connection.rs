//! A client that lasts for one connection.
//!
//! Left alone, the client reconnects by itself. But it doubles its pause between attempts without
//! limit, waits for one silent server at a time, and then sends requests that were given up long
//! ago. It has no setting for this and no way to be stopped, so we run its task ourselves, and end
//! that with the connection.

use std::cell::Cell;
use std::future::poll_fn;
use std::ops::Deref;
use std::pin::{Pin, pin};
use std::task::Poll;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::AbortHandle;
use zookeeper_client as zk;

/// Dropping it while it works closes its session.
pub(crate) struct Connection {
    client: zk::Client,
    ended: watch::Receiver<bool>,
    task: AbortHandle,
    answer_limit: Option<Duration>,
}

/// Catches the task that the client spawns.
#[derive(Default)]
struct Catcher(Cell<Option<spawns_core::Task>>);

impl spawns_core::Spawn for Catcher {
    fn spawn(&self, task: spawns_core::Task) {
        self.0.set(Some(task));
    }
}

/// The client's task, which announces its end before it drops anything.
struct Running {
    task: Pin<Box<dyn Future<Output = ()> + Send>>,
    ended: watch::Sender<bool>,
}

impl Running {
    async fn run(mut self, states: zk::StateWatcher) {
        poll_fn(|context| match self.task.as_mut().poll(context) {
            Poll::Pending if states.peek_state() == zk::SessionState::SyncConnected => {
                Poll::Pending
            }
            _ => Poll::Ready(()),
        })
        .await;
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.ended.send_replace(true);
    }
}

impl Connection {
    pub(crate) async fn open(
        connector: zk::Connector,
        server: &str,
        answer_limit: Option<Duration>,
    ) -> Result<Self, zk::Error> {
        let (mut connect, mut task) = (pin!(connector.connect(server)), None);
        let client = poll_fn(|context| {
            let catcher = Catcher::default();
            let _scope = spawns_core::enter(&catcher);
            let polled = connect.as_mut().poll(context);
            task = catcher.0.take();
            polled
        })
        .await?;
        let unseen = || zk::Error::UnexpectedError("the client started no task".to_owned());
        let (sender, ended) = watch::channel(false);
        let running = Running {
            task: Box::into_pin(task.ok_or_else(unseen)?.future),
            ended: sender,
        };
        let task = tokio::spawn(running.run(client.state_watcher())).abort_handle();
        Ok(Self {
            client,
            ended,
            task,
            answer_limit,
        })
    }

    pub(crate) fn has_ended(&self) -> bool {
        *self.ended.borrow()
    }

    /// Resolves when the connection ends, and does not keep it open.
    pub(crate) fn ended(&self) -> impl Future<Output = ()> + use<> {
        let mut ended = self.ended.clone();
        async move { drop(ended.wait_for(|ended| *ended).await) }
    }

    /// Awaits a request, and ends the connection if that takes too long, which fails the request.
    pub(crate) async fn promptly<T>(&self, request: impl Future<Output = T>) -> T {
        let mut request = pin!(request);
        if let Some(limit) = self.answer_limit {
            match tokio::time::timeout(limit, &mut request).await {
                Ok(answer) => return answer,
                Err(_) => self.task.abort(),
            }
        }
        request.await
    }

    /// Ends the connection and leaves its session open.
    pub(crate) async fn abandon(&self) {
        self.task.abort();
        self.ended().await;
    }

    /// Waits for a watcher's event, or with `None` for the connection's end.
    pub(crate) async fn while_open<T>(&self, event: impl Future<Output = T>) -> Option<T> {
        let mut event = pin!(event);
        // A watcher panics if it is polled after the task is dropped. That drop wakes us, and
        // cannot happen during the borrow.
        poll_fn(|context| {
            let ended = self.ended.borrow();
            if *ended {
                return Poll::Ready(None);
            }
            event.as_mut().poll(context).map(Some)
        })
        .await
    }
}

impl Deref for Connection {
    type Target = zk::Client;

    fn deref(&self) -> &zk::Client {
        &self.client
    }
}
