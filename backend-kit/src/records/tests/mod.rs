//! The engine on a server in memory, on paused time. These pin what the conformance suite cannot:
//! which requests a call makes, and when.

mod claims;
mod decisions;
mod extras;
mod races;
mod renewals;
mod server;
mod waits;

use std::time::Duration;

use fencelock_core::store::{Claim, ClaimId, Name, Share};
use fencelock_core::{ErrorKind, Kind, Result};

const TTL: Duration = Duration::from_secs(30);

const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

fn name(name: &str) -> Name {
    Name::new(name).unwrap()
}

fn claim(mutex: &str) -> Claim {
    Claim::new(name(mutex), ClaimId::random())
}

/// On the read-write lock `a`.
fn sharing(share: Share) -> Claim {
    let mut claim = Claim::new(name("a").with_kind(Kind::ReadWrite), ClaimId::random());
    claim.share = share;
    claim
}

fn kind<T>(result: &Result<T>) -> Option<ErrorKind> {
    result.as_ref().err().map(|error| error.kind())
}
