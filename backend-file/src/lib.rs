//! The embedded store for fencelock: processes on one host, no server.
//!
//! The queues of leased claims are kept in a few small files under `file:///dir`. A process
//! changes one by renaming a draft over it. Any other process may void a draft that takes too
//! long, so one that is frozen or killed at any point neither blocks the rest nor undoes their
//! work. Waiters are woken through named pipes.
//!
//! It works on Linux and macOS. Elsewhere the crate compiles, and refuses to connect.

// A map of the modules. Each layer uses only those below it.
//
// The store            store
// Its calls            acquire, wait, release, renew, inspect, warnings
// One client           connection, worker, config, local
// Tables on disk       boots, shards, draft, ceiling, wake_pipe
// The file system      folder, dir, host, error
// Rules, with no I/O   format, gone_waiters, table

#[cfg(unix)]
mod acquire;
#[cfg(unix)]
mod boots;
#[cfg(unix)]
mod ceiling;
#[cfg(unix)]
mod config;
#[cfg(unix)]
mod connection;
#[cfg(unix)]
mod dir;
#[cfg(unix)]
mod draft;
#[cfg(unix)]
mod error;
#[cfg(unix)]
mod folder;
#[cfg(unix)]
mod format;
#[cfg(unix)]
mod gone_waiters;
#[cfg(unix)]
mod host;
#[cfg(unix)]
mod inspect;
#[cfg(unix)]
mod local;
#[cfg(unix)]
mod records;
#[cfg(unix)]
mod release;
#[cfg(unix)]
mod renew;
#[cfg(unix)]
mod shards;
#[cfg(unix)]
mod store;
#[cfg(unix)]
mod table;
#[cfg(unix)]
mod tickets;
#[cfg(not(unix))]
mod unsupported;
#[cfg(unix)]
mod wait;
#[cfg(unix)]
mod wake_pipe;
#[cfg(unix)]
mod warnings;
#[cfg(unix)]
mod worker;

#[cfg(not(unix))]
pub use self::unsupported::{FileStore, local_folder};
#[cfg(unix)]
pub use self::{local::local_folder, store::FileStore};

#[cfg(all(unix, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzzing;
