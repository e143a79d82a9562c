use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use tokio::sync::{Notify, watch};

use crate::clock::Moment;
use crate::error::Result;
use crate::kind::Kind;
use crate::name::{Name, Namespace};
use crate::status::Holder;
use crate::store::{Claim, ClaimId, Inspection, Load, Share};

pub(super) type Key = (Namespace, Name);

/// The memory store's data: a queue of leased claims for each name that has any.
#[derive(Default)]
pub(super) struct Queues {
    queues: HashMap<Key, VecDeque<u64>>,
    places: HashMap<u64, Place>,
    numbers: HashMap<ClaimId, u64>,
    /// Numbers are given out on arrival, which in a queue is also the order of the grants.
    last_number: u64,
    /// Sent when a candidate enters or leaves any election.
    elections: watch::Sender<()>,
}

struct Place {
    claim: Claim,
    key: Key,
    expires: Moment,
    holder: Arc<Holder>,
    wake: Arc<Notify>,
}

/// Where a claim stands.
pub(super) enum Standing {
    Holds(u64),
    /// Look again when woken, or at the moment when a claim in its way expires.
    Behind(Arc<Notify>, Moment),
    Gone,
}

impl Queues {
    fn queue(&self, key: &Key) -> impl DoubleEndedIterator<Item = (u64, &Place)> {
        let numbers = self.queues.get(key).into_iter().flatten();
        numbers.filter_map(|number| Some((*number, self.places.get(number)?)))
    }

    fn load(&self, key: &Key) -> Option<Load> {
        Load::of(self.queue(key).map(|(_, place)| place.claim.share))
    }

    /// Removes expired claims until the holders and the first waiter are alive, and tells the load.
    fn sweep(&mut self, key: &Key) -> Option<Load> {
        let now = Moment::now();
        loop {
            let load = self.load(key)?;
            let front = self.queue(key).take(load.holders + 1);
            let expired = front.filter(|(_, place)| place.expires <= now);
            let expired: Vec<_> = expired.map(|(number, _)| number).collect();
            if expired.is_empty() {
                return Some(load);
            }
            expired.into_iter().for_each(|number| self.remove(number));
        }
    }

    /// The claim's number, unless it is gone. If it has expired, it is removed.
    fn living(&mut self, claim: ClaimId) -> Option<u64> {
        let number = *self.numbers.get(&claim)?;
        let alive = Moment::now() < self.places.get(&number)?.expires;
        if !alive {
            self.remove(number);
        }
        alive.then_some(number)
    }

    fn remove(&mut self, number: u64) {
        let Some(place) = self.places.remove(&number) else {
            return;
        };
        self.numbers.remove(&place.claim.id);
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
        self.announce(&place.key);
    }

    /// Tells of a change those whom it may concern, other than the next in the queue.
    fn announce(&self, key: &Key) {
        match key.1.kind() {
            Kind::Mutex => {}
            Kind::Election => self.elections.send_replace(()),
            Kind::ReadWrite | Kind::Semaphore => {
                let holders = self.load(key).map_or(0, |load| load.holders);
                let front = self.queue(key).take(holders + 1);
                front.for_each(|(_, place)| place.wake.notify_one());
            }
        }
    }

    /// Whether a claim with this share would hold at once.
    pub(super) fn has_room(&mut self, key: &Key, share: Share) -> Result<bool> {
        let Some(load) = self.sweep(key) else {
            return Ok(true);
        };
        let capacity = load.share.capacity();
        if capacity != share.capacity() {
            return Err(share.disagreement(capacity));
        }
        let nobody_waits = self.queue(key).nth(load.holders).is_none();
        Ok(nobody_waits && share.weight() <= capacity - load.share.weight())
    }

    /// Adds a claim at the back, and returns its number.
    pub(super) fn push(
        &mut self,
        key: Key,
        claim: &Claim,
        expires: Moment,
        holder: Arc<Holder>,
    ) -> u64 {
        self.last_number += 1;
        let number = self.last_number;
        if key.1.kind() == Kind::Election {
            self.announce(&key);
        }
        let queue = self.queues.entry(key.clone()).or_default();
        queue.push_back(number);
        self.numbers.insert(claim.id, number);
        let place = Place {
            claim: claim.clone(),
            key,
            expires,
            holder,
            wake: Arc::default(),
        };
        self.places.insert(number, place);
        number
    }

    /// The first waiter watches the holders' expiry, and each other one that of the claim ahead.
    pub(super) fn standing(&mut self, key: &Key, claim: ClaimId) -> Standing {
        loop {
            let holders = self.sweep(key).map_or(0, |load| load.holders);
            let (Some(number), Some(queue)) = (self.living(claim), self.queues.get(key)) else {
                return Standing::Gone;
            };
            let watched = match queue.partition_point(|other| *other < number) {
                index if index < holders => return Standing::Holds(number),
                index if index == holders => 0..index,
                index => index - 1..index,
            };
            let places = queue.range(watched).filter_map(|n| self.places.get(n));
            let soonest = places.min_by_key(|place| place.expires);
            let Some((ahead, expires)) = soonest.map(|place| (place.claim.id, place.expires))
            else {
                return Standing::Gone;
            };
            if self.living(ahead).is_some()
                && let Some(own) = self.places.get(&number)
            {
                return Standing::Behind(Arc::clone(&own.wake), expires);
            }
        }
    }

    /// Returns whether the claim was alive.
    pub(super) fn renew(&mut self, claim: ClaimId, expires: Moment) -> bool {
        let place = self.living(claim).and_then(|n| self.places.get_mut(&n));
        place.map(|place| place.expires = expires).is_some()
    }

    pub(super) fn downgrade(&mut self, claim: &Claim) {
        if let Some(place) = self.living(claim.id).and_then(|n| self.places.get_mut(&n)) {
            place.claim.share = claim.share;
            let key = place.key.clone();
            self.announce(&key);
        }
    }

    /// Returns whether the claim was alive.
    pub(super) fn release(&mut self, claim: ClaimId) -> bool {
        self.living(claim).map(|n| self.remove(n)).is_some()
    }

    /// Returns whether the name had any.
    pub(super) fn remove_holders(&mut self, key: &Key) -> bool {
        let count = self.sweep(key).map_or(0, |load| load.holders);
        let holders: Vec<_> = self.queue(key).take(count).map(|(n, _)| n).collect();
        holders.into_iter().for_each(|number| self.remove(number));
        count > 0
    }

    /// The leader's number and expiry, and the changes from now on.
    pub(super) fn observe(&mut self, key: &Key) -> (Option<(u64, Moment)>, watch::Receiver<()>) {
        self.sweep(key);
        let first = self.queue(key).next().map(|(n, place)| (n, place.expires));
        (first, self.elections.subscribe())
    }

    pub(super) fn inspect(&mut self, key: &Key) -> Inspection {
        let load = self.sweep(key);
        let now = Moment::now();
        let behind = self.queue(key).skip(load.map_or(0, |load| load.holders));
        let (number, first) = self.queue(key).next().unzip();
        Inspection {
            held: first.is_some(),
            number,
            holder: first.map(|place| Holder::clone(&place.holder)),
            waiters: Some(behind.filter(|(_, place)| now < place.expires).count()),
            load,
            value: first.and_then(|place| Some(place.claim.value.as_deref()?.to_owned())),
        }
    }

    pub(super) fn keys(&self) -> Vec<Key> {
        self.queues.keys().cloned().collect()
    }
}
