//! A memory store that records its calls, and misbehaves on request.

use std::future::pending;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use fencelock_core::store::{
    Answer, Claim, ClaimId, Inspection, Life, Moment, Name, Released, Renewed, Request, Settings,
    Waited, async_trait,
};
use fencelock_core::{Error, ErrorKind, Guarantees, Kind, Locks, MemoryStore, Result, Store};
use futures_util::FutureExt;
use tokio::time::sleep;

pub(crate) const TTL: Duration = Duration::from_secs(30);

pub(crate) fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Lets every task run until it waits. The paused clock moves only then.
pub(crate) async fn settle() {
    sleep(ms(1)).await;
}

/// Starts a request, which then gets no further poll until it is awaited.
pub(crate) fn poll_once<F: Future + Unpin>(mut request: F) -> F {
    assert!((&mut request).now_or_never().is_none());
    request
}

pub(crate) fn kind<T>(result: Result<T>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind())
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Call {
    Acquire,
    Wait,
    Release,
    Renew,
    Downgrade,
    Inspect,
    Resume,
    Stalled,
    Close,
}

#[derive(Clone, Copy)]
pub(crate) enum Behaviour {
    SlowRequest(Duration),
    SlowReply(Duration),
    Fail,
    /// The call is carried out, and then fails.
    LoseReply,
    FailAfter(Duration),
    Refuse(ErrorKind),
    Hang,
    Panic,
    NoResults,
    /// For `acquire`: a grant without its numbers.
    NoNumbers,
    /// For `renew`: it fails for all claims but the first.
    OnlyFirst,
    /// For `acquire` and `renew`: the claim's life has not moved on from this moment.
    StuckAt(Moment),
}

#[derive(Default)]
pub(crate) struct SpyStore {
    pub(crate) memory: MemoryStore,
    behaviours: Mutex<Vec<(Call, Behaviour)>>,
    /// Each with its number of entries.
    calls: Mutex<Vec<(Call, usize)>>,
    takes_one_claim_at_a_time: bool,
    keeps_order_of_calls: bool,
    /// Only declared, and not enforced.
    pub(crate) max_holders: OnceLock<u32>,
    /// Likewise.
    pub(crate) all_kinds: OnceLock<bool>,
}

impl SpyStore {
    pub(crate) fn client() -> (Arc<Self>, Locks) {
        let spy = Arc::new(Self::default());
        (Arc::clone(&spy), Locks::new(spy))
    }

    /// Like a store that keeps the default of `max_claims_together`.
    pub(crate) fn taking_one_claim_at_a_time() -> Self {
        Self {
            takes_one_claim_at_a_time: true,
            ..Self::default()
        }
    }

    pub(crate) fn keeping_order_of_calls() -> Self {
        Self {
            keeps_order_of_calls: true,
            ..Self::default()
        }
    }

    /// Another client of the same store, which behaves well.
    pub(crate) fn rival(&self) -> Locks {
        Locks::new(self.memory.clone())
    }

    pub(crate) fn set(&self, call: Call, behaviour: Behaviour) {
        self.behaviours.lock().unwrap().push((call, behaviour));
    }

    pub(crate) fn heal(&self) {
        self.behaviours.lock().unwrap().clear();
    }

    pub(crate) fn count(&self, call: Call) -> usize {
        self.sizes(call).len()
    }

    /// How many entries each call had.
    pub(crate) fn sizes(&self, call: Call) -> Vec<usize> {
        let calls = self.calls.lock().unwrap();
        let alike = calls.iter().filter(|(made, _)| *made == call);
        alike.map(|(_, size)| *size).collect()
    }

    fn begin(&self, call: Call) -> Option<Behaviour> {
        self.begin_batch(call, 1)
    }

    fn begin_batch(&self, call: Call, size: usize) -> Option<Behaviour> {
        self.calls.lock().unwrap().push((call, size));
        let behaviours = self.behaviours.lock().unwrap();
        let found = behaviours.iter().rfind(|(of, _)| *of == call);
        found.map(|(_, behaviour)| *behaviour)
    }
}

async fn single<T>(
    behaviour: Option<Behaviour>,
    call: impl Future<Output = Result<T>>,
) -> Result<T> {
    match behaviour {
        Some(Behaviour::Fail) => Err(Error::new(ErrorKind::Unavailable, "told to fail")),
        Some(Behaviour::FailAfter(delay)) => {
            sleep(delay).await;
            Err(Error::new(ErrorKind::Unavailable, "told to fail"))
        }
        Some(Behaviour::LoseReply) => {
            call.await?;
            Err(Error::new(ErrorKind::Unavailable, "told to lose the reply"))
        }
        Some(Behaviour::SlowRequest(delay)) => {
            sleep(delay).await;
            call.await
        }
        Some(Behaviour::Refuse(kind)) => Err(Error::new(kind, "told to refuse")),
        Some(Behaviour::Hang) => pending().await,
        Some(Behaviour::Panic) => panic!("told to panic"),
        Some(Behaviour::SlowReply(delay)) => {
            let result = call.await;
            sleep(delay).await;
            result
        }
        _ => call.await,
    }
}

