//! One member at a time. Given several, etcd-client keeps sending a share of calls to a dead one.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use etcd_client::{
    Client, ConnectOptions, GetOptions, GetResponse, KvClient, LeaseClient, LeaseKeepAliveStream,
    LeaseKeeper, ResponseHeader, Txn, TxnResponse,
};
use fencelock_core::store::{Moment, Settings};
use tokio::sync::{OnceCell, watch};

use crate::config::{Config, Member};
use crate::error::{Failure, Reply};
use crate::keys::Keys;
use crate::locked;
use crate::tls::Probe;
use crate::watches::{Interest, Watch, Watches};

/// Large, because etcd walks its index to the end of the range for every page.
const SCAN_PAGE: i64 = 10_000;

/// The cluster's members, and the connection to the one in use.
pub(crate) struct Members {
    config: Config,
    request_timeout: Duration,
    slow: Duration,
    current: Mutex<Current>,
}

struct Current {
    index: usize,
    connection: Arc<Connection>,
    /// When this connection replaced another.
    moved: Option<Moment>,
}

impl Members {
    pub(crate) fn new(config: Config, settings: &Settings) -> Self {
        let slow = settings.renewal_timeout() / 2;
        let current = Mutex::new(Current {
            index: 0,
            connection: Connection::new(&config, 0, slow),
            moved: None,
        });
        Self {
            config,
            request_timeout: settings.request_timeout,
            slow,
            current,
        }
    }

    pub(crate) fn count(&self) -> usize {
        self.config.members.len()
    }

    /// A connection of its own to one member.
    pub(crate) fn open(&self, index: usize) -> Arc<Connection> {
        Connection::new(&self.config, index, self.slow)
    }

    /// Makes a connection from [`open`](Self::open) the one in use.
    pub(crate) fn settle_on(&self, index: usize, connection: Arc<Connection>) {
        let mut current = locked(&self.current);
        (current.index, current.connection) = (index, connection);
    }

    /// The connection to use now. Once one has failed, that is a new one to the next member.
    pub(crate) fn connection(&self) -> Arc<Connection> {
        let mut current = locked(&self.current);
        if *current.connection.health.borrow() != Health::Good {
            let index = (current.index + 1) % self.count();
            *current = Current {
                index,
                connection: Connection::new(&self.config, index, self.slow),
                moved: Some(Moment::now()),
            };
        }
        Arc::clone(&current.connection)
    }

    /// Gives up on the member in use.
    ///
    /// Every call that was stuck on a member reports it, some of them long after we have left.
    /// Those reports must not drive us off a good member and round to the stuck one again.
    pub(crate) fn stalled(&self) {
        let current = locked(&self.current);
        let just_moved = (current.moved).is_some_and(|at| at.elapsed() <= self.request_timeout);
        if !just_moved || current.connection.is_slow() {
            current.connection.abandon();
        }
    }

