//! One connection to one server, which carries both calls and notifications.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;

use fencelock_core::store::Name;
use fencelock_core::{Error, ErrorKind, Result};
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, Cmd, PushInfo, PushKind, Value};
use tokio::sync::{Notify, watch};
use tokio::task::AbortHandle;

use crate::error;
use crate::inbox::Inbox;
use crate::script::{Call, Caller, Verb, parse};

/// Says that a connection is not to be used for new calls. Those under way may finish.
#[derive(Clone, Default)]
pub(crate) struct Retirement(watch::Sender<bool>);

impl Retirement {
    pub(crate) fn begin(&self) {
        self.0.send_replace(true);
    }

    pub(crate) fn has_begun(&self) -> bool {
        *self.0.borrow()
    }

    pub(crate) async fn begun(&self) {
        let _ = self.0.subscribe().wait_for(|begun| *begun).await;
    }
}

/// An open connection to a primary, subscribed to the client's channel. Dropping it closes it.
pub(crate) struct Connection {
    redis: MultiplexedConnection,
    inbox: Arc<Inbox>,
    retirement: Retirement,
    subscriber: AbortHandle,
}

impl Connection {
    /// Connects. If the connection breaks, that begins `retirement` and notifies `broken`.
    pub(crate) async fn open(
        client: &Client,
        caller: &Caller,
        retirement: Retirement,
        broken: Arc<Notify>,
    ) -> Result<Self> {
        let (inbox, changes) = Inbox::new();
        let inbox = Arc::new(inbox);
        let wake_channel = caller.keys.wake_channel();
        let on_push = {
            let (inbox, retirement) = (inbox.clone(), retirement.clone());
            let wake_channel = wake_channel.clone();
            move |push: PushInfo| {
                if push.kind == PushKind::Disconnection {
                    retirement.begin();
                    broken.notify_one();
                } else {
                    deliver(&inbox, &wake_channel, &push);
                }
                Ok::<(), Infallible>(())
            }
        };
        // Core has the deadlines. The client's own would end every call after half a second.
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None)
            .set_push_sender(on_push);
        let mut redis = client
            .get_multiplexed_async_connection_with_config(&config)
            .await
            .map_err(error::from_client)?;
        let connection = Self {
            redis: redis.clone(),
            inbox,
            retirement,
            subscriber: tokio::spawn(changes.apply(redis.clone())).abort_handle(),
        };
        // An empty call loads the script, and shows that this user may run it.
        let empty = caller.call(Verb::Renew, &[] as &[Name]);
        let (checked, subscribed, loaded) = tokio::join!(
            connection.check_server(),
            redis.subscribe(&wake_channel),
            connection.try_run(&empty),
        );
        checked?;
        subscribed.map_err(error::from_client)?;
        loaded?;
        Ok(connection)
    }

    pub(crate) fn inbox(&self) -> &Inbox {
        &self.inbox
    }

    /// Sends a plain command.
    pub(crate) async fn query(&self, command: &Cmd) -> Result<Value> {
        self.accept(self.send(command).await?)
    }

    /// Runs the script, and returns one result for each entry.
    pub(crate) async fn run(&self, call: &Call<'_>) -> Vec<Result<Value>> {
        match self.try_run(call).await {
            Ok(results) => results.into_iter().map(|it| self.accept(it)).collect(),
            Err(error) => vec![Err(error); call.entries()],
        }
    }

    async fn try_run(&self, call: &Call<'_>) -> Result<Vec<Value>> {
        let mut reply = self.send(&call.by_hash()).await?;
        if matches!(&reply, Value::ServerError(error) if error.code() == "NOSCRIPT") {
            reply = self.send(&call.with_source()).await?;
        }
        match self.accept(reply)? {
            Value::Array(results) if results.len() == call.entries() => Ok(results),
            _ => Err(error::unexpected_reply()),
        }
    }

    /// The server's own errors come back as values, so any error here is the transport's.
    async fn send(&self, command: &Cmd) -> Result<Value> {
        let reply = self.redis.clone().send_packed_command(command).await;
        reply.map_err(|error| {
            self.retirement.begin();
            error::from_client(error)
        })
    }

    fn accept(&self, reply: Value) -> Result<Value> {
        let Value::ServerError(refusal) = reply else {
            return Ok(reply);
        };
        if error::is_demotion(&refusal) {
            self.retirement.begin();
        }
        Err(error::from_server(&refusal))
    }

    /// Refuses a server that cannot keep locks. HELLO tells that and needs no privilege.
    async fn check_server(&self) -> Result<()> {
        let hello = self.query(redis::cmd("HELLO").arg(3)).await?;
        let facts: HashMap<String, Value> = parse(hello)?;
        let fact = |key| facts.get(key).and_then(text).unwrap_or_default();
        let mut version = fact("version").split('.').map(str::parse::<u32>);
        if let (Some(Ok(major)), Some(Ok(minor))) = (version.next(), version.next())
            && (major, minor) < (6, 2)
        {
            return Err(Error::new(ErrorKind::Unsupported, error::TOO_OLD));
        }
        match (fact("mode"), fact("role")) {
            (mode @ ("cluster" | "sentinel"), _) => Err(Error::new(
                ErrorKind::InvalidConfig,
                format!("the server runs in {mode} mode, and redis:// is for a single primary"),
            )),
            (_, "replica") => Err(Error::new(
                ErrorKind::Unavailable,
                "the server is a replica, and locks are taken on the primary",
            )),
            _ => Ok(()),
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.subscriber.abort();
    }
}

fn deliver(inbox: &Inbox, wake_channel: &str, push: &PushInfo) {
    if let (PushKind::Message, [channel, message]) = (&push.kind, push.data.as_slice())
        && let (Some(channel), Some(message)) = (text(channel), text(message))
    {
        if channel == wake_channel {
            inbox.deliver_wake(message);
        } else {
            inbox.deliver_announcement(channel);
        }
    }
}

fn text(value: &Value) -> Option<&str> {
    match value {
        Value::BulkString(bytes) => str::from_utf8(bytes).ok(),
        Value::SimpleString(text) => Some(text),
        _ => None,
    }
}
