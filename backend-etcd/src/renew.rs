//! Keeps the lease alive, and compares its keys with the client's claims.

use std::collections::HashSet;

use fencelock_core::store::{Claim, Renewed};

use crate::EtcdStore;
use crate::batch::Step;
use crate::connection::Connection;
use crate::error::Reply;
use crate::keys::{LockKey, Slot};
use crate::lease::Lease;

impl EtcdStore {
    pub(crate) async fn renew_lease(
        &self,
        connection: &Connection,
        lease: &Lease,
        claims: &[Claim],
    ) -> Reply<Vec<Reply<Renewed>>> {
        let slots: Vec<_> = claims.iter().map(|claim| self.ledger.slot(claim)).collect();
        // The keep-alive would extend the key of a failed release too.
        self.sweep(connection).await?;
        let ((), keys) = tokio::try_join!(
            lease.keep_alive(connection, &self.keys),
            lease.keys(connection, &self.keys),
        )?;
        let listed = self.audit(lease, &keys);
        // The next renewal stops here if these cannot be deleted; this one has already happened.
        if let Err(failure) = self.sweep(connection).await {
            tracing::debug!(?failure, "could not delete the keys of ended claims");
        }

        // The listing can lag, so only a linearizable read may declare a claim gone.
        let unlisted = slots.iter().flatten().filter(|slot| !listed.contains(slot));
        let steps = Vec::from_iter(unlisted.map(|slot| Step::Find(self.keys.key(slot))));
        let mut reads = connection.run(&steps).await.into_iter();
        let alive = Renewed::Alive(lease.life());
        let verdict = |slot: &Option<Slot>| match slot {
            None => Ok(Renewed::Gone),
            Some(slot) if listed.contains(slot) => Ok(alive),
            Some(_) => match reads.next().transpose()?.and_then(|read| read.found) {
                Some(key) if key.lease() == lease.id => Ok(alive),
                _ => Ok(Renewed::Gone),
            },
        };
        Ok(slots.iter().map(verdict).collect())
    }

    /// Reads the lease's keys, and shows them to the ledger.
    fn audit(&self, lease: &Lease, keys: &[Vec<u8>]) -> HashSet<Slot> {
        let slots = (keys.iter())
            .filter_map(|key| match self.keys.parse(key, lease.id)? {
                LockKey::Fencelock(slot) => Some(slot),
                LockKey::Etcd(_) => None,
            })
            .collect();
        self.ledger.seen(&slots);
        slots
    }

    /// Deletes the keys of claims that have ended: their release failed, or their acquire
    /// arrived after it.
    async fn sweep(&self, connection: &Connection) -> Reply<()> {
        let deleted = self.delete(connection, &self.ledger.strays()).await;
        deleted.into_iter().try_for_each(|reply| reply.map(drop))
    }
}
