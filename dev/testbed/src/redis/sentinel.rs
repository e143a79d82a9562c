//! Redis nodes under Sentinel.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use fencelock_conformance::{Announcements, skip};

use super::announcements::Rewriter;
use super::configured;
use super::nodes::{
    AN_HOUR, PEER_LOGIN, REPLICATION, admit_peers, ask, deployment, is_primary, replicas_online,
};
use crate::launchers::Launchers;
use crate::node::Node;
use crate::waiting::until;
use crate::{Cut, Kind, Replicated};

/// What the sentinels call the primary.
const NAME: &str = "locks";

type Facts = HashMap<String, String>;

/// A Redis primary and two replicas, which are its nodes, and three sentinels. They replace a
/// primary that has been silent for two seconds.
pub struct RedisSentinel {
    sentinels: Vec<Node>,
    nodes: Vec<Node>,
}

deployment!(RedisSentinel);

impl RedisSentinel {
    /// What keeps its clients behind a proxy.
    pub const ANNOUNCEMENTS: Announcements = Announcements::by_monitors::<Rewriter>();

    /// Starts them all, and waits until a failover is possible. Node 0 is the primary. It needs
    /// Redis 7 or later.
    ///
    /// # Errors
    /// A [`skip`] if servers are not provided. If one does not start, the end of its log.
    pub fn start() -> Result<Self> {
        let launchers = Launchers::find(Kind::Redis).map_err(skip)?;
        // A failover rewrites these files, so a node restarts in its latest role.
        let start = |config: &str, flags: &[&str]| {
            Node::start(|folder| configured(&launchers, Kind::Redis, folder, config, flags))
        };
        let mut nodes = vec![start(PEER_LOGIN, &REPLICATION)?];
        let primary = nodes[0].port();
        let mut watch = format!(
            "sentinel monitor {NAME} 127.0.0.1 {primary} 2\n\
             sentinel down-after-milliseconds {NAME} 2000\n\
             sentinel failover-timeout {NAME} 4000\n\
             sentinel auth-user {NAME} peer\n\
             sentinel auth-pass {NAME} any\n"
        );
        for _ in 0..2 {
            let replica = start(
                &format!("{PEER_LOGIN}replicaof 127.0.0.1 {primary}\n"),
                &REPLICATION,
            )?;
            // A sentinel asks the primary for its replicas only every ten seconds.
            let port = replica.port();
            watch += &format!("sentinel known-replica {NAME} 127.0.0.1 {port}\n");
            nodes.push(replica);
        }
        let sentinels = (0..3).map(|_| start(&watch, &["--appendonly", "no", "--sentinel"]));
        let sentinels = sentinels.collect::<Result<_>>()?;
        let deployment = Self { sentinels, nodes };
        // A sentinel that gets no processor for two seconds distrusts its clock, and by default then
        // starts no failover for thirty, which outlasts the tests' waits.
        deployment.tell_sentinels("SENTINEL DEBUG TILT-PERIOD 1000")?;
        deployment.wait_until_whole()?;
        Ok(deployment)
    }

    /// Lets a frozen sentinel go on.
    pub fn thaw_sentinel(&self, sentinel: usize) {
        self.sentinels[sentinel].thaw();
    }

    /// Sends SIGSTOP to one of the three sentinels.
    pub fn freeze_sentinel(&self, sentinel: usize) {
        self.sentinels[sentinel].freeze();
    }

    /// The node refuses its replicas and the sentinels.
    fn set_cut(&self, node: usize, cut: Option<Cut>) -> Result<()> {
        admit_peers(self.port(node), cut.is_none())
    }

    fn disable_failover(&self) -> Result<()> {
        self.tell_sentinels(&format!(
            "SENTINEL SET {NAME} down-after-milliseconds {AN_HOUR}"
        ))
    }

    fn tell_sentinels(&self, command: &str) -> Result<()> {
        self.sentinels
            .iter()
            .try_for_each(|sentinel| ask(sentinel.port(), command))
    }

    fn address(&self) -> String {
        let address = |sentinel: &Node| format!("127.0.0.1:{}", sentinel.port());
        let hosts: Vec<_> = self.sentinels.iter().map(address).collect();
        format!("redis+sentinel://{}/{NAME}", hosts.join(","))
    }

    /// The living primary that every sentinel names.
    fn primary(&self) -> Result<usize> {
        let question = format!("SENTINEL GET-MASTER-ADDR-BY-NAME {NAME}");
        let named = |sentinel: &Node| Ok(ask::<(String, u16)>(sentinel.port(), &question)?.1);
        let ports: Vec<u16> = self.sentinels.iter().map(named).collect::<Result<_>>()?;
        ensure!(ports.iter().all(|port| *port == ports[0]), "{ports:?}");
        ensure!(is_primary(ports[0])?, "the sentinels name a replica");
        let node = self.nodes.iter().position(|node| node.port() == ports[0]);
        node.context("the sentinels name a stranger")
    }

    fn check_roles(&self) -> Result<()> {
        let online = replicas_online(self.port(self.primary()?))?;
        ensure!(online == 2, "{online} replicas are online");
        for sentinel in &self.sentinels {
            for (group, flags) in [("REPLICAS", "slave"), ("SENTINELS", "sentinel")] {
                let seen: Vec<Facts> = ask(sentinel.port(), &format!("SENTINEL {group} {NAME}"))?;
                let is_well = |facts: &&Facts| facts.get("flags").is_some_and(|it| it == flags);
                ensure!(seen.iter().filter(is_well).count() == 2, "{seen:?}");
            }
            let seen: Facts = ask(sentinel.port(), &format!("SENTINEL MASTER {NAME}"))?;
            ensure!(
                seen.get("flags").is_some_and(|it| it == "master"),
                "{seen:?}"
            );
        }
        Ok(())
    }
}
