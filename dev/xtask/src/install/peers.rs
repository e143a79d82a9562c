//! Builds what is in `dev/peers`, and installs the other clients that the interop tests run.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::cache::Cache;
use super::installer::Installer;
use super::launcher::{self, Launcher};
use super::servers::{Servers, servers_but};
use crate::command::{output, root, which};

const COPY_DEPENDENCIES: &str =
    "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies";
/// Quick to start, and light beside other programs.
const JVM_FLAGS: [&str; 4] = [
    "-Xmx256m",
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    "-XX:-UsePerfData",
];
/// For the benchmark: both compilers, and a heap that need not grow.
const FAST_JVM_FLAGS: [&str; 4] = ["-Xms1g", "-Xmx1g", "-XX:+UseParallelGC", "-XX:-UsePerfData"];

pub(crate) struct Peers {
    /// A launcher for each driver, contestant and client.
    pub(crate) folder: PathBuf,
    /// etcd and ZooKeeper, in the versions that `dev/peers` names.
    pub(crate) newer_servers: Servers,
}

impl Peers {
    /// The usual servers, with the newest etcd in the place of the oldest.
    pub(crate) fn with_newest_etcd(&self) -> Result<Servers> {
        servers_but(Some(Launcher::new(
            "etcd",
            self.newer_servers.folder.join("etcd"),
        )))
    }
}

pub(crate) fn peers() -> Result<Peers> {
    let sources = root().join("dev/peers");
    // The builds take minutes, and must not keep other runs from the servers meanwhile.
    let installer = Installer::new(Cache::open()?.into_part("peers")?);
    let cache = &installer.cache;
    let go = build_go(cache, &sources.join("go"), "etcd and the Go peers")?;
    let jars = fetch_jars(cache, &sources.join("java/pom.xml"))?.join("*");
    let classes = compile_java(cache, &sources.join("java"), &jars)?;
    let java = tool("java", "a JDK, 17 or later")?;

    let class_path = std::env::join_paths([&classes, &jars])?;
    let jvm = |name, flags: [&str; 4], class| {
        let launcher = Launcher::new(name, java.clone());
        flags
            .iter()
            .fold(launcher, Launcher::arg)
            .arg("-Dorg.slf4j.simpleLogger.defaultLogLevel=error")
            .arg("-cp")
            .arg(&class_path)
            .arg(class)
    };
    let clients = [
        jvm("java-driver", JVM_FLAGS, "Driver"),
        jvm("java-bench", FAST_JVM_FLAGS, "Bench"),
        Launcher::new("go-bench", go.join("bench")),
        Launcher::new("go-candidate", go.join("candidate")),
        Launcher::new("go-driver", go.join("driver")),
        etcdctl(&installer)?,
        mysql(&installer)?,
    ];
    let servers = [
        Launcher::new("etcd", go.join("etcd")).trial(&["--version"]),
        Launcher::new("zookeeper-java", java)
            .arg("-cp")
            .arg(&jars)
            .trial(&["org.apache.zookeeper.version.VersionInfoMain"]),
    ];
    Ok(Peers {
        folder: launcher::gather(cache, &clients)?,
        newer_servers: Servers {
            folder: launcher::gather(cache, &servers)?,
            absent: Vec::new(),
            porcupine: None,
        },
    })
}

/// The checker of fault runs, unless there is no Go to build it with.
pub(super) fn porcupine(cache: &Cache) -> Result<Option<PathBuf>> {
    let build = |_| build_go(cache, &root().join("dev/tools/porcupine"), "Porcupine");
    let folder = which("go").map(build).transpose()?;
    Ok(folder.map(|folder| folder.join("porcupine")))
}

fn build_go(cache: &Cache, sources: &Path, what: &str) -> Result<PathBuf> {
    cache.entry(&named_after("go", sources)?, |folder| {
        eprintln!("Building {what} into {}", folder.display());
        fs::create_dir(folder)?;
        output(
            Command::new(tool("go", "Go")?)
                .current_dir(sources)
                .env("CGO_ENABLED", "0")
                .args(["build", "-trimpath", "-buildvcs=false"])
                .args(["-gcflags=all=-dwarf=false", "-ldflags=-s -w", "-o"])
                .arg(folder)
                .arg("./..."),
        )
        .map(drop)
    })
}

