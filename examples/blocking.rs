//! A program with no async runtime: one copy runs a migration, and another is turned away.
//!
//! ```sh
//! cargo run --example blocking --features blocking
//! cargo run --example blocking --features blocking,redis -- redis://127.0.0.1
//! ```

use fencelock::{ErrorKind, Result, blocking};

const DEFAULT_STORE: &str = "memory://migrations";

fn run(store: &str) -> Result<()> {
    let (first, second) = (blocking::connect(store)?, blocking::connect(store)?);

    let guard = first.lock("migration").wait()?;
    println!("The first copy migrates, with token {}.", guard.token());

    let refusal = second.try_lock("migration").wait().err();
    assert_eq!(refusal.map(|error| error.kind()), Some(ErrorKind::Busy));
    println!("The second finds the lock taken.");

    guard.unlock()?;
    second.try_lock("migration").wait()?.unlock()
}

fn main() -> Result<()> {
    run(std::env::args().nth(1).as_deref().unwrap_or(DEFAULT_STORE))
}

#[test]
fn second_copy_is_turned_away() -> Result<()> {
    run(DEFAULT_STORE)
}
