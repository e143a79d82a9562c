//! MariaDB and Oracle's MySQL, each with an empty database `fencelock`. Their launchers pass
//! `--no-defaults`.

mod tls;

use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

pub use self::tls::MySqlTls;
use crate::folder::Folder;
use crate::kind::{Kind, Product};
use crate::launchers::Launchers;
use crate::node::{Extras, Recipe};
use crate::port::{Port, answers};
use crate::process::Process;
use crate::topology::{Topology, Trait};

const PROTOCOL_VERSION: u8 = 10;

pub(crate) const MARIADB: Product = Product {
    name: "MariaDB",
    program: "mariadbd",
    url: |port, _| format!("mysql://root@127.0.0.1:{port}/fencelock"),
    recipe,
    topologies: &[Topology::single(
        "mariadb",
        &[Trait::Passwords, Trait::OneDisk],
    )],
};

pub(crate) const MYSQL: Product = Product {
    name: "MySQL",
    program: "mysqld",
    topologies: &[Topology::single(
        "mysql",
        &[Trait::Passwords, Trait::OneDisk],
    )],
    ..MARIADB
};

fn recipe(launchers: &Launchers, kind: Kind, folder: &Path, extra: &[&str]) -> Result<Recipe> {
    let template = template(launchers, kind).context("cannot initialise a data folder")?;
    copy_tree(&template, &folder.join("data")).context("cannot copy the data folder")?;
    let port = Port::reserve()?;
    let mut command = server(launchers, kind, folder);
    command
        .arg("--bind-address=127.0.0.1")
        .arg(format!("--port={}", port.number()))
        // Relative to the data folder, whose full path may be too long for a socket.
        .args(["--socket=server.sock", "--pid-file=server.pid"])
        .args(["--max-connections=1000", "--secure-file-priv="])
        .args((kind == Kind::MySql).then_some("--mysqlx=OFF"))
        .args(extra);
    Ok(Recipe {
        command,
        port,
        other_ports: Vec::new(),
        extras: Extras::default(),
        ready,
    })
}

/// The server greets a client only once recovery is over.
fn ready(port: u16) -> bool {
    answers(port, b"", |reply| reply.get(4) == Some(&PROTOCOL_VERSION))
}

fn server(launchers: &Launchers, kind: Kind, folder: &Path) -> Command {
    let mut command = launchers.command(kind.program());
    command.args(paths(folder)).args(innodb(kind));
    if rustix::process::geteuid().is_root() {
        command.arg("--user=root");
    }
    command
}

/// A starting server deletes the temporary tables that it finds, so none may share a `tmpdir`.
fn paths(folder: &Path) -> [String; 2] {
    let folder = folder.display();
    [
        format!("--datadir={folder}/data"),
        format!("--tmpdir={folder}"),
    ]
}

fn innodb(kind: Kind) -> [&'static str; 4] {
    [
        "--innodb-buffer-pool-size=32M",
        "--innodb-log-buffer-size=4M",
        // Native AIO draws on a machine-wide limit, and does not work on tmpfs.
        "--innodb-use-native-aio=OFF",
        match kind {
            Kind::MariaDb => "--innodb-log-file-size=16M",
            _ => "--loose-innodb-redo-log-capacity=16M",
        },
    ]
}

/// A fresh data folder to copy. Making one takes seconds, so it is kept beside the launchers.
fn template(launchers: &Launchers, kind: Kind) -> Result<PathBuf> {
    // Any change to this file may change what a template should hold.
    let recipe = BuildHasherDefault::<DefaultHasher>::new().hash_one(include_str!("mysql.rs"));
    let template = launchers.path(&format!("{}-data-{recipe:016x}", kind.program()));
    let lock = File::create(template.with_extension("lock"))?;
    lock.lock()?;
    if !template.exists() {
        let draft = Folder::inside(&launchers.path(""))?;
        initialise(launchers, kind, draft.path())?;
        fs::rename(draft.path().join("data"), &template)?;
    }
    Ok(template)
}

fn initialise(launchers: &Launchers, kind: Kind, folder: &Path) -> Result<()> {
    let log = folder.join("initialise.log");
    if kind == Kind::MariaDb {
        let mut command = launchers.command("mariadb-install-db");
        command
            .args(paths(folder))
            .args(innodb(kind))
            .args(["--auth-root-authentication-method=normal", "--skip-test-db"])
            // Do not look up this machine's name.
            .arg("--force");
        Process::spawn(&mut command, &log)?.finish()?;
        // To MariaDB, a folder is a database.
        Ok(fs::create_dir(folder.join("data/fencelock"))?)
    } else {
        let script = folder.join("initialise.sql");
        fs::write(&script, "CREATE DATABASE fencelock;\n")?;
        let mut command = server(launchers, kind, folder);
        command
            .arg("--initialize-insecure")
            .arg(format!("--init-file={}", script.display()));
        Process::spawn(&mut command, &log)?.finish()
    }
}

fn copy_tree(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let target = to.join(entry.file_name());
        if entry.file_type()?.is_dir() {
            copy_tree(&entry.path(), &target)?;
        } else {
            fs::copy(entry.path(), target)?;
        }
    }
    Ok(())
}
