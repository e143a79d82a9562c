use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use tokio::sync::Notify;

use crate::clock::Moment;
use crate::name::{Name, Namespace};
use crate::status::Holder;
use crate::store::{ClaimId, Inspection};

pub(super) type Key = (Namespace, Name);

/// The memory store's data: a queue of leased claims for each name that has any.
#[derive(Default)]
pub(super) struct Queues {
    queues: HashMap<Key, VecDeque<u64>>,
    places: HashMap<u64, Place>,
    numbers: HashMap<ClaimId, u64>,
    /// Numbers are given out on arrival, which in a queue is also the order of the grants.
    last_number: u64,
}

struct Place {
    claim: ClaimId,
    key: Key,
    expires: Moment,
    holder: Arc<Holder>,
    wake: Arc<Notify>,
}

/// Where a claim stands.
pub(super) enum Standing {
    First(u64),
    /// Look again when woken, or at the moment when the claim ahead expires.
    Behind(Arc<Notify>, Moment),
    Gone,
}

impl Queues {
    /// The living holder of a name. Expired claims are removed on the way.
    fn first(&mut self, key: &Key) -> Option<u64> {
        loop {
            let first = *self.queues.get(key)?.front()?;
            if self.is_alive(first) {
                return Some(first);
            }
        }
    }

    /// Removes the claim if it has expired.
    fn is_alive(&mut self, number: u64) -> bool {
        let place = self.places.get(&number);
        let alive = place.is_some_and(|place| Moment::now() < place.expires);
        if !alive {
            self.remove(number);
        }
        alive
    }

    fn living(&mut self, claim: ClaimId) -> Option<u64> {
        let number = *self.numbers.get(&claim)?;
        self.is_alive(number).then_some(number)
    }

    fn remove(&mut self, number: u64) {
        let Some(place) = self.places.remove(&number) else {
            return;
        };
        self.numbers.remove(&place.claim);
        place.wake.notify_one();
        let Some(queue) = self.queues.get_mut(&place.key) else {
            return;
        };
        if let Ok(index) = queue.binary_search(&number) {
            queue.remove(index);
            if let Some(next) = queue.get(index).and_then(|next| self.places.get(next)) {
                next.wake.notify_one();
            }
        }
        if queue.is_empty() {
            self.queues.remove(&place.key);
        }
    }

    pub(super) fn is_free(&mut self, key: &Key) -> bool {
        self.first(key).is_none()
    }

    /// Adds a claim at the back, and returns its number.
    pub(super) fn push(
        &mut self,
        key: Key,
        claim: ClaimId,
        expires: Moment,
        holder: Arc<Holder>,
    ) -> u64 {
        self.last_number += 1;
        let number = self.last_number;
        self.queues
            .entry(key.clone())
            .or_default()
            .push_back(number);
        self.numbers.insert(claim, number);
        let place = Place {
            claim,
            key,
            expires,
            holder,
            wake: Arc::default(),
        };
        self.places.insert(number, place);
        number
    }

    pub(super) fn standing(&mut self, key: &Key, claim: ClaimId) -> Standing {
        let Some(number) = self.living(claim) else {
            return Standing::Gone;
        };
        loop {
            let ahead = self.queues.get(key).and_then(|queue| {
                let index = queue.binary_search(&number).ok()?;
                queue.get(index.checked_sub(1)?).copied()
            });
            let Some(ahead) = ahead else {
                return Standing::First(number);
            };
            if self.is_alive(ahead)
                && let (Some(own), Some(ahead)) =
                    (self.places.get(&number), self.places.get(&ahead))
            {
                return Standing::Behind(Arc::clone(&own.wake), ahead.expires);
            }
        }
    }

    /// Returns whether the claim was alive.
    pub(super) fn renew(&mut self, claim: ClaimId, expires: Moment) -> bool {
        let place = self.living(claim).and_then(|n| self.places.get_mut(&n));
        place.map(|place| place.expires = expires).is_some()
    }

    /// Returns whether the claim was alive.
    pub(super) fn release(&mut self, claim: ClaimId) -> bool {
        self.living(claim).map(|n| self.remove(n)).is_some()
    }

    /// Returns whether the name had a holder.
    pub(super) fn remove_holder(&mut self, key: &Key) -> bool {
        self.first(key).map(|n| self.remove(n)).is_some()
    }

    pub(super) fn inspect(&mut self, key: &Key) -> Inspection {
        let first = self.first(key);
        let now = Moment::now();
        let behind = self.queues.get(key).into_iter().flatten().skip(1);
        let behind = behind.filter_map(|number| self.places.get(number));
        let place = first.and_then(|number| self.places.get(&number));
        Inspection {
            held: first.is_some(),
            number: first,
            holder: place.map(|place| Holder::clone(&place.holder)),
            waiters: Some(behind.filter(|place| now < place.expires).count()),
        }
    }

    pub(super) fn keys(&self) -> Vec<Key> {
        self.queues.keys().cloned().collect()
    }
}
