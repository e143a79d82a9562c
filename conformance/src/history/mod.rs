//! Judges what the clients of a store did while faults struck.
//!
//! Record an [`Entry`] for each [`Event`], on one clock that all processes share, and give them to
//! [`check`]. Under each exclusive guard a client reads a set from a resource that checks tokens,
//! and writes it back with the guard's id added. Each [`Rule`] says what must then hold.
//!
//! A history that says nothing does not pass:
//!
//! ```
//! use std::time::Duration;
//!
//! use fencelock_conformance::history::{Expectations, Rule, check};
//!
//! let mut expectations = Expectations::default();
//! expectations.ttl = Duration::from_secs(2);
//! expectations.patience = Duration::from_secs(30);
//! expectations.workers = 4;
//! expectations.names = vec!["a".into()];
//! expectations.acquisitions = 1000;
//! assert!(check(&[], &expectations).breaks(Rule::EnoughTraffic));
//! ```

mod capacity;
mod digest;
mod event;
mod exclusion;
mod expectations;
mod jobs;
mod observers;
mod progress;
#[cfg(test)]
mod tests;
mod traffic;
mod verdict;
mod writes;

pub use self::event::{Entry, Event, FaultKind, GuardId, Nanos, Release, Style};
pub use self::expectations::Expectations;
pub use self::verdict::{Outcome, Rule, Verdict, Violation};

/// Judges a history. Its entries may come in any order.
pub fn check(history: &[Entry], expectations: &Expectations) -> Verdict {
    let mut verdict = Verdict::default();
    let digest = digest::Digest::of(history, &mut verdict);
    exclusion::check(&digest, expectations, &mut verdict);
    capacity::check(&digest, expectations, &mut verdict);
    observers::check(&digest, expectations, &mut verdict);
    jobs::check(&digest, expectations, &mut verdict);
    writes::check(&digest, expectations, &mut verdict);
    progress::check(&digest, expectations, &mut verdict);
    traffic::check(&digest, expectations, &mut verdict);
    verdict.violations.sort_by_key(|violation| violation.at);
    verdict
}
