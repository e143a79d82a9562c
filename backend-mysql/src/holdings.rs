//! The locks that one connection holds, and the statements that take and release them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use fencelock_core::store::{ClaimId, Released};

use crate::connection::{Connection, Row};
use crate::error::Failure;
use crate::keys::Key;
use crate::server;
use crate::tokens::Tokens;

/// A year, in seconds. The negative timeout that means "for ever" on MySQL fails on MariaDB.
const LONGEST_WAIT: u32 = 365 * 24 * 3600;

/// Keeps a statement far below any usual `max_allowed_packet`.
pub(crate) const KEYS_PER_FLIGHT: usize = 1000;

/// A claim, with its name encoded.
#[derive(Clone, Debug)]
pub(crate) struct Lock {
    pub(crate) key: Key,
    pub(crate) claim: ClaimId,
}

/// Locks to take all or none of. An attempt on no locks is never granted.
pub(crate) type Attempt = Vec<Lock>;

pub(crate) struct Holdings {
    connection: Connection,
    tokens: Arc<Tokens>,
    /// `GET_LOCK` is recursive, so only this keeps two claims on one connection apart.
    held: HashMap<Key, ClaimId>,
    /// Keys that the server may count as held, though no claim does.
    owed: Vec<Key>,
}

impl Holdings {
    pub(crate) fn new(connection: Connection, tokens: Arc<Tokens>) -> Self {
        Self {
            connection,
            tokens,
            held: HashMap::new(),
            owed: Vec::new(),
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    /// Makes each attempt without waiting, and gives the rising number of those that succeed.
    pub(crate) async fn take(&mut self, attempts: &[Attempt]) -> Result<Vec<Option<u64>>, Failure> {
        match self.take_together(attempts).await {
            Err(failure) if failure.is_deadlock() => {}
            outcome => return outcome,
        }
        // Older MySQL looks for deadlocks even at timeout 0 (its bug 87620), and finds one when two
        // connections try each other's locks. A lock was busy, but the error does not say which.
        let mut numbers = Vec::with_capacity(attempts.len());
        for attempt in attempts {
            match self.take_together(std::slice::from_ref(attempt)).await {
                Ok(number) => numbers.extend(number),
                Err(failure) if failure.is_deadlock() => numbers.push(None),
                Err(failure) => return Err(failure),
            }
        }
        Ok(numbers)
    }

    async fn take_together(&mut self, attempts: &[Attempt]) -> Result<Vec<Option<u64>>, Failure> {
        self.settle().await?;
        let attempts = self.without_recursion(attempts);
        let outcome = self.try_locks(&attempts).await;
        let Ok((counts, number)) = outcome else {
            self.owed.extend(keys(&attempts.concat()));
            self.settle().await?;
            return outcome.map(|_| Vec::new());
        };
        let mut numbers = Vec::with_capacity(attempts.len());
        for (locks, count) in attempts.into_iter().zip(counts) {
            let granted = number.filter(|_| is_complete(locks, count));
            if granted.is_some() {
                let entries = locks.iter().map(|lock| (lock.key.clone(), lock.claim));
                self.held.extend(entries);
            } else {
                self.owed.extend(keys(locks).take(count));
            }
            numbers.push(granted);
        }
        self.settle().await?;
        Ok(numbers)
    }

    /// Empties each attempt that names a key which this connection holds or is about to try.
    fn without_recursion<'a>(&self, attempts: &'a [Attempt]) -> Vec<&'a [Lock]> {
        let mut tried = HashSet::new();
        let mut is_new = |key: &'a Key| !self.held.contains_key(key) && tried.insert(key);
        let admit = |locks: &'a Attempt| {
            let admitted = locks.iter().all(|lock| is_new(&lock.key));
            if admitted { locks.as_slice() } else { &[] }
        };
        attempts.iter().map(admit).collect()
    }

    /// Tells how many locks of each attempt were taken, and the number if any got them all.
    async fn try_locks(
        &mut self,
        attempts: &[&[Lock]],
    ) -> Result<(Vec<usize>, Option<u64>), Failure> {
        let tries = list(attempts.iter().map(|locks| count_taken(locks)));
        let rows = self.with_token(&format!("CONCAT_WS(',', {tries})")).await?;
        let counts: Vec<usize> = (rows.first().and_then(|row| row.text(0)))
            .and_then(|text| text.split(',').map(|count| count.parse().ok()).collect())
            .filter(|counts: &Vec<_>| counts.len() == attempts.len())
            .ok_or_else(Failure::unexpected_reply)?;
        if !(attempts.iter().zip(&counts)).any(|(locks, count)| is_complete(locks, *count)) {
            return Ok((counts, None));
        }
        let number = self.tokens.number(&mut self.connection, rows.get(1));
        Ok((counts, Some(number.await?)))
    }

    /// Waits in the server's queue. `None` if the wait was interrupted.
    pub(crate) async fn wait(&mut self, lock: Lock) -> Result<Option<u64>, Failure> {
        let outcome = self.wait_for(&lock.key).await;
        if let Ok(Some(_)) = outcome {
            self.held.insert(lock.key, lock.claim);
        } else {
            // An interruption can come just after the grant.
            self.owed.push(lock.key);
            self.settle().await?;
        }
        outcome
    }

    async fn wait_for(&mut self, key: &Key) -> Result<Option<u64>, Failure> {
        let get_lock = format!("GET_LOCK({key}, {LONGEST_WAIT})");
        let rows = self.with_token(&get_lock).await?;
        if rows.first().and_then(|row| row.text(0)) != Some("1") {
            return Ok(None);
        }
        let number = self.tokens.number(&mut self.connection, rows.get(1));
        number.await.map(Some)
    }

    /// Selects `expression`, and then in the same flight reads the token row.
    async fn with_token(&mut self, expression: &str) -> Result<Vec<Row>, Failure> {
        let flight = format!("SELECT {expression} AS taken; {}", self.tokens.read);
        let reply = self.connection.query(flight).await;
        if reply.as_ref().is_err_and(Failure::is_missing_table) {
            // This flight fails, and the next finds the table.
            self.tokens.advance(&mut self.connection).await?;
        }
        reply
    }

    pub(crate) async fn release(&mut self, locks: Vec<Lock>) -> Result<Vec<Released>, Failure> {
        let release = |lock: Lock| {
            if self.held.get(&lock.key) != Some(&lock.claim) {
                return Released::Absent;
            }
            self.held.remove(&lock.key);
            self.owed.push(lock.key);
            Released::Removed
        };
        let released = locks.into_iter().map(release).collect();
        self.settle().await?;
        Ok(released)
    }

    /// Restarts the server's `wait_timeout`. A lock cannot leave a connection that lives, so
    /// this vouches for all of them.
    pub(crate) async fn ping(&mut self) -> Result<(), Failure> {
        let rows = self.ask(format!("SELECT {}", server::READ_ONLY)).await?;
        server::still_writable(rows.first().and_then(|row| row.text(0)))
    }

    pub(crate) async fn ask(&mut self, sql: String) -> Result<Vec<Row>, Failure> {
        self.settle().await?;
        self.connection.query(sql).await
    }

    /// Releases what is owed. Every other flight waits for this to succeed, so that none keeps a
    /// lock alive that no claim holds.
    async fn settle(&mut self) -> Result<(), Failure> {
        while !self.owed.is_empty() {
            let rest = self.owed.len().saturating_sub(KEYS_PER_FLIGHT);
            let keys = self.owed.iter().skip(rest);
            let sql = format!("DO {}", list(keys.map(|k| format!("RELEASE_LOCK({k})"))));
            let reply = match self.connection.query(&sql).await {
                // A `KILL QUERY` that was meant for the statement before.
                Err(Failure::Refused(1317, _)) => self.connection.query(sql).await,
                reply => reply,
            };
            match reply {
                Ok(_) => self.owed.truncate(rest),
                // Even a refused statement restarts `wait_timeout`, so trying again would keep
                // the locks for as long as the server refuses. Hanging up frees them.
                Err(failure) if self.is_empty() => return Err(Failure::Broken(failure.error())),
                Err(failure) => return Err(failure),
            }
        }
        Ok(())
    }

    pub(crate) async fn close(self) {
        self.connection.close().await;
    }
}

fn is_complete(locks: &[Lock], count: usize) -> bool {
    count > 0 && count == locks.len()
}

fn keys(locks: &[Lock]) -> impl Iterator<Item = Key> {
    locks.iter().map(|lock| lock.key.clone())
}

/// An expression that takes locks in order until one is busy, and is how many it took.
fn count_taken(locks: &[Lock]) -> String {
    if locks.is_empty() {
        return "0".to_owned();
    }
    let steps: String = (locks.iter().enumerate())
        .map(|(taken, lock)| format!("WHEN GET_LOCK({}, 0) IS NOT TRUE THEN {taken} ", lock.key))
        .collect();
    format!("CASE {steps}ELSE {} END", locks.len())
}

pub(crate) fn list(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(", ")
}
