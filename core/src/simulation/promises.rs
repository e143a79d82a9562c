//! Checks one client's calls against "What core promises" in the documentation of `Store`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};

use super::world::{TTL, World};
use crate::store::{Claim, ClaimId, Moment, Name, Request};

/// No run needs nearly so many calls. More are a loop without a pause.
const MAX_CALLS: u32 = 20_000;

pub(super) struct Promises {
    world: Arc<World>,
    ledger: Mutex<Ledger>,
}

#[derive(Default)]
struct Ledger {
    claims: BTreeMap<ClaimId, Story>,
    acquiring: BTreeSet<Name>,
    calls: u32,
    closed: bool,
}

#[derive(Default)]
struct Story {
    /// An `acquire` or a `wait` is under way.
    in_use: bool,
    /// The answer was `Granted` or `Queued`.
    answered: bool,
    first_release: Option<Moment>,
    /// The answer was `Busy`, or a release was answered, or was tried for a whole `ttl`.
    settled: bool,
}

/// Runs a closure when a call ends, be it by its answer or by being dropped.
struct OnEnd<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnEnd<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}

impl Promises {
    pub(super) fn new(world: &Arc<World>) -> Self {
        let (world, ledger) = (Arc::clone(world), Mutex::default());
        Self { world, ledger }
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap()
    }

    fn story<T>(&self, claim: &Claim, change: impl FnOnce(&mut Story) -> T) -> T {
        let mut ledger = self.ledger();
        let known = ledger.claims.contains_key(&claim.id);
        self.world.check(known, "a claim skipped acquire");
        change(ledger.claims.entry(claim.id).or_default())
    }

    pub(super) fn call(&self) {
        let mut ledger = self.ledger();
        self.world.check(!ledger.closed, "a call came after close");
        ledger.calls += 1;
        if ledger.calls > MAX_CALLS {
            drop(ledger);
            self.world.fail("core calls the store in a hot loop");
            panic!("only the driver's end stops a loop that lets no time pass");
        }
    }

    pub(super) fn acquiring(&self, requests: &[Request]) -> impl Drop {
        let claims = || requests.iter().flat_map(Request::claims);
        for request in requests {
            let sorted = request.claims().is_sorted_by(|a, b| a.name < b.name);
            self.world.check(sorted, "a try's names are not sorted");
        }
        for claim in claims() {
            let mut ledger = self.ledger();
            let fresh = ledger.claims.insert(claim.id, Story::default()).is_none();
            self.world.check(fresh, "a claim was acquired twice");
            let alone = ledger.acquiring.insert(claim.name.clone());
            self.world.check(alone, "two acquires of one name overlap");
            drop(ledger);
            self.story(claim, |story| story.in_use = true);
        }
        OnEnd(move || {
            for claim in claims() {
                self.ledger().acquiring.remove(&claim.name);
                self.story(claim, |story| story.in_use = false);
            }
        })
    }

    pub(super) fn answered(&self, claim: &Claim) {
        self.story(claim, |story| story.answered = true);
    }

    pub(super) fn settled(&self, claim: &Claim) {
        self.story(claim, |story| story.settled = true);
    }

    pub(super) fn waiting(&self, claim: &Claim) -> impl Drop {
        self.story(claim, |story| {
            let idle = story.answered && !story.in_use && story.first_release.is_none();
            self.world.check(idle, "a wait came out of turn");
            story.in_use = true;
        });
        OnEnd(move || self.story(claim, |story| story.in_use = false))
    }

    pub(super) fn releasing(&self, claims: &[Claim]) -> impl Drop {
        for claim in claims {
            self.story(claim, |story| {
                let early = "a release overlaps the claim's acquire or wait";
                self.world.check(!story.in_use, early);
                story.first_release.get_or_insert_with(Moment::now);
            });
        }
        OnEnd(move || {
            for claim in claims {
                self.story(claim, |story| {
                    story.settled |= story.first_release.is_some_and(|at| at.elapsed() >= TTL);
                });
            }
        })
    }

    pub(super) fn renewing(&self, claims: &[Claim]) {
        for claim in claims {
            let answered = self.story(claim, |story| story.answered && !story.settled);
            self.world.check(answered, "a renewal names a dead claim");
        }
    }

    pub(super) fn was_released(&self, claim: &Claim) -> bool {
        self.story(claim, |story| story.first_release.is_some())
    }

    pub(super) fn close(&self) {
        self.call();
        self.ledger().closed = true;
    }

    pub(super) fn is_closed(&self) -> bool {
        self.ledger().closed
    }

    pub(super) fn check_all_released(&self) {
        let all = self.ledger().claims.values().all(|story| story.settled);
        self.world
            .check(all, "a claim's release was not seen through");
    }
}
