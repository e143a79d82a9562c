//! The suite that every fencelock store must pass.

mod source;

pub use source::{Server, Skip, Source, skip};
