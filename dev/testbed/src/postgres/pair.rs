//! A primary and a synchronous standby, with the failovers that a manager such as Patroni would make.

use std::fs;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Result, ensure};
use fencelock_conformance::skip;

use super::{give_to_the_server, psql, recipe, server};
use crate::launchers::Launchers;
use crate::node::Node;
use crate::process::Process;
use crate::waiting::until;
use crate::{Cut, Kind, Replicated};

/// A primary and a synchronous standby.
///
/// When one is killed or frozen, the other goes on alone as the primary. A primary that was replaced
/// still waits for its standby at each commit, and comes back as a new copy of the other.
pub struct PostgresPair(Mutex<State>);

struct State {
    launchers: Launchers,
    nodes: [Node; 2],
    primary: usize,
    has_standby: bool,
}

impl PostgresPair {
    /// Starts both, with node 0 as the primary, and waits until each commit reaches node 1.
    ///
    /// # Errors
    /// A [`skip`] if servers are not provided. If one does not start, the end of its log.
    pub fn start() -> Result<Self> {
        let launchers = Launchers::find(Kind::Postgres).map_err(skip)?;
        let primary = Node::start(|folder| recipe(&launchers, Kind::Postgres, folder, &[]))?;
        let standby = Node::start(|folder| {
            give_to_the_server(folder)?;
            copy(&launchers, primary.port(), folder)?;
            server(&launchers, folder, &[])
        })?;
        let mut state = State {
            launchers,
            nodes: [primary, standby],
            primary: 0,
            has_standby: false,
        };
        state.await_standby()?;
        Ok(Self(Mutex::new(state)))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn copy(launchers: &Launchers, primary: u16, folder: &Path) -> Result<()> {
    let mut backup = launchers.command("pg_basebackup");
    backup.current_dir(folder).args([
        "-h",
        "127.0.0.1",
        "-U",
        "postgres",
        "-p",
        &primary.to_string(),
    ]);
    backup.args([
        "-D",
        "data",
        "--write-recovery-conf",
        "--checkpoint=fast",
        "--no-sync",
    ]);
    Process::spawn(&mut backup, &folder.join("backup.log"))?.finish()
}

impl State {
    fn on_primary(&self, sql: &str) -> Result<String> {
        psql(self.nodes[self.primary].port(), sql)
    }

    fn wait_at_commits_for(&self, standbys: &str) -> Result<()> {
        self.on_primary(&format!(
            "ALTER SYSTEM SET synchronous_standby_names = '{standbys}'"
        ))?;
        self.on_primary("SELECT pg_reload_conf()").map(drop)
    }

    fn check_standby(&self) -> Result<()> {
        let states = self.on_primary("SELECT sync_state FROM pg_stat_replication")?;
        ensure!(states == "sync", "the standbys are {states:?}");
        Ok(())
    }

    fn await_standby(&mut self) -> Result<()> {
        self.wait_at_commits_for("*")?;
        until("a synchronous standby", || {
            self.check_standby()?;
            // Once this has been committed, the standby has all that came before.
            self.on_primary("SELECT pg_logical_emit_message(true, 'testbed', '')")
        })?;
        self.has_standby = true;
        Ok(())
    }

    /// A failure here leaves no primary, which shows in the test itself.
    fn go_on_without(&mut self, node: usize) {
        if std::mem::take(&mut self.has_standby) {
            let must_promote = node == self.primary;
            self.primary = 1 - node;
            let _ = self.wait_at_commits_for("");
            if must_promote {
                let _ = self.on_primary("SELECT pg_promote()");
            }
        }
    }

    fn replace_standby(&mut self) -> Result<()> {
        let primary = self.nodes[self.primary].port();
        let standby = &mut self.nodes[1 - self.primary];
        standby.stop();
        fs::remove_dir_all(standby.folder().join("data"))?;
        copy(&self.launchers, primary, standby.folder())?;
        standby.restart()?;
        self.await_standby()
    }
}

impl Replicated for PostgresPair {
    fn url(&self) -> String {
        format!(
            "postgres://postgres@127.0.0.1:{},127.0.0.1:{}/postgres",
            self.port(0),
            self.port(1)
        )
    }

    fn nodes(&self) -> usize {
        2
    }

    fn leader(&self) -> Result<usize> {
        Ok(self.state().primary)
    }

    fn kill(&mut self, node: usize) {
        let mut state = self.state();
        state.nodes[node].kill();
        state.go_on_without(node);
    }

    fn restart(&mut self, node: usize) -> Result<()> {
        self.kill(node);
        let mut state = self.state();
        if node == state.primary {
            return state.nodes[node].restart();
        }
        state.replace_standby()
    }

    fn restart_all(&mut self) -> Result<()> {
        (0..2).for_each(|node| self.kill(node));
        self.restart(self.leader()?)?;
        self.wait_until_whole()
    }

    fn freeze(&self, node: usize) {
        let mut state = self.state();
        state.nodes[node].freeze();
        state.go_on_without(node);
    }

    fn thaw(&self, node: usize) {
        self.state().nodes[node].thaw();
    }

    fn port(&self, node: usize) -> u16 {
        self.state().nodes[node].port()
    }

    /// The other node goes on alone. A promotion ends the replication, and the old primary runs on.
    fn cut_off(&mut self, node: usize, _: Cut) -> Result<()> {
        self.state().go_on_without(node);
        Ok(())
    }

    /// The manager reaches the node again, and ends it.
    fn reconnect(&mut self, node: usize) -> Result<()> {
        self.kill(node);
        Ok(())
    }

    fn check_whole(&self) -> Result<()> {
        self.state().check_standby()
    }

    fn wait_until_whole(&self) -> Result<()> {
        let mut state = self.state();
        if state.has_standby {
            return Ok(());
        }
        state.replace_standby()
    }
}
