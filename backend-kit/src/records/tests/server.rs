//! A server that is always equally far away, so that no race is won by luck, and its clients.

use std::collections::HashMap;
use std::ops::Deref;
use std::slice;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use fencelock_core::store::{Answer, Claim, Released, Renewed, Request, Settings, async_trait};
use fencelock_core::{Result, Store};
use futures_util::{StreamExt, stream};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::ms;
use crate::records::{Changes, Key, Profile, Queue, Record, RecordStore, Records, Reply};
use crate::{locked, unavailable};

pub(super) const ROUND_TRIP: Duration = ms(20);
/// What its clock shows when it starts, in Unix milliseconds.
const EPOCH: u64 = 1_000_000_000;

type Slot = watch::Sender<Option<Record<u64>>>;

/// The public fields apply to the clients that are made from then on.
#[derive(Clone)]
pub(super) struct Server {
    pub(super) round_trip: Duration,
    pub(super) profile: Profile,
    pub(super) settings: Settings,
    pub(super) is_shared_with_others: bool,
    records: Arc<Mutex<HashMap<Key, Slot>>>,
    started: Instant,
}

#[derive(Clone, Copy)]
pub(super) enum Trouble {
    Fail,
    /// The request takes this much longer to arrive.
    LateRequest(Duration),
    LateReply(Duration),
    /// The write lands, and is reported as a conflict, as when a driver has repeated it.
    Repeated,
    /// The write is refused, as if another had come first.
    Conflict,
}

/// One client's connection. A call is named `get` or `put`, with a `+` for the extensions.
#[derive(Clone)]
pub(super) struct Link {
    server: Server,
    calls: Arc<Mutex<Vec<&'static str>>>,
    troubles: Arc<Mutex<Vec<(&'static str, Trouble)>>>,
}

#[derive(Clone)]
pub(super) struct Client {
    pub(super) store: Arc<RecordStore<Link>>,
    link: Link,
}

impl Server {
    pub(super) fn new() -> Self {
        Self {
            round_trip: ROUND_TRIP,
            profile: Profile::new(ms(1)),
            settings: Settings::default(),
            is_shared_with_others: false,
            records: Arc::default(),
            started: Instant::now(),
        }
    }

    pub(super) fn watching() -> Self {
        let mut server = Self::new();
        server.profile.watches = true;
        server
    }

    pub(super) fn link(&self) -> Link {
        Link {
            server: self.clone(),
            calls: Arc::default(),
            troubles: Arc::default(),
        }
    }

    pub(super) async fn client(&self) -> Client {
        let link = self.link();
        let store = RecordStore::new(link.clone(), self.settings.clone()).await;
        let store = Arc::new(store.unwrap());
        locked(&link.calls).clear();
        Client { store, link }
    }

    fn slot(&self, key: &Key) -> Slot {
        let mut records = locked(&self.records);
        records.entry(key.clone()).or_default().clone()
    }

    /// The queue that this claim is for.
    pub(super) fn queue(&self, claim: &Claim) -> Queue {
        let record = self.slot(&Key::Queue(claim.name.clone())).borrow().clone();
        Queue::decode(&record.unwrap().text).unwrap()
    }

    /// Changes that queue, as another library might.
    pub(super) fn change(&self, claim: &Claim, change: impl FnOnce(&mut Queue)) {
        let mut queue = self.queue(claim);
        change(&mut queue);
        self.write(&Key::Queue(claim.name.clone()), queue.encode(&claim.name));
    }

    pub(super) fn delete(&self, claim: &Claim) {
        self.slot(&Key::Queue(claim.name.clone()))
            .send_replace(None);
    }

    fn write(&self, key: &Key, text: String) -> u64 {
        let slot = self.slot(key);
        let version = slot.borrow().as_ref().map_or(1, |it| it.version + 1);
        slot.send_replace(Some(Record { text, version }));
        version
    }

    pub(super) fn now(&self) -> u64 {
        EPOCH + u64::try_from(self.started.elapsed().as_millis()).unwrap()
    }
}

impl Link {
    async fn call<T>(
        &self,
        name: &'static str,
        work: impl FnOnce(Option<Trouble>) -> T,
    ) -> Result<Reply<T>> {
        locked(&self.calls).push(name);
        let trouble = locked(&self.troubles)
            .extract_if(.., |it| it.0 == name)
            .next();
        let trouble = trouble.map(|(_, trouble)| trouble);
        sleep(self.server.round_trip / 2).await;
        match trouble {
            Some(Trouble::Fail) => return Err(unavailable("told to fail")),
            Some(Trouble::LateRequest(delay)) => sleep(delay).await,
            _ => {}
        }
        let reply = Reply {
            value: work(trouble),
            server_time: SystemTime::UNIX_EPOCH + ms(self.server.now()),
        };
        if let Some(Trouble::LateReply(delay)) = trouble {
            sleep(delay).await;
        }
        sleep(self.server.round_trip / 2).await;
        Ok(reply)
    }
}

#[async_trait]
impl Records for Link {
    type Version = u64;

