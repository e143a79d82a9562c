//! Which key each claim has, and which keys of the client's lease have a right to be there.
//!
//! Keys are used again, because etcd indexes a deleted key until the next compaction and walks
//! over it in every read of its queue. A new key for each claim would make a busy name slower with
//! every lock.
//!
//! A key is used again only after its put and its delete were both answered, so that no request
//! for it can be under way. At any doubt the client starts a new epoch, and never again gives out
//! a key of the old one. So a stray key can be deleted at any time, however late. A move or a
//! downgrade can outlast its claim, and so names the key's create revision.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::sync::Mutex;

use fencelock_core::store::{Claim, ClaimId, Name};

use crate::keys::{Epoch, Slot};
use crate::locked;

/// Where a claim stands in its queue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    /// The create revision of its key.
    pub(crate) revision: i64,
    /// The key that was last seen in its way, if there was just one.
    pub(crate) ahead: Option<Vec<u8>>,
}

enum State {
    /// Its put has not been answered.
    Sent,
    Placed(Place),
    /// A sweep leaves it alone, or the release would find nothing and report a lost lock.
    Releasing,
    /// It has ended, and its key may still be there.
    Stray,
}

/// The indexes that one name has in use in the present epoch.
#[derive(Default)]
struct Indexes {
    next: u32,
    free: Vec<u32>,
}

struct Entries {
    epoch: Epoch,
    indexes: HashMap<Name, Indexes>,
    claims: HashMap<ClaimId, (Slot, State)>,
}

impl Entries {
    fn doubt(&mut self, epoch: Epoch) {
        if epoch == self.epoch {
            self.epoch = Epoch::random();
            self.indexes = HashMap::new();
        }
    }

    /// Forgets a claim. Its key is free for the next one, if its epoch goes on.
    fn remove(&mut self, id: ClaimId) {
        if let Some((slot, _)) = self.claims.remove(&id)
            && slot.epoch == self.epoch
            && let Some(indexes) = self.indexes.get_mut(&slot.name)
        {
            indexes.free.push(slot.index);
            if u32::try_from(indexes.free.len()) == Ok(indexes.next) {
                self.indexes.remove(&slot.name);
            }
        }
        trim(&mut self.claims);
        trim(&mut self.indexes);
    }
}

/// A burst of claims must not cost its memory for good.
fn trim<K: Eq + Hash, V>(map: &mut HashMap<K, V>) {
    if map.capacity() > 1024.max(map.len() * 8) {
        map.shrink_to(map.len() * 2);
    }
}

pub(crate) struct Ledger(Mutex<Entries>);

impl Ledger {
    pub(crate) fn new() -> Self {
        Self(Mutex::new(Entries {
            epoch: Epoch::random(),
            indexes: HashMap::new(),
            claims: HashMap::new(),
        }))
    }

    /// Gives a claim its key, which from now on no sweep touches.
    pub(crate) fn enter(&self, claim: &Claim) -> Slot {
        let entries = &mut *locked(&self.0);
        let (slot, _) = entries.claims.entry(claim.id).or_insert_with(|| {
            let indexes = entries.indexes.entry(claim.name.clone()).or_default();
            let index = indexes.free.pop().unwrap_or_else(|| {
                indexes.next += 1;
                indexes.next - 1
            });
            let slot = Slot {
                name: claim.name.clone(),
                epoch: entries.epoch,
                index,
            };
            (slot, State::Sent)
        });
        slot.clone()
    }

    pub(crate) fn set_place(&self, claim: &Claim, place: Place) {
        let mut entries = locked(&self.0);
        if let Some((_, state @ (State::Sent | State::Placed(_)))) =
            entries.claims.get_mut(&claim.id)
        {
            *state = State::Placed(place);
        }
    }

    pub(crate) fn place(&self, claim: &Claim) -> Option<(Slot, Place)> {
        match locked(&self.0).claims.get(&claim.id)? {
            (slot, State::Placed(place)) => Some((slot.clone(), place.clone())),
            _ => None,
        }
    }

    /// Forgets claims whose keys the server declined to write.
    pub(crate) fn declined(&self, claims: &[Claim]) {
        let mut entries = locked(&self.0);
        claims.iter().for_each(|claim| entries.remove(claim.id));
    }

