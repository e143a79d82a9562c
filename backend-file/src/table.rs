//! The queues of one shard, and the rules for changing them. There is no I/O here.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use fencelock_core::store::ClaimId;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    pub(crate) id: ClaimId,
    /// Microseconds after boot.
    pub(crate) expires: u64,
    /// Set once the claim holds the lock.
    pub(crate) number: Option<u64>,
    /// Names the bell that wakes it.
    pub(crate) client: ClaimId,
    pub(crate) holder: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Table {
    /// The numbers that are left to grant. All lie under a ceiling that is on disk.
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

    pub(crate) fn has_expired(&self, now: u64) -> bool {
        self.queues.values().flatten().any(|e| e.expires <= now)
    }

    pub(crate) fn expire(&mut self, now: u64) {
        for queue in self.queues.values_mut() {
            queue.retain(|entry| entry.expires > now);
        }
    }

    /// The number that [`settle`](Self::settle) will grant. One change makes at most one new
    /// holder for each name, so they can all share it.
    pub(crate) fn next_number(&self) -> u64 {
        self.numbers.start
    }

    /// Ends a change: forgets free names, and grants each other one to the head of its queue.
    pub(crate) fn settle(&mut self) {
        let number = self.next_number();
        self.queues.retain(|_, queue| !queue.is_empty());
        for head in self.queues.values_mut().filter_map(|q| q.first_mut()) {
            if head.number.is_none() {
                head.number = Some(number);
                self.numbers.start = number + 1;
            }
        }
    }

    /// The waiters of `before` that have news: they hold the lock now, or are gone, or stand
    /// behind another claim, whose expiry they must watch.
    pub(crate) fn stirred<'a>(&self, before: &'a Self) -> Vec<&'a Entry> {
        let mut stirred = Vec::new();
        for (key, old) in before.queues.iter().filter(|(_, old)| old.len() > 1) {
            let pairs = self.queue(key).windows(2);
            let ahead: HashMap<_, _> = pairs.map(|pair| (pair[1].id, pair[0].id)).collect();
            let moved = |pair: &&[Entry]| ahead.get(&pair[1].id) != Some(&pair[0].id);
            stirred.extend(old.windows(2).filter(moved).map(|pair| &pair[1]));
        }
        stirred
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn release_stirs_the_next_claim_alone() {
        let ids = [(); 4].map(|()| ClaimId::random());
        let mut before = Table::default();
        for id in ids {
            let entry = Entry {
                id,
                expires: 1,
                number: None,
                client: id,
                holder: String::new(),
            };
            before.push("x", entry);
        }
        let mut after = before.clone();
        assert!(after.stirred(&before).is_empty());
        after.remove("x", ids[0]);
        assert_eq!(after.stirred(&before), [&before.queue("x")[1]]);
    }
}