    /// Lets go of the connection, which closes when its last call ends.
    pub(crate) fn disconnect(&self) {
        let mut current = locked(&self.current);
        current.connection = Connection::new(&self.config, current.index, self.slow);
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Health {
    Good,
    Failed,
    Abandoned,
}

/// A connection to one member, opened by the first call.
pub(crate) struct Connection {
    member: Member,
    options: ConnectOptions,
    probe: Option<Probe>,
    /// What is wrong with TLS. Settled by the first answer, or else by the first outage.
    tls_failure: OnceCell<Option<Failure>>,
    client: OnceCell<Client>,
    health: watch::Sender<Health>,
    /// An answer that takes this long is no sign of health.
    slow: Duration,
    /// When the first call since the last prompt answer was made.
    asked: Mutex<Option<Moment>>,
    /// Taken out while in use, so that no call can read the answer to another.
    keep_alives: Mutex<Option<(LeaseKeeper, LeaseKeepAliveStream)>>,
    watches: Watches,
}

impl Connection {
    fn new(config: &Config, index: usize, slow: Duration) -> Arc<Self> {
        Arc::new(Self {
            member: config.members[index].clone(),
            probe: config.probe.clone(),
            tls_failure: OnceCell::new(),
            options: config.options.clone(),
            client: OnceCell::new(),
            health: watch::Sender::new(Health::Good),
            slow,
            asked: Mutex::default(),
            keep_alives: Mutex::default(),
            watches: Watches::default(),
        })
    }

    /// Sends later calls to the next member, and ends [`abandoned`](Self::abandoned).
    pub(crate) fn abandon(&self) {
        self.health.send_replace(Health::Abandoned);
    }

    /// Resolves when the connection has been found silent, so that its watches may never fire.
    pub(crate) async fn abandoned(&self) {
        let mut health = self.health.subscribe();
        // The sender is a field of `self`, so it cannot have been dropped.
        let _ = health.wait_for(|now| *now == Health::Abandoned).await;
    }

    fn is_slow(&self) -> bool {
        locked(&self.asked).is_some_and(|at| at.elapsed() >= self.slow)
    }

    /// Makes a call, and keeps track of the member's health.
    pub(crate) async fn call<'a, T, E, F>(&'a self, call: impl FnOnce(&'a Client) -> F) -> Reply<T>
    where
        F: Future<Output = Result<T, E>>,
        Failure: From<E> + From<etcd_client::Error>,
    {
        let sent = Moment::now();
        locked(&self.asked).get_or_insert(sent);
        let open = || {
            Box::pin(Client::connect(
                [&self.member.uri],
                Some(self.options.clone()),
            ))
        };
        let reply = match self.client.get_or_try_init(open).await {
            Ok(client) => call(client).await.map_err(Failure::from),
            Err(error) => Err(error.into()),
        };
        if let Err(Failure::Outage(cause)) = &reply {
            tracing::debug!(member = self.member.uri, ?cause, "leaving an etcd member");
            self.health.send_if_modified(|health| {
                if *health == Health::Good {
                    *health = Health::Failed;
                }
                false
            });
        } else {
            let _ = self.tls_failure.set(None);
            if sent.elapsed() < self.slow {
                *locked(&self.asked) = None;
            }
        }
        match (reply, &self.probe) {
            (Err(outage @ Failure::Outage(_)), Some(probe)) => {
                let diagnose = || Box::pin(probe.diagnose(&self.member.name, self.member.port));
                let found = self.tls_failure.get_or_init(diagnose).await;
                Err(found.clone().unwrap_or(outage))
            }
            (reply, _) => reply,
        }
    }

    pub(crate) async fn txn(&self, txn: Txn) -> Reply<TxnResponse> {
        self.call(|client| async { kv(client).txn(txn).await })
            .await
    }

    async fn get(&self, key: Vec<u8>, options: GetOptions) -> Reply<GetResponse> {
        self.call(|client| async { kv(client).get(key, Some(options)).await })
            .await
    }

    /// Makes a linearizable read in the namespace, and returns the Raft term after it.
    pub(crate) async fn confirmed_term(&self, keys: &Keys) -> Reply<u64> {
        let options = GetOptions::new().with_count_only();
        let read = self.get(keys.unused().into(), options).await?;
        Ok(header(read.header())?.raft_term())
    }

    /// Shows `visit` every key in the namespace, with its lease. The pages are no one snapshot.
    pub(crate) async fn scan(&self, keys: &Keys, mut visit: impl FnMut(&[u8], i64)) -> Reply<()> {
        let (mut from, end) = keys.range();
        // Not keys-only: from etcd 3.7 on, such a read leaves out the lease.
        let options = GetOptions::new().with_range(end).with_limit(SCAN_PAGE);
        loop {
            let page = self.get(from, options.clone()).await?;
            page.kvs().iter().for_each(|kv| visit(kv.key(), kv.lease()));
            match page.kvs().last() {
                Some(last) if page.more() => from = [last.key(), &[0]].concat(),
                _ => return Ok(()),
            }
        }
    }

    /// Resolves when the member has begun to watch.
    pub(crate) async fn watch(&self, interest: Interest) -> Reply<Watch> {
        self.call(|client| self.watches.add(client, interest)).await
    }

    pub(crate) async fn keep_alive(&self, lease: i64) -> Reply<()> {
        self.call(|client| self.keep_alive_by(client.lease_client(), lease))
            .await
    }

    async fn keep_alive_by(&self, mut client: LeaseClient, lease: i64) -> Reply<()> {
        let kept = locked(&self.keep_alives).take();
        if let Some(stream) = kept.filter(|(keeper, _)| keeper.id() == lease) {
            match self.keep_alive_on(stream).await {
                // The stream may have ended long ago, which says nothing about the member now.
                Err(Failure::Outage(_)) => {}
                reply => return reply,
            }
        }
        // Opening the stream renews the lease too.
        let stream = client.keep_alive(lease).await?;
        *locked(&self.keep_alives) = Some(stream);
        Ok(())
    }

    async fn keep_alive_on(&self, mut stream: (LeaseKeeper, LeaseKeepAliveStream)) -> Reply<()> {
        let (keeper, answers) = &mut stream;
        keeper.keep_alive().await?;
        let ended = || Failure::Outage("the server ended the keep-alive stream".into());
        let answer = answers.message().await?.ok_or_else(ended)?;
        if answer.ttl() <= 0 {
            return Err(Failure::LeaseGone);
        }
        *locked(&self.keep_alives) = Some(stream);
        Ok(())
    }
}

/// Reads are bounded by their own limits, which long names take past the client's 4 MiB.
fn kv(client: &Client) -> KvClient {
    client.kv_client().max_decoding_message_size(usize::MAX)
}

pub(crate) fn header(header: Option<&ResponseHeader>) -> Reply<&ResponseHeader> {
    header.ok_or_else(Failure::malformed)
}
