//! This crate's parsers, for the fuzzer and the property tests in `dev/fuzz`. It is no public API.

use fencelock_core::Result;
use fencelock_core::store::{Namespace, Settings, StoreUrl};

pub fn read_url(url: StoreUrl) -> Result<()> {
    crate::config::Config::new(url, Settings::default()).map(drop)
}

/// The bytes are the name of a lock on the server.
pub fn read_stored(bytes: &[u8]) {
    let _ = crate::format::Key::name_in(&Namespace::default(), &String::from_utf8_lossy(bytes));
}
