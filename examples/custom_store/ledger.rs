//! A store in the fewest lines: one list of claims, in the order in which they came.
//!
//! A real one would keep the list in a database. The methods would say the same things to it.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use fencelock::store::{
    Answer, Claim, Inspection, Life, Moment, Name, Namespace, Released, Renewed, Request, Settings,
    StoreUrl, Waited, async_trait,
};
use fencelock::{Guarantees, Reach, Result, Store};
use tokio::sync::Notify;

/// What the clients share, in the place of a server.
#[derive(Default)]
pub(crate) struct Ledger {
    rows: Vec<Row>,
    last_number: u64,
}

struct Row {
    namespace: Namespace,
    claim: Claim,
    number: u64,
    expires: Moment,
    /// Tells the claim behind that this one has gone.
    gone: Arc<Notify>,
}

impl Drop for Row {
    fn drop(&mut self) {
        self.gone.notify_waiters();
    }
}

/// One client of a ledger.
pub(crate) struct LedgerStore {
    ledger: Arc<Mutex<Ledger>>,
    settings: Settings,
}

impl LedgerStore {
    pub(crate) async fn connect(
        ledger: Arc<Mutex<Ledger>>,
        url: StoreUrl,
        settings: Settings,
    ) -> Result<Self> {
        url.finish()?;
        let store = Self { ledger, settings };
        store.settings.check(&store.guarantees())?;
        Ok(store)
    }

    /// The ledger, without the claims that have expired.
    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        let mut ledger = self.ledger.lock().unwrap_or_else(PoisonError::into_inner);
        let now = Moment::now();
        ledger.rows.retain(|row| now < row.expires);
        ledger
    }

    /// The holder of a name, and then its waiters.
    fn queue<'a>(&self, ledger: &'a Ledger, name: &Name) -> Vec<&'a Row> {
        let rows = ledger.rows.iter().filter(|row| row.claim.name == *name);
        rows.filter(|row| row.namespace == self.settings.namespace)
            .collect()
    }

    fn answer(&self, request: &Request) -> Answer {
        let mut ledger = self.ledger();
        let free = request
            .claims()
            .iter()
            .all(|claim| self.queue(&ledger, &claim.name).is_empty());
        if !free && matches!(request, Request::Try(_)) {
            return Answer::Busy;
        }
        ledger.last_number += 1;
        let number = ledger.last_number;
        ledger.rows.extend(request.claims().iter().map(|claim| Row {
            namespace: self.settings.namespace.clone(),
            claim: claim.clone(),
            number,
            expires: Moment::now() + self.settings.ttl,
            gone: Arc::default(),
        }));
        match free {
            true => Answer::Granted(vec![number; request.claims().len()], Life::Fresh),
            false => Answer::Queued(Life::Fresh),
        }
    }
}

#[async_trait]
impl Store for LedgerStore {
    fn describe(&self) -> String {
        "ledger://".to_owned()
    }

    fn settings(&self) -> &Settings {
        &self.settings
    }

    fn guarantees(&self) -> Guarantees {
        let mut guarantees = Guarantees::default();
        guarantees.reach = Reach::Process;
        guarantees.lists_names = false;
        guarantees.forces_unlock = false;
        guarantees.detailed_status = false;
        guarantees.all_kinds = false;
        guarantees
    }

    async fn acquire(&self, requests: &[Request]) -> Vec<Result<Answer>> {
        requests
            .iter()
            .map(|request| Ok(self.answer(request)))
            .collect()
    }

    async fn wait(&self, claim: &Claim) -> Result<Waited> {
        loop {
            let (gone, expires) = {
                let ledger = self.ledger();
                let queue = self.queue(&ledger, &claim.name);
                let ahead = match queue.iter().position(|row| row.claim == *claim) {
                    None => return Ok(Waited::Gone),
                    Some(0) => return Ok(Waited::Granted(queue[0].number)),
                    Some(place) => queue[place - 1],
                };
                // Subscribing before the ledger is unlocked misses no release.
                (Arc::clone(&ahead.gone).notified_owned(), ahead.expires)
            };
            tokio::select! {
                () = gone => {}
                () = expires.reached() => {}
            }
        }
    }

    async fn release(&self, claims: &[Claim]) -> Vec<Result<Released>> {
        let rows = &mut self.ledger().rows;
        let release = |claim: &Claim| {
            let found = rows.iter().position(|row| row.claim == *claim);
            Ok(found
                .map(|index| rows.remove(index))
                .map_or(Released::Absent, |_| Released::Removed))
        };
        claims.iter().map(release).collect()
    }

    async fn renew(&self, claims: &[Claim]) -> Vec<Result<Renewed>> {
        let rows = &mut self.ledger().rows;
        let renew = |claim: &Claim| {
            let Some(row) = rows.iter_mut().find(|row| row.claim == *claim) else {
                return Ok(Renewed::Gone);
            };
            row.expires = Moment::now() + self.settings.ttl;
            Ok(Renewed::Alive(Life::Fresh))
        };
        claims.iter().map(renew).collect()
    }

    async fn inspect(&self, name: &Name) -> Result<Inspection> {
        let mut found = Inspection::default();
        found.held = !self.queue(&self.ledger(), name).is_empty();
        Ok(found)
    }
}
