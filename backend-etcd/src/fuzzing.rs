//! This crate's parsers, for the fuzzer and the property tests in `dev/fuzz`. It is no public API.

use fencelock_core::store::{Namespace, StoreUrl};
use fencelock_core::{Kind, Result};

use crate::format::{self, Keys, LockKey};

pub fn read_url(url: StoreUrl) -> Result<()> {
    crate::config::Config::new(&url).map(drop)
}

/// The bytes are a key, or a value.
pub fn read_stored(bytes: &[u8]) {
    let keys = Keys::new(&Namespace::default());
    if let Some(LockKey::Fencelock(key)) = keys.parse(bytes, 1) {
        assert_eq!(keys.key(&key).as_bytes(), bytes);
    }
    let _ = (format::notes(bytes), format::parse_share(bytes));
    for kind in [Kind::Mutex, Kind::Semaphore, Kind::Election] {
        let _ = format::parse_details(kind, bytes);
    }
    let _ = format::as_granted(&format::with_holder(bytes, r#"{"host":"a"}"#));
    let _ = format::as_granted(&String::from_utf8_lossy(bytes));
}
