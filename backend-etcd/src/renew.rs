//! Keeps the lease alive, and compares its keys with the client's claims.

use std::collections::HashSet;

use fencelock_core::store::{Claim, ClaimId, Renewed};

use crate::EtcdStore;
use crate::batch::Step;
use crate::connection::Connection;
use crate::error::Reply;
use crate::keys::Maker;
use crate::lease::Lease;

impl EtcdStore {
    pub(crate) async fn renew_lease(
        &self,
        connection: &Connection,
        lease: &Lease,
        claims: &[Claim],
    ) -> Reply<Vec<Reply<Renewed>>> {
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
        let unlisted = claims.iter().filter(|claim| !listed.contains(&claim.id));
        let steps: Vec<_> = unlisted
            .map(|claim| Step::Find(self.keys.claim(claim)))
            .collect();
        let mut reads = connection.run(&steps).await.into_iter();
        let alive = Renewed::Alive(lease.life());
        let verdict = |claim: &Claim| {
            if listed.contains(&claim.id) {
                return Ok(alive);
            }
            let key = reads.next().transpose()?.and_then(|read| read.found);
            let lives = key.is_some_and(|key| key.lease() == lease.id);
            Ok(if lives { alive } else { Renewed::Gone })
        };
        Ok(claims.iter().map(verdict).collect())
    }

    /// Tells the ledger which claims have a key on the lease, and returns their ids.
    fn audit(&self, lease: &Lease, keys: &[Vec<u8>]) -> HashSet<ClaimId> {
        let claims: Vec<_> = (keys.iter())
            .filter_map(|key| match self.keys.parse(key, lease.id)? {
                (name, Maker::Fencelock(id)) => Some(Claim::new(name, id)),
                (_, Maker::Etcd) => None,
            })
            .collect();
        let ids = claims.iter().map(|claim| claim.id).collect();
        self.ledger.seen(claims);
        ids
    }

    /// Deletes the keys of claims that have ended: their release failed, or their acquire
    /// arrived after it.
    async fn sweep(&self, connection: &Connection) -> Reply<()> {
        let deleted = self.delete(connection, &self.ledger.strays()).await;
        deleted.into_iter().try_for_each(|reply| reply.map(drop))
    }
}
