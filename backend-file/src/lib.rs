//! The embedded store for fencelock: processes on one host, no server.
