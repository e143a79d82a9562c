//! How a connection comes to hold a read-write lock, permits or the lead in an election.

use std::collections::HashSet;
use std::slice;
use std::time::Duration;

use fencelock_core::store::{Inspection, Share};
use fencelock_core::{Kind, Result};
use tokio::time::sleep;

use super::{Holdings, Turn};
use crate::error::{Failure, unavailable};
use crate::keys::Key;
use crate::leaders;
use crate::lock::{Lock, Role};
use crate::slots::{self, Entry, Verdict, Want};

/// The pauses in milliseconds after which an attempt is made again, if it met a holder that was
/// half-way in or out. After the last it counts as busy.
const SECOND_LOOKS: [u64; 5] = [0, 1, 4, 16, 32];

/// The number of a claim that came in, `None` for one that must wait, or why it never will.
pub(crate) type Entered = Result<Option<u64>>;

impl Holdings {
    /// Makes an attempt for each lock without waiting. Those with slots share one flight. A claim
    /// that has its key from [`wait`](Self::wait) keeps that if it does not fit yet.
    pub(crate) async fn enter(&mut self, locks: &[Lock]) -> Result<Vec<Entered>, Failure> {
        let sharers: Vec<_> = (locks.iter())
            .filter_map(|lock| match lock.role {
                Role::Sharer(want) => Some((lock, want)),
                Role::Mutex | Role::Leader(_) => None,
            })
            .collect();
        let mut looks = self.share(&sharers).await?.into_iter();
        let mut all = Vec::with_capacity(locks.len());
        for lock in locks {
            let entered = match &lock.role {
                Role::Mutex => self.take_one(lock).await,
                Role::Leader(value) => self.lead(lock, value).await,
                Role::Sharer(want) => match looks.next() {
                    Some(Look::Settled(number)) => Ok(number),
                    _ => self.look_again(lock, *want).await,
                },
            };
            all.push(match entered {
                Err(failure @ (Failure::Broken(_) | Failure::Demoted)) => return Err(failure),
                entered => entered.map_err(|failure| failure.error()),
            });
        }
        Ok(all)
    }

    async fn take_one(&mut self, lock: &Lock) -> Result<Option<u64>, Failure> {
        let numbers = self.take(&[vec![lock.clone()]]).await?;
        Ok(numbers.first().copied().flatten())
    }

    async fn share(&mut self, sharers: &[(&Lock, Want)]) -> Result<Vec<Look>, Failure> {
        if sharers.is_empty() {
            return Ok(Vec::new());
        }
        self.settle().await?;
        let entries: Vec<_> = (sharers.iter())
            .map(|&(lock, want)| Entry {
                gate: &lock.key,
                want,
                is_head: self.has_key(lock),
            })
            .collect();
        let (verdicts, number) = match self.try_entries(&entries).await {
            Ok(outcome) => outcome,
            Err(failure) => {
                self.owe_unless_held(entries.iter().flat_map(Entry::at_stake));
                self.settle().await?;
                return Err(failure);
            }
        };
        let looks = (sharers.iter().zip(verdicts))
            .map(|(&(lock, want), verdict)| self.record(lock, want, verdict, number))
            .collect();
        self.settle().await?;
        Ok(looks)
    }

    /// What the claim no longer needs is left owing.
    fn record(&mut self, lock: &Lock, want: Want, verdict: Verdict, number: Option<u64>) -> Look {
        match verdict {
            Verdict::Admitted(keys) => {
                self.sides.insert(lock.claim, keys);
                if let Want::Write = want {
                    self.held.insert(lock.key.clone(), lock.claim);
                } else {
                    // Only now that it has its number, so that the next in the queue gets a greater.
                    self.give_up_key(lock);
                }
                Look::Settled(number)
            }
            Verdict::Busy => Look::Settled(None),
            Verdict::Unsure(keys) => {
                self.owed.extend(keys.into_iter().rev());
                Look::Unsure
            }
        }
    }

    /// Waits for the gate, and makes the first attempt in the same flight.
    pub(super) async fn wait_at_gate(&mut self, lock: &Lock, want: Want) -> Result<Turn, Failure> {
        let (gate, is_head) = (&lock.key, true);
        let entry = Entry {
            gate,
            want,
            is_head,
        };
        let turn = self.wait_and_try(lock, &entry).await;
        if let Ok(Turn::Interrupted) | Err(_) = turn {
            self.owed.extend(entry.at_stake());
            self.settle().await?;
        }
        turn
    }

    async fn wait_and_try(&mut self, lock: &Lock, entry: &Entry<'_>) -> Result<Turn, Failure> {
        let Some(rows) = self.wait_for(&lock.key, Some(&entry.sql())).await? else {
            return Ok(Turn::Interrupted);
        };
        let verdict = rows.get(1).and_then(|row| entry.verdict(row));
        let verdict = verdict.ok_or_else(Failure::unexpected_reply)?;
        let number = match verdict {
            Verdict::Admitted(_) => Some(self.number(rows.get(2)).await?),
            Verdict::Busy | Verdict::Unsure(_) => None,
        };
        self.held.insert(lock.key.clone(), lock.claim);
        Ok(match self.record(lock, entry.want, verdict, number) {
            Look::Settled(Some(number)) => Turn::Holds(number),
            Look::Settled(None) | Look::Unsure => Turn::First,
        })
    }

