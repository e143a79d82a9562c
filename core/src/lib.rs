//! The store-independent half of fencelock.

mod clock;
mod error;
mod guarantees;
mod name;
mod status;
pub mod store;
mod token;

pub use error::{Error, ErrorKind, Result};
pub use guarantees::{Fault, Guarantees, Reach};
pub use status::{Holder, Status};
pub use store::Store;
pub use token::Token;