async fn batch<T>(
    behaviour: Option<Behaviour>,
    count: usize,
    call: impl Future<Output = Vec<Result<T>>>,
) -> Vec<Result<T>> {
    match single(behaviour, async { Ok(call.await) }).await {
        Ok(_) if matches!(behaviour, Some(Behaviour::NoResults)) => Vec::new(),
        Ok(results) => results,
        Err(error) => (0..count).map(|_| Err(error.clone())).collect(),
    }
}

#[async_trait]
impl Store for SpyStore {
    fn describe(&self) -> String {
        self.memory.describe()
    }

    fn settings(&self) -> &Settings {
        self.memory.settings()
    }

    fn guarantees(&self) -> Guarantees {
        let mut guarantees = self.memory.guarantees();
        guarantees.max_holders = self.max_holders.get().copied();
        guarantees.all_kinds = self.all_kinds.get() != Some(&false);
        guarantees
    }

    async fn acquire(&self, requests: &[Request]) -> Vec<Result<Answer>> {
        let behaviour = self.begin_batch(Call::Acquire, requests.len());
        let mut answers = batch(behaviour, requests.len(), self.memory.acquire(requests)).await;
        if let Some(Behaviour::NoNumbers) = behaviour {
            answers.fill(Ok(Answer::Granted(Vec::new(), Life::Fresh)));
        }
        if let Some(Behaviour::StuckAt(moment)) = behaviour {
            for answer in answers.iter_mut().flatten() {
                if let Answer::Granted(_, life) | Answer::Queued(life) = answer {
                    *life = Life::Since(moment);
                }
            }
        }
        answers
    }

    fn max_claims_together(&self, kind: Kind) -> usize {
        if self.takes_one_claim_at_a_time {
            1
        } else {
            self.memory.max_claims_together(kind)
        }
    }

    fn keeps_order_of_calls(&self) -> bool {
        self.keeps_order_of_calls
    }

    async fn wait(&self, claim: &Claim) -> Result<Waited> {
        single(self.begin(Call::Wait), self.memory.wait(claim)).await
    }

    async fn release(&self, claims: &[Claim]) -> Vec<Result<Released>> {
        let behaviour = self.begin_batch(Call::Release, claims.len());
        batch(behaviour, claims.len(), self.memory.release(claims)).await
    }

    async fn renew(&self, claims: &[Claim]) -> Vec<Result<Renewed>> {
        let behaviour = self.begin_batch(Call::Renew, claims.len());
        let mut results = batch(behaviour, claims.len(), self.memory.renew(claims)).await;
        if let Some(Behaviour::StuckAt(moment)) = behaviour {
            assert!(self.count(Call::Renew) < 1000, "renewals have no pause");
            results.fill(Ok(Renewed::Alive(Life::Since(moment))));
        }
        if let Some(Behaviour::OnlyFirst) = behaviour {
            let failure = Err(Error::new(ErrorKind::Unavailable, "told to fail"));
            results
                .iter_mut()
                .skip(1)
                .for_each(|it| *it = failure.clone());
        }
        results
    }

    async fn downgrade(&self, claim: &Claim) -> Result<()> {
        single(self.begin(Call::Downgrade), self.memory.downgrade(claim)).await
    }

    async fn inspect(&self, name: &Name) -> Result<Inspection> {
        single(self.begin(Call::Inspect), self.memory.inspect(name)).await
    }

    async fn list(&self) -> Result<Vec<(Name, Inspection)>> {
        self.memory.list().await
    }

    async fn detach(&self, claim: &Claim, ticket: ClaimId, duration: Duration) -> Result<bool> {
        self.memory.detach(claim, ticket, duration).await
    }

    async fn resume(&self, ticket: ClaimId, claim: &Claim) -> Result<Option<(u64, Life)>> {
        single(self.begin(Call::Resume), self.memory.resume(ticket, claim)).await
    }

    fn stalled(&self) {
        self.begin(Call::Stalled);
    }

    async fn disturbed(&self) {
        self.memory.disturbed().await;
    }

    async fn close(&self) {
        self.begin(Call::Close);
    }
}
