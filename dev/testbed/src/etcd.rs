//! etcd: one member alone, and what a cluster's members share with it.

mod cluster;
mod tls;

use std::process::Command;

use anyhow::Result;

pub use self::cluster::EtcdCluster;
pub use self::tls::EtcdOverTls;
use crate::kind::{Kind, Product};
use crate::launchers::Launchers;
use crate::node::{Extras, Recipe};
use crate::port::{Port, answers};
use crate::topology::{Cut, Shape, Topology, Trait};

pub(crate) const ETCD: Product = Product {
    name: "etcd",
    program: "etcd",
    url: |port, _| format!("etcd://127.0.0.1:{port}"),
    recipe: |launchers, _, _, extra| recipe(launchers, extra),
    topologies: &[Topology {
        name: "etcd",
        about: "Three members",
        traits: &[Trait::Passwords, Trait::SizeLimit],
        shape: Shape::Replicated(
            || Ok(Box::new(EtcdCluster::start()?)),
            &[Cut::BothWays, Cut::Incoming],
        ),
    }],
};

pub(crate) fn recipe(launchers: &Launchers, extra: &[&str]) -> Result<Recipe> {
    let port = Port::reserve()?;
    let peer_port = Port::reserve()?;
    let peer = http(peer_port.number());
    let mut command = member(launchers, "only", port.number(), peer_port.number());
    command
        .args(["--initial-advertise-peer-urls", &peer])
        .args(["--initial-cluster", &format!("only={peer}")])
        .args(extra);
    Ok(Recipe {
        command,
        port,
        other_ports: vec![peer_port],
        extras: Extras::default(),
        ready: healthy,
    })
}

/// The command for one member, without the flags that tell it its cluster.
fn member(launchers: &Launchers, name: &str, port: u16, peer_port: u16) -> Command {
    let mut command = launchers.command(Kind::Etcd.program());
    command
        .args(["--name", name, "--data-dir", "data"])
        .args(["--listen-client-urls", &http(port)])
        .args(["--advertise-client-urls", &http(port)])
        .args(["--listen-peer-urls", &http(peer_port)]);
    // etcd takes settings from these, and will not start if one repeats a flag.
    for (name, _) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"ETCD_") {
            command.env_remove(name);
        }
    }
    if cfg!(target_arch = "aarch64") {
        // Before 3.5 it will not start there otherwise.
        command.env("ETCD_UNSUPPORTED_ARCH", "arm64");
    }
    command
}

fn http(port: u16) -> String {
    format!("http://127.0.0.1:{port}")
}

/// Whether it has a leader and has served a quorum read.
fn healthy(port: u16) -> bool {
    answers(port, b"GET /health HTTP/1.0\r\n\r\n", |reply| {
        String::from_utf8_lossy(reply).contains(r#""health":"true""#)
    })
}
