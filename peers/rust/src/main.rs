//! Speaks the benchmark's protocol in peers/README.md for every Rust contestant.

mod contestants;
mod heap;
mod inside;
mod request;
mod scale;
mod turns;

use std::io::stdin;

use anyhow::{Result, bail};
use tokio::runtime::Runtime;

use crate::contestants::{Client, etcd, mutex, mysql, ours, redis, zookeeper};
use crate::request::Request;

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [contestant, url] = args.as_slice() else {
        bail!("usage: contestant NAME URL");
    };
    match contestant.as_str() {
        "fencelock" => serve::<ours::Ours>(url),
        "tokio-mutex" => serve::<mutex::InProcess>(url),
        "redis-floor" => serve::<redis::Floor>(url),
        "rslock-2ms" => serve::<redis::Rslock<2>>(url),
        "rslock-10ms" => serve::<redis::Rslock<10>>(url),
        "etcd-floor" => serve::<etcd::Floor>(url),
        "etcd-client" => serve::<etcd::LockRpc>(url),
        "zookeeper-floor" => serve::<zookeeper::Floor>(url),
        "zookeeper-client" => serve::<zookeeper::Recipe>(url),
        "mysql-floor" => serve::<mysql::Floor>(url),
        "distributed-lock" => serve::<mysql::DistributedLock>(url),
        other => bail!("unknown contestant {other:?}"),
    }
}

fn serve<C: Client>(url: &str) -> Result<()> {
    let runtime = Runtime::new()?;
    let _context = runtime.enter();
    let mut clients = Vec::<C>::new();
    for line in stdin().lines() {
        let line = line?;
        let request = Request::parse(&line)?;
        let figures = runtime.block_on(async {
            match request.verb {
                "turns" => turns::run(&mut clients, url, &request).await,
                "hold" => scale::hold(url, &request).await,
                "crowd" => scale::crowd(url, &request).await,
                other => bail!("unknown request {other:?}"),
            }
        })?;
        println!("{figures}");
    }
    Ok(())
}
