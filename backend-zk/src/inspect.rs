//! Looking at other clients' locks, and breaking them.

use fencelock_core::store::{Inspection, Load, Name, Share};
use fencelock_core::{ErrorKind, Kind, Result};
use futures_util::future::{join_all, try_join_all};
use zookeeper_client as zk;

use crate::error::translate;
use crate::queue::{self, Subject, View};
use crate::session::{CLAIMS_PER_REQUEST, Session};
use crate::{entry, keys};

/// A lock that changes hands between each two of so many reads is held, by someone unknown.
const MAX_LOOKS: usize = 8;

/// The front of a queue.
pub(crate) struct Front {
    /// The paths of the claims that hold.
    pub(crate) holders: Vec<String>,
    /// Whether the first of them [is a claim](is_claim).
    is_claim: bool,
    pub(crate) inspection: Inspection,
}

impl Session {
    pub(crate) async fn inspect(&self, name: &Name) -> Result<Inspection> {
        let front = self.front_of(name).await?;
        Ok(front.map_or_else(free, |front| front.inspection))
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
            let views = names.iter().zip(&locks).zip(self.views(&subjects).await?);
            let fronts = views
                .map(|((name, lock), view)| async move { self.front(name, lock, view?).await });
            for (name, front) in names.iter().zip(join_all(fronts).await) {
                match front {
                    Ok(Some(front)) if front.is_claim => {
                        held.push((name.clone(), front.inspection))
                    }
                    // What we may not read is another application's.
                    Err(error) if error.kind() != ErrorKind::Denied => return Err(error),
                    _ => {}
                }
            }
        }
        Ok(held)
    }

    pub(crate) async fn force(&self, name: &Name) -> Result<bool> {
        let Some(front) = self.front_of(name).await? else {
            return Ok(false);
        };
        let client = self.client().await?;
        let remove = async |path: &String| match client.check_stat(path).await? {
            Some(stat) if is_claim(path, &stat) => match client.delete(path, None).await {
                Err(zk::Error::NoNode) => Ok(false),
                outcome => outcome.map(|()| true),
            },
            _ => Ok(false),
        };
        let removals: Vec<_> = front.holders.iter().map(remove).collect();
        let removed = try_join_all(removals).await.map_err(translate)?;
        Ok(removed.contains(&true))
    }

    async fn front_of(&self, name: &Name) -> Result<Option<Front>> {
        let lock = self.config.keys.lock(name);
        self.catch_up().await?;
        let view = self.view(Subject::Lock(&lock)).await?;
        self.front(name, &lock, view).await
    }

    /// The front of the queue in `view`, or of a later one if its first claim leaves while we look.
    pub(crate) async fn front(
        &self,
        name: &Name,
        lock: &str,
        mut view: View,
    ) -> Result<Option<Front>> {
        let mut looks = 0;
        while let Some(child) = view.claims.first() {
            let first = format!("{lock}/{child}");
            view = self.view(Subject::Claim(&first)).await?;
            looks += 1;
            if view.claims.is_empty() || (view.subject.is_none() && looks < MAX_LOOKS) {
                continue;
            }
            let mut inspection = Inspection::default();
            inspection.held = true;
            let mut data = &[][..];
            if let Some((stored, stat)) = &view.subject {
                data = stored;
                inspection.holder = entry::holder(data);
                // Another library's holder was given no token.
                inspection.number = queue::number(stat).filter(|_| inspection.holder.is_some());
            }
            if name.kind() == Kind::Election {
                inspection.value = entry::note(data).map(str::to_owned);
            }
            inspection.load = load(name.kind(), &view.claims, data);
            let count = inspection.load.map_or(1, |load| load.holders);
            inspection.waiters = Some(view.claims.len() - count);
            let holders = view.claims[..count].iter();
            return Ok(Some(Front {
                holders: holders.map(|child| format!("{lock}/{child}")).collect(),
                is_claim: (view.subject.as_ref()).is_none_or(|(_, stat)| is_claim(&first, stat)),
                inspection,
            }));
        }
        Ok(None)
    }
}

/// Any other node in a queue is somebody's data. It blocks the lock, as it does for Curator, but it
/// is neither listed nor removed.
fn is_claim(path: &str, stat: &zk::Stat) -> bool {
    stat.ephemeral_owner != 0 && entry::sequence(keys::split(path).1).is_some()
}

/// The holders of a read-write lock or a semaphore, given the data of the first.
fn load(kind: Kind, queue: &[String], data: &[u8]) -> Option<Load> {
    let (first, rest) = queue.split_first()?;
    let mut first = entry::share(kind, first)?;
    if kind == Kind::ReadWrite && entry::is_downgraded(data) {
        first = Share::READ;
    }
    Load::of(
        [first]
            .into_iter()
            .chain(entry::shares(kind, rest, first.capacity())),
    )
}

fn free() -> Inspection {
    let mut inspection = Inspection::default();
    inspection.waiters = Some(0);
    inspection
}
