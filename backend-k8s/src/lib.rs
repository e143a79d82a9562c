//! The Kubernetes store for fencelock.
//!
//! Each name has one Lease, whose annotation holds the queue of the record engine in `fencelock-kit`.
//! A write names the `resourceVersion` that it replaces, and waiters are woken by a watch.
//!
//! Applications use this through the crate `fencelock`, with a `k8s://` URL.

mod config;
mod connection;
mod election;
mod format;
mod store;

pub use self::store::Leases;

/// Locks in one namespace of a cluster. Its `connect` takes
/// `k8s://NAMESPACE[?kubeconfig=FILE&context=NAME]`.
pub type KubernetesStore = fencelock_kit::records::RecordStore<Leases>;

#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
