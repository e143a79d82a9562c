use std::sync::Arc;

use fencelock_core::store::{
    Answer, Claim, ClaimId, Inspection, Name, Released, Renewed, Request, Settings, StoreUrl,
    Waited, async_trait,
};
use fencelock_core::{Guarantees, Result, Store};
use tokio::sync::Mutex;

use crate::bell::{self, Bell};
use crate::config;
use crate::error::{invalid, unavailable};
use crate::folder::Folder;
use crate::queues::{Look, Queues};

/// One client of a folder that the processes of one host keep their locks in.
#[derive(Debug)]
pub struct FileStore {
    description: String,
    queues: Arc<Queues>,
    bell: Arc<Bell>,
    /// Blocking work goes on when its future is dropped. Acquires and releases take turns, so that
    /// a withdrawal cannot overtake the acquire that it withdraws.
    turn: Arc<Mutex<()>>,
}

impl FileStore {
    /// Opens the folder in `file:///dir`, and creates it if it is missing.
    ///
    /// # Errors
    /// `InvalidConfig` for a bad URL or setting, or a path that is not a folder; `Denied` if this
    /// user may not write there; `Unsupported` if another release's format is in it.
    pub async fn connect(url: StoreUrl, settings: Settings) -> Result<Self> {
        let description = url.to_string();
        let opened = Self::open(&url, settings).await;
        let queues = opened.map_err(|error| error.on_store(&description))?;
        if let Some(warning) = queues.folder.network.map(network_warning) {
            tracing::warn!(store = ?description, "{warning}");
        }
        Ok(Self {
            description,
            bell: Arc::new(Bell::new(&queues.folder, queues.client)),
            queues: Arc::new(queues),
            turn: Arc::default(),
        })
    }

    async fn open(url: &StoreUrl, settings: Settings) -> Result<Queues> {
        let path = config::path(url)?;
        settings.check(&config::guarantees())?;
        let timeout = settings.request_timeout;
        let open = blocking(move || {
            let folder = Folder::open(path)?;
            bell::sweep(&folder);
            Ok(Queues::new(folder, settings))
        });
        let opened = tokio::time::timeout(timeout, open).await;
        opened.map_err(|_| unavailable(format!("the file system gave no answer in {timeout:?}")))?
    }

    async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Queues) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let queues = Arc::clone(&self.queues);
        blocking(move || work(&queues)).await
    }

    /// Looks until that settles it, and in between waits for `topic` to be rung.
    async fn watch<T: Send + 'static>(
        &self,
        topic: ClaimId,
        look: impl Fn(&Queues) -> Result<Look<T>> + Clone + Send + 'static,
    ) -> Result<T> {
        // Listening comes before looking, so no news falls in between.
        let mut listener = self.bell.listen(topic);
        loop {
            let (bell, look) = (Arc::clone(&self.bell), look.clone());
            let found = self.call(move |queues| {
                bell.install(&queues.folder)?;
                look(queues)
            });
            match found.await? {
                Look::Settled(outcome) => return Ok(outcome),
                Look::Again(limit) => listener.rung(limit).await,
            }
        }
    }

    async fn batch<I: Clone + Send + 'static, T: Clone + Send + 'static>(
        &self,
        items: &[I],
        work: impl FnOnce(&Queues, &[I]) -> Vec<Result<T>> + Send + 'static,
    ) -> Vec<Result<T>> {
        if items.is_empty() {
            return Vec::new();
        }
        let owned = items.to_vec();
        let results = self.call(move |queues| Ok(work(queues, &owned))).await;
        results.unwrap_or_else(|error| vec![Err(error); items.len()])
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let done = tokio::task::spawn_blocking(work).await;
    done.map_err(unavailable)?
}

fn network_warning(kind: &str) -> String {
    format!(
        "the folder is on {kind}, which other hosts may share, but these locks exclude the \
         processes of this host only; use a local disk, or a store with a server"
    )
}

#[async_trait]
impl Store for FileStore {
    fn describe(&self) -> String {
        self.description.clone()
    }

    fn settings(&self) -> &Settings {
        &self.queues.settings
    }

    fn guarantees(&self) -> Guarantees {
        config::guarantees()
    }

    async fn acquire(&self, requests: &[Request]) -> Vec<Result<Answer>> {
        let turn = Arc::clone(&self.turn).lock_owned().await;
        let acquire = move |queues: &Queues, requests: &[Request]| {
            let _turn = turn;
            queues.acquire(requests)
        };
        self.batch(requests, acquire).await
    }

    async fn wait(&self, claim: &Claim) -> Result<Waited> {
        let (id, claim) = (claim.id, claim.clone());
        self.watch(id, move |queues| queues.place(&claim)).await
    }

    async fn release(&self, claims: &[Claim]) -> Vec<Result<Released>> {
        let turn = Arc::clone(&self.turn).lock_owned().await;
        let release = move |queues: &Queues, claims: &[Claim]| {
            let _turn = turn;
            queues.release(claims)
        };
        self.batch(claims, release).await
    }

    async fn renew(&self, claims: &[Claim]) -> Vec<Result<Renewed>> {
        self.batch(claims, Queues::renew).await
    }

    async fn downgrade(&self, claim: &Claim) -> Result<()> {
        let claim = claim.clone();
        self.call(move |queues| queues.downgrade(&claim)).await
    }

    async fn leader_changed(&self, name: &Name, seen: Option<u64>) -> Result<()> {
        let topic = self.queues.topic(name);
        let topic = topic.ok_or_else(|| invalid("only an election has a leader"))?;
        let name = name.clone();
        let look = move |queues: &Queues| queues.leader(&name, seen);
        self.watch(topic, look).await
    }

    async fn inspect(&self, name: &Name) -> Result<Inspection> {
        let name = name.clone();
        self.call(move |queues| queues.inspect(&name)).await
    }

    async fn list(&self) -> Result<Vec<(Name, Inspection)>> {
        self.call(Queues::list).await
    }

    async fn force(&self, name: &Name) -> Result<bool> {
        let name = name.clone();
        self.call(move |queues| queues.force(&name)).await
    }

    async fn warnings(&self) -> Result<Vec<String>> {
        let network = self.queues.folder.network;
        Ok(network.map(network_warning).into_iter().collect())
    }

    async fn close(&self) {
        let bell = Arc::clone(&self.bell);
        let _ = tokio::task::spawn_blocking(move || bell.remove()).await;
    }
}
