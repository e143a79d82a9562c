//! Carries out plans on a server, and remembers what it learns of each name.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use fencelock_core::store::{ClaimId, Moment, Name, Settings};
use fencelock_core::{Holder, Result};
use tokio::sync::{Semaphore, watch};
use tokio::time::sleep;

use super::leases::{Extensions, latest_server_time, millis, unix_millis};
use super::pace::Pace;
use super::plan::{Author, Edit, Outcome, Plan, View, plan};
use super::queue::{Queue, decode};
use super::races::{Streak, back_off};
use super::{Key, Profile, Record, Records, Reply};
use crate::{Batcher, batch, locked, unexpected_reply, within};

/// How many requests are under way at once, beside those of renewals.
pub(super) const REQUESTS_AT_ONCE: usize = 16;
/// An older reading of the server's clock would lengthen a lease by over 0.4 s.
const OLDEST_CLOCK_READING: Duration = Duration::from_secs(8);
/// How many names without a claim of ours are remembered, at least.
const NAMES_KEPT: usize = 1024;

pub(super) struct Client<R: Records> {
    pub(super) records: R,
    pub(super) settings: Settings,
    pub(super) profile: Profile,
    holder: Holder,
    clock: Mutex<ClockReading>,
    names: Mutex<Names<R::Version>>,
    requests: Semaphore,
    /// When the first of the last rounds of renewal began, if they ran out of time.
    pub(super) unfinished_renewal: Mutex<Option<Moment>>,
}

#[derive(Clone, Copy)]
pub(super) struct ClockReading {
    pub(super) server_time: u64,
    pub(super) sent: Moment,
    pub(super) received: Moment,
}

struct Names<V> {
    states: HashMap<Name, Arc<NameState<V>>>,
    tidy_at: usize,
}

pub(super) struct NameState<V> {
    pub(super) name: Name,
    pub(super) known: watch::Sender<Known<V>>,
    edits: Batcher<Vec<Edit>, Vec<Outcome>>,
    /// Apart from the edits, since a wait is often dropped, and takes its request with it.
    looks: Batcher<(), Arc<Queue>>,
    /// Held by the one waiter that watches or polls for all.
    pub(super) following: tokio::sync::Mutex<()>,
    pub(super) pace: Mutex<Pace>,
}

pub(super) struct Known<V> {
    /// As it once was committed.
    pub(super) queue: Queue,
    version: Option<V>,
    pub(super) learned: Option<Moment>,
    pub(super) extensions: Extensions,
    pub(super) extensions_version: Option<V>,
    pub(super) own: HashMap<ClaimId, OwnClaim>,
    /// When the record was last found to have been written just then.
    written: Option<Moment>,
    streak: Option<Streak>,
    /// When another client last had a claim in the queue, or won a race against this one.
    had_rivals: Option<Moment>,
}

#[derive(Clone, Copy)]
pub(super) struct OwnClaim {
    /// From when it lives for one `ttl`, if it is in the record at all.
    pub(super) life: Moment,
    pub(super) number: Option<u64>,
}

/// Renewals go first.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Usual,
    Renewal,
    /// A renewal that has another way if the record has changed.
    RenewalOnce,
}

impl<V> NameState<V> {
    pub(super) fn key(&self) -> Key {
        Key::Queue(self.name.clone())
    }

    pub(super) fn adopt(&self, claim: ClaimId) {
        let own = OwnClaim {
            life: Moment::now(),
            number: None,
        };
        self.known
            .send_modify(|known| _ = known.own.entry(claim).or_insert(own));
    }

    pub(super) fn disown(&self, claim: ClaimId) {
        self.known.send_modify(|known| _ = known.own.remove(&claim));
    }

    /// Lets other clients write first, if this one has been writing without a break.
    pub(super) async fn give_way(&self, limit: Duration) {
        let (streak, rivals_left) = {
            let known = self.known.borrow();
            let is_empty = known.queue.claims.is_empty();
            (known.streak, known.had_rivals.filter(|_| is_empty))
        };
        if let Some(streak) = streak
            && streak.leave_gap_if_due(rivals_left, limit).await
        {
            self.known.send_modify(|known| known.streak = None);
        }
    }

    pub(super) fn learn(&self, queue: Queue, version: Option<V>) {
        let now = Some(Moment::now());
        self.known.send_modify(|known| {
            for entry in &queue.claims {
                match known.own.get_mut(&entry.id) {
                    Some(own) => own.number = own.number.or(entry.number),
                    None => known.had_rivals = now,
                }
            }
            known.queue = queue;
            known.version = version;
            known.learned = now;
        });
    }

