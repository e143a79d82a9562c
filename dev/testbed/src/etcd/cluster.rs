//! An etcd cluster.

use std::net::{Ipv4Addr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use anyhow::{Context, Result, ensure};
use fencelock_conformance::{Source, skip};

use super::{healthy, http, member};
use crate::launchers::Launchers;
use crate::node::{Extras, Node, Recipe};
use crate::peer_network::PeerNetwork;
use crate::port::{Port, answers};
use crate::waiting::wait_for;
use crate::{Cut, Kind, Replicated};

const NODES: usize = 3;

/// Three etcd members on loopback, with a network between them that can be partitioned.
pub struct EtcdCluster {
    nodes: Vec<Node>,
    frozen: [AtomicBool; NODES],
    peers: PeerNetwork,
    _peer_ports: Vec<Port>,
}

impl EtcdCluster {
    /// Starts the members and waits until each serves requests.
    ///
    /// # Errors
    /// A [`skip`] if servers are not provided. Otherwise, why it did not start.
    pub fn start() -> Result<Self> {
        let launchers = Launchers::find(Kind::Etcd).map_err(skip)?;
        let peer_ports = (0..NODES).map(|_| Port::reserve());
        let peer_ports = peer_ports.collect::<Result<Vec<_>>>()?;
        let numbers = Vec::from_iter(peer_ports.iter().map(Port::number));
        let peers = PeerNetwork::open(&numbers, sender_port)?;
        let urls = Vec::from_iter(peers.ports().iter().copied().map(http));
        let members = urls.iter().enumerate();
        let members = Vec::from_iter(members.map(|(node, url)| format!("node{node}={url}")));
        let recipe = |node: usize| {
            let name = format!("node{node}");
            let port = Port::reserve()?;
            let mut command = member(&launchers, &name, port.number(), peer_ports[node].number());
            command
                .args(["--initial-advertise-peer-urls", &urls[node]])
                .args(["--initial-cluster", &members.join(",")])
                // At the default cost, a few logins a second take a whole core.
                .arg("--bcrypt-cost=4");
            Ok(Recipe {
                command,
                port,
                other_ports: Vec::new(),
                extras: Extras::default(),
                // A member answers nothing until it has a quorum.
                ready: |port| TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_ok(),
            })
        };
        let nodes = (0..NODES).map(|node| Node::start(|_| recipe(node)));
        let cluster = Self {
            nodes: nodes.collect::<Result<_>>().context("cannot start etcd")?,
            frozen: Default::default(),
            peers,
            _peer_ports: peer_ports,
        };
        cluster.wait_until_whole()?;
        Ok(cluster)
    }

    /// Where the conformance suite gets such a cluster.
    pub fn source() -> Source {
        match Launchers::find(Kind::Etcd) {
            Ok(_) => Source::Start(Arc::new(|| Ok(Box::new(Self::start()?)))),
            Err(reason) => Source::Missing(reason),
        }
    }

    /// The store URL that reaches these nodes alone, in this order.
    pub fn url_of(&self, nodes: impl IntoIterator<Item = usize>) -> String {
        let host = |node: usize| format!("127.0.0.1:{}", self.nodes[node].port());
        let hosts = Vec::from_iter(nodes.into_iter().map(host));
        format!("etcd://{}", hosts.join(","))
    }

    /// Silently cuts one node off from the other two. Its clients still reach it.
    pub fn isolate(&self, node: usize) {
        self.peers.cut_off(node, Cut::BothWays);
    }

    /// Ends the partition.
    pub fn heal(&self) {
        self.peers.heal();
    }

    fn leads(&self, node: usize) -> bool {
        let port = self.nodes[node].port();
        let says_so = |page: &[u8]| {
            // The page is long, and comes here again with every kilobyte.
            let news = &page[page.len().saturating_sub(2048)..];
            String::from_utf8_lossy(news).contains("\netcd_server_is_leader 1")
        };
        !self.frozen[node].load(SeqCst)
            && self.peers.isolated() != Some(node)
            && answers(port, b"GET /metrics HTTP/1.0\r\n\r\n", says_so)
            && healthy(port)
    }
}

/// Raft's requests name their sender in a header. A keep-alive that a follower forwards does not, and
/// so still reaches a leader across a cut, until the follower, hearing nothing, gives that leader up.
fn sender_port(request: &[u8]) -> Option<u16> {
    let request = String::from_utf8_lossy(request).to_ascii_lowercase();
    let mut lines = request.lines();
    let url = lines.find_map(|line| line.strip_prefix("x-peerurls: "))?;
    url.rsplit_once(':')?.1.parse().ok()
}

impl Replicated for EtcdCluster {
    fn url(&self) -> String {
        self.url_of(0..NODES)
    }

    fn nodes(&self) -> usize {
        NODES
    }

    fn leader(&self) -> Result<usize> {
        wait_for("a leader of etcd", || {
            (0..NODES).find(|&node| self.leads(node))
        })
    }

    fn kill(&mut self, node: usize) {
        self.nodes[node].kill();
        self.frozen[node].store(false, SeqCst);
    }

    fn restart(&mut self, node: usize) -> Result<()> {
        self.kill(node);
        self.nodes[node].restart().context("cannot restart etcd")
    }

    fn freeze(&self, node: usize) {
        if let Some(process) = self.nodes[node].process() {
            self.frozen[node].store(true, SeqCst);
            process.freeze();
        }
    }

    fn thaw(&self, node: usize) {
        if let Some(process) = self.nodes[node].process() {
            process.thaw();
            self.frozen[node].store(false, SeqCst);
        }
    }

    fn port(&self, node: usize) -> u16 {
        self.nodes[node].port()
    }

    fn cut_off(&mut self, node: usize, cut: Cut) -> Result<()> {
        self.peers.cut_off(node, cut);
        Ok(())
    }

    fn reconnect(&mut self, _: usize) -> Result<()> {
        self.heal();
        Ok(())
    }

    fn check_whole(&self) -> Result<()> {
        for (number, node) in self.nodes.iter().enumerate() {
            ensure!(
                healthy(node.port()),
                "etcd's member {number} is not healthy"
            );
        }
        Ok(())
    }
}

impl fencelock_conformance::Server for EtcdCluster {
    fn url(&self) -> String {
        Replicated::url(self)
    }

    fn restart(&mut self) -> Result<()> {
        self.restart_all()
    }
}
