//! Starts real servers for fencelock's tests.