    /// The remembered record, with the remembered extensions.
    pub(super) fn remembered(&self) -> (View, Option<V>)
    where
        V: Clone,
    {
        let known = self.known.borrow();
        let mut view = View::new(known.queue.clone(), None);
        view.add(&known.extensions);
        (view, known.version.clone())
    }
}

impl<R: Records> Client<R> {
    pub(super) async fn start(records: R, settings: Settings) -> Result<Self> {
        let sent = Moment::now();
        let reply = within(settings.request_timeout, records.get(&Key::Switch)).await?;
        let server_time = unix_millis(reply.server_time);
        Ok(Self {
            profile: records.profile(),
            holder: settings.holder(),
            clock: Mutex::new(ClockReading {
                server_time,
                sent,
                received: Moment::now(),
            }),
            names: Mutex::new(Names {
                states: HashMap::new(),
                tidy_at: 0,
            }),
            requests: Semaphore::new(REQUESTS_AT_ONCE),
            unfinished_renewal: Mutex::default(),
            records,
            settings,
        })
    }

    pub(super) fn state(&self, name: &Name) -> Arc<NameState<R::Version>> {
        let Names { states, tidy_at } = &mut *locked(&self.names);
        if states.len() >= *tidy_at {
            states.retain(|_, state| {
                Arc::strong_count(state) > 1 || !state.known.borrow().own.is_empty()
            });
            *tidy_at = 2 * states.len().max(NAMES_KEPT);
        }
        let new = || NameState {
            name: name.clone(),
            known: watch::Sender::new(Known {
                queue: Queue::default(),
                version: None,
                learned: None,
                extensions: Extensions::default(),
                extensions_version: None,
                own: HashMap::new(),
                written: None,
                streak: None,
                had_rivals: None,
            }),
            edits: Batcher::new(Queue::MAX_CLAIMS),
            looks: Batcher::new(usize::MAX),
            following: tokio::sync::Mutex::default(),
            pace: Mutex::default(),
        };
        Arc::clone(
            states
                .entry(name.clone())
                .or_insert_with(|| Arc::new(new())),
        )
    }

    pub(super) fn clock(&self) -> ClockReading {
        *locked(&self.clock)
    }

    pub(super) fn latest_server_time(&self) -> u64 {
        let ClockReading {
            server_time, sent, ..
        } = self.clock();
        latest_server_time(
            server_time,
            millis(self.profile.clock_error),
            millis(sent.elapsed()),
        )
    }

    pub(super) fn is_clock_reading_old(&self) -> bool {
        self.clock().sent.elapsed() > OLDEST_CLOCK_READING
    }

    /// Makes a request, and gives its value and the server's time.
    pub(super) async fn request<T>(
        &self,
        purpose: Purpose,
        call: impl Future<Output = Result<Reply<T>>>,
    ) -> Result<(T, u64)> {
        let _permit = match purpose {
            Purpose::Usual => self.requests.acquire().await.ok(),
            Purpose::Renewal | Purpose::RenewalOnce => None,
        };
        let sent = Moment::now();
        let reply = within(self.settings.request_timeout, call).await?;
        let server_time = unix_millis(reply.server_time);
        let mut clock = locked(&self.clock);
        if sent >= clock.sent {
            *clock = ClockReading {
                server_time,
                sent,
                received: Moment::now(),
            };
        }
        Ok((reply.value, server_time))
    }

    pub(super) async fn read(
        &self,
        state: &NameState<R::Version>,
        purpose: Purpose,
    ) -> Result<(View, Option<Record<R::Version>>)> {
        let (record, server_time) = self
            .request(purpose, self.records.get(&state.key()))
            .await?;
        let queue = record
            .as_ref()
            .map_or(Ok(Queue::default()), |it| Queue::decode(&it.text))?;
        state.learn(queue.clone(), record.as_ref().map(|it| it.version.clone()));
        let mut view = View::new(queue, Some(server_time));
        view.add(&state.known.borrow().extensions);
        Ok((view, record))
    }

    pub(super) async fn read_extensions(
        &self,
        state: &NameState<R::Version>,
        purpose: Purpose,
    ) -> Result<Extensions> {
        let key = Key::Extensions(state.name.clone());
        let (record, _) = self.request(purpose, self.records.get(&key)).await?;
        let decoded = record
            .as_ref()
            .map(|it| decode::<Extensions>(&it.text))
            .transpose()?;
        let extensions = decoded
            .map(|(_, extensions)| extensions)
            .unwrap_or_default();
        state.known.send_modify(|known| {
            known.extensions = extensions.clone();
            known.extensions_version = record.map(|it| it.version);
        });
        Ok(extensions)
    }

