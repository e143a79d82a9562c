//! The object storage store for fencelock: Amazon S3 and its kin, Google Cloud Storage, and Azure Blob
//! Storage, by the features `s3`, `gcs` and `azure`.
//!
//! Each name has one object, which holds the queue of the record engine in `fencelock-kit`. A write
//! names the ETag or the generation that it replaces, and waiters poll.
//!
//! Applications use this through the crate `fencelock`, with an `s3://`, `gs://` or `az://` URL.

mod config;
mod connection;
mod credentials;
mod crypto;
mod error;
mod store;

pub use self::store::Bucket;

/// Locks in one bucket. Its `connect` takes `s3://BUCKET[/PREFIX][?endpoint=URL]`, or the same with
/// `gs://` or `az://`, and refuses a server that does not honour conditional writes.
pub type ObjectStore = fencelock_kit::records::RecordStore<Bucket>;

#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
