//! The connection to one primary, which carries both calls and notifications.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use fencelock_core::{Error, ErrorKind, Result};
use redis::{Cmd, PushInfo, PushKind, Value};
use tokio::sync::watch;

use crate::error::{self, Miss};
use crate::inbox::Inbox;
use crate::replicas::{Confirmer, Reply};
use crate::results::{parse, text};
use crate::script::{Call, Script, Verb};
use crate::server::Client;
use crate::wire::{Address, Task, Wire};

/// Says that a connection or a server is not to be used for new calls.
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
    wire: Wire,
    confirmer: Option<Confirmer>,
    inbox: Arc<Inbox>,
    retirement: Retirement,
    _subscriber: Task,
}

impl Connection {
    /// Connects. If the connection breaks later, that begins `retirement` and disturbs the client.
    pub(crate) async fn open(
        client: &Arc<Client>,
        address: &Address,
        retirement: Retirement,
    ) -> Result<Self> {
        let (inbox, changes) = Inbox::new();
        let inbox = Arc::new(inbox);
        let wake_channel = client.caller.keys.wake_channel();
        let is_open = Arc::new(AtomicBool::new(false));
        let on_push = {
            let (inbox, retirement, client) = (inbox.clone(), retirement.clone(), client.clone());
            let (wake_channel, is_open) = (wake_channel.clone(), is_open.clone());
            move |push: PushInfo| {
                if push.kind != PushKind::Disconnection {
                    return deliver(&inbox, &wake_channel, &push);
                }
                // A disturbance brings a renewal, and so a new connection, with no pause. A server
                // that hangs up on everyone must not cause one.
                if is_open.load(Ordering::SeqCst) {
                    retirement.begin();
                    client.disturbed.notify_one();
                }
            }
        };
        let wire = client.dialer.dial(address, on_push.clone()).await?;
        let confirmer = match client.quorum {
            Some(quorum) => {
                let second = client.dialer.dial(address, on_push).await?;
                Some(Confirmer::new(second, quorum))
            }
            None => None,
        };
        let mut redis = wire.redis();
        let connection = Self {
            _subscriber: Task::spawn(changes.apply(wire.redis())),
            wire,
            confirmer,
            inbox,
            retirement,
        };
        // An empty call loads the script, and shows that this user may run it.
        let empty = client.caller.empty_call(Script::Mutex, Verb::Inspect);
        let (checked, subscribed, loaded) = tokio::join!(
            connection.check_server(client.in_cluster),
            redis.subscribe(&wake_channel),
            connection.run(&empty, false),
        );
        checked?;
        subscribed.map_err(error::from_client)?;
        loaded?;
        is_open.store(true, Ordering::SeqCst);
        Ok(connection)
    }

    pub(crate) fn inbox(&self) -> &Inbox {
        &self.inbox
    }

    /// Sends a plain command.
    pub(crate) async fn query(&self, command: &Cmd) -> Result<Value> {
        let reply = self.wire.redis().send_packed_command(command).await;
        self.accept(reply.map_err(|error| self.broke(error::from_client(error)))?)
    }

    /// Makes a round trip. A failure has its effect on the connection, and needs no answer.
    pub(crate) async fn ping(&self) {
        let _ = self.query(&redis::cmd("PING")).await;
        if self.confirmer.is_some() {
            let _ = self.send(redis::cmd("PING"), false, true).await;
        }
    }

    /// Runs the script, and returns one result for each entry. `asking` follows a Cluster's ASK.
    pub(crate) async fn run(
        &self,
        call: &Call<'_>,
        asking: bool,
    ) -> Result<Vec<Result<Value>>, Miss> {
        let renews = matches!(call.verb(), Verb::Renew | Verb::Keep);
        let mut reply = self.send(call.by_hash(), asking, renews).await?;
        if matches!(&reply.value, Value::ServerError(error) if error.code() == "NOSCRIPT") {
            reply = self.send(call.with_source(), asking, renews).await?;
        }
        if let Value::ServerError(refusal) = &reply.value
            && let Some(miss) = Miss::redirection(refusal)
        {
            return Err(miss);
        }
        let read = |result| match (result, &reply.shortfall) {
            // That a claim is gone needs no confirmation.
            (Value::Int(1), Some(shortfall)) => Err(shortfall.clone()),
            (result, _) => self.accept(result),
        };
        match self.accept(reply.value)? {
            Value::Array(results) if results.len() == call.entries() => {
                Ok(results.into_iter().map(read).collect())
            }
            // The short way gives one result for all.
            result @ (Value::Int(_) | Value::BulkString(_)) => {
                Ok(vec![read(result); call.entries()])
            }
            _ => Err(error::unexpected_reply().into()),
        }
    }

    async fn send(&self, command: Cmd, asking: bool, confirmed: bool) -> Result<Reply> {
        let preface = asking.then(|| redis::cmd("ASKING"));
        let commands = |command| preface.into_iter().chain([command]).collect();
        let plain = |value| Reply {
            value,
            shortfall: None,
        };
        let reply = match &self.confirmer {
            Some(confirmer) if confirmed => confirmer.send(commands(command)).await,
            _ if asking => (self.wire.send_all(commands(command)).await)
                .map(|mut values| plain(values.pop().unwrap_or(Value::Nil))),
            _ => (self.wire.redis().send_packed_command(&command).await)
                .map(plain)
                .map_err(error::from_client),
        };
        reply.map_err(|error| self.broke(error))
    }

    fn broke(&self, error: Error) -> Error {
        self.retirement.begin();
        error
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
    async fn check_server(&self, in_cluster: bool) -> Result<()> {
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
            (mode @ ("cluster" | "sentinel"), _) if !in_cluster => Err(Error::new(
                ErrorKind::InvalidConfig,
                format!("the server runs in {mode} mode; use redis+{mode}://"),
            )),
            (_, "replica") => Err(error::outage(
                "the server is a replica, and locks are taken on the primary",
            )),
            _ => Ok(()),
        }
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