    /// Makes edits, in one write with those of the client's other calls on this name.
    pub(super) async fn edit(
        &self,
        state: &NameState<R::Version>,
        edits: Vec<Edit>,
    ) -> Result<Vec<Outcome>> {
        let together = async |calls: Vec<Vec<Edit>>| {
            let committed = self.commit(state, &calls.concat(), Purpose::Usual).await?;
            let (_, outcomes) = committed.ok_or_else(unexpected_reply)?;
            Ok(batch::regroup(outcomes, calls.iter().map(Vec::len)))
        };
        state.edits.call(edits, together).await
    }

    pub(super) async fn edit_one(
        &self,
        state: &NameState<R::Version>,
        edit: Edit,
    ) -> Result<Outcome> {
        self.edit(state, vec![edit])
            .await?
            .pop()
            .ok_or_else(unexpected_reply)
    }

    /// The queue as it is now, after removing the claims that have expired.
    pub(super) async fn look(&self, state: &NameState<R::Version>) -> Result<Arc<Queue>> {
        let together = async |calls: Vec<()>| {
            let (queue, _) = self
                .commit(state, &[], Purpose::Usual)
                .await?
                .ok_or_else(unexpected_reply)?;
            Ok(std::iter::repeat_n(Arc::new(queue), calls.len()).collect())
        };
        state.looks.call_repeatable((), together).await
    }

    /// Follows the plan until the edits are committed. `None` only for [`Purpose::RenewalOnce`].
    pub(super) async fn commit(
        &self,
        state: &NameState<R::Version>,
        edits: &[Edit],
        purpose: Purpose,
    ) -> Result<Option<(Queue, Vec<Outcome>)>> {
        let (mut view, mut version) = state.remembered();
        let mut conflicts = 0;
        loop {
            let author = Author {
                holder: &self.holder,
                ttl: millis(self.settings.ttl),
                latest_server_time: self.latest_server_time(),
                wall_time: unix_millis(SystemTime::now()),
            };
            let must_read = view.read_at.is_none() && self.is_clock_reading_old();
            let mut unconfirmed = None;
            match if must_read {
                Plan::Read
            } else {
                plan(&view, edits, &author)
            } {
                Plan::Read => {}
                Plan::Done(outcomes) => return Ok(Some((view.queue, outcomes))),
                Plan::ReadExtensions => {
                    view.add(&self.read_extensions(state, purpose).await?);
                    view.has_extensions = true;
                    continue;
                }
                Plan::Write(queue, outcomes) => {
                    let text = queue.encode(&state.name);
                    let sent = Moment::now();
                    if let Some(version) =
                        self.write(state, &text, version.as_ref(), purpose).await?
                    {
                        state.learn(queue.clone(), Some(version));
                        return Ok(Some((queue, outcomes)));
                    }
                    if purpose == Purpose::RenewalOnce {
                        return Ok(None);
                    }
                    // A remembered record may just have been old. Otherwise this was a race.
                    if view.read_at.is_some() {
                        conflicts += 1;
                        state.known.send_modify(|known| {
                            known.written = Some(Moment::now());
                            known.had_rivals = known.written;
                        });
                        let round_trip = sent.elapsed() + self.profile.write_interval;
                        back_off(round_trip, conflicts, view.queue.claims.len()).await;
                    }
                    unconfirmed = Some((text, queue, outcomes));
                }
            }
            let (read, record) = self.read(state, purpose).await?;
            if let Some((text, queue, outcomes)) = unconfirmed
                && record.as_ref().is_some_and(|record| record.text == text)
            {
                return Ok(Some((queue, outcomes)));
            }
            view = read;
            version = record.map(|record| record.version);
        }
    }

    async fn write(
        &self,
        state: &NameState<R::Version>,
        text: &str,
        expected: Option<&R::Version>,
        purpose: Purpose,
    ) -> Result<Option<R::Version>> {
        let since_last = state.known.borrow().written.map(Moment::elapsed);
        if let Some(pause) =
            since_last.and_then(|since| self.profile.write_interval.checked_sub(since))
        {
            sleep(pause).await;
        }
        let sent = Moment::now();
        let (version, _) = self
            .request(purpose, self.records.put(&state.key(), text, expected))
            .await?;
        if version.is_some() {
            state.known.send_modify(|known| {
                known.written = Some(Moment::now());
                known.streak = Some(Streak::after_write(known.streak, sent));
            });
        }
        Ok(version)
    }
}
