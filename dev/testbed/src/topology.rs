//! The ways to deploy a server product: alone, or as several nodes.

use anyhow::Result;
use fencelock_conformance::Announcements;

use crate::waiting::{until, wait_for};

/// One way to deploy a server product.
#[derive(Debug)]
pub struct Topology {
    /// What `cargo xtask faults` calls it.
    pub name: &'static str,
    /// Its servers, in a few words.
    pub about: &'static str,
    /// How it is started.
    pub shape: Shape,
    /// What sets it apart in a fault run.
    pub traits: &'static [Trait],
}

/// What only some deployments have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trait {
    /// Clients can log in with a password, which can be changed while the servers run.
    Passwords,
    /// Its one server can keep its data on a [`SmallDisk`](crate::SmallDisk).
    OneDisk,
    /// It has a limit of its own on the size of its data.
    SizeLimit,
    /// It has a Redis Cluster's slots.
    Slots,
    /// Each lock costs HTTP requests of its own. It serves a few hundred locks a second with two
    /// cores, where the others serve thousands.
    Slow,
}

/// Whether a [`Topology`] has one server or several.
#[derive(Clone, Copy, Debug)]
pub enum Shape {
    /// One [`Server`](crate::Server).
    Single,
    /// One server behind a [`PgBouncer`](crate::PgBouncer).
    Pooled,
    /// Several nodes, which this starts, and the ways in which one can be cut off.
    Replicated(fn() -> Result<Box<dyn Replicated>>, &'static [Cut]),
}

/// Which traffic between a node and the other servers is held back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cut {
    /// All of it.
    BothWays,
    /// What the others send to the node.
    Incoming,
}

#[derive(Clone, Copy)]
pub(crate) struct Isolation {
    pub(crate) node: usize,
    pub(crate) cut: Cut,
}

impl Isolation {
    pub(crate) fn passes(self, sender: Option<usize>, receiver: Option<usize>) -> bool {
        receiver != Some(self.node) && (self.cut == Cut::Incoming || sender != Some(self.node))
    }
}

impl Topology {
    pub(crate) const fn single(name: &'static str, traits: &'static [Trait]) -> Self {
        Self {
            name,
            about: "One server",
            shape: Shape::Single,
            traits,
        }
    }
}

/// Several servers that act as one store. Every call blocks, and dropping it stops them all.
///
/// Nodes are numbered from 0, and are those that keep data.
pub trait Replicated: Send + Sync {
    /// The store URL that reaches it.
    fn url(&self) -> String;

    /// What a proxy must know, if clients are told of servers that the URL does not name.
    fn announcements(&self) -> Option<Announcements> {
        None
    }

    /// How many nodes it has.
    fn nodes(&self) -> usize;

    /// A node's port for clients, on 127.0.0.1.
    fn port(&self, node: usize) -> u16;

    /// Waits until there is a leader or primary, and returns it. With shards, it is one shard's.
    ///
    /// # Errors
    /// If none emerges.
    fn leader(&self) -> Result<usize>;

    /// Sends a node SIGKILL.
    fn kill(&mut self, node: usize);

    /// Starts a node again on its data, after killing it if it runs.
    ///
    /// # Errors
    /// If it does not come back.
    fn restart(&mut self, node: usize) -> Result<()>;

    /// Kills every node, starts them all again on their data, and waits until they have rejoined.
    ///
    /// # Errors
    /// If they do not come back.
    fn restart_all(&mut self) -> Result<()> {
        (0..self.nodes()).for_each(|node| self.kill(node));
        (0..self.nodes()).try_for_each(|node| self.restart(node))?;
        self.wait_until_whole()
    }

    /// Sends a node SIGSTOP.
    fn freeze(&self, node: usize);

    /// Lets a frozen node go on.
    fn thaw(&self, node: usize);

    /// Cuts a node off from the other servers, in a way that its [`Shape`] lists. Clients still reach it.
    ///
    /// # Errors
    /// If a server refuses.
    fn cut_off(&mut self, node: usize, cut: Cut) -> Result<()>;

    /// Ends that.
    ///
    /// # Errors
    /// If a server refuses.
    fn reconnect(&mut self, node: usize) -> Result<()>;

    /// Checks that every node has rejoined and caught up, so that it can lose one again.
    ///
    /// # Errors
    /// What is missing.
    fn check_whole(&self) -> Result<()>;

    /// Waits until that is so.
    ///
    /// # Errors
    /// If it does not happen.
    fn wait_until_whole(&self) -> Result<()> {
        until("every node to take its place", || self.check_whole())
    }

    /// Waits until the servers have noticed that one is cut off.
    ///
    /// # Errors
    /// If they do not.
    fn wait_until_split(&self) -> Result<()> {
        wait_for("the servers to notice a cut", || self.check_whole().err()).map(drop)
    }
}
