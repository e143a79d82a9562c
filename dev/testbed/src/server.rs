//! One server of any product, and where a test gets one.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use fencelock_conformance::{Source, skip};

use crate::folder::Folder;
use crate::launchers::{Launchers, variable};
use crate::node::Node;
use crate::process::Process;
use crate::{Kind, SmallDisk};

/// Where the conformance suite gets a server of this kind: the URL in `FENCELOCK_TEST_<KIND>`,
/// else one that it starts under `cargo xtask test`, else nowhere.
pub fn source(kind: Kind) -> Source {
    if let Some(url) = variable(&kind.url_variable()) {
        return Source::Url(url);
    }
    match Launchers::find(kind) {
        Ok(_) => Source::Start(Arc::new(move || Ok(Box::new(Server::start(kind)?)))),
        Err(reason) => Source::Missing(reason),
    }
}

/// The command that runs the server's program, for another of its modes.
///
/// # Errors
/// A [`skip`] if servers are not provided.
pub fn launcher(kind: Kind) -> Result<std::process::Command> {
    Ok(Launchers::find(kind).map_err(skip)?.command(kind.program()))
}

/// A private server on a loopback port. Every call blocks.
///
/// Dropping it kills it and removes its folder. So does the end of this process, by any cause.
pub struct Server {
    kind: Kind,
    node: Node,
}

impl Server {
    /// Starts a server and waits until it is ready.
    ///
    /// # Errors
    /// A [`skip`] if servers are not provided. If it does not start, the end of its log.
    pub fn start(kind: Kind) -> Result<Self> {
        Self::start_with(kind, &[])
    }

    /// Starts a server with more flags, or more settings or lines of its configuration file.
    /// They come last, and so override the usual ones.
    ///
    /// # Errors
    /// As for [`start`](Self::start).
    pub fn start_with(kind: Kind, extra: &[&str]) -> Result<Self> {
        Self::start_in(kind, extra, Folder::new)
    }

    /// Starts a server whose data is on this disk.
    ///
    /// # Errors
    /// As for [`start`](Self::start).
    pub fn start_on(kind: Kind, disk: &SmallDisk) -> Result<Self> {
        Self::start_in(kind, &[], || Folder::inside(disk.path()))
    }

    fn start_in(kind: Kind, extra: &[&str], folder: impl Fn() -> Result<Folder>) -> Result<Self> {
        let launchers = Launchers::find(kind).map_err(skip)?;
        let prepare = |folder: &Path| (kind.product().recipe)(&launchers, kind, folder, extra);
        let node = Node::start_in(folder, prepare);
        let node = node.with_context(|| format!("cannot start {kind}"))?;
        Ok(Self { kind, node })
    }

    /// The store URL that reaches it.
    pub fn url(&self) -> String {
        (self.kind.product().url)(self.port(), self.folder())
    }

    /// Its port for clients, on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.node.port()
    }

    /// The folder with its data and its `server.log`.
    pub fn folder(&self) -> &Path {
        self.node.folder()
    }

    /// Its process id, unless it was killed.
    pub fn pid(&self) -> Option<u32> {
        self.node.process().map(Process::id)
    }

    /// Waits until it is ready or has ended, and tells which.
    pub fn has_ended(&mut self) -> bool {
        self.node.has_ended()
    }

    /// Sends it SIGKILL and waits until it is gone. Its data and its port are kept.
    pub fn kill(&mut self) {
        self.node.kill();
    }

    /// Kills it if it runs, starts it on the same data and port, and waits until it is ready.
    ///
    /// # Errors
    /// If it does not come back, the end of its log.
    pub fn restart(&mut self) -> Result<()> {
        let restarted = self.node.restart();
        restarted.with_context(|| format!("cannot restart {}", self.kind))
    }

    /// Sends it SIGSTOP and waits until it has stopped. Its connections stay open and silent.
    pub fn freeze(&self) {
        self.node.freeze();
    }

    /// Lets a frozen server go on.
    pub fn thaw(&self) {
        self.node.thaw();
    }
}

impl fencelock_conformance::Server for Server {
    fn url(&self) -> String {
        Self::url(self)
    }

    fn restart(&mut self) -> Result<()> {
        Self::restart(self)
    }
}
