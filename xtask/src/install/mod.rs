//! Finds or installs the servers, and gathers them in a kit for the testbed.

mod apt;
mod cache;
mod launcher;
mod servers;

use std::env;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use self::cache::Cache;
use self::launcher::Launcher;
use self::servers::Installer;

type Provide = fn(&Installer) -> Result<Vec<Launcher>>;

const MYSQL_URL: &str = "FENCELOCK_TEST_MYSQL";
const SERVERS: [(&str, &str, Provide); 5] = [
    ("Redis", "FENCELOCK_TEST_REDIS", Installer::redis),
    ("etcd", "FENCELOCK_TEST_ETCD", Installer::etcd),
    (
        "ZooKeeper",
        "FENCELOCK_TEST_ZOOKEEPER",
        Installer::zookeeper,
    ),
    ("MariaDB", "FENCELOCK_TEST_MARIADB", Installer::mariadb),
    ("MySQL", MYSQL_URL, Installer::mysql),
];

/// A folder with a launcher for each server that has no URL in the environment.
pub(crate) struct Kit {
    pub(crate) folder: PathBuf,
    /// Oracle's MySQL is in no Debian package, so it alone may be absent.
    pub(crate) lacks_mysql: bool,
}

impl Kit {
    pub(crate) fn warn_of_gaps(&self) {
        if self.lacks_mysql {
            let rule = "*".repeat(78);
            eprintln!(
                "{rule}\nWARNING: Oracle's MySQL is NOT TESTED; its tests show as ignored.\n\
                 Put its mysqld, or micromamba, on PATH, or set {MYSQL_URL} to a URL.\n{rule}"
            );
        }
    }
}

pub(crate) fn kit() -> Result<Kit> {
    let installer = Installer::new(Cache::open()?);
    let (mut launchers, mut problems, mut lacks_mysql) = (Vec::new(), Vec::new(), false);
    for (server, variable, provide) in SERVERS {
        if env::var_os(variable).is_some_and(|url| !url.is_empty()) {
            continue;
        }
        match provide(&installer) {
            Ok(found) if found.is_empty() && variable == MYSQL_URL => lacks_mysql = true,
            Ok(found) => launchers.extend(found),
            Err(error) => problems.push(format!(
                "{server}: {error:#}\n  Or set {variable} to the URL of a running server."
            )),
        }
    }
    ensure!(
        problems.is_empty(),
        "servers are missing\n{}",
        problems.join("\n")
    );
    Ok(Kit {
        folder: launcher::gather(&installer.cache, &launchers)?,
        lacks_mysql,
    })
}
