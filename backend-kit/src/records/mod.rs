//! A whole store on any server that can replace a record if it has not changed.
//!
//! Implement [`Records`], and [`RecordStore`] does the rest. Each name has one record, its
//! [`Queue`], and every change is a read, a decision, and a write on condition that nobody else has
//! written meanwhile. Whoever writes also removes expired claims and grants the next ones.
//!
//! - Leases end by the server's clock, so a process that has just started can tell a dead holder.
//! - A remembered record may be the base of a write, which proves it if it succeeds. Anything else
//!   rests on a new read.
//! - A holder that shares its record with others renews in a second one, of *extensions*, which
//!   waiters only read. So no number of them can keep it from renewing.
//! - Records are never deleted, since a late write could then take the numbers back.
//!
//! The decisions are in `queue`, `plan` and `leases`, which do no I/O. `model` checks them.

mod acquire;
mod client;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod inspect;
mod key;
mod leases;
#[cfg(test)]
mod model;
mod pace;
mod plan;
mod queue;
mod races;
mod renew;
mod store;
#[cfg(test)]
mod tests;
mod wait;

use std::time::{Duration, SystemTime};

use fencelock_core::store::{Settings, StoreUrl, async_trait};
use fencelock_core::{Error, ErrorKind, Fault, Reach, Result};
use futures_util::stream::BoxStream;

pub use self::key::Key;
pub use self::queue::{Entry, Queue};
pub use self::store::RecordStore;

/// The records of one namespace on one server.
///
/// A call does not retry, and returns `Unavailable` for anything that may pass. It may be dropped at
/// any time.
#[async_trait]
pub trait Records: Send + Sync + 'static {
    /// What the server needs in order to tell whether a record has changed, such as an ETag.
    type Version: Clone + Send + Sync + 'static;

    /// Names the store in errors and logs. It holds no secret.
    fn describe(&self) -> String;

    /// What the server is like.
    fn profile(&self) -> Profile;

    /// Reads a record, and sees every write that was answered before the call.
    async fn get(&self, key: &Key) -> Result<Reply<Option<Record<Self::Version>>>>;

    /// Writes a record durably if its version is `expected`, where `None` stands for no record.
    /// Gives the new version, or `None` if it was another. It is no harm if a write that landed is
    /// reported so.
    async fn put(
        &self,
        key: &Key,
        text: &str,
        expected: Option<&Self::Version>,
    ) -> Result<Reply<Option<Self::Version>>>;

    /// The text of each record whose key is a [`Key::Queue`]. It may leave out those that are no
    /// longer than [`Queue::MAX_IDLE_LEN`].
    async fn list(&self) -> Result<Vec<String>>;

    /// The record as it is now or lately was, unless there is none, and then as it changes. Only for
    /// a server whose profile says that it [`watches`](Profile::watches).
    async fn watch(&self, _key: &Key) -> Result<Changes<Self::Version>> {
        Err(Error::new(
            ErrorKind::Unsupported,
            "this server cannot watch a record",
        ))
    }

    /// Whether another library takes this lock too. That knows nothing of extensions.
    fn is_shared_with_others(&self, _key: &Key) -> bool {
        false
    }

    /// As [`Store::warnings`](fencelock_core::Store::warnings).
    fn warnings(&self) -> Vec<String> {
        Vec::new()
    }

    /// As [`Store::stalled`](fencelock_core::Store::stalled).
    fn stalled(&self) {}
}

/// Records that a URL leads to, for [`RecordStore::connect`].
pub trait Open: Records + Sized {
    /// Reads the URL, and checks that the server is fit to keep locks.
    fn open(url: StoreUrl, settings: &Settings) -> impl Future<Output = Result<Self>> + Send;
}

/// What [`Records::watch`] gives. `None` means that the record was deleted.
pub type Changes<V> = BoxStream<'static, Result<Option<Record<V>>>>;

/// A record as it was read.
#[derive(Clone, Debug)]
pub struct Record<V> {
    /// What was written.
    pub text: String,
    /// For the next [`Records::put`].
    pub version: V,
}

/// A server's answer.
#[derive(Clone, Debug)]
pub struct Reply<T> {
    /// What was asked for.
    pub value: T,
    /// The server's clock during the call, which may be [`Profile::clock_error`] later, but no
    /// earlier. It is never a client's clock.
    pub server_time: SystemTime,
}

/// What a server of [`Records`] is like.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Profile {
    /// See [`Reply::server_time`].
    pub clock_error: Duration,
    /// The least time between two writes of one record.
    pub write_interval: Duration,
    /// [`Records::watch`] works. Otherwise waiters poll.
    pub watches: bool,
    /// Whose locks exclude each other.
    pub reach: Reach,
    /// The faults under which the server can forget a write.
    pub loses_writes_under: Vec<Fault>,
}

impl Profile {
    /// A durable server on the network, with no watches and no limit on writes.
    pub fn new(clock_error: Duration) -> Self {
        Self {
            clock_error,
            write_interval: Duration::ZERO,
            watches: false,
            reach: Reach::Network,
            loses_writes_under: Vec::new(),
        }
    }
}
