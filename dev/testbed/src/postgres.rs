//! PostgreSQL, which trusts the superuser `postgres` and asks every other role for its password.
//!
//! Under root its launchers run it as `nobody`.

mod pair;
mod pooler;

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use fencelock_conformance::skip;
use rustix::process::{Signal, geteuid};

pub use self::pair::PostgresPair;
pub use self::pooler::PgBouncer;
use crate::kind::{Kind, Product};
use crate::launchers::Launchers;
use crate::node::{Extras, Recipe};
use crate::port::{Port, answers};
use crate::process::Process;
use crate::topology::{Cut, Shape, Topology, Trait};

const NOBODY: u32 = 65534;
const WHO_MAY_LOG_IN: &str = "\
    local all all trust\n\
    host all postgres 127.0.0.1/32 trust\n\
    host replication postgres 127.0.0.1/32 trust\n\
    hostssl all certified 127.0.0.1/32 cert\n\
    host all all 127.0.0.1/32 scram-sha-256\n";

pub(crate) const POSTGRES: Product = Product {
    name: "PostgreSQL",
    program: "postgres",
    url: |port, _| url(port),
    recipe,
    topologies: &[
        Topology::single("postgres", &[Trait::Passwords, Trait::OneDisk]),
        Topology {
            name: "postgres-standby",
            about: "A primary, and a synchronous standby that takes over",
            traits: &[Trait::Passwords],
            shape: Shape::Replicated(|| Ok(Box::new(PostgresPair::start()?)), &[Cut::BothWays]),
        },
        Topology {
            name: "pgbouncer",
            about: "One server, behind PgBouncer in transaction mode",
            traits: &[],
            shape: Shape::Pooled,
        },
    ],
};

fn url(port: u16) -> String {
    format!("postgres://postgres@127.0.0.1:{port}/postgres")
}

fn recipe(launchers: &Launchers, _: Kind, folder: &Path, extra: &[&str]) -> Result<Recipe> {
    give_to_the_server(folder)?;
    let mut initdb = launchers.command("initdb");
    initdb
        .current_dir(folder)
        .args(["-D", "data", "-U", "postgres", "-A", "trust", "--no-sync"]);
    initdb.args(["--encoding=UTF8", "--locale=C", "--wal-segsize=2"]);
    Process::spawn(&mut initdb, &folder.join("initdb.log"))?.finish()?;
    fs::write(folder.join("data/pg_hba.conf"), WHO_MAY_LOG_IN)?;
    server(launchers, folder, extra)
}

/// Runs the folder's `data`. Each of `extra` is a setting, as `name=value`.
fn server(launchers: &Launchers, folder: &Path, extra: &[&str]) -> Result<Recipe> {
    let port = Port::reserve()?;
    let mut command = launchers.command("postgres");
    command.args([
        "-D",
        "data",
        "-h",
        "127.0.0.1",
        "-p",
        &port.number().to_string(),
    ]);
    command.arg("-k").arg(folder);
    // A server that is killed leaves its shared memory behind, unless that is in files.
    let usual = [
        "max_connections=500",
        "shared_buffers=32MB",
        "dynamic_shared_memory_type=mmap",
        "max_wal_size=256MB",
    ];
    for setting in usual.iter().chain(extra) {
        command.args(["-c", setting]);
    }
    Ok(Recipe {
        command,
        port,
        other_ports: Vec::new(),
        ready,
        extras: Extras {
            stop_signal: Some(Signal::QUIT),
            ..Extras::default()
        },
    })
}

/// The server refuses a login until recovery is over.
fn ready(port: u16) -> bool {
    let login = b"\0\0\0\x17\0\x03\0\0user\0postgres\0\0";
    answers(port, login, |reply| reply.ends_with(b"Z\0\0\0\x05I"))
}

/// Makes a file or a folder the server's own, and private, as it demands of its data and its key.
///
/// # Errors
/// If the path cannot be changed.
pub fn give_to_the_server(path: &Path) -> Result<()> {
    let mode = if path.is_dir() { 0o700 } else { 0o600 };
    fs::set_permissions(path, fs::Permissions::from_mode(mode))?;
    if geteuid().is_root() {
        chown(path, Some(NOBODY), Some(NOBODY))?;
    }
    Ok(())
}

/// Runs `sql` in psql as the superuser of the server at this port, and returns the values.
///
/// # Errors
/// What psql says of the first statement that fails.
pub fn psql(port: u16, sql: &str) -> Result<String> {
    let mut psql: Command = Launchers::find(Kind::Postgres)
        .map_err(skip)?
        .command("psql");
    psql.current_dir("/")
        .args(["-XqAt", "-v", "ON_ERROR_STOP=1", "-c", sql])
        .arg(url(port));
    let output = psql.output().context("cannot run psql")?;
    ensure!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8(output.stdout)?.trim().to_owned())
}
