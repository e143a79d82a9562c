//! What Sentinel and Cluster deployments share: Redis nodes, and asking them how they stand.

use std::time::Duration;

use anyhow::{Context, Result};
use redis::FromRedisValue;

const REPLY_TIMEOUT: Duration = Duration::from_secs(2);

/// A new replica gets its data at once, and its first ping soon.
pub(super) const REPLICATION: [&str; 4] = [
    "--repl-diskless-sync-delay",
    "0",
    "--repl-ping-replica-period",
    "1",
];

/// Longer than any test, in milliseconds.
pub(super) const AN_HOUR: u32 = 3_600_000;

/// The other servers log in as a user of their own, so that a node can shut them out and not its clients.
pub(super) const PEER_LOGIN: &str =
    "user peer on nopass ~* &* +@all\nmasteruser peer\nmasterauth any\n";

pub(super) fn admit_peers(port: u16, admits: bool) -> Result<()> {
    let rule = if admits { "+@all" } else { "-@all" };
    ask::<()>(port, &format!("ACL SETUSER peer {rule}"))?;
    ask(port, "CLIENT KILL USER peer")
}

/// Sends one command to the Redis at this port. Its words are separated by spaces.
///
/// # Errors
/// If it fails, or takes over two seconds.
pub fn ask<T: FromRedisValue>(port: u16, command: &str) -> Result<T> {
    let mut words = redis::Cmd::new();
    words.arg(command.split(' ').collect::<Vec<_>>());
    let exchange = || {
        let client = redis::Client::open(("127.0.0.1", port))?;
        let mut connection = client.get_connection_with_timeout(REPLY_TIMEOUT)?;
        connection.set_read_timeout(Some(REPLY_TIMEOUT))?;
        words.query(&mut connection)
    };
    exchange().with_context(|| format!("{command} on port {port}"))
}

pub(super) fn is_primary(port: u16) -> Result<bool> {
    Ok(ask::<String>(port, "INFO replication")?.contains("role:master"))
}

/// How many replicas a primary streams to, and has had an acknowledgement from.
pub(super) fn replicas_online(port: u16) -> Result<usize> {
    let info: String = ask(port, "INFO replication")?;
    let online = |line: &&str| line.contains("state=online") && !line.contains("offset=0,");
    Ok(info.lines().filter(online).count())
}

/// Implements what is the same for every deployment that has its data nodes in `self.nodes`.
macro_rules! deployment {
    ($name:ident) => {
        impl $name {
            /// Where the conformance suite gets one. It does not fail over: a busy machine can keep
            /// a primary silent for seconds, and its replacement would disturb every case under way.
            pub fn source() -> fencelock_conformance::Source {
                use fencelock_conformance::Source;
                match Launchers::find(Kind::Redis) {
                    Ok(_) => Source::Start(std::sync::Arc::new(|| {
                        let deployment = Self::start()?;
                        deployment.disable_failover()?;
                        Ok(Box::new(deployment))
                    })),
                    Err(reason) => Source::Missing(reason),
                }
            }
        }

        impl Replicated for $name {
            fn url(&self) -> String {
                self.address()
            }

            fn announcements(&self) -> Option<Announcements> {
                Some(Self::ANNOUNCEMENTS)
            }

            fn nodes(&self) -> usize {
                self.nodes.len()
            }

            fn port(&self, node: usize) -> u16 {
                self.nodes[node].port()
            }

            fn cut_off(&mut self, node: usize, cut: Cut) -> Result<()> {
                self.set_cut(node, Some(cut))
            }

            fn reconnect(&mut self, node: usize) -> Result<()> {
                self.set_cut(node, None)
            }

            fn leader(&self) -> Result<usize> {
                until("a primary", || self.primary())
            }

            fn kill(&mut self, node: usize) {
                self.nodes[node].kill();
            }

            fn restart(&mut self, node: usize) -> Result<()> {
                self.nodes[node].restart()
            }

            fn freeze(&self, node: usize) {
                self.nodes[node].freeze();
            }

            fn thaw(&self, node: usize) {
                self.nodes[node].thaw();
            }

            fn check_whole(&self) -> Result<()> {
                self.check_roles()
            }
        }

        impl fencelock_conformance::Server for $name {
            fn url(&self) -> String {
                self.address()
            }

            fn restart(&mut self) -> Result<()> {
                self.restart_all()
            }
        }
    };
}
pub(super) use deployment;
