//! The Redis store for fencelock.
