//! Finds or installs the programs that tests need: the servers, and other libraries' clients.

mod apt;
mod cache;
mod installer;
mod launcher;
mod peers;
mod release;
mod servers;

pub(crate) use self::peers::peers;
pub(crate) use self::release::release;
pub(crate) use self::servers::{Servers, servers};
