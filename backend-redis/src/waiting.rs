//! How a queued claim learns that its turn has come.

use std::slice;
use std::sync::Arc;
use std::time::Duration;

use fencelock_core::Result;
use fencelock_core::store::{Claim, Waited};

use crate::connection::Connection;
use crate::error::unexpected_reply;
use crate::keys::redisson_channels;
use crate::script::{Caller, Occupant, Standing, Verb};

/// The bounds of the back-off behind a holder that announces nothing. Only the first waiter polls.
const FIRST_POLL: Duration = Duration::from_millis(2);
const SLOWEST_POLL: Duration = Duration::from_millis(50);

/// Backs up Redisson's announcement, which its spin lock does not make, and renews our seat in its
/// fair queue.
const REDISSON_BACKUP: Duration = Duration::from_secs(1);

/// Waits for as long as `connection` lasts.
pub(crate) async fn wait(
    connection: Arc<Connection>,
    caller: &Caller,
    claim: &Claim,
) -> Result<Waited> {
    // Listening begins before the first check, so a grant shows in one or the other.
    let mut listener = connection.inbox().listen(claim.id);
    let check = caller.call(Verb::Check, slice::from_ref(claim));
    let mut hears_redisson = None;
    let mut poll = FIRST_POLL;
    loop {
        let result = connection.run(&check).await.pop();
        let (ahead, expiry) = match Standing::read(result.ok_or_else(unexpected_reply)??)? {
            Standing::Granted(number) => return Ok(Waited::Granted(number)),
            Standing::Gone => return Ok(Waited::Gone),
            Standing::Behind(ahead, expiry) => (ahead, expiry),
        };
        let pause = match (ahead, hears_redisson) {
            (Occupant::Redisson, None) => {
                let channels = redisson_channels(&caller.keys.lock(&claim.name));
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
