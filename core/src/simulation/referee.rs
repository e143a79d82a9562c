//! Judges guards against each other, and against what the store truly has.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, Weak};

use super::world::World;
use crate::{MultiGuard, Token};

/// A guard, with the simulation's own idea of whose it is.
pub(super) struct Held {
    pub(super) guard: MultiGuard,
    pub(super) owner: u64,
}

#[derive(Default)]
pub(super) struct Referee(Mutex<Book>);

#[derive(Default)]
struct Book {
    guards: Vec<Weak<Held>>,
    /// The latest token of each name, and its owner.
    latest: BTreeMap<String, (Token, u64)>,
    /// Grants that were removed by force, which only their tokens protect.
    excused: BTreeSet<u64>,
}

fn number(token: Token) -> u64 {
    token.get() / 256
}

impl Book {
    /// The names that a guard claims to hold, and has no excuse not to.
    fn claimed<'a>(&self, held: &'a Held) -> Vec<(&'a str, Token)> {
        let binding = |token| held.guard.is_held() && !self.excused.contains(&number(token));
        held.guard.tokens().filter(|(_, t)| binding(*t)).collect()
    }
}

impl Referee {
    pub(super) fn excuse(&self, number: u64) {
        self.0.lock().unwrap().excused.insert(number);
    }

    /// Takes a guard that has just been returned. Since lost is final, any overlap begins here.
    pub(super) fn admit(&self, world: &World, held: &Arc<Held>) {
        world.note("granted", format_args!("{:?}", held.guard));
        world.check(held.guard.is_held(), "a guard was lost from the start");
        let mut book = self.0.lock().unwrap();
        book.guards.retain(|other| other.strong_count() > 0);
        for (name, token) in book.claimed(held) {
            for other in book.guards.iter().filter_map(Weak::upgrade) {
                let rival =
                    |&(n, t): &(&str, Token)| n == name && (t, other.owner) != (token, held.owner);
                let overlaps = book.claimed(&other).iter().any(rival);
                world.check(!overlaps, "two valid guards overlap");
            }
            match book.latest.insert(name.to_owned(), (token, held.owner)) {
                Some(last) if last == (token, held.owner) => world.note("re-entered", name),
                Some((last, _)) if last >= token => world.fail("a token did not rise"),
                _ if token.get() % 256 > 0 => world.note("handed over", name),
                _ => {}
            }
        }
        book.guards.push(Arc::downgrade(held));
        drop(book);
        self.audit(world);
    }

    /// Checks that the store bears out every guard that claims to be held.
    pub(super) fn audit(&self, world: &World) {
        let book = self.0.lock().unwrap();
        for held in book.guards.iter().filter_map(Weak::upgrade) {
            for (name, token) in book.claimed(&held) {
                let true_holder = world.holder_of(name) == Some(number(token));
                world.check(true_holder, "a valid guard has no claim that holds");
            }
        }
    }
}
