//! Installs every server in the table of stores. Each store's module says how.

mod etcd;
mod kubernetes;
mod mysql;
mod object;
mod postgres;
mod redis;
mod zookeeper;

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::cache::Cache;
use super::installer::Installer;
use super::launcher::{self, Launcher};
use super::peers::porcupine;

/// How to install one server product.
struct Server {
    name: &'static str,
    /// Returns a launcher for each of its programs, or none if it is optional and cannot be had.
    install: fn(&Installer) -> Result<Vec<Launcher>>,
    /// If its tests may be left out, the program that the user could provide.
    optional_program: Option<&'static str>,
}

macro_rules! stores {
    ($(
        feature $feature:literal
        library $library:tt
        servers { $($key:ident: $server:path),* }
    )*) => {
        /// Each with the key that ends the names of its environment variables.
        const SERVERS: &[(&str, Server)] = &[$($((stringify!($key), $server),)*)*];
    };
}
include!("../../store_table.rs");

/// The servers that the testbed can start.
pub(crate) struct Servers {
    /// It has a launcher for each server that has no URL in the environment.
    pub(crate) folder: PathBuf,
    /// The keys of the optional servers that could not be had.
    pub(super) absent: Vec<&'static str>,
    /// The second checker of fault runs.
    pub(crate) porcupine: Option<PathBuf>,
}

impl Servers {
    /// The variables that tell the testbed which optional servers are absent.
    pub(crate) fn absence_variables(&self) -> impl Iterator<Item = (String, OsString)> {
        let optional = SERVERS
            .iter()
            .filter(|(_, server)| server.optional_program.is_some());
        optional.map(|(key, _)| {
            let name = format!("FENCELOCK_TESTBED_NO_{}", key.to_uppercase());
            let value = if self.absent.contains(key) { "1" } else { "" };
            (name, value.into())
        })
    }

    pub(crate) fn warn_of_gaps(&self) {
        if self.porcupine.is_none() {
            eprintln!("WARNING: Porcupine does not check the fault runs. Put Go on PATH.");
        }
        for (key, server) in SERVERS {
            if let Some(program) = server.optional_program
                && self.absent.contains(key)
            {
                eprintln!(
                    "{rule}\nWARNING: {name} is NOT TESTED; its tests show as ignored.\n\
                     Put its {program}, or micromamba or npm, on PATH, or set {variable} to a URL.\n{rule}",
                    rule = "*".repeat(78),
                    name = server.name,
                    variable = url_variable(key),
                );
            }
        }
    }
}

/// Finds or installs each server that has no URL in the environment.
pub(crate) fn servers() -> Result<Servers> {
    servers_but(None)
}

/// Like [`servers`], with another program in the place of the one of that name.
pub(super) fn servers_but(replacement: Option<Launcher>) -> Result<Servers> {
    let installer = Installer::new(Cache::open()?);
    let mut launchers = Vec::new();
    let mut absent = Vec::new();
    let mut problems = Vec::new();
    for (key, server) in SERVERS {
        let variable = url_variable(key);
        if env::var_os(&variable).is_some_and(|url| !url.is_empty()) {
            continue;
        }
        match (server.install)(&installer) {
            Ok(found) if found.is_empty() => absent.push(*key),
            Ok(found) => launchers.extend(found),
            Err(error) => problems.push(format!(
                "{}: {error:#}\n  Or set {variable} to the URL of a running server.",
                server.name
            )),
        }
    }
    ensure!(
        problems.is_empty(),
        "servers are missing\n{}",
        problems.join("\n")
    );
    if let Some(replacement) = replacement {
        launchers.retain(|launcher| launcher.name != replacement.name);
        launchers.push(replacement);
    }
    let folder = launcher::gather(&installer.cache, &launchers)?;
    let porcupine = porcupine(&installer.cache)?;
    Ok(Servers {
        folder,
        absent,
        porcupine,
    })
}

fn url_variable(key: &str) -> String {
    format!("FENCELOCK_TEST_{}", key.to_uppercase())
}
