//! Follows a claim to the head of its queue.

use etcd_client::{GetOptions, Txn, TxnOp, TxnOpResponse};
use fencelock_core::store::{Claim, Waited};

use crate::batch::last_in_queue;
use crate::connection::Connection;
use crate::error::{Failure, Reply};
use crate::keys::Slot;
use crate::ledger::Place;
use crate::{EtcdStore, number};

/// What one read showed of a claim and its queue.
#[derive(PartialEq, Eq)]
enum Standing {
    Head,
    Behind(Vec<u8>),
    Gone,
}

#[derive(Clone, Copy)]
enum Read {
    /// The present state of the cluster.
    Linearizable,
    /// A state that the cluster has been in, from the member's own copy.
    Local,
}

impl EtcdStore {
    pub(crate) async fn follow(&self, connection: &Connection, claim: &Claim) -> Reply<Waited> {
        let Some((slot, Place { revision, ahead })) = self.ledger.place(claim) else {
            return Ok(Waited::Gone);
        };
        let look = |read| self.standing(connection, &slot, revision, read);
        let mut standing = match ahead {
            Some(ahead) => Standing::Behind(ahead),
            None => look(Read::Linearizable).await?,
        };
        let mut refused = false;
        loop {
            let ahead = match &standing {
                Standing::Head => return Ok(Waited::Granted(number(revision)?)),
                Standing::Gone => return Ok(Waited::Gone),
                Standing::Behind(ahead) => ahead.clone(),
            };
            let place = Place {
                revision,
                ahead: Some(ahead.clone()),
            };
            self.ledger.set_place(claim, place);
            let watches = tokio::try_join!(
                connection.watch(ahead),
                connection.watch(self.keys.key(&slot).into()),
            );
            let (mut theirs, mut ours) = match watches {
                // etcd 3.4 refuses an expired token in the same words as a missing privilege.
                // A read of the same keys gets a new token, or is denied too.
                Err(Failure::WatchRefused(_)) if !refused => {
                    refused = true;
                    standing = look(Read::Linearizable).await?;
                    continue;
                }
                watches => watches?,
            };
            refused = false;
            // The watches say nothing of what happened before they began.
            let watched = look(Read::Linearizable).await?;
            if watched != standing {
                standing = watched;
                continue;
            }
            tokio::select! {
                fired = theirs.fired() => fired?,
                fired = ours.fired() => fired?,
            }
            // No key can get ahead of ours, so a claim that was once at the head stays there for
            // as long as it lives. The member that sent the event can therefore grant without a
            // quorum, which would queue behind the disk write of the last holder's next request.
            standing = match look(Read::Local).await? {
                Standing::Head => Standing::Head,
                _ => look(Read::Linearizable).await?,
            };
        }
    }

    /// Reads the claim's key and the one ahead of it at one revision. An empty queue alone would
    /// prove nothing: our own key may have expired too, and another client may hold the lock.
    async fn standing(
        &self,
        connection: &Connection,
        slot: &Slot,
        revision: i64,
        read: Read,
    ) -> Reply<Standing> {
        let get = |key: String, options: GetOptions| match read {
            Read::Linearizable => TxnOp::get(key, Some(options)),
            Read::Local => TxnOp::get(key, Some(options.with_serializable())),
        };
        // A first key has revision 2, so this bound is never the 0 that means "none".
        let earlier = last_in_queue().with_max_create_revision(revision.saturating_sub(1));
        let txn = Txn::new().and_then([
            get(self.keys.key(slot), GetOptions::new().with_keys_only()),
            get(self.keys.queue(&slot.name), earlier),
        ]);
        let responses = connection.txn(txn).await?.op_responses();
        let [TxnOpResponse::Get(ours), TxnOpResponse::Get(ahead)] = responses.as_slice() else {
            return Err(Failure::malformed());
        };
        let lives = (ours.kvs().first()).is_some_and(|key| key.create_revision() == revision);
        Ok(match ahead.kvs().first() {
            _ if !lives => Standing::Gone,
            Some(ahead) => Standing::Behind(ahead.key().to_vec()),
            None => Standing::Head,
        })
    }
}
