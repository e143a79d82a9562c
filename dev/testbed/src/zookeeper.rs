//! ZooKeeper with a tick of 100 ms: one server alone, and what an ensemble has in common with it.

mod ensemble;
mod network;
mod priority;
mod tls;

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

pub use self::ensemble::ZooKeeperEnsemble;
pub use self::tls::ZooKeeperTls;
use crate::kind::{Kind, Product};
use crate::launchers::Launchers;
use crate::node::{Extras, Recipe};
use crate::port::{Port, answers};
use crate::topology::{Cut, Shape, Topology};
use crate::waiting::wait_for;

pub(crate) const ZOOKEEPER: Product = Product {
    name: "ZooKeeper",
    program: "zookeeper-java",
    url: |port, _| format!("zk://127.0.0.1:{port}"),
    recipe: |launchers, _, folder, extra| recipe(launchers, folder, extra),
    topologies: &[Topology {
        name: "zookeeper",
        about: "Three servers",
        traits: &[],
        shape: Shape::Replicated(
            || Ok(Box::new(ZooKeeperEnsemble::start()?)),
            &[Cut::BothWays, Cut::Incoming],
        ),
    }],
};

const JVM_FLAGS: &[&str] = &[
    // Quick to start, and light beside other servers.
    "-Xms32m",
    "-Xmx384m",
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    // A killed JVM would leave its counters' file in the system's temporary folder.
    "-XX:-UsePerfData",
    "-Djava.net.preferIPv4Stack=true",
    "-Dzookeeper.jmx.log4j.disable=true",
    "-Dorg.slf4j.simpleLogger.showDateTime=true",
    // Empty containers go at once rather than after a minute. zoo.cfg cannot set these.
    "-Dznode.container.checkIntervalMs=200",
    "-Dznode.container.maxPerMinute=1000000",
];

const CONFIG: &str = "\
clientPortAddress=127.0.0.1
dataDir=./data
tickTime=100
minSessionTimeout=200
maxSessionTimeout=3600000
maxClientCnxns=0
preAllocSize=1024
admin.enableServer=false
4lw.commands.whitelist=*";

fn recipe(launchers: &Launchers, folder: &Path, extra: &[&str]) -> Result<Recipe> {
    let port = Port::reserve()?;
    let main = "org.apache.zookeeper.server.ZooKeeperServerMain";
    Ok(Recipe {
        command: configure(launchers, folder, main, &port, extra)?,
        port,
        other_ports: Vec::new(),
        extras: Extras::default(),
        ready,
    })
}

/// Writes `zoo.cfg`, and returns the command that runs the class `main` on it. What starts with
/// `-D` in `extra` is for the JVM.
fn configure(
    launchers: &Launchers,
    folder: &Path,
    main: &str,
    port: &Port,
    extra: &[&str],
) -> Result<Command> {
    let (flags, extra): (Vec<&str>, Vec<&str>) = extra.iter().partition(|it| it.starts_with("-D"));
    // Of two lines with one key, the later counts.
    let config = format!(
        "clientPort={}\n{CONFIG}\n{}\n",
        port.number(),
        extra.join("\n")
    );
    fs::write(folder.join("zoo.cfg"), config).context("cannot write zoo.cfg")?;
    let mut command = launchers.command(Kind::ZooKeeper.program());
    command
        .args(JVM_FLAGS)
        .args(flags)
        .arg(main)
        .arg("./zoo.cfg");
    Ok(command)
}

/// It accepts connections, and answers `ruok`, before it serves. `srvr` names a mode only after.
fn ready(port: u16) -> bool {
    answers(port, b"srvr", |reply| {
        String::from_utf8_lossy(reply).contains("Mode: ")
    })
}
