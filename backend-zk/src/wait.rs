//! Waiting for a lock, and for another leader.
//!
//! Dropping a watcher, or the unanswered request for one, removes the watch from the server.

use fencelock_core::store::{Claim, Fit, Name, Share, Waited};
use fencelock_core::{Kind, Result};
use zookeeper_client as zk;

use crate::connection::Connection;
use crate::error::translate;
use crate::ledger::Node;
use crate::queue::{Standing, Subject, View};
use crate::session::Session;
use crate::{entry, keys};

/// A watch on a lock's node and on all of its children. The node need not exist.
struct Events<'a> {
    client: &'a Connection,
    watcher: zk::PersistentWatcher,
}

impl<'a> Events<'a> {
    async fn watch(client: &'a Connection, lock: &str) -> Result<Self> {
        let watcher = client.watch(lock, zk::AddWatchMode::PersistentRecursive);
        let watcher = client.promptly(watcher).await.map_err(translate)?;
        Ok(Self { client, watcher })
    }

    /// `None` once the connection has ended, after which events are missed.
    async fn next(&mut self) -> Option<zk::WatchedEvent> {
        let event = self.client.while_open(self.watcher.changed()).await;
        event.filter(|event| event.event_type != zk::EventType::Session)
    }
}

impl Session {
    pub(crate) async fn wait(&self, claim: &Claim) -> Result<Waited> {
        let Some(Node { path, .. }) = self.ledger().node(claim.id).cloned() else {
            return Ok(Waited::Gone);
        };
        match claim.name.kind() {
            Kind::Semaphore => self.wait_for_room(claim, &path).await,
            _ => self.wait_in_line(claim, &path).await,
        }
    }

    /// Watches the one claim that is in the way, until there is none.
    async fn wait_in_line(&self, claim: &Claim, path: &str) -> Result<Waited> {
        let mut ahead = self.ledger().take_ahead(claim.id);
        let mut seen_downgraded = None;
        loop {
            if let Some(ahead) = ahead {
                // `exists` would leave a watch on a node that is gone for good.
                let client = self.client().await?;
                match client.get_and_watch_data(&ahead).await {
                    Ok((data, _, watcher)) => {
                        // A downgrade before the watch was set fires nothing.
                        let is_news = claim.share == Share::READ
                            && entry::is_downgraded(&data)
                            && seen_downgraded.as_ref() != Some(&ahead);
                        if is_news {
                            seen_downgraded = Some(ahead);
                        } else {
                            client.while_open(watcher.changed()).await;
                        }
                    }
                    Err(zk::Error::NoNode) => {}
                    Err(error) => return Err(translate(error)),
                }
            }
            // The claim ahead may have been a waiter that left, so its end grants nothing.
            let view = self.view(Subject::Claim(path)).await?;
            match self.standing(claim, path, &view).await? {
                Standing::Behind(other) => ahead = Some(other),
                Standing::Holds(number) => return Ok(self.grant(claim, path, &view, number)),
                Standing::Gone => return Ok(Waited::Gone),
            }
        }
    }

    /// The end of any claim ahead may make room. One watch tells of them all, by name, so the
    /// queue is read again only when the claim seems to fit.
    async fn wait_for_room(&self, claim: &Claim, path: &str) -> Result<Waited> {
        let (lock, child) = keys::split(path);
        loop {
            let client = self.client().await?;
            let mut events = Events::watch(&client, lock).await?;
            let view = self.view(Subject::Claim(path)).await?;
            match self.standing(claim, path, &view).await? {
                Standing::Behind(_) => {}
                Standing::Holds(number) => return Ok(self.grant(claim, path, &view, number)),
                Standing::Gone => return Ok(Waited::Gone),
            }
            let mut ahead = view.claims;
            ahead.truncate(ahead.iter().take_while(|other| *other != child).count());
            let mut shares = entry::shares(Kind::Semaphore, &ahead, claim.share.capacity());
            while let Ok(Fit::Behind(_)) = claim.share.fit(&shares)
                && let Some(event) = events.next().await.filter(|event| event.path != path)
            {
                let (parent, changed) = keys::split(&event.path);
                if event.event_type == zk::EventType::NodeDeleted
                    && parent == lock
                    && let Some(index) = ahead.iter().position(|other| other == changed)
                {
                    ahead.remove(index);
                    shares.remove(index);
                }
            }
            // The watch is set anew only in the rare case that this look grants nothing.
            let view = self.view(Subject::Claim(path)).await?;
            if let Standing::Holds(number) = self.standing(claim, path, &view).await? {
                return Ok(self.grant(claim, path, &view, number));
            }
        }
    }

    /// A claim that has lapsed is about to be swept, wherever it stands.
    fn grant(&self, claim: &Claim, path: &str, view: &View, number: u64) -> Waited {
        let mut ledger = self.ledger();
        ledger.locate(claim.id, view.node(path.to_owned()), None);
        match ledger.contains(claim.id) {
            true => Waited::Granted(number),
            false => Waited::Gone,
        }
    }

    pub(crate) async fn leader_changed(&self, name: &Name, seen: Option<u64>) -> Result<()> {
        let (client, lock) = (self.client().await?, self.config.keys.lock(name));
        let mut events = Events::watch(&client, &lock).await?;
        let view = self.view(Subject::Lock(&lock)).await?;
        let front = self.front(name, &lock, view).await?;
        if front.as_ref().and_then(|front| front.inspection.number) != seen {
            return Ok(());
        }
        // Candidates that come and go behind a leader change nothing.
        let leader = front.as_ref().and_then(|front| front.holders.first());
        while let Some(event) = events.next().await
            && leader.is_some_and(|leader| *leader != event.path)
        {}
        Ok(())
    }
}
