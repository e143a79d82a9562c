//! Moving a fleet from one store to another, with tokens that keep rising.
//!
//! Each of the two stores keeps one [`record`], and a switch changes them in four steps:
//!
//! | Step | The old store | The new store | Tokens come from |
//! |---|---|---|---|
//! | 1 | as it was | `arriving` | the old store |
//! | 2, and then a wait of one `ttl` | `leaving` | `arriving` | the old store |
//! | 3 | `left` | `arriving` | the new store, plus an offset |
//! | 4 | `left` | `in-force` | the same |
//!
//! A client reads the records at `connect` and beside each renewal, and no claim outlives its last
//! reading by more than `ttl`. So when the wait is over, every client has seen `leaving`. One that
//! names only the old store then holds nothing. One that names both reads the records again after
//! each grant, while it holds the lock, so once one holder has seen step 3 all later ones do.
//!
//! [`source`] and [`plan`] make the decisions of a client and of the switch. [`tracker`],
//! [`follower`] and [`procedure`] are the I/O around them.

mod follower;
mod plan;
mod procedure;
pub(crate) mod record;
mod retry;
mod source;
mod tracker;

pub(crate) use self::follower::Follower;
pub use self::procedure::{Switched, switch};
pub(crate) use self::tracker::has_been_switched;
