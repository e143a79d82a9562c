//! The locks that one connection holds, and the statements that take and release them.

mod kinds;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use fencelock_core::store::{ClaimId, Released};

pub(crate) use self::kinds::Entered;
use crate::connection::{Connection, Row};
use crate::endpoint::Tables;
use crate::error::Failure;
use crate::keys::{Key, list};
use crate::lock::{Lock, Role};
use crate::{leaders, server};

/// A year, in seconds. The negative timeout that means "for ever" on MySQL fails on MariaDB.
const LONGEST_WAIT: u32 = 365 * 24 * 3600;

/// Keeps a statement far below any usual `max_allowed_packet`.
pub(crate) const KEYS_PER_FLIGHT: usize = 1000;

/// Locks to take all or none of. An attempt on no locks is never granted.
pub(crate) type Attempt = Vec<Lock>;

/// How a wait in the server's queue ended.
pub(crate) enum Turn {
    /// With this rising number.
    Holds(u64),
    /// The claim has its key, and has yet to [`enter`](Holdings::enter).
    First,
    Interrupted,
}

pub(crate) struct Holdings {
    connection: Connection,
    tables: Arc<Tables>,
    /// `GET_LOCK` is recursive, so only this keeps two claims on one connection apart.
    held: HashMap<Key, ClaimId>,
    /// What claims hold beside their keys or in their stead, in the order in which they took it.
    sides: HashMap<ClaimId, Vec<Key>>,
    /// Keys that the server may count as held, though no claim does.
    owed: Vec<Key>,
}

impl Holdings {
    pub(crate) fn new(connection: Connection, tables: Arc<Tables>) -> Self {
        Self {
            connection,
            tables,
            held: HashMap::new(),
            sides: HashMap::new(),
            owed: Vec::new(),
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.held.is_empty() && self.sides.is_empty()
    }

    fn has_key(&self, lock: &Lock) -> bool {
        self.held.get(&lock.key) == Some(&lock.claim)
    }

    /// Tells whether the claim had it.
    fn give_up_key(&mut self, lock: &Lock) -> bool {
        let had_key = self.has_key(lock);
        if had_key {
            self.held.remove(&lock.key);
            if let Role::Sharer(want) = lock.role {
                self.owed.extend(want.sign(&lock.key));
            }
            self.owed.push(lock.key.clone());
        }
        had_key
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
        let rows = self
            .with_token(&format!("SELECT CONCAT_WS(',', {tries}) AS taken"))
            .await?;
        let counts: Vec<usize> = (rows.first().and_then(|row| row.text(0)))
            .and_then(|text| text.split(',').map(|count| count.parse().ok()).collect())
            .filter(|counts: &Vec<_>| counts.len() == attempts.len())
            .ok_or_else(Failure::unexpected_reply)?;
        if !(attempts.iter().zip(&counts)).any(|(locks, count)| is_complete(locks, *count)) {
            return Ok((counts, None));
        }
        Ok((counts, Some(self.number(rows.get(1)).await?)))
    }

    /// Waits in the server's queue. A claim that gets its slots still owes the gate: for as long as
    /// a renewal takes the claim for a waiter, the gate tells it that `wait_timeout` has begun.
    pub(crate) async fn wait(&mut self, lock: Lock) -> Result<Turn, Failure> {
        if let Role::Sharer(want) = lock.role {
            return self.wait_at_gate(&lock, want).await;
        }
        let turn = match (self.wait_for(&lock.key, None).await, &lock.role) {
            (Ok(Some(rows)), Role::Mutex) => self.number(rows.get(1)).await.map(Turn::Holds),
            (Ok(Some(_)), _) => Ok(Turn::First),
            (reply, _) => reply.map(|_| Turn::Interrupted),
        };
        if let Ok(Turn::Interrupted) | Err(_) = turn {
            // An interruption can come just after the grant.
            self.owed.push(lock.key);
            self.settle().await?;
        } else {
            self.held.insert(lock.key, lock.claim);
        }
        turn
    }

    /// Waits for `key`, runs `then` and reads the token row. `None` if the wait was interrupted.
    async fn wait_for(
        &mut self,
        key: &Key,
        then: Option<&str>,
    ) -> Result<Option<Vec<Row>>, Failure> {
        let then = then.map_or_else(String::new, |then| format!("; {then}"));
        let flight = format!("SELECT GET_LOCK({key}, {LONGEST_WAIT}) AS taken{then}");
        let rows = self.with_token(&flight).await?;
        let is_granted = rows.first().and_then(|row| row.text(0)) == Some("1");
        Ok(is_granted.then_some(rows))
    }

    /// Runs `statements`, and then in the same flight reads the token row.
    async fn with_token(&mut self, statements: &str) -> Result<Vec<Row>, Failure> {
        let flight = format!("{statements}; {}", self.tables.tokens.read);
        let reply = self.connection.query(flight).await;
        if reply.as_ref().is_err_and(Failure::is_missing_table) {
            // This flight fails, and the next finds the table.
            self.tables.tokens.advance(&mut self.connection).await?;
        }
        reply
    }

    async fn number(&mut self, token_row: Option<&Row>) -> Result<u64, Failure> {
        let tokens = &self.tables.tokens;
        tokens.number(&mut self.connection, token_row).await
    }

    pub(crate) async fn release(&mut self, locks: &[Lock]) -> Result<Vec<Released>, Failure> {
        let mut leaders = Vec::new();
        let release = |lock: &Lock| {
            // Last taken, first released: whoever gets a key finds free what goes with it.
            let sides = self.sides.remove(&lock.claim).unwrap_or_default();
            let had_sides = !sides.is_empty();
            self.owed.extend(sides.into_iter().rev());
            if had_sides && matches!(lock.role, Role::Leader(_)) {
                leaders.push(lock.clone());
            }
            match self.give_up_key(lock) || had_sides {
                true => Released::Removed,
                false => Released::Absent,
            }
        };
        let released = locks.iter().map(release).collect();
        self.settle().await?;
        leaders::erase(&mut self.connection, &leaders).await?;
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
    pub(crate) async fn settle(&mut self) -> Result<(), Failure> {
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
