//! What a history is held to.

use std::time::Duration;

use fencelock_core::Fault;

/// What a history is held to. The default asks for no amount of anything.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Expectations {
    /// From the store's [`Guarantees`](fencelock_core::Guarantees).
    pub token_only_under: Vec<Fault>,
    /// Likewise.
    pub marks_lost_under: Vec<Fault>,
    /// The `ttl` in force.
    pub ttl: Duration,
    /// How soon after a healing every worker and every name must be at work again.
    pub patience: Duration,
    /// How many workers there are. They are numbered from 0.
    pub workers: usize,
    /// The names that they lock all the time. Any others are held to every rule but that work
    /// resumes on each.
    pub names: Vec<String>,
    /// The fewest valid guards.
    pub acquisitions: usize,
    /// The fewest of each thing that shows the other kinds of lock at work; see
    /// [`Rule::EnoughTraffic`](super::Rule::EnoughTraffic). Zero is for a history of mutexes, in
    /// which nobody observes.
    pub of_each_kind: usize,
    /// The fewest faults.
    pub faults: usize,
}
