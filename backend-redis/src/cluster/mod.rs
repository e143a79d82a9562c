//! Sends each claim to the primary that has its slot.
//!
//! A script may touch only one slot, so every claim is a call of its own. Those that are ready
//! together still share a flight to their server.

mod map;

use std::sync::Arc;
use std::time::Duration;

use fencelock_core::Result;
use fencelock_core::store::{Answer, Claim, Life, Name, Request};
use futures_util::future::join_all;
use redis::Value;
use tokio::time::{Instant, sleep, timeout};

use self::map::Map;
use crate::error::{self, Miss};
use crate::results::read_answer;
use crate::script::{Call, Entry, Verb};
use crate::server::{Client, Server};
use crate::wire::Address;

/// How many redirections and pauses a call sits through. The pauses add up to 0.3 s at most.
const ATTEMPTS: u32 = 7;
const FIRST_PAUSE: Duration = Duration::from_millis(5);

/// A multi-lock is tried in at most so many round trips.
const STEPS: usize = 16;

pub(crate) struct Cluster {
    client: Arc<Client>,
    map: Map,
}

impl Cluster {
    pub(crate) async fn connect(client: Arc<Client>, seeds: Vec<Address>) -> Result<Self> {
        let map = Map::new(client.clone(), seeds);
        map.survey().await?;
        Ok(Self { client, map })
    }

    /// The primaries, as last heard of.
    pub(crate) fn servers(&self) -> Vec<Arc<Server>> {
        self.map.servers()
    }

    pub(crate) async fn survey(&self) -> Result<()> {
        self.map.survey().await
    }

    pub(crate) async fn home(&self, name: &Name) -> Result<Arc<Server>> {
        let slot = map::slot(&self.client.caller.keys.lock(name));
        self.locate(slot, self.patience(Verb::Check)).await
    }

    pub(crate) async fn run(&self, verb: Verb, entries: &[impl Entry]) -> Vec<Result<Value>> {
        join_all(entries.iter().map(|entry| self.run_one(verb, entry))).await
    }

    pub(crate) async fn acquire(&self, request: &Request) -> Result<Answer> {
        match request {
            Request::Try(claims) if claims.len() > 1 => self.try_all(claims).await,
            _ => read_answer(request, self.run_one(Verb::Acquire, request).await?),
        }
    }

    /// Checks on the open connections.
    pub(crate) async fn ping(&self) {
        let (start, patience) = (Instant::now(), self.patience(Verb::Renew));
        let servers = self.servers();
        let open = servers.iter().filter(|server| server.is_connected());
        join_all(open.map(|server| server.unless_silent(start, patience, server.ping()))).await;
    }

    /// Goes in sorted order, so that of two rivals one wins, and gives all back if a name is busy.
    /// After an error, core does that.
    async fn try_all(&self, claims: &[Claim]) -> Result<Answer> {
        let try_one = async |claim: &Claim| {
            let request = Request::Try(vec![claim.clone()]);
            read_answer(&request, self.run_one(Verb::Acquire, &request).await?)
        };
        let (mut numbers, mut taken, mut busy) = (Vec::new(), Vec::new(), false);
        for step in claims.chunks(claims.len().div_ceil(STEPS)) {
            for (claim, answer) in step.iter().zip(join_all(step.iter().map(try_one)).await) {
                if let Answer::Granted(number, _) = answer? {
                    numbers.extend(number);
                    taken.push(claim.clone());
                } else {
                    busy = true;
                }
            }
            if busy {
                let released = self.run(Verb::Release, &taken).await;
                released.into_iter().try_for_each(|it| it.map(drop))?;
                return Ok(Answer::Busy);
            }
        }
        Ok(Answer::Granted(numbers, Life::Fresh))
    }

    async fn run_one(&self, verb: Verb, entry: &impl Entry) -> Result<Value> {
        let call = |verb| self.client.caller.call(verb, entry);
        match (verb, self.route(&call(verb)).await) {
            // A holder is one key, which can be renewed on whichever side it is.
            (Verb::Renew, Err(Miss::Migrating)) => match self.route(&call(Verb::Keep)).await? {
                Value::Int(1) => Ok(Value::Int(1)),
                _ => Err(Miss::Migrating.into()),
            },
            (_, result) => Ok(result?),
        }
    }

    /// Follows redirections. A server that sends one has not run the call.
    async fn route(&self, call: &Call<'_>) -> Result<Value, Miss> {
        let (slot, patience) = (map::slot(call.first_lock()), self.patience(call.verb()));
        let start = Instant::now();
        let (mut server, mut asking) = (self.locate(slot, patience).await?, false);
        let mut pause = FIRST_PAUSE;
        for _ in 0..ATTEMPTS {
            let sent = server.unless_silent(start, patience, server.send(call, asking));
            (server, asking) = match sent.await? {
                Ok(mut results) => {
                    return Ok(results.pop().ok_or_else(error::unexpected_reply)??);
                }
                Err(Miss::Moved(host, port)) => {
                    let address = server.address().peer(&host, port);
                    self.map.note_move(slot, address.clone());
                    (self.map.server(address), false)
                }
                Err(Miss::Ask(host, port)) => {
                    (self.map.server(server.address().peer(&host, port)), true)
                }
                // Most slots move in a moment, which should not fail a try.
                Err(Miss::Migrating)
                    if call.verb() != Verb::Renew && start.elapsed() + pause < patience / 4 =>
                {
                    sleep(pause).await;
                    pause *= 2;
                    (self.map.owner(slot)?, false)
                }
                Err(miss) => return Err(miss),
            };
        }
        Err(Miss::Migrating)
    }

    /// A primary with no open connection may have been replaced, so the cluster is asked first.
    async fn locate(&self, slot: u16, patience: Duration) -> Result<Arc<Server>> {
        if let Ok(server) = self.map.owner(slot)
            && server.is_connected()
        {
            return Ok(server);
        }
        let _ = timeout(patience / 2, self.map.refresh()).await;
        self.map.owner(slot)
    }

    /// How long a silent shard may hold up a batch. At core's own limit, all of it would fail.
    fn patience(&self, verb: Verb) -> Duration {
        let settings = &self.client.settings;
        match verb {
            Verb::Renew | Verb::Keep => settings.renewal_timeout() / 5 * 4,
            _ => settings.request_timeout.min(settings.ttl) / 2,
        }
    }
}