    /// Begins to release a claim. `None` means that it has no key.
    pub(crate) fn release(&self, id: ClaimId) -> Option<Release<'_>> {
        let mut entries = locked(&self.0);
        let (slot, state) = entries.claims.get_mut(&id)?;
        let slot = slot.clone();
        let revision = match std::mem::replace(state, State::Releasing) {
            State::Placed(place) => Some(place.revision),
            State::Sent | State::Releasing | State::Stray => {
                entries.doubt(slot.epoch);
                None
            }
        };
        Some(Release {
            ledger: self,
            id,
            slot,
            revision,
        })
    }

    /// Takes note of the keys that were seen on the lease. One that no claim has is a stray.
    pub(crate) fn seen(&self, slots: &HashSet<Slot>) {
        let mut entries = locked(&self.0);
        let known: HashSet<_> = entries.claims.values().map(|(slot, _)| slot).collect();
        let strays: Vec<_> = slots.iter().filter(|slot| !known.contains(slot)).collect();
        for slot in strays {
            entries.doubt(slot.epoch);
            let stray = (slot.clone(), State::Stray);
            entries.claims.insert(ClaimId::random(), stray);
        }
    }

    pub(crate) fn strays(&self) -> Vec<ClaimId> {
        (locked(&self.0).claims.iter())
            .filter_map(|(id, (_, state))| matches!(state, State::Stray).then_some(*id))
            .collect()
    }
}

/// A release under way. If it is dropped unanswered, the claim becomes a stray.
pub(crate) struct Release<'a> {
    ledger: &'a Ledger,
    id: ClaimId,
    pub(crate) slot: Slot,
    /// The create revision of the key. Without one, the key is never used again.
    pub(crate) revision: Option<i64>,
}

impl Release<'_> {
    pub(crate) fn answered(self, removed: bool) {
        let mut entries = locked(&self.ledger.0);
        if !removed {
            entries.doubt(self.slot.epoch);
        }
        entries.remove(self.id);
    }
}

impl Drop for Release<'_> {
    fn drop(&mut self) {
        let mut entries = locked(&self.ledger.0);
        if let Some((_, state)) = entries.claims.get_mut(&self.id) {
            *state = State::Stray;
            entries.doubt(self.slot.epoch);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sent(ledger: &Ledger) -> (Claim, Slot) {
        let claim = Claim::new(Name::new("a").unwrap(), ClaimId::random());
        let slot = ledger.enter(&claim);
        (claim, slot)
    }

    fn placed(ledger: &Ledger) -> (Claim, Slot) {
        let (claim, slot) = sent(ledger);
        let (revision, ahead) = (2, None);
        ledger.set_place(&claim, Place { revision, ahead });
        (claim, slot)
    }

    #[test]
    fn key_is_used_again_once_released_and_not_before() {
        let ledger = Ledger::new();
        let (first, slot) = placed(&ledger);
        let release = ledger.release(first.id).unwrap();
        assert_ne!(placed(&ledger).1, slot);
        release.answered(true);
        assert_eq!(placed(&ledger).1, slot);
    }

    #[test]
    fn key_is_not_used_again_while_a_request_for_it_may_arrive() {
        let doubts: [fn(&Ledger) -> Slot; 4] = [
            |ledger| {
                let (unanswered, slot) = sent(ledger);
                ledger.release(unanswered.id).unwrap().answered(true);
                slot
            },
            |ledger| {
                let (retried, slot) = placed(ledger);
                drop(ledger.release(retried.id));
                ledger.release(retried.id).unwrap().answered(true);
                slot
            },
            |ledger| {
                let (missing, slot) = placed(ledger);
                ledger.release(missing.id).unwrap().answered(false);
                slot
            },
            |ledger| {
                let (listed_late, slot) = placed(ledger);
                ledger.release(listed_late.id).unwrap().answered(true);
                ledger.seen(&HashSet::from([slot.clone()]));
                assert_eq!(ledger.strays().len(), 1);
                slot
            },
        ];
        for (case, doubt) in doubts.into_iter().enumerate() {
            let ledger = Ledger::new();
            let slot = doubt(&ledger);
            assert_ne!(placed(&ledger).1, slot, "case {case}");
        }
    }

    #[test]
    fn claim_is_no_stray_from_its_entry_until_its_release_fails() {
        let ledger = Ledger::new();
        let (claim, slot) = sent(&ledger);
        let listing = HashSet::from([slot]);
        ledger.seen(&listing);
        let release = ledger.release(claim.id);
        ledger.seen(&listing);
        assert_eq!(ledger.strays(), []);
        drop(release);
        assert_eq!(ledger.strays(), [claim.id]);
    }

    #[test]
    fn released_name_leaves_nothing() {
        let ledger = Ledger::new();
        let ((held, _), (busy, _)) = (placed(&ledger), sent(&ledger));
        ledger.release(held.id).unwrap().answered(true);
        ledger.declined(&[busy]);
        let entries = locked(&ledger.0);
        assert!(entries.claims.is_empty() && entries.indexes.is_empty());
    }
}
