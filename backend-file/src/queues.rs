//! The store's calls, as changes to tables. Everything here blocks.

use std::collections::BTreeMap;
use std::time::Duration;

use fencelock_core::store::{
    Answer, Claim, ClaimId, Fit, Inspection, Life, Name, Released, Renewed, Request, Settings,
    Waited,
};
use fencelock_core::{Error, ErrorKind, Holder, Result};

use crate::folder::Folder;
use crate::format::{self, Keys, Shard};
use crate::host::micros;
use crate::shards::Shards;
use crate::table::{Entry, Table, holders, load};

/// Every change rewrites a whole table, so their size is bounded.
const MAX_CLAIMS: usize = 16_384;

/// What a look at a table found.
pub(crate) enum Look<T> {
    Settled(T),
    /// Look again at the next ring, or after this long, when a claim expires unless it is renewed.
    Again(Duration),
}

/// A claim, with the key that the tables know its name by.
struct Keyed<'a> {
    key: String,
    claim: &'a Claim,
}

/// One client's view of the folder.
#[derive(Debug)]
pub(crate) struct Queues {
    pub(crate) folder: Folder,
    pub(crate) settings: Settings,
    pub(crate) client: ClaimId,
    keys: Keys,
    holder: String,
}

impl Queues {
    pub(crate) fn new(folder: Folder, settings: Settings) -> Self {
        Self {
            client: ClaimId::random(),
            keys: Keys::new(&settings.namespace),
            holder: settings.holder().encode(),
            folder,
            settings,
        }
    }

