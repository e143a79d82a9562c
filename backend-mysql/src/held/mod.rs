//! The locks that one connection holds, and the statements that take and release them.
//!
//! This file has the bookkeeping. [`exclusive`] takes mutexes and the lead in elections, and
//! [`slots`] read-write locks and permits.

mod exclusive;
mod process_list;
mod slots;
mod token_read;
mod upkeep;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use fencelock_core::Result;
use fencelock_core::store::{ClaimId, Moment, Released};

use self::token_read::TokenRead;
use crate::connection::{Connection, Query, Row};
use crate::dial::Dialer;
use crate::error::Failure;
use crate::format::{Key, list};
use crate::leaders;
use crate::lock::{Group, KEYS_PER_QUERY, Lock, Role};

/// A year, in seconds. The negative timeout that means "for ever" on MySQL fails on MariaDB.
const LONGEST_WAIT: u32 = 365 * 24 * 3600;

const INTERRUPTED: u16 = 1317;

/// Mutexes to take all or none of.
pub(crate) type Attempt = Vec<Lock>;

/// The numbers of the claims at the front of a group that came in, or why none ever will.
pub(crate) type Entered = Result<Vec<u64>>;

/// How a wait in the server's queue ended.
pub(crate) enum Turn {
    /// The group has its key, and its first claims hold with these numbers. The others have yet to
    /// [`enter`](HeldLocks::enter).
    Reached(Vec<u64>),
    Interrupted,
}

pub(crate) struct HeldLocks {
    connection: Connection,
    dialer: Arc<Dialer>,
    /// When the last check of the server began.
    checked: Moment,
    check_took: Duration,
    /// `GET_LOCK` is recursive, so only this keeps two claims on one connection apart.
    keys: HashMap<Key, ClaimId>,
    /// What claims hold beside their keys or in their stead, in the order in which they took it.
    extra_keys: HashMap<ClaimId, Vec<Key>>,
    /// Keys that the server may count as held, though no claim does.
    unwanted: Vec<Key>,
    token_read: TokenRead,
}

impl HeldLocks {
    pub(crate) fn new(connection: Connection, dialer: Arc<Dialer>, checked: Moment) -> Self {
        Self {
            connection,
            dialer,
            checked,
            check_took: Duration::ZERO,
            keys: HashMap::new(),
            extra_keys: HashMap::new(),
            unwanted: Vec::new(),
            token_read: TokenRead::Unprepared(0),
        }
    }

