//! The ZooKeeper store for fencelock.