    fn shards(&self) -> Shards<'_> {
        Shards::new(&self.folder, self.settings.request_timeout)
    }

    fn expiry(&self, now: u64) -> u64 {
        // Both were rounded down.
        now + micros(self.settings.ttl) + 2
    }

    /// Sorts claims by shard, each beside its index.
    fn spread<'a>(
        &self,
        claims: impl IntoIterator<Item = (usize, &'a Claim)>,
    ) -> BTreeMap<Shard, Vec<(usize, Keyed<'a>)>> {
        let mut spread = BTreeMap::<_, Vec<_>>::new();
        for (index, claim) in claims {
            let key = self.keys.key(&claim.name);
            let group = spread.entry(Shard::of(&key)).or_default();
            group.push((index, Keyed { key, claim }));
        }
        spread
    }

    /// Applies `edit` to each claim, with one change for each shard. The results are in the order
    /// of the indices.
    fn each<'a, T>(
        &self,
        shards: &mut Shards<'_>,
        claims: impl IntoIterator<Item = (usize, &'a Claim)>,
        edit: impl Fn(&mut Table, u64, usize, &Keyed) -> Result<T>,
    ) -> BTreeMap<usize, Result<T>> {
        let mut results = BTreeMap::new();
        for (shard, group) in self.spread(claims) {
            let edited = shards.change(shard, |table, now| {
                let one = |(index, claim): &(usize, _)| (*index, edit(table, now, *index, claim));
                group.iter().map(one).collect::<Vec<_>>()
            });
            match edited {
                Ok(edited) => results.extend(edited),
                Err(error) => results.extend(group.iter().map(|(i, _)| (*i, Err(error.clone())))),
            }
        }
        results
    }

    fn join(&self, table: &mut Table, now: u64, Keyed { key, claim }: &Keyed) -> Result<()> {
        if table.claims() >= MAX_CLAIMS {
            let cause = format!("the table that this name belongs to has {MAX_CLAIMS} claims");
            return Err(Error::new(ErrorKind::LimitExceeded, cause));
        }
        let entry = Entry {
            id: claim.id,
            expires: self.expiry(now),
            number: table.next_number(),
            share: claim.share,
            value: claim.value.clone(),
            client: self.client,
            holder: self.holder.clone(),
        };
        table.push(key, entry);
        Ok(())
    }

    pub(crate) fn acquire(&self, requests: &[Request]) -> Vec<Result<Answer>> {
        let mut shards = self.shards();
        let numbered = || requests.iter().map(Request::claims).enumerate();
        let singles = numbered().filter(|(_, claims)| claims.len() == 1);
        let singles = singles.map(|(index, claims)| (index, &claims[0]));
        let mut answers = self.each(&mut shards, singles, |table, now, index, keyed| {
            let ahead: Vec<_> = table.queue(&keyed.key).iter().map(|e| e.share).collect();
            // A claim that disagrees on the capacity never enters the queue.
            let answer = match (keyed.claim.share.fit(&ahead)?, &requests[index]) {
                (Fit::Holds, _) => Answer::Granted(vec![table.next_number()], Life::Fresh),
                (Fit::Behind(_), Request::Queue(_)) => Answer::Queued(Life::Fresh),
                (Fit::Behind(_), Request::Try(_)) => return Ok(Answer::Busy),
            };
            self.join(table, now, keyed).map(|()| answer)
        });
        for (index, claims) in numbered().filter(|(_, claims)| claims.len() != 1) {
            answers.insert(index, self.try_all(&mut shards, claims));
        }
        answers.into_values().collect()
    }

    /// Takes the shards in order, so that of several tries for the same mutexes one wins. It looks
    /// first, so that only a try that loses a race has anything to give back.
    fn try_all(&self, shards: &mut Shards<'_>, claims: &[Claim]) -> Result<Answer> {
        let spread = self.spread(claims.iter().enumerate());
        let is_free = |table: &Table, group: &[(usize, Keyed)]| {
            group.iter().all(|(_, c)| table.queue(&c.key).is_empty())
        };
        for (&shard, group) in &spread {
            if !is_free(&shards.read(shard)?, group) {
                return Ok(Answer::Busy);
            }
        }
        let mut numbers = vec![0; claims.len()];
        let mut taken = Vec::new();
        for (&shard, group) in &spread {
            let number = shards.change(shard, |table, now| -> Result<_> {
                if !is_free(table, group) {
                    return Ok(None);
                }
                for (_, claim) in group {
                    self.join(table, now, claim)?;
                }
                Ok(Some(table.next_number()))
            });
            // After an error, core releases every claim.
            let Some(number) = number?? else {
                self.release(&taken)
                    .into_iter()
                    .try_for_each(|r| r.map(drop))?;
                return Ok(Answer::Busy);
            };
            for &(index, _) in group {
                numbers[index] = number;
                taken.push(claims[index].clone());
            }
        }
        Ok(Answer::Granted(numbers, Life::Fresh))
    }

    /// How long it is until a claim with this expiry is gone.
    fn until(&self, expires: Option<u64>) -> Duration {
        let left = |expires: u64| expires.saturating_sub(self.folder.clock.now());
        expires.map_or(Duration::MAX, |expires| {
            Duration::from_micros(left(expires))
        })
    }

    pub(crate) fn place(&self, claim: &Claim) -> Result<Look<Waited>> {
        let key = self.keys.key(&claim.name);
        let table = self.shards().read(Shard::of(&key))?;
        let queue = table.queue(&key);
        Ok(match queue.iter().position(|entry| entry.id == claim.id) {
            None => Look::Settled(Waited::Gone),
            Some(own) if own < holders(queue) => Look::Settled(Waited::Granted(queue[own].number)),
            Some(own) => Look::Again(self.until(queue[own].alarm(&queue[..own]))),
        })
    }

    pub(crate) fn topic(&self, name: &Name) -> Option<ClaimId> {
        format::topic(&self.keys.key(name))
    }

    /// Settled once the leader is another than the one with the number `seen`.
    pub(crate) fn leader(&self, name: &Name, seen: Option<u64>) -> Result<Look<()>> {
        let key = self.keys.key(name);
        let table = self.shards().read(Shard::of(&key))?;
        let leader = table.queue(&key).first();
        Ok(match leader.map(|leader| leader.number) == seen {
            true => Look::Again(self.until(leader.map(|leader| leader.expires))),
            false => Look::Settled(()),
        })
    }

    pub(crate) fn release(&self, claims: &[Claim]) -> Vec<Result<Released>> {
        let claims = claims.iter().enumerate();
        let results = self.each(&mut self.shards(), claims, |table, _, _, keyed| {
            Ok(match table.remove(&keyed.key, keyed.claim.id) {
                true => Released::Removed,
                false => Released::Absent,
            })
        });
        results.into_values().collect()
    }

    pub(crate) fn renew(&self, claims: &[Claim]) -> Vec<Result<Renewed>> {
        let claims = claims.iter().enumerate();
        let results = self.each(&mut self.shards(), claims, |table, now, _, keyed| {
            let Some(entry) = table.find(&keyed.key, keyed.claim.id) else {
                return Ok(Renewed::Gone);
            };
            entry.expires = self.expiry(now);
            Ok(Renewed::Alive(Life::Fresh))
        });
        results.into_values().collect()
    }

    pub(crate) fn downgrade(&self, claim: &Claim) -> Result<()> {
        let key = self.keys.key(&claim.name);
        self.shards().change(Shard::of(&key), |table, _| {
            if let Some(entry) = table.find(&key, claim.id) {
                entry.share = claim.share;
            }
        })
    }

    pub(crate) fn inspect(&self, name: &Name) -> Result<Inspection> {
        let key = self.keys.key(name);
        Ok(inspection(self.shards().read(Shard::of(&key))?.queue(&key)))
    }

    pub(crate) fn list(&self) -> Result<Vec<(Name, Inspection)>> {
        let mut shards = self.shards();
        let mut held = Vec::new();
        for shard in Shard::all() {
            for (key, queue) in shards.read(shard)?.queues {
                held.extend(self.keys.name(&key).map(|name| (name, inspection(&queue))));
            }
        }
        Ok(held)
    }

    pub(crate) fn force(&self, name: &Name) -> Result<bool> {
        let key = self.keys.key(name);
        let remove = |table: &mut Table, _| table.remove_holders(&key);
        self.shards().change(Shard::of(&key), remove)
    }
}

fn inspection(queue: &[Entry]) -> Inspection {
    let mut inspection = Inspection::default();
    inspection.waiters = Some(queue.len() - holders(queue));
    inspection.load = load(queue);
    if let Some(head) = queue.first() {
        inspection.held = true;
        inspection.number = Some(head.number);
        inspection.holder = Holder::decode(head.holder.as_bytes());
        inspection.value = head.value.as_deref().map(str::to_owned);
    }
    inspection
}
