//! This crate's parsers, for the fuzzer and the property tests in `dev/fuzz`. It is no public API.

use fencelock_core::Result;
use fencelock_core::store::StoreUrl;

pub fn read_url(url: StoreUrl) -> Result<()> {
    crate::config::Config::new(url).map(drop)
}
