//! This crate's parsers, for the fuzzer and the property tests in `dev/fuzz`. It is no public API.

use fencelock_core::Result;
use fencelock_core::store::{Settings, StoreUrl};

use crate::format::{name_of, parse_id};
use crate::news::NewsBoard;

pub fn read_url(url: StoreUrl) -> Result<()> {
    crate::config::Config::new(url, Settings::default()).map(drop)
}

/// The bytes are a key, an id or a notification.
pub fn read_stored(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let _ = (name_of(&text), parse_id(&text));
    let news = NewsBoard::new();
    let _claim = text
        .split(' ')
        .nth(1)
        .and_then(parse_id)
        .map(|id| news.about(id));
    let _ = news.post(&text);
}
