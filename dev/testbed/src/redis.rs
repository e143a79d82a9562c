//! Redis and Valkey. Each syncs every write to its append-only file.

mod announcements;
mod cluster;
mod nodes;
mod sentinel;
mod tls;

use std::path::Path;
use std::process::Command;

use anyhow::Result;

pub use self::cluster::RedisCluster;
pub use self::nodes::ask as ask_redis;
pub use self::sentinel::RedisSentinel;
pub use self::tls::RedisTls;
use crate::kind::{Kind, Product};
use crate::launchers::Launchers;
use crate::node::{Extras, Recipe};
use crate::port::{Port, answers};
use crate::topology::{Cut, Shape, Topology, Trait};

pub(crate) const REDIS: Product = Product {
    name: "Redis",
    program: "redis-server",
    url: |port, _| format!("redis://127.0.0.1:{port}"),
    recipe: |launchers, kind, folder, extra| configured(launchers, kind, folder, "", extra),
    topologies: &[
        Topology::single("redis", &[Trait::Passwords, Trait::SizeLimit]),
        Topology {
            name: "redis-sentinel",
            about: "A primary, two replicas and three sentinels",
            traits: &[Trait::Passwords, Trait::SizeLimit],
            shape: Shape::Replicated(|| Ok(Box::new(RedisSentinel::start()?)), &[Cut::BothWays]),
        },
        Topology {
            name: "redis-cluster",
            about: "Three shards with a replica each",
            traits: &[Trait::Passwords, Trait::SizeLimit, Trait::Slots],
            shape: Shape::Replicated(
                || Ok(Box::new(RedisCluster::start()?)),
                &[Cut::BothWays, Cut::Incoming],
            ),
        },
    ],
};

pub(crate) const VALKEY: Product = Product {
    name: "Valkey",
    program: "valkey-server",
    topologies: &[],
    ..REDIS
};

fn recipe(launchers: &Launchers, kind: Kind, extra: &[&str]) -> Result<Recipe> {
    complete(launchers.command(kind.program()), extra)
}

/// For a server with a configuration file, in which `CONFIG REWRITE` can keep its users and its role.
fn configured(
    launchers: &Launchers,
    kind: Kind,
    folder: &Path,
    config: &str,
    extra: &[&str],
) -> Result<Recipe> {
    let file = folder.join("redis.conf");
    std::fs::write(&file, config)?;
    let mut command = launchers.command(kind.program());
    command.arg(file);
    complete(command, extra)
}

fn complete(mut command: Command, extra: &[&str]) -> Result<Recipe> {
    let port = Port::reserve()?;
    command
        .args(["--bind", "127.0.0.1", "--port", &port.number().to_string()])
        .args(["--save", ""])
        .args(["--appendonly", "yes", "--appendfsync", "always"])
        .args(extra);
    Ok(Recipe {
        command,
        port,
        other_ports: Vec::new(),
        extras: Extras::default(),
        ready,
    })
}

/// While it reads its data, Redis answers `-LOADING`.
fn ready(port: u16) -> bool {
    answers(port, b"PING\r\nQUIT\r\n", |reply| {
        reply.starts_with(b"+PONG") || reply.starts_with(b"-NOAUTH")
    })
}
