//! A ZooKeeper ensemble.

use std::fs;
use std::sync::Arc;
use std::thread::scope;

use anyhow::{Context, Result, anyhow, ensure};
use fencelock_conformance::{Source, skip};

use super::network::Network;
use super::{priority, wait_for};
use crate::launchers::Launchers;
use crate::node::{Extras, Node, Recipe};
use crate::port::{Port, answers};
use crate::{Cut, Kind, Replicated};

const NODES: usize = 3;
const MAIN: &str = "org.apache.zookeeper.server.quorum.QuorumPeerMain";

/// With the tick of 100 ms, peers give each other up after 5 s.
const LIMITS: [&str; 2] = ["initLimit=100", "syncLimit=50"];

/// Three ZooKeeper servers, with a network between them that can be cut.
pub struct ZooKeeperEnsemble {
    nodes: Vec<Node>,
    network: Network,
}

impl ZooKeeperEnsemble {
    /// Starts the servers, with a tick of 100 ms, and waits until all of them serve.
    ///
    /// # Errors
    /// A [`skip`] if servers are not provided. If one does not start, the end of its log.
    pub fn start() -> Result<Self> {
        Self::start_with(&[])
    }

    /// Starts them with more lines of `zoo.cfg`, which override the usual ones, or with
    /// system properties such as `-Dname=value`.
    ///
    /// # Errors
    /// As for [`start`](Self::start).
    pub fn start_with(extra: &[&str]) -> Result<Self> {
        let launchers = Launchers::find(Kind::ZooKeeper).map_err(skip)?;
        let network = Network::new(NODES)?;
        let nodes = in_parallel(0..NODES, |node| {
            let peers = network.config(node);
            let lines = [&LIMITS[..], &[&peers], extra].concat();
            Node::start(|folder| {
                fs::create_dir(folder.join("data"))?;
                fs::write(folder.join("data/myid"), (node + 1).to_string())?;
                let port = Port::reserve()?;
                Ok(Recipe {
                    command: super::configure(&launchers, folder, MAIN, &port, &lines)?,
                    port,
                    other_ports: Vec::new(),
                    extras: Extras::default(),
                    // It cannot serve before a second node is up.
                    ready: |port| says(port, "ruok", "imok"),
                })
            })
        });
        let nodes = nodes.context("cannot start a ZooKeeper ensemble")?;
        nodes.iter().for_each(priority::raise_for_server);
        let ensemble = Self { nodes, network };
        ensemble.wait_until_whole()?;
        Ok(ensemble)
    }

    /// Where the conformance suite gets an ensemble.
    pub fn source() -> Source {
        match Launchers::find(Kind::ZooKeeper) {
            Ok(_) => Source::Start(Arc::new(|| Ok(Box::new(Self::start()?)))),
            Err(reason) => Source::Missing(reason),
        }
    }

    /// The store URL that reaches one node alone.
    pub fn node_url(&self, node: usize) -> String {
        format!("zk://127.0.0.1:{}", self.nodes[node].port())
    }

    /// Silently holds back all traffic between a node and its peers. Clients still reach it.
    pub fn isolate(&self, node: usize) {
        self.network.cut_off(node, Cut::BothWays);
    }

    /// Ends the isolation, and delivers what was held back.
    pub fn heal(&self) {
        self.network.heal();
    }

    /// Waits until a node that has lost its quorum serves reads by itself, which it does only with
    /// `-Dreadonlymode.enabled=true`.
    ///
    /// # Errors
    /// If that takes two minutes.
    pub fn wait_until_read_only(&self, node: usize) -> Result<()> {
        wait_for("a read-only node", || {
            self.has_mode(node, "read-only").then_some(())
        })
    }

    fn has_mode(&self, node: usize, mode: &str) -> bool {
        says(self.nodes[node].port(), "srvr", &format!("Mode: {mode}"))
    }
}

impl Replicated for ZooKeeperEnsemble {
    fn url(&self) -> String {
        let hosts = self.nodes.iter().map(|n| format!("127.0.0.1:{}", n.port()));
        format!("zk://{}", hosts.collect::<Vec<_>>().join(","))
    }

    fn nodes(&self) -> usize {
        NODES
    }

    fn leader(&self) -> Result<usize> {
        wait_for("a leader", || {
            (0..NODES).find(|&node| self.has_mode(node, "leader"))
        })
    }

    fn kill(&mut self, node: usize) {
        self.nodes[node].kill();
    }

    fn restart(&mut self, node: usize) -> Result<()> {
        restart(&mut self.nodes[node])
    }

    fn restart_all(&mut self) -> Result<()> {
        fencelock_conformance::Server::restart(self)
    }

    fn freeze(&self, node: usize) {
        self.nodes[node].freeze();
    }

    fn thaw(&self, node: usize) {
        self.nodes[node].thaw();
    }

    fn port(&self, node: usize) -> u16 {
        self.nodes[node].port()
    }

    fn cut_off(&mut self, node: usize, cut: Cut) -> Result<()> {
        self.network.cut_off(node, cut);
        Ok(())
    }

    fn reconnect(&mut self, _: usize) -> Result<()> {
        self.heal();
        Ok(())
    }

    fn check_whole(&self) -> Result<()> {
        let others = Vec::from_iter((0..NODES).filter(|&node| !self.has_mode(node, "follower")));
        ensure!(others.len() == 1, "the nodes {others:?} are no followers");
        // A node that was just thawed still reports its old mode, so the leader is asked too.
        let synced = format!("zk_synced_followers\t{}", NODES - 1);
        let has_all = says(self.port(others[0]), "mntr", &synced);
        ensure!(has_all, "the leader lacks a follower");
        Ok(())
    }
}

impl fencelock_conformance::Server for ZooKeeperEnsemble {
    fn url(&self) -> String {
        Replicated::url(self)
    }

    fn restart(&mut self) -> Result<()> {
        self.nodes.iter_mut().for_each(Node::kill);
        in_parallel(&mut self.nodes, restart)?;
        self.wait_until_whole()
    }
}

fn restart(node: &mut Node) -> Result<()> {
    node.restart()?;
    priority::raise_for_server(node);
    Ok(())
}

fn says(port: u16, command: &str, text: &str) -> bool {
    answers(port, command.as_bytes(), |reply| {
        String::from_utf8_lossy(reply).contains(text)
    })
}

fn in_parallel<I: Send, O: Send>(
    inputs: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> Result<O> + Sync,
) -> Result<Vec<O>> {
    scope(|scope| {
        let spawn = |input| scope.spawn(|| work(input));
        let threads: Vec<_> = inputs.into_iter().map(spawn).collect();
        (threads.into_iter())
            .map(|thread| thread.join().map_err(|_| anyhow!("a thread panicked"))?)
            .collect()
    })
}
