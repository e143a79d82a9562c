//! The one lease that all of a client's keys live by.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use etcd_client::LeaseTimeToLiveOptions;
use fencelock_core::store::{Life, Moment};

use crate::connection::Connection;
use crate::error::{Failure, Reply};
use crate::keys::Keys;
use crate::locked;

pub(crate) struct Lease {
    pub(crate) id: i64,
    /// What the server granted.
    pub(crate) ttl: Duration,
    /// When the last confirmed keep-alive, or else the grant, was sent.
    confirmed: Mutex<Moment>,
}

impl Lease {
    /// Gets a lease of at least `ttl`. etcd counts in seconds, and has a minimum of its own.
    pub(crate) async fn grant(connection: &Connection, ttl: Duration) -> Reply<Self> {
        let seconds = i64::try_from(ttl.as_nanos().div_ceil(1_000_000_000)).unwrap_or(i64::MAX);
        let sent = Moment::now();
        let granted = connection
            .call(|client| async { client.lease_client().grant(seconds, None).await })
            .await?;
        if granted.id() == 0 || granted.ttl() < seconds {
            return Err(Failure::malformed());
        }
        Ok(Self {
            id: granted.id(),
            ttl: Duration::from_secs(granted.ttl().unsigned_abs()),
            confirmed: Mutex::new(sent),
        })
    }

    pub(crate) fn life(&self) -> Life {
        Life::Since(*locked(&self.confirmed))
    }

    /// Restarts the lease's time on the true leader.
    ///
    /// A keep-alive does not pass through Raft, so a leader that has been deposed and does not
    /// know it answers one all the same. A linearizable read needs a quorum. If that follows and
    /// finds the same term, no other leader was elected before the keep-alive was answered, and
    /// any later one restarts all leases.
    pub(crate) async fn keep_alive(&self, connection: &Connection, keys: &Keys) -> Reply<()> {
        let sent = Moment::now();
        let term = connection.keep_alive(self.id).await?;
        if connection.confirmed_term(keys).await? != term {
            let cause = "the cluster changed its leader during a keep-alive";
            return Err(Failure::Outage(cause.into()));
        }
        let mut confirmed = locked(&self.confirmed);
        *confirmed = sent.max(*confirmed);
        Ok(())
    }

    /// The keys that live by the lease. The leader may lag, and leave out the newest.
    pub(crate) async fn keys(&self, connection: &Connection, keys: &Keys) -> Reply<Vec<Vec<u8>>> {
        let options = Some(LeaseTimeToLiveOptions::new().with_keys());
        let listing = connection
            .call(|client| async { client.lease_client().time_to_live(self.id, options).await })
            .await;
        match listing {
            Ok(listing) => Ok(listing.keys().to_vec()),
            // etcd-client takes no more than 4 MiB in this reply, and etcd cannot page it.
            Err(Failure::ReplyTooBig) => {
                let mut ours = Vec::new();
                let scan = connection.scan(keys, |key, lease| {
                    if lease == self.id {
                        ours.push(key.to_vec());
                    }
                });
                scan.await?;
                Ok(ours)
            }
            Err(failure) => Err(failure),
        }
    }

    /// Ends the lease, and with it all its keys.
    pub(crate) async fn revoke(&self, connection: &Connection) -> Reply<()> {
        connection
            .call(|client| async { client.lease_client().revoke(self.id).await })
            .await
            .map(drop)
    }
}

/// The lease for new claims. There is none between its expiry and the next need for one.
pub(crate) struct CurrentLease {
    ttl: Duration,
    lease: Mutex<Option<Arc<Lease>>>,
}

impl CurrentLease {
    pub(crate) fn new(lease: Lease) -> Self {
        Self {
            ttl: lease.ttl,
            lease: Mutex::new(Some(Arc::new(lease))),
        }
    }

    pub(crate) fn get(&self) -> Option<Arc<Lease>> {
        locked(&self.lease).clone()
    }

    /// Callers do not wait for each other, since one may be stuck on a dead member. Of several
    /// new leases the first is kept, and the others expire unused.
    pub(crate) async fn get_or_grant(&self, connection: &Connection) -> Reply<Arc<Lease>> {
        if let Some(lease) = self.get() {
            return Ok(lease);
        }
        let new = Arc::new(Lease::grant(connection, self.ttl).await?);
        Ok(Arc::clone(locked(&self.lease).get_or_insert(new)))
    }

    /// Stops using a lease, unless another has already taken its place.
    pub(crate) fn discard(&self, lease: &Lease) {
        locked(&self.lease).take_if(|current| current.id == lease.id);
    }
}
