//! One distributed-lock API, with fencing tokens, on Redis, etcd, ZooKeeper, MySQL, PostgreSQL,
//! Kubernetes, object storage and a folder.
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> fencelock::Result<()> {
//! let locks = fencelock::connect("memory://").await?; // or redis://, etcd://, zk://, mysql://
//! let guard = locks.lock("order:42").await?;
//! println!("holding with token {}", guard.token());
//! guard.unlock().await
//! # }
//! ```
//!
//! No lease can stop a paused process from writing later. Only the [`Token`] can, if the resource
//! checks it.
//!
//! Start with [`connect`] or [`Config`], and go on with [`Locks`].
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | always | `memory://` |
//! | `file` (default) | `file://` |
//! | `redis` | `redis://`, `rediss://`, `redis+sentinel://`, `redis+cluster://` |
//! | `etcd` (building it needs `protoc`) | `etcd://` |
//! | `zookeeper` | `zk://`, `zookeeper://` |
//! | `mysql` | `mysql://`, `mariadb://` |
//! | `postgres` | `postgres://`, `postgresql://` |
//! | `kubernetes` | `k8s://` |
//! | `s3` | `s3://` |
//! | `gcs` | `gs://` |
//! | `azure` | `az://` |
//! | `full` | all of these stores |
//! | `blocking` | the module `blocking`, for programs with no runtime |
//! | `metrics` | metrics through the crate `metrics` |

#[cfg(feature = "blocking")]
pub mod blocking;
mod config;
mod mirror;
mod risks;
mod schemes;
mod switch;
mod watchdog_thread;

pub use config::{BoxError, Config, TokenOffsets, parse_duration};
pub use fencelock_core::{
    Changes, Election, Error, ErrorKind, Fault, Guarantees, Guard, Holder, HolderConnection, Kind,
    Leader, Lock, Locks, LossCause, MemoryStore, MultiGuard, Once, Owner, Reach, Result, Run,
    Semaphore, Status, Store, Ticket, Token, TryLock, TryOnce, Usage, Waiter, WriteGuard, slot,
    store,
};
pub use switch::{Switched, switch};

/// Connects to the store at `url`. The keys of a [`Config`] work as URL parameters, as in
/// `redis://127.0.0.1?namespace=shop&ttl=10s`.
///
/// # Errors
/// As for [`Config::from_url`] and [`Config::connect`].
pub async fn connect(url: impl AsRef<str>) -> Result<Locks> {
    Config::from_url(url)?.connect().await
}

fn invalid(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidConfig, cause)
}

/// Compiles the code in the manual.
#[cfg(doctest)]
#[doc = concat!(
    include_str!("../README.md"),
    include_str!("../docs/guide.md"),
    include_str!("../docs/jobs.md"),
    include_str!("../docs/configuration.md"),
)]
struct Manual;

/// For the fuzzer and the property tests in `dev/fuzz`. It is no public API.
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub fn read_switch_record(line: &str) -> Result<()> {
    switch::record::Record::parse(line).map(drop)
}
