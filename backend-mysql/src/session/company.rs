//! Lets the takes and releases that piled up behind one flight share the next ones.
//!
//! Core batches only the calls that are ready at one moment, and a connection has one flight under
//! way at a time.

use std::collections::HashSet;

use fencelock_core::Result;
use fencelock_core::store::{ClaimId, Released};

use super::{Command, Reply, State};
use crate::error::Failure;
use crate::holdings::{Attempt, Holdings, KEYS_PER_FLIGHT};
use crate::lock::Lock;

/// Its releases go first, and then its takes.
#[derive(Default)]
pub(super) struct Company {
    releases: Merged<Lock, Released>,
    takes: Merged<Attempt, Option<u64>>,
    /// The claims in `takes`.
    claims: HashSet<ClaimId>,
}

/// The entries of several commands, and for each command how many are its own.
struct Merged<E, T> {
    entries: Vec<E>,
    replies: Vec<(usize, Reply<Vec<T>>)>,
}

impl Company {
    /// Gives the command back if it must wait for those that are in.
    pub(super) fn admit(&mut self, command: Command) -> Option<Command> {
        match command {
            Command::Take(attempts, reply) if self.has_room_for(&attempts) => {
                let locks = attempts.iter().flatten();
                self.claims.extend(locks.map(|lock| lock.claim));
                self.takes.add(attempts, reply);
            }
            // A release must not overtake the attempt that it withdraws.
            Command::Release(locks, reply)
                if self.releases.entries.len() < KEYS_PER_FLIGHT
                    && !locks.iter().any(|lock| self.claims.contains(&lock.claim)) =>
            {
                self.releases.add(locks, reply);
            }
            command => return Some(command),
        }
        None
    }

    fn has_room_for(&self, attempts: &[Attempt]) -> bool {
        let keys: usize = attempts.iter().map(Vec::len).sum();
        self.takes.replies.is_empty() || self.claims.len() + keys <= KEYS_PER_FLIGHT
    }

    /// Fails if the connection is of no further use.
    pub(super) async fn travel(self, state: &State, holdings: &mut Holdings) -> Result<()> {
        if !self.releases.replies.is_empty() {
            let outcome = holdings.release(&self.releases.entries).await;
            self.releases.answer(outcome, state, holdings)?;
        }
        if !self.takes.replies.is_empty() {
            let outcome = holdings.take(&self.takes.entries).await;
            self.takes.answer(outcome, state, holdings)?;
        }
        Ok(())
    }
}

impl<E, T> Default for Merged<E, T> {
    fn default() -> Self {
        let (entries, replies) = (Vec::new(), Vec::new());
        Self { entries, replies }
    }
}

impl<E, T> Merged<E, T> {
    fn add(&mut self, entries: Vec<E>, reply: Reply<Vec<T>>) {
        self.replies.push((entries.len(), reply));
        self.entries.extend(entries);
    }

    fn answer(
        self,
        outcome: Result<Vec<T>, Failure>,
        state: &State,
        holdings: &Holdings,
    ) -> Result<()> {
        let mut outcome = state.survive(outcome, holdings)?.map(Vec::into_iter);
        for (count, reply) in self.replies {
            let own = outcome.as_mut().map(|all| all.take(count).collect());
            let _ = reply.send(own.map_err(|error| error.clone()));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot;

    use super::*;
    use crate::keys::Key;
    use crate::lock::Role;

    fn lock() -> Lock {
        let (key, claim, role) = (Key::marker(), ClaimId::random(), Role::Mutex);
        Lock { key, claim, role }
    }

    fn take(locks: Vec<Lock>) -> Command {
        Command::Take(vec![locks], oneshot::channel().0)
    }

    fn release(lock: Lock) -> Command {
        Command::Release(vec![lock], oneshot::channel().0)
    }

    #[test]
    fn release_passes_other_takes_but_not_its_own() {
        let (mut company, withdrawn) = (Company::default(), lock());
        assert!(company.admit(take(vec![withdrawn.clone()])).is_none());
        assert!(company.admit(release(lock())).is_none());
        assert!(company.admit(release(withdrawn)).is_some());
    }

    #[test]
    fn takes_stop_at_the_size_of_a_flight() {
        let mut company = Company::default();
        let nearly_full = (1..KEYS_PER_FLIGHT).map(|_| lock()).collect();
        assert!(company.admit(take(nearly_full)).is_none());
        assert!(company.admit(take(vec![lock()])).is_none());
        assert!(company.admit(take(vec![lock()])).is_some());
    }
}
