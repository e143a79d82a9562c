use anyhow::Result;

use crate::Kind;
use crate::kit::Kit;
use crate::node::Recipe;
use crate::port::{Port, answers};

pub(crate) fn recipe(kit: &Kit, extra: &[&str]) -> Result<Recipe> {
    let port = Port::reserve()?;
    let mut command = kit.command(Kind::Redis.program());
    command
        .args(["--bind", "127.0.0.1", "--port", &port.number().to_string()])
        .args(["--save", ""])
        .args(["--appendonly", "yes", "--appendfsync", "always"])
        .args(extra);
    Ok(Recipe {
        command,
        port,
        other_ports: Vec::new(),
        ready,
    })
}

/// While it reads its data, Redis answers `-LOADING`.
fn ready(port: u16) -> bool {
    answers(port, b"PING\r\nQUIT\r\n", |reply| {
        reply.starts_with(b"+PONG") || reply.starts_with(b"-NOAUTH")
    })
}
