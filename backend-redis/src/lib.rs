//! The Redis store for fencelock.
//!
//! A held lock is a hash at `namespace:name` with one field and an expiry, which is also how
//! Redisson keeps its locks. Waiters stand in a queue beside it, each with a lease of its own. A
//! release grants the lock to the first living waiter and publishes that to its client. One Lua
//! script does all of this, for a whole batch in one call.
//!
//! Applications use it through the crate `fencelock`, with its feature `redis`.

mod config;
mod connection;
mod error;
mod inbox;
mod keys;
mod script;
mod server;
mod waiting;
mod warnings;

use std::collections::HashMap;
use std::time::Duration;
use std::{fmt, slice};

use fencelock_core::store::{
    Answer, Claim, Inspection, Life, Name, Released, Renewed, Request, Settings, Store, StoreUrl,
    Waited, async_trait,
};
use fencelock_core::{Error, ErrorKind, Fault, Guarantees, Result};
use redis::Value;

use crate::script::{Caller, Occupant, Verb, parse};
use crate::server::Server;

/// Keeps locks on one Redis primary, of version 6.2 or later.
pub struct RedisStore {
    description: String,
    settings: Settings,
    server: Server,
}

impl RedisStore {
    /// Connects to `redis://[user:password@]host[:port][/db]`.
    ///
    /// # Errors
    /// - [`ErrorKind::InvalidConfig`] for a bad URL or setting.
    /// - [`ErrorKind::Denied`] if the server refuses the credentials.
    /// - [`ErrorKind::Unavailable`] if no primary answers within `request_timeout`.
    /// - [`ErrorKind::Unsupported`] for another scheme, or a server that is too old.
    pub async fn connect(url: StoreUrl, settings: Settings) -> Result<Self> {
        let named = |error: Error| error.on_store(&url);
        let client = config::client(&url).map_err(named)?;
        settings.check(&guarantees()).map_err(named)?;
        let server = Server::new(client, Caller::new(&settings), settings.request_timeout);
        server.connection().await.map_err(named)?;
        Ok(Self {
            description: url.to_string(),
            settings,
            server,
        })
    }

    async fn run_on(&self, verb: Verb, name: &Name) -> Result<Value> {
        let result = self.server.run(verb, slice::from_ref(name)).await.pop();
        result.ok_or_else(error::unexpected_reply)?
    }

    /// Runs a verb that tells whether it found each claim.
    async fn find<T: Copy>(&self, verb: Verb, claims: &[Claim], yes: T, no: T) -> Vec<Result<T>> {
        let results = self.server.run(verb, claims).await.into_iter();
        results
            .map(|result| Ok(if parse(result?)? { yes } else { no }))
            .collect()
    }
}

fn guarantees() -> Guarantees {
    let mut guarantees = Guarantees::default();
    // Redis and the waiters' timers count in whole milliseconds.
    guarantees.expiry_slack = Duration::from_millis(10);
    guarantees.token_only_under = vec![
        Fault::Restart,
        Fault::Failover,
        Fault::Eviction,
        Fault::ClockJump,
    ];
    guarantees.tokens_rest_on_clock = true;
    guarantees
}

#[async_trait]
impl Store for RedisStore {
    fn describe(&self) -> String {
        self.description.clone()
    }

    fn settings(&self) -> &Settings {
        &self.settings
    }

    fn guarantees(&self) -> Guarantees {
        guarantees()
    }

    async fn acquire(&self, requests: &[Request]) -> Vec<Result<Answer>> {
        let results = self.server.run(Verb::Acquire, requests).await;
        (requests.iter().zip(results))
            .map(|(request, result)| script::read_answer(request, result?))
            .collect()
    }

    async fn wait(&self, claim: &Claim) -> Result<Waited> {
        let wait = |connection| waiting::wait(connection, self.server.caller(), claim);
        self.server.follow(wait).await
    }

    async fn release(&self, claims: &[Claim]) -> Vec<Result<Released>> {
        self.find(Verb::Release, claims, Released::Removed, Released::Absent)
            .await
    }

    async fn renew(&self, claims: &[Claim]) -> Vec<Result<Renewed>> {
        // A firewall drops an idle connection in silence. This keeps it open, or hangs, upon which
        // core calls `stalled` before a lock needs the connection.
        if claims.is_empty() {
            self.server.ping().await;
            return Vec::new();
        }
        let alive = Renewed::Alive(Life::Fresh);
        self.find(Verb::Renew, claims, alive, Renewed::Gone).await
    }

    async fn inspect(&self, name: &Name) -> Result<Inspection> {
        let (_, inspection) = script::read_inspection(self.run_on(Verb::Inspect, name).await?)?;
        Ok(inspection)
    }

    async fn list(&self) -> Result<Vec<(Name, Inspection)>> {
        let keys = &self.server.caller().keys;
        // A cursor means something only to the server that gave it, and may yield a key twice.
        let connection = self.server.connection().await?;
        let mut locks = HashMap::new();
        let mut cursor = 0;
        loop {
            let mut scan = redis::cmd("SCAN");
            scan.arg(cursor).arg("MATCH").arg(keys.pattern());
            scan.arg("COUNT").arg(1000).arg("TYPE").arg("hash");
            let (next, page): (u64, Vec<Vec<u8>>) = parse(connection.query(&scan).await?)?;
            let names: Vec<_> = page.iter().filter_map(|key| keys.name(key)).collect();
            let results = self.server.run(Verb::Inspect, &names).await;
            for (name, result) in names.into_iter().zip(results) {
                let (occupant, inspection) = script::read_inspection(result?)?;
                if occupant.is_surely_a_lock() {
                    locks.insert(name, inspection);
                }
            }
            if next == 0 {
                return Ok(locks.into_iter().collect());
            }
            cursor = next;
        }
    }

    async fn force(&self, name: &Name) -> Result<bool> {
        match Occupant::read(self.run_on(Verb::Force, name).await?)? {
            Occupant::Silent => Err(Error::new(
                ErrorKind::Unsupported,
                format!(
                    "the key {} may be another library's lock or may be data, so it was left \
                     alone; if it is a lock, remove it with DEL",
                    self.server.caller().keys.lock(name)
                ),
            )),
            occupant => Ok(occupant.is_surely_a_lock()),
        }
    }

    async fn warnings(&self) -> Result<Vec<String>> {
        warnings::of(&*self.server.connection().await?).await
    }

    fn stalled(&self) {
        self.server.retire();
    }

    /// A broken connection may be a restart, which may have lost claims.
    async fn disturbed(&self) {
        self.server.broken().await;
    }

    async fn close(&self) {
        self.server.retire();
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_tuple("RedisStore").field(&self.description)).finish()
    }
}
