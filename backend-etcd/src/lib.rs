//! The etcd store for fencelock.
//!
//! A claim is a key under `namespace/name/` that lives by the client's one lease. The key with
//! the lowest create revision holds the lock, that revision is its rising number, and each waiter
//! watches the key just ahead of its own. `etcdctl lock` and Go's `concurrency.Mutex` follow the
//! same recipe, so they and fencelock exclude each other.

mod acquire;
mod batch;
mod config;
mod connection;
mod error;
mod keys;
mod lease;
mod ledger;
mod renew;
mod wait;
mod watches;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use etcd_client::{Compare, CompareOp, KeyValue, Txn, TxnOp};
use fencelock_core::store::{
    Answer, Claim, Inspection, Moment, Name, Released, Renewed, Request, Settings, StoreUrl,
    Waited, async_trait,
};
use fencelock_core::{Guarantees, Holder, Result, Store};
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::batch::{Outcome, Step};
use crate::config::Config;
use crate::connection::{Connection, Members};
use crate::error::{Failure, Reply};
use crate::keys::{Keys, Maker};
use crate::lease::{CurrentLease, Lease};
use crate::ledger::Ledger;

/// One client of an etcd cluster, version 3.4 or later.
pub struct EtcdStore {
    description: String,
    settings: Settings,
    keys: Keys,
    /// The value of every key.
    holder: String,
    members: Members,
    lease: CurrentLease,
    lease_lost: Notify,
    ledger: Ledger,
}

impl EtcdStore {
    /// Connects to the first member that answers in `etcd://host[:port][,host...]`.
    ///
    /// etcd rounds `ttl` up to whole seconds, and to its own minimum. [`Store::settings`] has the
    /// value in force.
    ///
    /// # Errors
    /// `InvalidConfig` for a URL or a setting that cannot be used, `Denied` if the server refuses
    /// the user, and `Unavailable` if no member grants a lease within `request_timeout`.
    pub async fn connect(url: StoreUrl, settings: Settings) -> Result<Self> {
        let store = Self::open(&url, settings).await;
        store.map_err(|error| error.on_store(&url))
    }

    async fn open(url: &StoreUrl, mut settings: Settings) -> Result<Self> {
        let config = Config::new(url, settings.request_timeout)?;
        settings.check(&guarantees())?;
        let members = Members::new(config, &settings);
        let lease = first_lease(&members, &settings).await?;
        settings.ttl = lease.ttl;
        Ok(Self {
            description: url.to_string(),
            keys: Keys::new(&settings.namespace),
            holder: settings.holder().encode(),
            settings,
            members,
            lease: CurrentLease::new(lease),
            lease_lost: Notify::new(),
            ledger: Ledger::default(),
        })
    }

    /// Deletes the keys of claims, and forgets each claim for which that worked.
    async fn delete(&self, connection: &Connection, claims: &[Claim]) -> Vec<Reply<Outcome>> {
        let steps: Vec<_> = (claims.iter())
            .map(|claim| Step::Delete(self.keys.claim(claim)))
            .collect();
        let outcomes = connection.run(&steps).await;
        let done = (claims.iter().zip(&outcomes)).filter(|(_, outcome)| outcome.is_ok());
        self.ledger.forget(done.map(|(claim, _)| claim));
        outcomes
    }

    fn maker(&self, key: &KeyValue) -> Option<Maker> {
        let (_, maker) = self.keys.parse(key.key(), key.lease())?;
        Some(maker)
    }

    /// Any key at the head keeps others out, whoever wrote it.
    fn inspection(&self, queue: &Outcome) -> Inspection {
        let mut inspection = Inspection::default();
        inspection.held = queue.found.is_some();
        inspection.waiters = usize::try_from(queue.count.max(1) - 1).ok();
        if let Some(head) = &queue.found
            && let Some(Maker::Fencelock(_)) = self.maker(head)
        {
            inspection.number = number(head.create_revision()).ok();
            inspection.holder = Holder::decode(head.value());
        }
        inspection
    }
}

