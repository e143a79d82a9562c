//! The suite that every fencelock store must pass.
