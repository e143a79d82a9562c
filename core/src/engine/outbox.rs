//! The order in which acquires and releases go to the store.

use std::collections::VecDeque;
use std::mem::discriminant;

use foldhash::HashMap;
use tokio::sync::oneshot;

use super::ids::AcquireId;
use crate::clock::Moment;
use crate::error::Result;
use crate::kind::Kind;
use crate::name::Name;
use crate::store::{Answer, Claim, Request, Share};
use crate::token::Token;

/// The `unlock` or `downgrade` that waits for the store's answer, if one does.
pub(crate) type Reply = Option<oneshot::Sender<Result<()>>>;

/// A claim on its way out of the store.
pub(super) struct Release {
    pub(super) claim: Claim,
    /// By when the claim has expired by itself.
    pub(super) give_up: Moment,
    pub(super) failures: u32,
    /// The token of a hold that was unlocked in good faith. If the claim is gone, that was lost.
    pub(super) unlocked: Option<Token>,
    pub(super) reply: Reply,
}

/// Decides which acquires and releases may go to the store next.
///
/// For each name, acquires go in order and in one call at a time, and none goes while a release is
/// outstanding. So a client's fair waiters reach the store in the order of their calls, a try sees
/// every release before it, and a claim whose reply was lost is withdrawn before it is made again.
/// The one exception is [`let_waiters_follow`](Self::let_waiters_follow).
#[derive(Default)]
pub(super) struct Outbox {
    /// Only names with something outstanding.
    names: HashMap<Name, Outstanding>,
    unsent: HashMap<AcquireId, Request>,
    /// Acquires that may have become free to go. `pop_acquire` checks.
    candidates: VecDeque<AcquireId>,
    releases: VecDeque<Release>,
    last_submitted: AcquireId,
}

/// One name's calls that the store has not answered yet.
#[derive(Default)]
struct Outstanding {
    /// An acquire stays at the front until it is answered.
    acquires: VecDeque<AcquireId>,
    /// Announced, ready, under way or failed.
    releases: usize,
    /// The only release is an unlock that is under way, and a claim that queues need not wait for it.
    waiters_may_follow: bool,
    /// Releases that wait for their next attempt.
    failed: Vec<Release>,
    /// When that is. A timer from an earlier pause must not cut this one short, or each of them
    /// would start a series of attempts of its own.
    retry_at: Option<Moment>,
    /// The store had no room for this share, in answer to a call that was made after the acquires
    /// up to this id were submitted.
    no_room: Option<(AcquireId, Share)>,
    /// When the store last answered. Only kept for a lock that can have several holders, since
    /// for any other, one answer stands for all that are behind it.
    progress: Option<Moment>,
    /// Each waits for the releases, and for the acquires up to its id.
    watchers: VecDeque<(AcquireId, oneshot::Sender<()>)>,
}

impl Outbox {
    pub(super) fn last_submitted(&self) -> AcquireId {
        self.last_submitted
    }

    pub(super) fn unsent_count(&self) -> usize {
        self.unsent.len()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.names.is_empty()
    }

    /// At most how many acquires and releases are free to go.
    pub(super) fn ready_count(&self) -> usize {
        self.candidates.len() + self.releases.len()
    }

    pub(super) fn has_work(&self) -> bool {
        self.ready_count() > 0
    }

    pub(super) fn submit(&mut self, request: Request) -> AcquireId {
        let id = self.last_submitted.advance();
        for claim in request.claims() {
            let outstanding = self.names.entry(claim.name.clone()).or_default();
            outstanding.acquires.push_back(id);
            // The store may be back, and the request should not sit out a back-off to learn it.
            self.releases.extend(outstanding.failed.drain(..));
        }
        self.unsent.insert(id, request);
        self.candidates.push_back(id);
        id
    }

    /// Takes an acquire back, if it has not been sent.
    pub(super) fn recall(&mut self, id: AcquireId) -> Option<Request> {
        let request = self.unsent.remove(&id)?;
        self.finish(id, &request);
        Some(request)
    }

    /// The next acquire that is free to go. The caller passes it to `finish` once it is answered.
    pub(super) fn pop_acquire(&mut self) -> Option<(AcquireId, Request)> {
        while let Some(id) = self.candidates.pop_front() {
            let request = self.unsent.get(&id);
            let queues = matches!(request, Some(Request::Queue(_)));
            let is_first = |claim: &Claim| {
                self.names.get(&claim.name).is_some_and(|outstanding| {
                    outstanding.acquires.front() == Some(&id)
                        && (outstanding.releases == 0 || (queues && outstanding.waiters_may_follow))
                })
            };
            if request.is_some_and(|request| request.claims().iter().all(is_first)) {
                return self.unsent.remove_entry(&id);
            }
        }
        None
    }

    /// Up to `most` acquires that stand right behind one that has just been popped, and ask for the
    /// same. They must go in the same call as that one.
    pub(super) fn pop_followers(
        &mut self,
        first: &Request,
        most: usize,
    ) -> Vec<(AcquireId, Request)> {
        if most == 0 {
            return Vec::new();
        }
        let Claim { name, share, .. } = &first.claims()[0];
        let is_alike = |other: &Request| {
            discriminant(other) == discriminant(first) && other.claims()[0].share == *share
        };
        let acquires = self.names.get(name).into_iter().flat_map(|o| &o.acquires);
        let mut followers = Vec::new();
        for id in acquires.skip(1).take(most) {
            if !self.unsent.get(id).is_some_and(is_alike) {
                break;
            }
            followers.extend(self.unsent.remove_entry(id));
        }
        followers
    }