#[async_trait]
impl Store for EtcdStore {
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
        self.ledger.enter(requests.iter().flat_map(Request::claims));
        let mut answers = self.place(&Vec::from_iter(requests)).await;
        // Nothing is left of a request whose lease had expired, so it can go again on a new one.
        let (again, slots): (Vec<_>, Vec<_>) = (requests.iter().zip(&mut answers))
            .filter(|(_, answer)| matches!(answer, Err(Failure::LeaseGone)))
            .unzip();
        if !again.is_empty() {
            for (slot, answer) in slots.into_iter().zip(self.place(&again).await) {
                *slot = answer;
            }
        }
        answers.into_iter().map(|answer| Ok(answer?)).collect()
    }

    async fn wait(&self, claim: &Claim) -> Result<Waited> {
        loop {
            let connection = self.members.connection();
            tokio::select! {
                biased;
                waited = self.follow(&connection, claim) => return Ok(waited?),
                () = connection.abandoned() => {}
            }
        }
    }

    async fn release(&self, claims: &[Claim]) -> Vec<Result<Released>> {
        let _releasing = self.ledger.releasing(claims);
        let outcomes = self.delete(&self.members.connection(), claims).await;
        let released = |outcome: Reply<Outcome>| match outcome?.count {
            0 => Ok(Released::Absent),
            _ => Ok(Released::Removed),
        };
        outcomes.into_iter().map(released).collect()
    }

    async fn renew(&self, claims: &[Claim]) -> Vec<Result<Renewed>> {
        let connection = self.members.connection();
        if let Some(lease) = self.lease.get() {
            match self.renew_lease(&connection, &lease, claims).await {
                Ok(verdicts) => return verdicts.into_iter().map(|verdict| Ok(verdict?)).collect(),
                Err(Failure::LeaseGone) => self.lease.discard(&lease),
                Err(failure) => return vec![Err(failure.into()); claims.len()],
            }
        }
        // A new lease now saves the next acquire a round trip, but must not delay news of a loss.
        if claims.is_empty()
            && let Err(failure) = self.lease.get_or_grant(&connection).await
        {
            tracing::debug!(?failure, "could not replace an expired lease");
        }
        vec![Ok(Renewed::Gone); claims.len()]
    }

    async fn inspect(&self, name: &Name) -> Result<Inspection> {
        let step = Step::Head(self.keys.queue(name));
        Ok(self.inspection(&self.members.connection().run_one(&step).await?))
    }

    async fn list(&self) -> Result<Vec<(Name, Inspection)>> {
        let connection = self.members.connection();
        let mut names = BTreeSet::new();
        let scan = connection.scan(&self.keys, |key, lease| {
            names.extend(self.keys.parse(key, lease).map(|(name, _)| name));
        });
        scan.await?;
        let steps: Vec<_> = (names.iter())
            .map(|name| Step::Head(self.keys.queue(name)))
            .collect();
        let mut held = Vec::new();
        for (name, queue) in names.into_iter().zip(connection.run(&steps).await) {
            let queue = queue?;
            if (queue.found.as_ref()).is_some_and(|head| self.maker(head).is_some()) {
                held.push((name, self.inspection(&queue)));
            }
        }
        Ok(held)
    }

    async fn force(&self, name: &Name) -> Result<bool> {
        let connection = self.members.connection();
        let step = Step::Head(self.keys.queue(name));
        let Some(head) = connection.run_one(&step).await?.found else {
            return Ok(false);
        };
        if self.maker(&head).is_none() {
            let key = String::from_utf8_lossy(head.key());
            tracing::warn!(?name, ?key, "a key that is not a lock blocks this name");
            return Ok(false);
        }
        // Go's mutex uses the same key again when it rejoins the queue.
        let same = Compare::create_revision(head.key(), CompareOp::Equal, head.create_revision());
        let delete = TxnOp::delete(head.key(), None);
        let txn = Txn::new().when([same]).and_then([delete]);
        Ok(connection.txn(txn).await?.succeeded())
    }

    async fn warnings(&self) -> Result<Vec<String>> {
        let connection = self.members.connection();
        let status = connection
            .call(|client| async { client.maintenance_client().status().await })
            .await?;
        let warning = |alarm: &String| {
            let alarm = alarm.trim().escape_debug();
            format!("etcd grants no locks while it reports this: {alarm}.")
        };
        Ok(status.errors().iter().map(warning).collect())
    }

    fn stalled(&self) {
        self.members.stalled();
    }

    async fn disturbed(&self) {
        self.lease_lost.notified().await;
    }

    async fn close(&self) {
        if let Some(lease) = self.lease.get() {
            self.lease.discard(&lease);
            let connection = self.members.connection();
            let revoked = timeout(self.settings.request_timeout, lease.revoke(&connection)).await;
            if !matches!(revoked, Ok(Ok(()) | Err(Failure::LeaseGone))) {
                tracing::debug!(?revoked, "the lease was left to expire");
            }
        }
        self.members.disconnect();
    }
}

impl fmt::Debug for EtcdStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("EtcdStore").field(&self.description).finish()
    }
}

fn guarantees() -> Guarantees {
    let mut guarantees = Guarantees::default();
    guarantees.min_ttl = Duration::from_secs(2);
    // The leader looks for expired leases twice a second, and then has to commit their removal.
    guarantees.expiry_slack = Duration::from_secs(1);
    guarantees
}

/// Asks each member in turn. They share `request_timeout`, so a silent one leaves time for the rest.
async fn first_lease(members: &Members, settings: &Settings) -> Reply<Lease> {
    let deadline = Moment::now() + settings.request_timeout;
    let mut causes = Vec::new();
    for untried in (1..=members.count()).rev() {
        let share = deadline.since(Moment::now()) / u32::try_from(untried).unwrap_or(u32::MAX);
        let connection = members.connection();
        match timeout(share, Lease::grant(&connection, settings.ttl)).await {
            Ok(Err(Failure::Outage(cause))) => causes.push(cause),
            Ok(reply) => return reply,
            Err(_) => causes.push(format!("no answer within {share:.1?}")),
        }
        connection.abandon();
    }
    Err(Failure::Outage(causes.join("; ")))
}

/// The rising number for a create revision.
fn number(revision: i64) -> Reply<u64> {
    u64::try_from(revision).map_err(|_| Failure::malformed())
}

/// No code here leaves a value half changed if it panics, so poisoning means nothing.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
