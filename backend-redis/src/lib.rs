//! The Redis store for fencelock.
//!
//! A held mutex is a hash at `namespace:name` with one field and an expiry, which is also how
//! Redisson keeps its locks. Waiters stand in a queue beside it, each with a lease of its own. A
//! release grants the lock to the next waiter and publishes that to its client. One Lua script does
//! all of this, for a whole batch in one call. A second one keeps the other kinds of lock, each as
//! a weighted queue in a single key.
//!
//! Applications use it through the crate `fencelock`, with its feature `redis`.

// `store` is the entry point, and passes each call to the module of the same name.
mod acquire;
mod inspect;
mod records;
mod release;
mod renew;
mod store;
mod tickets;
mod wait;
mod warnings;

// Those build calls to the scripts in `lua/` with `script`, send them through `connection`, and
// read what comes back with `results`. `snapshot` reads locks without a script, and `dialect` says
// what a proxy or a hosted server lacks.
mod connection;
mod dialect;
mod results;
mod script;
mod snapshot;

// The URL and the guarantees, the kinds of error, and the names of keys and channels.
mod config;
mod error;
mod format;
mod spellings;

pub use self::store::RedisStore;

#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
