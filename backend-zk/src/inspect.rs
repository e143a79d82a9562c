//! Looking at other clients' locks, and breaking them.

use fencelock_core::store::{Inspection, Name};
use fencelock_core::{ErrorKind, Holder, Result};
use futures_util::future::join_all;
use zookeeper_client as zk;

use crate::error::translate;
use crate::queue::{self, Subject, View};
use crate::session::{CLAIMS_PER_REQUEST, Session};

/// A lock that changes hands between each two of so many reads is held, by someone unknown.
const MAX_LOOKS: usize = 8;

/// The head of a queue.
struct Head {
    path: String,
    /// A node that is named like a claim and belongs to no session is somebody's data. It blocks
    /// the lock, as it does for Curator, but it is neither listed nor removed.
    is_claim: bool,
    inspection: Inspection,
}

impl Session {
    pub(crate) async fn inspect(&self, name: &Name) -> Result<Inspection> {
        let head = self.head_of(name).await?;
        Ok(head.map_or_else(free, |head| head.inspection))
    }

    pub(crate) async fn list(&self) -> Result<Vec<(Name, Inspection)>> {
        let keys = &self.config.keys;
        self.catch_up().await?;
        let children = match self.client().await?.list_children(keys.root()).await {
            Err(zk::Error::NoNode) => Vec::new(),
            children => children.map_err(translate)?,
        };
        let names: Vec<_> = children
            .iter()
            .filter_map(|child| keys.name(child))
            .collect();
        let mut held = Vec::new();
        for names in names.chunks(10 * CLAIMS_PER_REQUEST) {
            let locks: Vec<_> = names.iter().map(|name| keys.lock(name)).collect();
            let subjects: Vec<_> = locks.iter().map(|lock| Subject::Lock(lock)).collect();
            let views = locks.iter().zip(self.views(&subjects).await?);
            let heads = views.map(|(lock, view)| async move { self.head(lock, view?).await });
            for (name, head) in names.iter().zip(join_all(heads).await) {
                match head {
                    Ok(Some(head)) if head.is_claim => held.push((name.clone(), head.inspection)),
                    // What we may not read is another application's.
                    Err(error) if error.kind() != ErrorKind::Denied => return Err(error),
                    _ => {}
                }
            }
        }
        Ok(held)
    }

    pub(crate) async fn force(&self, name: &Name) -> Result<bool> {
        let Some(head) = self.head_of(name).await?.filter(|head| head.is_claim) else {
            return Ok(false);
        };
        match self.client().await?.delete(&head.path, None).await {
            Ok(()) => Ok(true),
            Err(zk::Error::NoNode) => Ok(false),
            Err(error) => Err(translate(error)),
        }
    }

    async fn head_of(&self, name: &Name) -> Result<Option<Head>> {
        let lock = self.config.keys.lock(name);
        self.catch_up().await?;
        self.head(&lock, self.view(Subject::Lock(&lock)).await?)
            .await
    }

    /// The head of the queue in `view`, or of a later one if that claim leaves while we look.
    async fn head(&self, lock: &str, mut view: View) -> Result<Option<Head>> {
        let mut looks = 0;
        while let Some(child) = view.claims.first() {
            let path = format!("{lock}/{child}");
            let mut inspection = Inspection::default();
            inspection.held = true;
            let waiters = view.claims.len() - 1;
            view = self.view(Subject::Claim(&path)).await?;
            looks += 1;
            let is_claim = match &view.subject {
                Some((data, stat)) => {
                    inspection.holder = Holder::decode(data);
                    // Another library's holder was given no token.
                    inspection.number = queue::number(stat).filter(|_| inspection.holder.is_some());
                    stat.ephemeral_owner != 0
                }
                None if looks < MAX_LOOKS => continue,
                None => true,
            };
            inspection.waiters = Some(waiters);
            return Ok(Some(Head {
                path,
                is_claim,
                inspection,
            }));
        }
        Ok(None)
    }
}

fn free() -> Inspection {
    let mut inspection = Inspection::default();
    inspection.waiters = Some(0);
    inspection
}
