//! Keeps this client's claims on one name in order until they stand in the server's queue.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use tokio::sync::Notify;

use crate::keys::Key;
use crate::locked;

type Line = BTreeMap<u64, Arc<Notify>>;

#[derive(Clone, Default)]
pub(crate) struct Lines(Arc<Mutex<HashMap<Key, Line>>>);

/// A place in a line, which is left by dropping it.
pub(crate) struct Ticket {
    lines: Lines,
    key: Key,
    number: u64,
    bell: Arc<Notify>,
}

impl Lines {
    pub(crate) fn join(&self, key: Key) -> Ticket {
        let mut lines = locked(&self.0);
        let line = lines.entry(key.clone()).or_default();
        let number = line.last_key_value().map_or(0, |(last, _)| last + 1);
        let bell = Arc::new(Notify::new());
        line.insert(number, Arc::clone(&bell));
        Ticket {
            lines: self.clone(),
            key,
            number,
            bell,
        }
    }

    pub(crate) fn has(&self, key: &Key) -> bool {
        locked(&self.0).contains_key(key)
    }

    /// How many names have a line.
    pub(crate) fn len(&self) -> usize {
        locked(&self.0).len()
    }

    /// Tells the first in line that the lock may be free.
    pub(crate) fn ring(&self, key: &Key) {
        if let Some((_, bell)) = locked(&self.0).get(key).and_then(Line::first_key_value) {
            bell.notify_one();
        }
    }
}

impl Ticket {
    pub(crate) fn is_first(&self) -> bool {
        let lines = locked(&self.lines.0);
        let first = lines.get(&self.key).and_then(Line::first_key_value);
        first.is_some_and(|(number, _)| *number == self.number)
    }

    /// Resolves when this ticket has come to be first, or is first and the lock may be free.
    pub(crate) async fn rung(&self) {
        self.bell.notified().await;
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut lines = locked(&self.lines.0);
        let Some(line) = lines.get_mut(&self.key) else {
            return;
        };
        line.remove(&self.number);
        match line.first_key_value() {
            Some((next, bell)) if *next > self.number => bell.notify_one(),
            Some(_) => {}
            None => drop(lines.remove(&self.key)),
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn only_the_next_in_line_is_rung_and_an_empty_line_is_forgotten() {
        let (lines, key) = (Lines::default(), Key::marker());
        let [first, second, third, fourth] = [(); 4].map(|()| lines.join(key.clone()));
        drop(second);
        assert!(first.is_first() && third.rung().now_or_never().is_none());
        drop(first);
        assert!(third.is_first() && third.rung().now_or_never().is_some());
        assert!(!fourth.is_first() && fourth.rung().now_or_never().is_none());
        drop((third, fourth));
        assert!(!lines.has(&key));
    }
}