    /// About how many locks it holds.
    pub(crate) fn len(&self) -> usize {
        self.keys.len() + self.extra_keys.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Makes an attempt for each group without waiting, in one query for each role. A group that
    /// has its key from [`wait`](Self::wait) keeps that until all its claims are in.
    pub(crate) async fn enter(&mut self, groups: &[Group]) -> Result<Vec<Entered>, Failure> {
        let mut mutexes = Vec::new();
        let mut candidates = Vec::new();
        let mut sharers = Vec::new();
        for group in groups {
            match &group.lock.role {
                Role::Mutex => mutexes.push(vec![group.lock.clone()]),
                Role::Leader(value) => candidates.push((&group.lock, &**value)),
                Role::Slots(want) => sharers.push((group, *want)),
            }
        }
        let mut mutexes = one_each(self.take(&mutexes).await, mutexes.len())?;
        let mut candidates = one_each(self.lead(&candidates).await, candidates.len())?;
        let mut sharers = self.take_slots(&sharers).await?.into_iter();
        let outcome = |group: &Group| match group.lock.role {
            Role::Mutex => mutexes.next(),
            Role::Leader(_) => candidates.next(),
            Role::Slots(_) => sharers.next(),
        };
        Ok(groups.iter().filter_map(outcome).collect())
    }

    /// Waits in the server's queue. Claims that get their slots still have the gate, until the next
    /// call: for as long as a renewal takes them for waiters, the gate tells it that `wait_timeout`
    /// has begun.
    pub(crate) async fn wait(&mut self, group: &Group) -> Result<Turn, Failure> {
        match group.lock.role {
            Role::Slots(want) => self.wait_at_gate(group, want).await,
            Role::Mutex | Role::Leader(_) => self.wait_for_key(&group.lock).await,
        }
    }

    pub(crate) async fn release(&mut self, locks: &[Lock]) -> Result<Vec<Released>, Failure> {
        let mut leaders = Vec::new();
        let mut released = Vec::with_capacity(locks.len());
        for lock in locks {
            // Last taken, first released: whoever gets a key finds free what goes with it.
            let extra_keys = self.extra_keys.remove(&lock.claim).unwrap_or_default();
            let had_extra_keys = !extra_keys.is_empty();
            self.unwanted.extend(extra_keys.into_iter().rev());
            if had_extra_keys && matches!(lock.role, Role::Leader(_)) {
                leaders.push(lock.clone());
            }
            released.push(if self.give_up_key(lock) || had_extra_keys {
                Released::Removed
            } else {
                Released::Absent
            });
        }
        self.release_unwanted().await?;
        leaders::erase(&mut self.connection, &leaders).await?;
        self.prepare_token_read_if_due().await;
        Ok(released)
    }

    /// Runs statements that neither take nor release a lock.
    pub(crate) async fn run(&mut self, sql: &str) -> Result<Vec<Row>, Failure> {
        self.release_unwanted().await?;
        self.connection.query(sql).await
    }

    /// Every other query waits for this to succeed, so that none keeps a lock alive that no claim
    /// holds.
    pub(crate) async fn release_unwanted(&mut self) -> Result<(), Failure> {
        while !self.unwanted.is_empty() {
            let count = self.unwanted.len().min(KEYS_PER_QUERY);
            let keys = self.unwanted.iter().take(count);
            // Unlike `CONCAT`, it goes on after a NULL.
            let releases = list(keys.map(|key| format!("RELEASE_LOCK({key})")));
            let releases = format!("CONCAT_WS('', {releases})");
            let query = Query::Evaluate(&releases);
            let reply = match self.connection.send_query(query).await {
                // A `KILL QUERY` that was meant for the statement before.
                Err(Failure::Refused(INTERRUPTED, _)) => self.connection.send_query(query).await,
                reply => reply,
            };
            match reply {
                Ok(_) => drop(self.unwanted.drain(..count)),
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

    fn has_key(&self, lock: &Lock) -> bool {
        self.keys.get(&lock.key) == Some(&lock.claim)
    }

    /// Tells whether the claim had it.
    fn give_up_key(&mut self, lock: &Lock) -> bool {
        let had_key = self.has_key(lock);
        if had_key {
            self.keys.remove(&lock.key);
            if let Role::Slots(want) = lock.role {
                self.unwanted.extend(want.waiter_tag(&lock.key));
            }
            self.unwanted.push(lock.key.clone());
        }
        had_key
    }

    /// Gives up keys that an attempt may have taken, unless a claim holds them.
    fn give_up_unless_held(&mut self, keys: Vec<Key>) {
        if keys.is_empty() {
            return;
        }
        let extra_keys: HashSet<_> = self.extra_keys.values().flatten().collect();
        let is_unheld = |key: &Key| !self.keys.contains_key(key) && !extra_keys.contains(key);
        self.unwanted.extend(keys.into_iter().filter(is_unheld));
    }

    /// Waits for `key`, runs `then` and reads `count` numbers. `None` if the wait was interrupted.
    async fn wait_and_read_numbers(
        &mut self,
        key: &Key,
        then: Option<&str>,
        count: usize,
    ) -> Result<Option<Vec<Row>>, Failure> {
        let then = then.map_or_else(String::new, |then| format!("{then}; "));
        let query = Query::Select {
            expression: &format!("GET_LOCK({key}, {LONGEST_WAIT})"),
            then: &(then + &self.token_read_sql(count)),
        };
        let reply = self.connection.blocking_query(query).await;
        let rows = self.restore_missing_table(reply).await?;
        let is_granted = rows.first().and_then(|row| row.text(0)) == Some("1");
        Ok(is_granted.then_some(rows))
    }

    /// Runs `statements`, and then in the same query reads `count` numbers.
    async fn run_and_read_numbers(
        &mut self,
        statements: &str,
        count: usize,
    ) -> Result<Vec<Row>, Failure> {
        let sql = format!("{statements}; {}", self.token_read_sql(count));
        let reply = self.connection.query(sql).await;
        self.restore_missing_table(reply).await
    }

    /// The query that missed the token table still fails, and the next finds it.
    async fn restore_missing_table(
        &mut self,
        reply: Result<Vec<Row>, Failure>,
    ) -> Result<Vec<Row>, Failure> {
        if reply.as_ref().is_err_and(Failure::is_missing_table) {
            self.dialer.tokens.advance(&mut self.connection, 1).await?;
        }
        reply
    }

    /// The numbers in a row from the token table. Every grant needs one, so this is also where a
    /// server that is no longer the primary is stopped.
    async fn numbers(&mut self, row: Option<&Row>, count: usize) -> Result<Vec<u64>, Failure> {
        if self.is_in_doubt() {
            self.check_server().await?;
        }
        let tokens = &self.dialer.tokens;
        tokens.numbers(&mut self.connection, row, count).await
    }
}

/// Spreads the outcome of a query over its `count` groups of one claim.
fn one_each(
    outcome: Result<Vec<Option<u64>>, Failure>,
    count: usize,
) -> Result<impl Iterator<Item = Entered> + use<>, Failure> {
    let entered = match outcome {
        Ok(numbers) => numbers.iter().map(|n| Ok(Vec::from_iter(*n))).collect(),
        Err(failure) => vec![Err(failure.unless_fatal()?); count],
    };
    Ok(entered.into_iter())
}
