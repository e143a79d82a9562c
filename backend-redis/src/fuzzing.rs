//! This crate's parsers, for the fuzzer and the property tests in `dev/fuzz`. It is no public API.

use fencelock_core::store::{Claim, ClaimId, Name, Namespace, Request, StoreUrl};
use fencelock_core::{Kind, Result};

use crate::format::Keys;
use crate::results::{KeyContent, WaitStatus, read_answer};
use crate::snapshot;

pub fn read_url(url: StoreUrl) -> Result<()> {
    crate::config::Config::read(url).map(drop)
}

/// The bytes are a reply in RESP, or a key.
pub fn read_stored(bytes: &[u8]) {
    let keys = Keys::new(&Namespace::default(), 0);
    let _ = (keys.name(bytes), keys.marked_name(bytes));
    let (Ok(reply), Ok(name)) = (redis::parse_redis_value(bytes), Name::new("a")) else {
        return;
    };
    for kind in [Kind::Mutex, Kind::Semaphore] {
        let _ = snapshot::read(&name.clone().with_kind(kind), reply.clone());
    }
    let _ = read_answer(
        &Request::Queue(Claim::new(name, ClaimId::random())),
        reply.clone(),
    );
    let _ = KeyContent::read(reply.clone());
    let _ = WaitStatus::read(reply);
}