    /// Lets the acquires behind this one go.
    pub(super) fn finish(&mut self, id: AcquireId, request: &Request) {
        for claim in request.claims() {
            if let Some(outstanding) = self.names.get_mut(&claim.name)
                && let Ok(index) = outstanding.acquires.binary_search(&id)
            {
                outstanding.acquires.remove(index);
                self.unblock_next(&claim.name);
            }
        }
    }

    /// Records the least share for which an answer leaves no room. That holds for the acquires up
    /// to `last_submitted`, which were there when the call was made.
    pub(super) fn note_room(&mut self, claim: &Claim, answer: &Answer, last_submitted: AcquireId) {
        let weight = claim.share.weight();
        let capacity = claim.share.capacity();
        let least = match answer {
            Answer::Granted(..) => capacity - weight + 1,
            Answer::Queued(_) => 1,
            Answer::Busy => weight,
        };
        if let Some(outstanding) = self.names.get_mut(&claim.name) {
            outstanding.no_room = Share::new(least, capacity).map(|share| (last_submitted, share));
        }
    }

    /// Whether the store has had no room for one of a try's claims since it was submitted. That
    /// answers it too, so a crowd of tries on one name costs two round trips and not one each.
    pub(super) fn is_known_busy(&self, id: AcquireId, claims: &[Claim]) -> bool {
        claims.iter().any(|Claim { name, share, .. }| {
            let no_room = self.names.get(name).and_then(|o| o.no_room);
            no_room.is_some_and(|(last_submitted, least)| {
                id <= last_submitted
                    && share.capacity() == least.capacity()
                    && share.weight() >= least.weight()
            })
        })
    }

    /// Records that the store has just answered a call for this name.
    pub(super) fn note_progress(&mut self, name: &Name) {
        if name.kind().is_shared()
            && let Some(outstanding) = self.names.get_mut(name)
        {
            outstanding.progress = Some(Moment::now());
        }
    }

    pub(super) fn last_progress(&self, name: &Name) -> Option<Moment> {
        self.names.get(name)?.progress
    }

    /// Holds back this name's acquires for a release that `send_release` will bring, or for a
    /// downgrade, until `finish_release`.
    pub(super) fn announce_release(&mut self, name: &Name) {
        let outstanding = self.names.entry(name.clone()).or_default();
        outstanding.releases += 1;
        outstanding.waiters_may_follow = false;
    }

    pub(super) fn send_release(&mut self, release: Release) {
        self.releases.push_back(release);
    }

    pub(super) fn pop_releases(&mut self, most: usize) -> Vec<Release> {
        let count = most.min(self.releases.len());
        self.releases.drain(..count).collect()
    }

    /// Lets a mutex's next claim go right behind an unlock that has just been popped, if that claim
    /// queues. Should it overtake the unlock after all, it only waits for it in the store.
    pub(super) fn let_waiters_follow(&mut self, releases: &[Release]) {
        for Release {
            claim,
            unlocked,
            failures,
            ..
        } in releases
        {
            if unlocked.is_some()
                && *failures == 0
                && claim.name.kind() == Kind::Mutex
                && let Some(outstanding) = self.names.get_mut(&claim.name)
                && outstanding.releases == 1
            {
                outstanding.waiters_may_follow = true;
                self.candidates.extend(outstanding.acquires.front());
            }
        }
    }

    pub(super) fn finish_release(&mut self, name: &Name) {
        if let Some(outstanding) = self.names.get_mut(name) {
            outstanding.releases -= 1;
            self.unblock_next(name);
        }
    }

    /// Sets a failed release aside until `retry_releases` is called at `due`, or with those that
    /// were set aside before it. Returns the acquires that it held back, which share its failure.
    pub(super) fn delay_release(
        &mut self,
        release: Release,
        due: Moment,
    ) -> Vec<(AcquireId, Request)> {
        let outstanding = self.names.entry(release.claim.name.clone()).or_default();
        if outstanding.failed.is_empty() {
            outstanding.retry_at = Some(due);
        }
        outstanding.failed.push(release);
        outstanding.waiters_may_follow = false;
        outstanding.watchers.clear();
        let held_back: Vec<_> = outstanding.acquires.iter().copied().collect();
        let recall = |id| Some((id, self.recall(id)?));
        held_back.into_iter().filter_map(recall).collect()
    }

    pub(super) fn retry_releases(&mut self, name: &Name, now: Moment) {
        if let Some(outstanding) = self.names.get_mut(name)
            && outstanding.retry_at.is_some_and(|due| due <= now)
        {
            self.releases.extend(outstanding.failed.drain(..));
        }
    }

    /// Resolves once all that is now outstanding for this name has been answered, or a release
    /// has failed. `None` if nothing is outstanding.
    pub(super) fn watch(&mut self, name: &Name) -> Option<oneshot::Receiver<()>> {
        let outstanding = self.names.get_mut(name)?;
        let (sender, receiver) = oneshot::channel();
        let watcher = (self.last_submitted, sender);
        outstanding.watchers.push_back(watcher);
        Some(receiver)
    }

    fn unblock_next(&mut self, name: &Name) {
        let Some(outstanding) = self.names.get_mut(name).filter(|o| o.releases == 0) else {
            return;
        };
        // Dropping a watcher's sender is what wakes it.
        let Some(&first) = outstanding.acquires.front() else {
            self.names.remove(name);
            return;
        };
        let served = outstanding.watchers.partition_point(|(id, _)| *id < first);
        outstanding.watchers.drain(..served);
        self.candidates.push_back(first);
    }
}

#[cfg(test)]
mod tests;
