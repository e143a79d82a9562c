use std::collections::VecDeque;

use foldhash::HashMap;
use tokio::sync::oneshot;

use crate::clock::Moment;
use crate::error::Result;
use crate::name::Name;
use crate::store::{Answer, Claim, Request, Share};
use crate::token::Token;

/// Numbers requests in the order in which they were submitted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct AskId(u64);

/// A claim on its way out of the store.
pub(super) struct Release {
    pub(super) claim: Claim,
    /// By when the claim has expired by itself.
    pub(super) give_up: Moment,
    pub(super) failures: u32,
    /// The token of a hold that was unlocked in good faith. If the claim is gone, that was lost.
    pub(super) unlocked: Option<Token>,
    /// The `unlock` that waits for the outcome.
    pub(super) reply: Option<oneshot::Sender<Result<()>>>,
}

/// Decides which requests and releases may go to the store next.
///
/// For each name, requests go one at a time and in order, and none goes while a release is
/// outstanding. So a client's fair waiters reach the store in the order of their calls, a try sees
/// every release before it, and a claim whose reply was lost is withdrawn before it is made again.
#[derive(Default)]
pub(super) struct Outbox {
    /// Only names with something outstanding.
    gates: HashMap<Name, Gate>,
    unsent: HashMap<AskId, Request>,
    /// Requests that may have become free to go. `pop_ask` checks.
    candidates: VecDeque<AskId>,
    releases: VecDeque<Release>,
    next: AskId,
}

#[derive(Default)]
struct Gate {
    /// A request stays at the front until it is answered.
    asks: VecDeque<AskId>,
    /// Announced, ready, under way or parked.
    releases: usize,
    /// Releases that failed, and wait for their next attempt.
    parked: Vec<Release>,
    /// When that is. A timer from an earlier pause must not cut this one short, or each of them
    /// would start a series of attempts of its own.
    parked_until: Option<Moment>,
    /// The store had no room for this share, in answer to a request that was sent after all those
    /// below this id were submitted.
    no_room: Option<(AskId, Share)>,
    /// When the last request that the store answered was sent.
    answered: Option<Moment>,
    /// Each waits for the releases, and for the requests below its id.
    watchers: VecDeque<(AskId, oneshot::Sender<()>)>,
}

impl Outbox {
    /// The id that the next request will get.
    pub(super) fn horizon(&self) -> AskId {
        self.next
    }

    pub(super) fn is_idle(&self) -> bool {
        self.gates.is_empty()
    }

    pub(super) fn has_work(&self) -> bool {
        !self.candidates.is_empty() || !self.releases.is_empty()
    }

    pub(super) fn submit(&mut self, request: Request) -> AskId {
        let id = self.next;
        self.next.0 += 1;
        for claim in request.claims() {
            let gate = self.gates.entry(claim.name.clone()).or_default();
            gate.asks.push_back(id);
            // The store may be back, and the request should not sit out a back-off to learn it.
            self.releases.extend(gate.parked.drain(..));
        }
        self.unsent.insert(id, request);
        self.candidates.push_back(id);
        id
    }

    /// Takes a request back, if it has not been sent.
    pub(super) fn recall(&mut self, id: AskId) -> Option<Request> {
        let request = self.unsent.remove(&id)?;
        self.finish(id, &request);
        Some(request)
    }

    /// The next request that is free to go. The caller passes it to `finish` once it is answered.
    pub(super) fn pop_ask(&mut self) -> Option<(AskId, Request)> {
        while let Some(id) = self.candidates.pop_front() {
            let is_first = |claim: &Claim| {
                let gate = self.gates.get(&claim.name);
                gate.is_some_and(|gate| gate.releases == 0 && gate.asks.front() == Some(&id))
            };
            let request = self.unsent.get(&id);
            if request.is_some_and(|request| request.claims().iter().all(is_first)) {
                return self.unsent.remove_entry(&id);
            }
        }
        None
    }

    /// Lets the requests behind this one go.
    pub(super) fn finish(&mut self, id: AskId, request: &Request) {
        for claim in request.claims() {
            if let Some(gate) = self.gates.get_mut(&claim.name)
                && let Ok(index) = gate.asks.binary_search(&id)
            {
                gate.asks.remove(index);
                self.stir(&claim.name);
            }
        }
    }

