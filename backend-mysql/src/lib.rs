//! The MySQL and MariaDB store for fencelock.
//!
//! A claim is a `GET_LOCK`, and lives as long as its connection, which the server closes after
//! `ttl` of silence. Free locks are taken on one shared connection. A claim that has to wait
//! gets a connection to itself, and stands in the server's own queue. Read-write locks and
//! semaphores are made of several such locks, and an election of one and a row.
//!
//! Applications use this through the crate `fencelock`, with a `mysql://` URL.

// The `Store`, and a module for each of its calls.
mod acquire;
mod holders;
mod inspect;
mod records;
mod release;
mod renew;
mod store;
mod wait;
mod warnings;

// What the client knows of its claims.
mod claims;
mod local_queues;
mod lock;
mod waiter;

// Connections, from the top down: `pool` picks a `session`, which is a task that owns the `held`
// locks of one `connection`. `dial` opens that, on a `server` that is fit to grant locks.
mod connection;
mod dial;
mod held;
mod interrupt;
mod pool;
mod server;
mod session;

// What is stored: the names of locks, the locks that make up a shared one, and the tables.
mod format;
mod leaders;
mod slots;
mod table;
mod tokens;

mod config;
mod error;
mod spellings;

pub use self::store::MySqlStore;

#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
