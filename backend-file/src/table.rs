//! The queues of one shard, and the rules for changing them. There is no I/O here.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use fencelock_core::store::{ClaimId, Load, Share};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    pub(crate) id: ClaimId,
    /// Microseconds after boot.
    pub(crate) expires: u64,
    /// Given on arrival, which in a queue is also the order of the grants.
    pub(crate) number: u64,
    pub(crate) share: Share,
    pub(crate) value: Option<Arc<str>>,
    /// Names the bell that wakes it.
    pub(crate) client: ClaimId,
    pub(crate) holder: String,
}

impl Entry {
    /// Nobody rings for a claim that expires, so those behind it keep the time. A claim that takes
    /// the whole lock cannot hold before the one just ahead is gone, and watches that one alone.
    /// Any other watches all that are ahead, since each may be the one that makes room.
    fn watches_one(&self) -> bool {
        self.share.weight() == self.share.capacity()
    }

    /// When this waiter must look again, if nobody rings.
    pub(crate) fn alarm(&self, ahead: &[Self]) -> Option<u64> {
        let mut expiries = ahead.iter().map(|entry| entry.expires);
        match self.watches_one() {
            true => expiries.next_back(),
            false => expiries.min(),
        }
    }
}

pub(crate) fn load(queue: &[Entry]) -> Option<Load> {
    Load::of(queue.iter().map(|entry| entry.share))
}

/// How many claims at the front of a queue hold the lock.
pub(crate) fn holders(queue: &[Entry]) -> usize {
    load(queue).map_or(0, |load| load.holders)
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Table {
    /// The numbers that are left to give. All lie under a ceiling that is on disk.
    pub(crate) numbers: Range<u64>,
    pub(crate) queues: BTreeMap<String, Vec<Entry>>,
}

impl Table {
    pub(crate) fn queue(&self, key: &str) -> &[Entry] {
        self.queues.get(key).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn claims(&self) -> usize {
        self.queues.values().map(Vec::len).sum()
    }

    pub(crate) fn push(&mut self, key: &str, entry: Entry) {
        self.queues.entry(key.to_owned()).or_default().push(entry);
    }

    pub(crate) fn find(&mut self, key: &str, id: ClaimId) -> Option<&mut Entry> {
        let queue = self.queues.get_mut(key)?;
        queue.iter_mut().find(|entry| entry.id == id)
    }

    pub(crate) fn remove(&mut self, key: &str, id: ClaimId) -> bool {
        self.queues.get_mut(key).is_some_and(|queue| {
            let before = queue.len();
            queue.retain(|entry| entry.id != id);
            queue.len() < before
        })
    }

    /// Returns whether there were any.
    pub(crate) fn remove_holders(&mut self, key: &str) -> bool {
        let queue = self.queues.get_mut(key);
        queue.is_some_and(|queue| queue.drain(..holders(queue)).count() > 0)
    }

    pub(crate) fn has_expired(&self, now: u64) -> bool {
        self.queues.values().flatten().any(|e| e.expires <= now)
    }

    pub(crate) fn expire(&mut self, now: u64) {
        for queue in self.queues.values_mut() {
            queue.retain(|entry| entry.expires > now);
        }
    }

    /// The number for the claims that this change adds. It adds at most one for each name, so
    /// they can all share it.
    pub(crate) fn next_number(&self) -> u64 {
        self.numbers.start
    }

    /// Ends a change: forgets free names, and moves past the next number if a claim has taken it.
    pub(crate) fn settle(&mut self) {
        self.queues.retain(|_, queue| !queue.is_empty());
        let mut newest = self.queues.values().filter_map(|queue| queue.last());
        if newest.any(|entry| entry.number == self.numbers.start) {
            self.numbers.start += 1;
        }
    }

    /// The waiters of `before` that have news: they hold the lock now, or are gone, or must watch
    /// another claim's expiry.
    pub(crate) fn stirred<'a>(&self, before: &'a Self) -> Vec<&'a Entry> {
        let mut stirred = Vec::new();
        for (key, old) in before.queues.iter().filter(|(_, old)| old.len() > 1) {
            let ahead: HashMap<_, _> = waiters(self.queue(key))
                .map(|(ahead, waiter)| (waiter.id, ahead.id))
                .collect();
            let has_news = |(was_ahead, waiter): &(&Entry, &Entry)| match ahead.get(&waiter.id) {
                Some(ahead) => waiter.watches_one() && *ahead != was_ahead.id,
                None => true,
            };
            stirred.extend(waiters(old).filter(has_news).map(|(_, waiter)| waiter));
        }
        stirred
    }

    /// The keys whose first claim is another than in `before`.
    pub(crate) fn with_new_head<'a>(&'a self, before: &'a Self) -> impl Iterator<Item = &'a str> {
        let head = |table: &Self, key: &str| table.queue(key).first().map(|entry| entry.id);
        let added = (self.queues.keys()).filter(|key| !before.queues.contains_key(*key));
        let keys = before.queues.keys().chain(added).map(String::as_str);
        keys.filter(move |key| head(self, key) != head(before, key))
    }
}

/// Each claim that waits, as the second of a pair with the claim just ahead of it.
fn waiters(queue: &[Entry]) -> impl Iterator<Item = (&Entry, &Entry)> {
    let pairs = queue.iter().zip(queue.iter().skip(1));
    pairs.skip(holders(queue).saturating_sub(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    const R: Share = Share::READ;
    const W: Share = Share::WRITE;

    /// The places in a queue whose claims are stirred when the one at `leaving` goes.
    fn stirred(shares: &[Share], leaving: usize) -> Vec<u64> {
        let mut before = Table::default();
        for (number, &share) in (0..).zip(shares) {
            let entry = Entry {
                id: ClaimId::random(),
                expires: 1,
                number,
                share,
                value: None,
                client: ClaimId::random(),
                holder: String::new(),
            };
            before.push("x", entry);
        }
        let mut after = before.clone();
        assert!(after.stirred(&before).is_empty());
        after.remove("x", before.queue("x")[leaving].id);
        let stirred = after.stirred(&before);
        stirred.iter().map(|entry| entry.number).collect()
    }

    #[test]
    fn release_of_a_mutex_stirs_the_next_claim_alone() {
        assert_eq!(stirred(&[Share::SOLE; 4], 0), [1]);
    }

    #[test]
    fn release_stirs_all_that_now_fit_and_no_others() {
        assert_eq!(stirred(&[W, R, R, W, R], 0), [1, 2]);
        assert_eq!(stirred(&[R, W, R, R], 1), [1, 2, 3]);
        assert_eq!(stirred(&[Share::new(1, 3).unwrap(); 6], 1), [3]);
    }

    #[test]
    fn writer_is_stirred_only_when_the_reader_that_it_watches_leaves() {
        assert!(stirred(&[R, R, W], 0).is_empty());
        assert_eq!(stirred(&[R, R, W], 1), [2]);
    }
}
