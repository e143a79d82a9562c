//! A Redis Cluster.

use anyhow::{Context, Result, ensure};
use fencelock_conformance::{Announcements, skip};

use super::announcements::Rewriter;
use super::configured;
use super::nodes::{
    AN_HOUR, PEER_LOGIN, REPLICATION, admit_peers, ask, deployment, is_primary, replicas_online,
};
use crate::launchers::Launchers;
use crate::node::Node;
use crate::peer_network::PeerNetwork;
use crate::port::Port;
use crate::waiting::until;
use crate::{Cut, Kind, Replicated};

const SHARDS: usize = 3;
const SLOTS: usize = 16384;

/// A shard serves while another is down, and a replica stays with its shard and may always take over.
const FLAGS: &str = "--cluster-enabled yes --cluster-node-timeout 2000 \
    --cluster-require-full-coverage no --cluster-allow-replica-migration no \
    --cluster-replica-validity-factor 0";

/// A Redis Cluster of three shards, which replaces a primary that has been silent for two seconds.
///
/// Node `n` starts as the primary of the `n`-th third of the slots, and node `n + 3` as its replica.
/// The leader is the primary of the first shard.
pub struct RedisCluster {
    nodes: Vec<Node>,
    bus: PeerNetwork,
    _bus_ports: Vec<Port>,
}

deployment!(RedisCluster);

impl RedisCluster {
    /// What keeps its clients behind a proxy.
    pub const ANNOUNCEMENTS: Announcements = Announcements::by_nodes::<Rewriter>();

    /// Starts six nodes, and waits until they all agree. It needs Redis 7 or later.
    ///
    /// # Errors
    /// A [`skip`] if servers are not provided. If one does not start, the end of its log.
    pub fn start() -> Result<Self> {
        let launchers = Launchers::find(Kind::Redis).map_err(skip)?;
        let bus_ports = (0..2 * SHARDS).map(|_| Port::reserve());
        let bus_ports = bus_ports.collect::<Result<Vec<_>>>()?;
        let numbers = Vec::from_iter(bus_ports.iter().map(Port::number));
        let bus = PeerNetwork::open(&numbers, sender_port)?;
        let start = |(own, announced): (&u16, &u16)| {
            let ports = format!("--cluster-port {own} --cluster-announce-bus-port {announced}");
            let words = FLAGS.split_whitespace().chain(ports.split(' '));
            let flags = Vec::from_iter(words.chain(REPLICATION));
            Node::start(|folder| configured(&launchers, Kind::Redis, folder, PEER_LOGIN, &flags))
        };
        let nodes = numbers.iter().zip(bus.ports()).map(start);
        let cluster = Self {
            nodes: nodes.collect::<Result<_>>()?,
            bus,
            _bus_ports: bus_ports,
        };
        cluster.form()?;
        cluster.wait_until_whole()?;
        Ok(cluster)
    }

    fn form(&self) -> Result<()> {
        for node in 0..self.nodes.len() {
            let port = self.port(node);
            ask::<()>(port, &format!("CLUSTER SET-CONFIG-EPOCH {}", node + 1))?;
            if node < SHARDS {
                let first = node * SLOTS / SHARDS;
                let last = (node + 1) * SLOTS / SHARDS - 1;
                ask::<()>(port, &format!("CLUSTER ADDSLOTSRANGE {first} {last}"))?;
            }
            let bus = self.bus.ports()[node];
            for earlier in &self.nodes[..node] {
                let meet = format!("CLUSTER MEET 127.0.0.1 {port} {bus}");
                ask::<()>(earlier.port(), &meet)?;
            }
        }
        for shard in 0..SHARDS {
            let id: String = ask(self.port(shard), "CLUSTER MYID")?;
            let follow = format!("CLUSTER REPLICATE {id}");
            until("the nodes to meet", || {
                ask::<()>(self.port(shard + SHARDS), &follow)
            })?;
        }
        Ok(())
    }

    /// A primary that is cut off also refuses its replica.
    fn set_cut(&self, node: usize, cut: Option<Cut>) -> Result<()> {
        match cut {
            Some(cut) => self.bus.cut_off(node, cut),
            None => self.bus.heal(),
        }
        admit_peers(self.port(node), cut != Some(Cut::BothWays))
    }

    fn disable_failover(&self) -> Result<()> {
        let command = format!("CONFIG SET cluster-node-timeout {AN_HOUR}");
        self.nodes
            .iter()
            .try_for_each(|node| ask(node.port(), &command))
    }

    fn address(&self) -> String {
        let address = |node: &Node| format!("127.0.0.1:{}", node.port());
        let hosts: Vec<_> = self.nodes[..SHARDS].iter().map(address).collect();
        format!("redis+cluster://{}", hosts.join(","))
    }

    fn primary(&self) -> Result<usize> {
        self.primary_of(0)
    }

    fn primary_of(&self, shard: usize) -> Result<usize> {
        let serves = |node: &usize| {
            let port = self.port(*node);
            is_primary(port).unwrap_or(false) && is_up(port).unwrap_or(false)
        };
        let primaries: Vec<_> = [shard, shard + SHARDS].into_iter().filter(serves).collect();
        ensure!(primaries.len() < 2, "shard {shard} has two primaries");
        let primary = primaries.first().copied();
        primary.with_context(|| format!("shard {shard} has no primary"))
    }

    fn check_roles(&self) -> Result<()> {
        let mut primaries = Vec::new();
        for shard in 0..SHARDS {
            let port = self.port(self.primary_of(shard)?);
            ensure!(replicas_online(port)? == 1, "shard {shard} has no replica");
            primaries.push(format!(":{port}@"));
        }
        for node in &self.nodes {
            let view: String = ask(node.port(), "CLUSTER NODES")?;
            let is_right = |line: &&str| {
                let leads = primaries.iter().any(|address| line.contains(address));
                line.contains(if leads { "master" } else { "slave" })
                    && !line.contains("fail")
                    && line.contains(" connected")
            };
            let right = view.lines().filter(is_right).count();
            ensure!(right == self.nodes.len() && is_up(node.port())?, "{view}");
        }
        Ok(())
    }
}

/// Each message on the bus has its sender's announced port at this place.
fn sender_port(message: &[u8]) -> Option<u16> {
    let port = message.get(2248..)?.first_chunk()?;
    Some(u16::from_be_bytes(*port))
}

fn is_up(port: u16) -> Result<bool> {
    let info: String = ask(port, "CLUSTER INFO")?;
    Ok(info.contains("cluster_state:ok") && info.contains(&format!("slots_assigned:{SLOTS}")))
}