    fn describe(&self) -> String {
        "distant://".to_owned()
    }

    fn profile(&self) -> Profile {
        self.server.profile.clone()
    }

    async fn get(&self, key: &Key) -> Result<Reply<Option<Record<u64>>>> {
        let name = if matches!(key, Key::Extensions(_)) {
            "get+"
        } else {
            "get"
        };
        self.call(name, |_| self.server.slot(key).borrow().clone())
            .await
    }

    async fn put(
        &self,
        key: &Key,
        text: &str,
        expected: Option<&u64>,
    ) -> Result<Reply<Option<u64>>> {
        let name = if matches!(key, Key::Extensions(_)) {
            "put+"
        } else {
            "put"
        };
        let replace = |trouble| {
            let version = self.server.slot(key).borrow().as_ref().map(|it| it.version);
            if version.as_ref() != expected || matches!(trouble, Some(Trouble::Conflict)) {
                return None;
            }
            let version = self.server.write(key, text.to_owned());
            (!matches!(trouble, Some(Trouble::Repeated))).then_some(version)
        };
        self.call(name, replace).await
    }

    async fn list(&self) -> Result<Vec<String>> {
        let records = locked(&self.server.records);
        let queues = records
            .iter()
            .filter(|(key, _)| matches!(key, Key::Queue(_)));
        Ok(queues
            .filter_map(|(_, slot)| Some(slot.borrow().clone()?.text))
            .collect())
    }

    async fn watch(&self, key: &Key) -> Result<Changes<u64>> {
        locked(&self.calls).push("watch");
        let mut changes = self.server.slot(key).subscribe();
        if changes.borrow().is_some() {
            changes.mark_changed();
        }
        let next = async |mut changes: watch::Receiver<_>| {
            changes.changed().await.ok()?;
            let record = Option::clone(&changes.borrow_and_update());
            Some((Ok(record), changes))
        };
        Ok(stream::unfold(changes, next).boxed())
    }

    fn is_shared_with_others(&self, _key: &Key) -> bool {
        self.server.is_shared_with_others
    }

    fn warnings(&self) -> Vec<String> {
        vec!["only for tests".to_owned()]
    }

    fn stalled(&self) {
        locked(&self.calls).push("stalled");
    }
}

impl Deref for Client {
    type Target = RecordStore<Link>;

    fn deref(&self) -> &Self::Target {
        &self.store
    }
}

impl Client {
    /// The calls since this was last asked.
    pub(super) fn calls(&self) -> String {
        std::mem::take(&mut *locked(&self.link.calls)).join(" ")
    }

    /// For the next call of this name that has no trouble yet.
    pub(super) fn meet(&self, call: &'static str, trouble: Trouble) {
        locked(&self.link.troubles).push((call, trouble));
    }

    pub(super) async fn try_all(&self, claims: &[Claim]) -> Result<Answer> {
        self.acquire(&[Request::Try(claims.to_vec())])
            .await
            .remove(0)
    }

    /// The number, if it is granted.
    pub(super) async fn try_one(&self, claim: &Claim) -> Option<u64> {
        match self.try_all(slice::from_ref(claim)).await.unwrap() {
            Answer::Granted(numbers, _) => Some(numbers[0]),
            _ => None,
        }
    }

    /// It must be granted. That and the calls before are forgotten.
    pub(super) async fn hold(&self, claim: Claim) -> Claim {
        self.try_one(&claim).await.unwrap();
        self.calls();
        claim
    }

    /// Likewise, but it must be queued.
    pub(super) async fn join(&self, claim: Claim) -> Claim {
        let answer = self
            .acquire(&[Request::Queue(claim.clone())])
            .await
            .remove(0);
        assert!(matches!(answer, Ok(Answer::Queued(_))), "{answer:?}");
        self.calls();
        claim
    }

    pub(super) async fn release_one(&self, claim: &Claim) -> Released {
        self.release(slice::from_ref(claim))
            .await
            .remove(0)
            .unwrap()
    }

    pub(super) async fn renew_one(&self, claim: &Claim) -> Result<Renewed> {
        self.renew(slice::from_ref(claim)).await.remove(0)
    }
}
