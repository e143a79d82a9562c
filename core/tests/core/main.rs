//! What the conformance suite cannot pin exactly, on paused time, and properties of the parsers.
#![allow(clippy::unwrap_used)]

mod batches;
mod crowds;
mod encoding;
mod hand_over;
mod kinds;
mod limits;
mod logs;
mod lone_calls;
mod memory;
#[cfg(feature = "metrics")]
mod metrics;
mod outages;
mod retries;
mod runtimes;
mod short_life;
mod spy;
mod tickets;
mod timeouts;
mod unpolled;
mod url_spellings;
mod urls;
