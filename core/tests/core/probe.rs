//! A memory store that records its calls, and misbehaves on request.

use std::future::pending;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fencelock_core::store::{
    Answer, Claim, Inspection, Life, Moment, Name, Released, Renewed, Request, Settings, Waited,
    async_trait,
};
use fencelock_core::{Error, ErrorKind, Guarantees, Locks, MemoryStore, Result, Store};
use tokio::time::sleep;

pub(crate) const TTL: Duration = Duration::from_secs(30);

pub(crate) fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Lets every task run until it waits. The paused clock moves only then.
pub(crate) async fn settle() {
    sleep(ms(1)).await;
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
    Close,
}

#[derive(Clone, Copy)]
pub(crate) enum Quirk {
    SlowReply(Duration),
    Fail,
    Refuse(ErrorKind),
    Hang,
    Panic,
    NoResults,
    /// For `acquire`: a grant without its numbers.
    NoNumbers,
    /// For `renew`: the claim's life has not moved on from this moment.
    StuckAt(Moment),
}

#[derive(Default)]
pub(crate) struct Probe {
    pub(crate) memory: MemoryStore,
    quirks: Mutex<Vec<(Call, Quirk)>>,
    calls: Mutex<Vec<Call>>,
}

impl Probe {
    pub(crate) fn client() -> (Arc<Self>, Locks) {
        let probe = Arc::new(Self::default());
        (Arc::clone(&probe), Locks::new(probe))
    }

    /// Another client of the same store, without quirks.
    pub(crate) fn rival(&self) -> Locks {
        Locks::new(self.memory.clone())
    }

    pub(crate) fn set(&self, call: Call, quirk: Quirk) {
        self.quirks.lock().unwrap().push((call, quirk));
    }

    pub(crate) fn heal(&self) {
        self.quirks.lock().unwrap().clear();
    }

    pub(crate) fn count(&self, call: Call) -> usize {
        let calls = self.calls.lock().unwrap();
        calls.iter().filter(|made| **made == call).count()
    }

    fn begin(&self, call: Call) -> Option<Quirk> {
        self.calls.lock().unwrap().push(call);
        let quirks = self.quirks.lock().unwrap();
        let found = quirks.iter().rfind(|(of, _)| *of == call);
        found.map(|(_, quirk)| *quirk)
    }
}

async fn single<T>(quirk: Option<Quirk>, call: impl Future<Output = Result<T>>) -> Result<T> {
    match quirk {
        Some(Quirk::Fail) => Err(Error::new(ErrorKind::Unavailable, "told to fail")),
        Some(Quirk::Refuse(kind)) => Err(Error::new(kind, "told to refuse")),
        Some(Quirk::Hang) => pending().await,
        Some(Quirk::Panic) => panic!("told to panic"),
        Some(Quirk::SlowReply(delay)) => {
            let result = call.await;
            sleep(delay).await;
            result
        }
        _ => call.await,
    }
}

async fn batch<T>(
    quirk: Option<Quirk>,
    count: usize,
    call: impl Future<Output = Vec<Result<T>>>,
) -> Vec<Result<T>> {
    match single(quirk, async { Ok(call.await) }).await {
        Ok(_) if matches!(quirk, Some(Quirk::NoResults)) => Vec::new(),
        Ok(results) => results,
        Err(error) => (0..count).map(|_| Err(error.clone())).collect(),
    }
}

#[async_trait]
impl Store for Probe {
    fn describe(&self) -> String {
        self.memory.describe()
    }

    fn settings(&self) -> &Settings {
        self.memory.settings()
    }

    fn guarantees(&self) -> Guarantees {
        self.memory.guarantees()
    }

    async fn acquire(&self, requests: &[Request]) -> Vec<Result<Answer>> {
        let quirk = self.begin(Call::Acquire);
        let mut answers = batch(quirk, requests.len(), self.memory.acquire(requests)).await;
        if let Some(Quirk::NoNumbers) = quirk {
            answers.fill(Ok(Answer::Granted(Vec::new(), Life::Fresh)));
        }
        answers
    }

    async fn wait(&self, claim: &Claim) -> Result<Waited> {
        single(self.begin(Call::Wait), self.memory.wait(claim)).await
    }

    async fn release(&self, claims: &[Claim]) -> Vec<Result<Released>> {
        let quirk = self.begin(Call::Release);
        batch(quirk, claims.len(), self.memory.release(claims)).await
    }

    async fn renew(&self, claims: &[Claim]) -> Vec<Result<Renewed>> {
        let quirk = self.begin(Call::Renew);
        let mut results = batch(quirk, claims.len(), self.memory.renew(claims)).await;
        if let Some(Quirk::StuckAt(moment)) = quirk {
            assert!(self.count(Call::Renew) < 1000, "renewals have no pause");
            results.fill(Ok(Renewed::Alive(Life::Since(moment))));
        }
        results
    }

    async fn downgrade(&self, claim: &Claim) -> Result<()> {
        single(self.begin(Call::Downgrade), self.memory.downgrade(claim)).await
    }

    async fn inspect(&self, name: &Name) -> Result<Inspection> {
        single(self.begin(Call::Inspect), self.memory.inspect(name)).await
    }

    async fn disturbed(&self) {
        self.memory.disturbed().await;
    }

    async fn close(&self) {
        self.begin(Call::Close);
    }
}
