use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::oneshot;

use crate::clock::Moment;
use crate::engine::{Entry, no_answer};
use crate::error::{Error, ErrorKind, Result};
use crate::hold::{Ending, Hold};
use crate::owner::Owner;

/// The holds behind one guard, or those that a request has gathered so far. Dropping it leaves
/// them all.
pub(crate) struct Holding {
    owner: Owner,
    entries: Vec<Entry>,
}

impl Holding {
    pub(crate) fn new(owner: Owner) -> Self {
        let entries = Vec::with_capacity(1);
        Self { owner, entries }
    }

    pub(crate) fn add(&mut self, entry: Entry) {
        self.entries.push(entry);
    }

    pub(crate) fn holds(&self) -> impl Iterator<Item = &Arc<Hold>> {
        self.entries.iter().map(|entry| &entry.hold)
    }

    /// A guard always has at least one hold.
    pub(crate) fn first(&self) -> &Hold {
        &self.entries[0].hold
    }

    pub(crate) fn owner(&self) -> Owner {
        self.owner.clone().shared()
    }

    /// Starts the fixed lease, if any, of the holds that this request opened. Returns whether
    /// every hold was still good.
    pub(crate) fn begin(&self, lease: Option<Duration>) -> bool {
        let good = self.valid_for().is_ok();
        if good && let Some(length) = lease {
            self.owner.engine().with(|state| {
                for entry in self.entries.iter().filter(|entry| entry.outermost) {
                    let _ = state.set_lease(&entry.hold, length);
                }
            });
        }
        good
    }

    fn lost_error(&self, hold: &Hold, ending: Ending) -> Error {
        self.owner.engine().blame(ending.error(&hold.name))
    }

    pub(crate) fn is_held(&self) -> bool {
        self.holds().all(|hold| hold.left().is_ok())
    }

    pub(crate) fn valid_for(&self) -> Result<Duration> {
        self.holds().try_fold(Duration::MAX, |least, hold| {
            let left = hold.left().map_err(|why| self.lost_error(hold, why))?;
            Ok(least.min(left))
        })
    }

    pub(crate) fn lost(&self) -> impl Future<Output = ()> + Send + 'static + use<> {
        let ended = |entry: &Entry| {
            let (hold, writes) = (Arc::clone(&entry.hold), entry.writes);
            let timers = self.owner.engine().timers();
            async move { hold.ended(writes, timers).await }
        };
        let mut ends: FuturesUnordered<_> = self.entries.iter().map(ended).collect();
        async move {
            ends.next().await;
        }
    }

    pub(crate) async fn run<F: IntoFuture>(&self, job: F) -> Result<F::Output> {
        let mut job = pin!(job.into_future());
        let mut lost = pin!(self.lost());
        poll_fn(|cx| {
            // Polled for its wake-up. When it is ready, the check fails, as lost is final.
            let _ = lost.as_mut().poll(cx);
            match self.valid_for() {
                Ok(_) => job.as_mut().poll(cx).map(Ok),
                Err(error) => Poll::Ready(Err(error)),
            }
        })
        .await
    }

    pub(crate) fn extend(&self, length: Duration) -> Result<()> {
        self.valid_for()?;
        self.owner
            .engine()
            .with(|state| {
                let mut leased = self.holds().filter(|hold| hold.lease_end().is_some());
                leased.try_for_each(|hold| state.set_lease(hold, length).map_err(|why| (hold, why)))
            })
            .map_err(|(hold, why)| self.lost_error(hold, why))
    }

    /// Trades a writer's entry for a reader's.
    pub(crate) async fn downgrade(self) -> Result<Self> {
        let mut reading = Self::new(self.owner.clone());
        let hold = &self.entries[0].hold;
        reading.add(self.owner.engine().with(|s| s.enter_to_read(hold))?);
        match self.unlock().await {
            // Whichever share the store has for the claim, it covers a reader.
            Err(error) if !error.is_outage() => Err(error),
            _ => reading.valid_for().map(|_| reading),
        }
    }

    pub(crate) async fn unlock(mut self) -> Result<()> {
        let entries = std::mem::take(&mut self.entries);
        let engine = self.owner.engine();
        let mut outcome = Ok(());
        let mut replies = Vec::with_capacity(entries.len());
        engine.with(|state| {
            for entry @ Entry { hold, .. } in &entries {
                let (sender, receiver) = oneshot::channel();
                match state.unlock(entry, Some(sender)) {
                    Some(ending) if outcome.is_ok() => outcome = Err(ending.error(&hold.name)),
                    Some(_) => {}
                    None => replies.push((&hold.name, receiver)),
                }
            }
        });
        let limit = engine.timing.request_timeout;
        let (timers, deadline) = (engine.timers(), Moment::now() + limit);
        for (name, reply) in replies {
            let released = match timers.limit(deadline, reply).await {
                Ok(Ok(released)) => released,
                Ok(Err(_)) => {
                    let cause = "the client stopped before the store confirmed the release";
                    Err(Error::new(ErrorKind::Closed, cause).on_lock(name))
                }
                Err(_) => Err(no_answer(limit).on_lock(name)),
            };
            outcome = outcome.and(released);
        }
        outcome.map_err(|error| engine.blame(error))
    }
}

impl Drop for Holding {
    fn drop(&mut self) {
        if !self.entries.is_empty() {
            let engine = self.owner.engine();
            engine.with(|state| self.entries.iter().for_each(|entry| state.leave(entry)));
        }
    }
}
