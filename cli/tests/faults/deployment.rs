//! A store's running servers, and how the workers reach them.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use fencelock_conformance::{FaultProxy, Server as _};
use fencelock_testbed::{Kind, PgBouncer, Replicated, Server, Shape, SmallDisk, Trait};
use tempfile::TempDir;

use crate::admin::{self, USER};
use crate::store::Store;

/// The order of the fields is the order of clean-up.
pub(crate) struct Deployment {
    pub(crate) store: Store,
    pub(crate) servers: Servers,
    disk: Option<SmallDisk>,
    /// For the password, the ticket on offer, and the embedded stores.
    files: TempDir,
    passwords: usize,
}

pub(crate) enum Servers {
    None,
    Single(Box<Server>),
    Pooled(Box<PgBouncer>),
    Nodes(Box<dyn Replicated>),
}

impl Deployment {
    pub(crate) fn start(store: Store) -> Result<Self> {
        let disk = store.has_small_disk().then(SmallDisk::mount).transpose()?;
        let servers = match store {
            Store::File => Servers::None,
            Store::Served(kind, topology) => match (topology.shape, &disk) {
                (Shape::Single, Some(disk)) => {
                    Servers::Single(Server::start_on(kind, disk)?.into())
                }
                (Shape::Single, None) => Servers::Single(Server::start(kind)?.into()),
                (Shape::Pooled, _) => Servers::Pooled(PgBouncer::start()?.into()),
                (Shape::Replicated(start, _), _) => Servers::Nodes(start()?),
            },
        };
        let mut deployment = Self {
            store,
            servers,
            disk,
            files: TempDir::new()?,
            passwords: 0,
        };
        if let Some(kind) = store.server_kind().filter(|_| store.has(Trait::Passwords)) {
            admin::create_user(kind, deployment.leader_port()?)?;
            deployment.rotate_password()?;
        }
        Ok(deployment)
    }

    pub(crate) fn file(&self, name: &str) -> PathBuf {
        self.files.path().join(name)
    }

    /// The one server that keeps the data, if there is just one.
    pub(crate) fn only_server(&mut self) -> Option<&mut Server> {
        match &mut self.servers {
            Servers::Single(server) => Some(server),
            Servers::Pooled(pooler) => Some(pooler.server()),
            Servers::None | Servers::Nodes(_) => None,
        }
    }

    /// Where clients reach each server that keeps data.
    pub(crate) fn ports(&self) -> Vec<u16> {
        match &self.servers {
            Servers::None => Vec::new(),
            Servers::Single(server) => vec![server.port()],
            Servers::Pooled(pooler) => vec![pooler.port()],
            Servers::Nodes(nodes) => (0..nodes.nodes()).map(|node| nodes.port(node)).collect(),
        }
    }

    pub(crate) fn leader_port(&self) -> Result<u16> {
        match &self.servers {
            Servers::Nodes(nodes) => Ok(nodes.port(nodes.leader()?)),
            _ => self.ports().pop().context("there is no server"),
        }
    }

    /// Changes it on the servers first, so for a moment the workers' file is wrong.
    pub(crate) fn rotate_password(&mut self) -> Result<()> {
        self.passwords += 1;
        let password = format!("password-{}", self.passwords);
        let kind = self.store.server_kind().context("there is no server")?;
        for port in self.ports_to_configure()? {
            admin::set_password(kind, port, &password)?;
        }
        Ok(fs::write(self.file("password"), password)?)
    }

    pub(crate) fn set_full(&self, is_full: bool) -> Result<()> {
        if let Some(disk) = &self.disk {
            return disk.set_full(is_full);
        }
        let kind = self.store.server_kind().context("there is no server")?;
        let leader = is_full.then(|| self.leader_port()).transpose()?;
        for port in self.ports_to_configure()? {
            admin::set_full(kind, port, is_full)?;
        }
        leader.map_or(Ok(()), |port| admin::expect_full(kind, port))
    }

    fn ports_to_configure(&self) -> Result<Vec<u16>> {
        match self.store.server_kind() {
            // It does not replicate its settings.
            Some(Kind::Redis) => Ok(self.ports()),
            // Any member will do, and a full cluster has no healthy leader to find.
            Some(Kind::Etcd) => Ok(self.ports()[..1].to_vec()),
            _ => Ok(vec![self.leader_port()?]),
        }
    }

    /// A new proxy before all its servers, if it has any.
    pub(crate) async fn proxy(&self) -> Result<Option<FaultProxy>> {
        let announcements = match &self.servers {
            Servers::None => return Ok(None),
            Servers::Single(_) | Servers::Pooled(_) => None,
            Servers::Nodes(nodes) => nodes.announcements(),
        };
        let url = self.url().parse()?;
        FaultProxy::open_with(&url, announcements).await.map(Some)
    }

    pub(crate) fn url(&self) -> String {
        let url = match (&self.servers, &self.disk) {
            (Servers::None, Some(disk)) => format!("file://{}/locks", disk.path().display()),
            (Servers::None, None) => format!("file://{}", self.file("locks").display()),
            (Servers::Single(server), _) => server.url(),
            (Servers::Pooled(pooler), _) => pooler.url(),
            (Servers::Nodes(nodes), _) => nodes.url(),
        };
        match url.split_once("://") {
            Some((scheme, rest)) if self.store.has(Trait::Passwords) => {
                let address = rest.split_once('@').map_or(rest, |(_, address)| address);
                let file = self.file("password");
                format!(
                    "{scheme}://{USER}@{address}?password_file={}",
                    file.display()
                )
            }
            _ => url,
        }
    }

    /// The store that a run switches to, and back from.
    pub(crate) fn other_url(&self) -> String {
        format!("file://{}", self.file("other").display())
    }
}
