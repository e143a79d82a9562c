//! How a queued claim learns that its turn has come.

use std::sync::Arc;
use std::time::Duration;

use fencelock_core::Result;
use fencelock_core::store::{Claim, Waited};

use crate::connection::Connection;
use crate::keys::redisson_channels;
use crate::script::{Occupant, Standing, Verb};
use crate::server::Client;
use crate::topology::Topology;

/// The bounds of the back-off behind a holder that announces nothing. Only the first waiter polls.
const FIRST_POLL: Duration = Duration::from_millis(2);
const SLOWEST_POLL: Duration = Duration::from_millis(50);

/// Backs up Redisson's announcement, which its spin lock does not make, and renews our seat in its
/// fair queue.
const REDISSON_BACKUP: Duration = Duration::from_secs(1);

/// Starts again whenever the connection or the primary is replaced.
pub(crate) async fn wait(topology: &Topology, client: &Client, claim: &Claim) -> Result<Waited> {
    loop {
        let server = topology.home(&claim.name).await?;
        let work = |connection| wait_on(connection, topology, client, claim);
        if let Some(result) = server.attend(work).await {
            return result;
        }
    }
}

async fn wait_on(
    connection: Arc<Connection>,
    topology: &Topology,
    client: &Client,
    claim: &Claim,
) -> Result<Waited> {
    // Listening begins before the first check, so a grant shows in one or the other.
    let mut listener = connection.inbox().listen(claim.id);
    // On a Cluster, Redisson announces on shard channels. The client crate loses count of its
    // replies after SUNSUBSCRIBE, so there we poll.
    let mut hears_redisson = client.in_cluster.then_some(false);
    let mut poll = FIRST_POLL;
    loop {
        let result = topology.run_one(Verb::Check, claim).await?;
        let (ahead, expiry) = match Standing::read(result)? {
            Standing::Granted(number) => return Ok(Waited::Granted(number)),
            Standing::Gone => return Ok(Waited::Gone),
            Standing::Behind(ahead, expiry) => (ahead, expiry),
        };
        let pause = match (ahead, hears_redisson) {
            (Occupant::Redisson, None) => {
                let channels = redisson_channels(&client.caller.keys.lock(&claim.name));
                hears_redisson = Some(listener.subscribe(channels).await);
                // It may have released before the subscription began.
                continue;
            }
            (Occupant::Redisson, Some(true)) => expiry.min(REDISSON_BACKUP),
            (Occupant::Redisson | Occupant::Silent, _) => {
                let pause = expiry.min(poll);
                poll = SLOWEST_POLL.min(poll * 2);
                pause
            }
            _ => expiry,
        };
        if let Ok(Some(number)) = tokio::time::timeout(pause, listener.news()).await {
            return Ok(Waited::Granted(number));
        }
    }
}
