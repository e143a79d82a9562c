//! What `cargo xtask package` builds outside the checkout, as a user's program.

use fencelock::ErrorKind;

fn main() -> fencelock::Result<()> {
    let url = std::env::args().nth(1).unwrap_or_default();
    let ours = fencelock::blocking::connect(&url)?;
    let theirs = fencelock::blocking::connect(&url)?;
    let guard = ours.lock("packaged").wait()?;
    let refusal = theirs.try_lock("packaged").wait().err();
    assert_eq!(refusal.map(|error| error.kind()), Some(ErrorKind::Busy));
    guard.unlock()?;
    theirs.try_lock("packaged").wait()?.unlock()
}
