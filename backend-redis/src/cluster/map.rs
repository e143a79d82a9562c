//! Which primary serves which slot.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crc::{CRC_16_XMODEM, Crc};
use fencelock_core::{Error, ErrorKind, Result};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use redis::Value;
use tokio::time::{Instant, sleep};

use crate::error;
use crate::results::{parse, text};
use crate::server::{Client, Server, lock};
use crate::wire::{Address, within};

const SLOTS: u16 = 16384;

/// How long a node has to answer before the next is asked too.
const HEAD_START: Duration = Duration::from_millis(100);

/// The least time between two surveys that nobody insists on.
const REST: Duration = Duration::from_millis(100);

/// The slot of a lock's key, which has no brace and so hashes as a whole.
pub(super) fn slot(key: &str) -> u16 {
    static CRC: Crc<u16> = Crc::<u16>::new(&CRC_16_XMODEM);
    CRC.checksum(key.as_bytes()) % SLOTS
}

pub(super) struct Map {
    client: Arc<Client>,
    seeds: Vec<Address>,
    state: Mutex<State>,
    /// When the last survey ended. It is locked during one.
    surveyed: tokio::sync::Mutex<Option<Instant>>,
}

#[derive(Default)]
struct State {
    shares: Vec<Share>,
    /// What redirections have said since the last survey.
    moved: HashMap<u16, Address>,
    servers: HashMap<Address, Arc<Server>>,
    /// Counts surveys, so that each begins with another node.
    turn: usize,
}

/// A range of slots, and the nodes that have it.
struct Share {
    slots: RangeInclusive<u16>,
    primary: Address,
    replicas: Vec<Address>,
}

impl Map {
    pub(super) fn new(client: Arc<Client>, seeds: Vec<Address>) -> Self {
        Self {
            client,
            seeds,
            state: Mutex::default(),
            surveyed: tokio::sync::Mutex::default(),
        }
    }

    pub(super) fn owner(&self, slot: u16) -> Result<Arc<Server>> {
        let mut state = lock(&self.state);
        let share = || state.shares.iter().find(|it| it.slots.contains(&slot));
        match (state.moved.get(&slot).or_else(|| Some(&share()?.primary))).cloned() {
            Some(address) => Ok(state.server(&self.client, address)),
            None => Err(error::outage(format!("no node serves slot {slot}"))),
        }
    }

    pub(super) fn server(&self, address: Address) -> Arc<Server> {
        lock(&self.state).server(&self.client, address)
    }

    pub(super) fn servers(&self) -> Vec<Arc<Server>> {
        lock(&self.state).servers.values().cloned().collect()
    }

    pub(super) fn note_move(&self, slot: u16, to: Address) {
        lock(&self.state).moved.insert(slot, to);
    }

    /// Asks the cluster for its layout, unless that was just done. A failure leaves the old one.
    pub(super) async fn refresh(&self) {
        let mut surveyed = self.surveyed.lock().await;
        if surveyed.is_none_or(|at| at.elapsed() >= REST) {
            let _ = Box::pin(self.ask_around()).await;
            *surveyed = Some(Instant::now());
        }
    }

    /// Asks the cluster for its layout.
    pub(super) async fn survey(&self) -> Result<()> {
        let mut surveyed = self.surveyed.lock().await;
        Box::pin(self.ask_around()).await?;
        *surveyed = Some(Instant::now());
        Ok(())
    }

    async fn ask_around(&self) -> Result<()> {
        let mut nodes = lock(&self.state).informants(&self.seeds).into_iter();
        let (mut asking, mut failures) = (FuturesUnordered::new(), Vec::new());
        loop {
            asking.extend(nodes.next().map(|node| self.ask(node)));
            tokio::select! {
                answer = asking.next() => match answer {
                    Some(Ok(shares)) => {
                        lock(&self.state).adopt(&self.client, shares);
                        return Ok(());
                    }
                    Some(Err(error)) => failures.push(error),
                    None => return Err(error::most_telling(failures)),
                },
                () = sleep(HEAD_START), if nodes.len() > 0 => {}
            }
        }
    }

    async fn ask(&self, node: Address) -> Result<Vec<Share>> {
        let reply = within(self.client.settings.request_timeout, async {
            let wire = self.client.dialer.dial(&node, drop).await?;
            wire.ask(redis::cmd("CLUSTER").arg("SLOTS")).await
        });
        let ranges: Vec<Vec<Value>> = reply.await.map_err(|error| {
            let cause = error.cause();
            if cause.contains("cluster support disabled") || cause.contains("unknown command") {
                let cause = format!("{node} is no node of a Redis Cluster");
                return Error::new(ErrorKind::InvalidConfig, cause);
            }
            error
        })?;
        if ranges.is_empty() {
            return Err(error::outage(format!("{node} knows of no slots")));
        }
        ranges.iter().map(|it| Share::read(it, &node)).collect()
    }
}

impl State {
    fn server(&mut self, client: &Arc<Client>, address: Address) -> Arc<Server> {
        let new = |address: &Address| Server::new(client.clone(), address.clone());
        self.servers.entry(address).or_insert_with_key(new).clone()
    }

    /// Every node, with the primaries in trouble last: one that was cut off has an old layout.
    fn informants(&mut self, seeds: &[Address]) -> Vec<Address> {
        let mut nodes = seeds.to_vec();
        for share in &self.shares {
            for node in share.replicas.iter().chain([&share.primary]) {
                if !nodes.contains(node) {
                    nodes.push(node.clone());
                }
            }
        }
        self.turn = (self.turn + 1) % nodes.len().max(1);
        nodes.rotate_left(self.turn);
        nodes
            .sort_by_cached_key(|node| self.servers.get(node).is_some_and(|it| !it.is_connected()));
        nodes
    }

    fn adopt(&mut self, client: &Arc<Client>, shares: Vec<Share>) {
        self.servers.retain(|address, server| {
            let stays = shares.iter().any(|share| share.primary == *address);
            if !stays {
                server.depose();
            }
            stays
        });
        for share in &shares {
            self.server(client, share.primary.clone());
        }
        self.shares = shares;
        self.moved.clear();
    }
}

impl Share {
    /// Reads `first, last, [host, port, ...], ...` from what `informant` said.
    fn read(range: &[Value], informant: &Address) -> Result<Self> {
        let address = |node: &Value| match node.as_sequence() {
            Some([host, port, ..]) => {
                Ok(informant.peer(text(host).unwrap_or_default(), parse(port.clone())?))
            }
            _ => Err(error::unexpected_reply()),
        };
        let [first, last, primary, replicas @ ..] = range else {
            return Err(error::unexpected_reply());
        };
        Ok(Self {
            slots: parse(first.clone())?..=parse(last.clone())?,
            primary: address(primary)?,
            replicas: replicas.iter().map(address).collect::<Result<_>>()?,
        })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn slots_match_the_servers() {
        assert_eq!(["123456789", "foo"].map(super::slot), [12739, 12182]);
    }
}
