//! The etcd store for fencelock.
//!
//! A claim is a key under `namespace/name/` that lives by the client's one lease. The key with
//! the lowest create revision holds the lock, that revision is its rising number, and each waiter
//! watches the key just ahead of its own. `etcdctl lock` and Go's `concurrency.Mutex` follow the
//! same recipe, so they and fencelock exclude each other.
//!
//! The other kinds of lock keep a share in each key's value. A claim holds when its share fits
//! beside those of all keys with lower create revisions.
//!
//! | Modules | Job |
//! |---|---|
//! | `store` | [`EtcdStore`], which passes each call on to a module of the next row |
//! | `acquire`, `wait`, `release`, `renew`, `inspect`, `warnings` | One operation each |
//! | `records`, `tickets`, `grant_times` | Marks and the switch record, detached locks, and since when a lock is held |
//! | `acquire_group`, `wait_crowd` | Taking and waiting, for many claims on one name |
//! | `claims`, `lease` | What the client remembers: its keys, and the lease that they live by |
//! | `queue`, `queue_copy` | Where a claim stands among the keys of its queue |
//! | `step`, `batch` | The operations of a transaction, and how they are packed |
//! | `connection` | Reaching a member, and moving to the next |
//! | `config`, `format`, `error` | The URL, the stored keys and values, and the kinds of failure |

mod acquire;
mod acquire_group;
mod batch;
mod busy_names;
mod claims;
mod config;
mod connection;
mod error;
mod format;
mod grant_times;
mod inspect;
mod lease;
mod queue;
mod queue_copy;
mod records;
mod release;
mod renew;
mod step;
mod store;
mod tickets;
mod wait;
mod wait_crowd;
mod warnings;

pub use self::store::EtcdStore;

#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
