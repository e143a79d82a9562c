//! PgBouncer in transaction mode, before a PostgreSQL of its own.

use std::fs;

use anyhow::{Context, Result};
use fencelock_conformance::skip;

use super::{give_to_the_server, ready, url};
use crate::launchers::Launchers;
use crate::node::{Extras, Node, Recipe};
use crate::port::Port;
use crate::{Kind, Server};

/// PgBouncer in transaction mode. It hands out its sessions in turn, so that a client which counts on
/// keeping one fails at once. It lets `postgres` in with no password.
pub struct PgBouncer {
    pooler: Node,
    server: Server,
}

impl PgBouncer {
    /// Starts both, and waits until they are ready.
    ///
    /// # Errors
    /// A [`skip`] if servers are not provided. If one does not start, the end of its log.
    pub fn start() -> Result<Self> {
        let server = Server::start(Kind::Postgres)?;
        let launchers = Launchers::find(Kind::Postgres).map_err(skip)?;
        let pooler = Node::start(|folder| {
            let port = Port::reserve()?;
            let config = format!(
                "[databases]\npostgres = host=127.0.0.1 port={}\n\
                 [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {}\nunix_socket_dir =\n\
                 auth_type = trust\nauth_file = users.txt\npool_mode = transaction\n\
                 server_round_robin = 1\nserver_login_retry = 0.2\nmax_client_conn = 900\n\
                 log_connections = 0\nlog_disconnections = 0\n",
                server.port(),
                port.number(),
            );
            for (name, text) in [
                ("pgbouncer.ini", &*config),
                ("users.txt", "\"postgres\" \"\"\n"),
            ] {
                fs::write(folder.join(name), text)?;
                give_to_the_server(&folder.join(name))?;
            }
            give_to_the_server(folder)?;
            let mut command = launchers.command("pgbouncer");
            command.arg("pgbouncer.ini");
            Ok(Recipe {
                command,
                port,
                other_ports: Vec::new(),
                ready,
                extras: Extras::default(),
            })
        });
        Ok(Self {
            pooler: pooler.context("cannot start PgBouncer")?,
            server,
        })
    }

    /// The pooler's port, on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.pooler.port()
    }

    /// The server behind it.
    pub fn server(&mut self) -> &mut Server {
        &mut self.server
    }
}

impl fencelock_conformance::Server for PgBouncer {
    fn url(&self) -> String {
        url(self.pooler.port())
    }

    /// The pooler stays up, and loses its sessions.
    fn restart(&mut self) -> Result<()> {
        self.server.restart()
    }
}
