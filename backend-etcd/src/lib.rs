//! The etcd store for fencelock.