    /// Records the least share that the answer to a request sent at `horizon` leaves no room for.
    pub(super) fn note_answer(
        &mut self,
        claim: &Claim,
        answer: &Answer,
        horizon: AskId,
        sent: Moment,
    ) {
        let (weight, capacity) = (claim.share.weight(), claim.share.capacity());
        let least = match answer {
            Answer::Granted(..) => capacity - weight + 1,
            Answer::Queued(_) => 1,
            Answer::Busy => weight,
        };
        if let Some(gate) = self.gates.get_mut(&claim.name) {
            gate.no_room = Share::new(least, capacity).map(|share| (horizon, share));
            gate.answered = Some(sent);
        }
    }

    pub(super) fn last_answered(&self, name: &Name) -> Option<Moment> {
        self.gates.get(name)?.answered
    }

    /// Whether the store has had no room for one of a try's claims since it was submitted. That
    /// answers it too, so a crowd of tries on one name costs two round trips and not one each.
    pub(super) fn is_refuted(&self, id: AskId, claims: &[Claim]) -> bool {
        claims.iter().any(|Claim { name, share, .. }| {
            let no_room = self.gates.get(name).and_then(|gate| gate.no_room);
            no_room.is_some_and(|(horizon, least)| {
                id < horizon
                    && share.capacity() == least.capacity()
                    && share.weight() >= least.weight()
            })
        })
    }

    /// Holds back this name's requests for a release that `send_release` will bring, or for a
    /// downgrade, until `finish_release`.
    pub(super) fn announce_release(&mut self, name: &Name) {
        self.gates.entry(name.clone()).or_default().releases += 1;
    }

    pub(super) fn send_release(&mut self, release: Release) {
        self.releases.push_back(release);
    }

    pub(super) fn pop_releases(&mut self, most: usize) -> Vec<Release> {
        let count = most.min(self.releases.len());
        self.releases.drain(..count).collect()
    }

    pub(super) fn finish_release(&mut self, name: &Name) {
        if let Some(gate) = self.gates.get_mut(name) {
            gate.releases -= 1;
            self.stir(name);
        }
    }

    /// Sets a failed release aside until `unpark` is called at `due`, or with those that were set
    /// aside before it. Returns the requests that it held back, which share its failure.
    pub(super) fn park(&mut self, release: Release, due: Moment) -> Vec<(AskId, Request)> {
        let gate = self.gates.entry(release.claim.name.clone()).or_default();
        if gate.parked.is_empty() {
            gate.parked_until = Some(due);
        }
        gate.parked.push(release);
        gate.watchers.clear();
        let held_back: Vec<_> = gate.asks.iter().copied().collect();
        let recall = |id| Some((id, self.recall(id)?));
        held_back.into_iter().filter_map(recall).collect()
    }

    pub(super) fn unpark(&mut self, name: &Name, now: Moment) {
        if let Some(gate) = self.gates.get_mut(name)
            && gate.parked_until.is_some_and(|due| due <= now)
        {
            self.releases.extend(gate.parked.drain(..));
        }
    }

    /// Resolves once all that is now outstanding for this name has been answered, or a release
    /// has failed. `None` if nothing is outstanding.
    pub(super) fn watch(&mut self, name: &Name) -> Option<oneshot::Receiver<()>> {
        let gate = self.gates.get_mut(name)?;
        let (sender, receiver) = oneshot::channel();
        gate.watchers.push_back((self.next, sender));
        Some(receiver)
    }

    fn stir(&mut self, name: &Name) {
        let Some(gate) = self.gates.get_mut(name).filter(|gate| gate.releases == 0) else {
            return;
        };
        // Dropping a watcher's sender is what wakes it.
        let Some(&first) = gate.asks.front() else {
            self.gates.remove(name);
            return;
        };
        let served = gate.watchers.partition_point(|(id, _)| *id <= first);
        gate.watchers.drain(..served);
        self.candidates.push_back(first);
    }
}