fn fetch_jars(cache: &Cache, pom: &Path) -> Result<PathBuf> {
    let folder = cache.entry(&named_after("jars", pom)?, |folder| {
        eprintln!("Fetching the Java packages into {}", folder.display());
        // Maven writes beside the file that it reads.
        fs::create_dir(folder)?;
        fs::copy(pom, folder.join("pom.xml"))?;
        output(
            Command::new(tool("mvn", "Maven")?)
                .current_dir(folder)
                .env("MAVEN_OPTS", maven_options())
                .args(["--batch-mode", "--quiet", COPY_DEPENDENCIES])
                .arg("-DoutputDirectory=lib"),
        )
        .map(drop)
    })?;
    Ok(folder.join("lib"))
}

/// The user's own come last, and so win.
fn maven_options() -> String {
    let own = std::env::var("MAVEN_OPTS").unwrap_or_default();
    format!("-XX:TieredStopAtLevel=1 {own}")
}

fn compile_java(cache: &Cache, project: &Path, jars: &Path) -> Result<PathBuf> {
    cache.entry(&named_after("classes", project)?, |folder| {
        output(
            Command::new(tool("javac", "a JDK, 17 or later")?)
                .args(JVM_FLAGS.map(|flag| format!("-J{flag}")))
                .args(["-proc:none", "-cp"])
                .arg(jars)
                .arg("-d")
                .arg(folder)
                .args(files(&project.join("src"))?),
        )
        .map(drop)
    })
}

fn etcdctl(installer: &Installer) -> Result<Launcher> {
    let program = match which("etcdctl") {
        Some(program) => program,
        None => installer
            .debian("etcdctl", "`etcdctl`", |_| &["etcd-client"])
            .context("etcdctl")?
            .join("usr/bin/etcdctl"),
    };
    Ok(Launcher::new("etcdctl", program))
}

fn mysql(installer: &Installer) -> Result<Launcher> {
    let launcher = |program| {
        let launcher = Launcher::new("mysql", program).arg("--no-defaults");
        launcher.trial(&["--version"])
    };
    if let Some(program) = which("mysql").or_else(|| which("mariadb")) {
        return Ok(launcher(program));
    }
    let root = installer.debian("mysql-client", "`mysql`", |apt| {
        if apt.has("mariadb-client-core") {
            &["mariadb-client-core", "libmariadb3"]
        } else {
            &["mariadb-client", "libmariadb3"]
        }
    });
    let root = root.context("the mysql client")?;
    // Oracle's server asks for a way of logging in that this client loads as a plugin.
    let multiarch = format!("{}-linux-gnu", std::env::consts::ARCH);
    let plugins = root.join(format!("usr/lib/{multiarch}/libmariadb3/plugin"));
    Ok(launcher(root.join("usr/bin/mariadb"))
        .arg(format!("--plugin-dir={}", plugins.display()))
        .libraries_in(&root))
}

fn tool(program: &str, product: &str) -> Result<PathBuf> {
    which(program).with_context(|| format!("`{program}` is not on PATH: install {product}"))
}

/// A cache entry's name that changes with the content of a file or folder, and not with its place.
pub(super) fn named_after(prefix: &str, source: &Path) -> Result<String> {
    let mut hasher = DefaultHasher::new();
    for file in files(source)? {
        let content = fs::read(&file).with_context(|| format!("cannot read {}", file.display()))?;
        (file.strip_prefix(source)?, content).hash(&mut hasher);
    }
    Ok(format!("{prefix}-{:016x}", hasher.finish()))
}

fn files(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut found = Vec::new();
    for entry in fs::read_dir(path)? {
        found.extend(files(&entry?.path())?);
    }
    found.sort();
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn checkouts_share_a_build_until_a_source_differs() {
        let checkout = |content| {
            let dir = tempfile::tempdir().unwrap();
            fs::create_dir(dir.path().join("src")).unwrap();
            fs::write(dir.path().join("src/main.go"), content).unwrap();
            named_after("go", dir.path()).unwrap()
        };
        assert_eq!(checkout("one"), checkout("one"));
        assert_ne!(checkout("one"), checkout("two"));
    }
}
