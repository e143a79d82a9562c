//! The ZooKeeper store for fencelock.
//!
//! A claim is an ephemeral sequential node under `/namespace/name`. The lowest ones hold the lock,
//! as many as fit, and the others watch what is in their way. Claims live by the client's session,
//! and their rising number is the zxid that created them. A mutex's nodes are named as Curator's
//! `InterProcessMutex` expects, so the two exclude each other.
//!
//! Applications use the crate `fencelock` with its feature `zookeeper`.
//!
//! # Modules
//!
//! | Job | Modules |
//! |---|---|
//! | The `Store` | `store`, which passes each call to a session |
//! | Its calls | `acquire`, `wait`, `release`, `renew`, `inspect`, `warnings` |
//! | The session | `current_session` opens and replaces it, after `server_checks`. A `session` has its `claims`, the proof of its `liveness`, a `sweep` for stray nodes, and a `shared_watch` for each lock that its readers await. |
//! | Requests | `connection` dials and sends, `read` lists a lock, and `error` sorts failures. |
//! | The URL | `config`, with `login` and `tls` |
//! | What is stored | `format` names the nodes, and `queue` tells who holds. |

mod acquire;
mod claims;
mod config;
mod connection;
mod current_session;
mod error;
mod format;
mod grant_times;
mod inspect;
mod liveness;
mod login;
mod queue;
mod read;
mod records;
mod release;
mod renew;
mod server_checks;
mod session;
mod shared_watch;
mod store;
mod sweep;
mod wait;
mod warnings;

pub use self::store::ZooKeeperStore;

#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
