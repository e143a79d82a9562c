//! Fault runs: worker processes lock and write while a seeded schedule breaks things around them.
//! The checker in `fencelock_conformance::history` then judges what they recorded.
//!
//! One program, the test `faults`, is the short runs, the long ones and the workers. A program of
//! its own would be built without the tests' features, and so compile every client a second time.

mod client_faults;
mod command;
mod crew;
mod deployment;
mod journal;
mod plan;
mod protocol;
mod report;
mod resource;
mod run;
mod schedule;
mod server_faults;
mod worker;

pub use command::command;
pub use deployment::Store;
pub use plan::{Bug, Plan};
pub use report::Report;
pub use run::run;
pub use worker::work_if_asked;
