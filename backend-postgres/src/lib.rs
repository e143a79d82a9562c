//! The PostgreSQL store for fencelock.
//!
//! A claim is a row with a lease by the server's clock, so it belongs to no connection. The queue is
//! kept by the functions in `schema.sql`. Each call is one simple query, which a pooler in
//! transaction mode passes on whole, and a client makes all of them on one connection.
//!
//! Applications use this through the crate `fencelock`, with a `postgres://` URL.

// The `Store`, and a module for each of its calls.
mod acquire;
mod inspect;
mod records;
mod release;
mod renew;
mod store;
mod tickets;
mod wait;
mod warnings;

// The connection, from the top down.
mod client;
mod connection;
mod dial;
mod listen_test;
mod news;
mod tls;

// What is stored.
mod format;
mod schema;

mod config;
mod error;
mod spellings;

pub use self::store::PostgresStore;

#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
