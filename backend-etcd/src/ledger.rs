//! Which keys of the client's lease have a right to be there.
//!
//! A claim is entered before its key is sent, and stays until its release has ended. So a key
//! whose claim is not here will never be wanted again, however old the listing that showed it.

use std::collections::{HashMap, HashSet};
use std::sync::Mutex;

use fencelock_core::store::{Claim, ClaimId};

use crate::locked;

/// Where a claim stands in its queue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    /// The create revision of its key.
    pub(crate) revision: i64,
    /// The key that was last seen just ahead of it, if any.
    pub(crate) ahead: Option<Vec<u8>>,
}

#[derive(Default)]
pub(crate) struct Ledger(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    /// Only a claim that was queued has a place.
    live: HashMap<ClaimId, Option<Place>>,
    /// Claims that have ended, and whose keys may still be there.
    strays: HashSet<Claim>,
}

impl Entries {
    fn remove(&mut self, claim: &Claim) {
        self.live.remove(&claim.id);
        // A burst of claims must not cost its memory for good.
        if self.live.capacity() > 1024.max(self.live.len() * 8) {
            self.live.shrink_to(self.live.len() * 2);
        }
    }
}

impl Ledger {
    pub(crate) fn enter<'a>(&self, claims: impl IntoIterator<Item = &'a Claim>) {
        let entries = claims.into_iter().map(|claim| (claim.id, None));
        locked(&self.0).live.extend(entries);
    }

    pub(crate) fn set_place(&self, claim: &Claim, place: Place) {
        if let Some(entry) = locked(&self.0).live.get_mut(&claim.id) {
            *entry = Some(place);
        }
    }

    pub(crate) fn place(&self, claim: &Claim) -> Option<Place> {
        locked(&self.0).live.get(&claim.id)?.clone()
    }

    /// Forgets claims whose keys are known not to be there.
    pub(crate) fn forget<'a>(&self, claims: impl IntoIterator<Item = &'a Claim>) {
        let mut entries = locked(&self.0);
        for claim in claims {
            entries.remove(claim);
            entries.strays.remove(claim);
        }
        if entries.strays.is_empty() {
            entries.strays.shrink_to_fit();
        }
    }

    /// Covers a release. Until that ends, a sweep leaves these claims alone, or the release would
    /// find nothing and report a lost lock. Those not forgotten by then become strays.
    pub(crate) fn releasing<'a>(&'a self, claims: &'a [Claim]) -> Releasing<'a> {
        let mut entries = locked(&self.0);
        for claim in claims {
            entries.strays.remove(claim);
            entries.live.insert(claim.id, None);
        }
        Releasing {
            ledger: self,
            claims,
        }
    }

    /// Takes note of claims whose keys were seen on the lease.
    pub(crate) fn seen(&self, claims: impl IntoIterator<Item = Claim>) {
        let Entries { live, strays } = &mut *locked(&self.0);
        let ended = |claim: &Claim| !live.contains_key(&claim.id);
        strays.extend(claims.into_iter().filter(ended));
    }

    pub(crate) fn strays(&self) -> Vec<Claim> {
        locked(&self.0).strays.iter().cloned().collect()
    }
}

/// See [`Ledger::releasing`].
pub(crate) struct Releasing<'a> {
    ledger: &'a Ledger,
    claims: &'a [Claim],
}

impl Drop for Releasing<'_> {
    fn drop(&mut self) {
        let mut entries = locked(&self.ledger.0);
        for claim in self.claims {
            if entries.live.contains_key(&claim.id) {
                entries.remove(claim);
                entries.strays.insert(claim.clone());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use fencelock_core::store::Name;

    use super::*;

    fn claims() -> [Claim; 1] {
        [Claim::new(Name::new("a").unwrap(), ClaimId::random())]
    }

    #[test]
    fn claim_is_no_stray_from_its_entry_until_its_release_ends() {
        let (ledger, claims) = (Ledger::default(), claims());
        ledger.enter(&claims);
        ledger.seen(claims.clone());
        let release = ledger.releasing(&claims);
        ledger.seen(claims.clone());
        assert_eq!(ledger.strays(), []);
        drop(release);
        assert_eq!(ledger.strays(), claims);
    }

    #[test]
    fn key_that_appears_after_its_release_is_a_stray() {
        let (ledger, claims) = (Ledger::default(), claims());
        ledger.enter(&claims);
        let release = ledger.releasing(&claims);
        ledger.forget(&claims);
        drop(release);
        assert_eq!(ledger.strays(), []);
        ledger.seen(claims.clone());
        assert_eq!(ledger.strays(), claims);
    }
}