    /// Gives the verdicts, and the number if any entry was admitted.
    async fn try_entries(
        &mut self,
        entries: &[Entry<'_>],
    ) -> Result<(Vec<Verdict>, Option<u64>), Failure> {
        let statements: Vec<_> = entries.iter().map(Entry::sql).collect();
        let rows = self.with_token(&statements.join("; ")).await?;
        let verdicts: Vec<_> = (entries.iter().enumerate())
            .map(|(index, entry)| entry.verdict(rows.get(index)?))
            .collect::<Option<_>>()
            .ok_or_else(Failure::unexpected_reply)?;
        if !verdicts.iter().any(|it| matches!(it, Verdict::Admitted(_))) {
            return Ok((verdicts, None));
        }
        let number = self.number(rows.get(entries.len())).await?;
        Ok((verdicts, Some(number)))
    }

    fn owe_unless_held(&mut self, keys: impl Iterator<Item = Key>) {
        let sides: HashSet<_> = self.sides.values().flatten().collect();
        let is_spare = |key: &Key| !self.held.contains_key(key) && !sides.contains(key);
        self.owed.extend(keys.filter(is_spare));
    }

    async fn look_again(&mut self, lock: &Lock, want: Want) -> Result<Option<u64>, Failure> {
        for pause in SECOND_LOOKS {
            if let Want::Permits(share) = want {
                self.check_capacity(&lock.key, share).await?;
            }
            if pause > 0 {
                sleep(Duration::from_millis(pause)).await;
            }
            if let Some(Look::Settled(number)) = self.share(&[(lock, want)]).await?.pop() {
                return Ok(number);
            }
        }
        Ok(None)
    }

    async fn check_capacity(&mut self, gate: &Key, share: Share) -> Result<(), Failure> {
        let rows = self.ask(slots::semaphore_survey(gate)).await?;
        match rows.first().and_then(slots::capacity) {
            Some(other) if other != share.capacity() => {
                Err(Failure::Other(share.disagreement(other)))
            }
            _ => Ok(()),
        }
    }

    async fn lead(&mut self, lock: &Lock, value: &str) -> Result<Option<u64>, Failure> {
        self.settle().await?;
        let number = if self.has_key(lock) {
            let rows = self.with_token("DO 0").await?;
            self.number(rows.first()).await?
        } else {
            self.tables.leaders.prepare(&mut self.connection).await?;
            match self.take_one(lock).await? {
                Some(number) => number,
                None => return Ok(None),
            }
        };
        self.sides.insert(lock.claim, vec![Key::proof(lock.claim)]);
        let published = (self.tables.leaders).publish(&mut self.connection, lock, number, value);
        if let Err(failure) = published.await {
            self.release(slice::from_ref(lock)).await?;
            return Err(failure);
        }
        Ok(Some(number))
    }

    /// Makes a reader of a writer. Any other claim is left as it is.
    pub(crate) async fn downgrade(&mut self, lock: &Lock) -> Result<(), Failure> {
        self.settle().await?;
        if self.sides.get(&lock.claim) != Some(&vec![slots::writer(&lock.key)]) {
            return Ok(());
        }
        // Every slot was free when the writer came in, and it has had the gate since.
        let slot = lock.key.side(0);
        let take = format!("SELECT GET_LOCK({slot}, 0) AS taken");
        let taken = self.connection.query(take).await.and_then(|rows| {
            let is_taken = rows.first().and_then(|row| row.text(0)) == Some("1");
            let refusal = || Failure::Other(unavailable(format!("someone else holds {slot}")));
            is_taken.then_some(()).ok_or_else(refusal)
        });
        if taken.is_ok() {
            let writer = self.sides.insert(lock.claim, vec![slot]);
            self.owed.extend(writer.into_iter().flatten());
            self.give_up_key(lock);
        } else {
            self.owed.push(slot);
        }
        self.settle().await.and(taken)
    }

    pub(crate) async fn inspect(&mut self, key: &Key, kind: Kind) -> Result<Inspection, Failure> {
        let status = match kind {
            Kind::Mutex => {
                let holder = format!("SELECT IS_USED_LOCK({key}) AS holder");
                self.ask(holder).await?.first().map(|row| {
                    let mut inspection = Inspection::default();
                    inspection.held = row.text(0).is_some();
                    inspection
                })
            }
            Kind::Election => {
                let reply = self.ask(leaders::survey(key)).await;
                Some(self.tables.leaders.status(reply)?)
            }
            Kind::ReadWrite => {
                let rows = self.ask(slots::rw_survey(key)).await?;
                rows.first().and_then(slots::rw_status)
            }
            _ => {
                let rows = self.ask(slots::semaphore_survey(key)).await?;
                rows.first().and_then(slots::semaphore_status)
            }
        };
        status.ok_or_else(Failure::unexpected_reply)
    }
}

enum Look {
    /// With the number, if the claim came in.
    Settled(Option<u64>),
    Unsure,
}
