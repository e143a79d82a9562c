//! Taking a lock in any style, and its guard.

use std::time::Duration;

use fencelock::{Error, ErrorKind, Guard, Locks, MultiGuard, Result, Run, Token, WriteGuard};
use fencelock_conformance::history::{GuardId, Style};

use crate::plan::AT_MOST_ONCE;

pub(crate) enum Holding {
    One(Guard),
    Many(MultiGuard),
    Writing(WriteGuard),
    Slot(Run),
}

impl Holding {
    /// Without a `wait` it is a try. A candidate campaigns with `id`.
    pub(crate) async fn take(
        locks: &Locks,
        style: Style,
        names: &[String],
        wait: Option<Duration>,
        id: GuardId,
    ) -> Result<Self> {
        // A zero timeout makes a try of any request.
        let name = &names[0];
        let wait = wait.unwrap_or_default();
        let request = match style {
            Style::Multi => return locks.lock_all(names).timeout(wait).await.map(Self::Many),
            Style::Write | Style::Downgrade => {
                return locks.write(name).timeout(wait).await.map(Self::Writing);
            }
            Style::Once { slot } => {
                let mut request = locks.once(name, slot).timeout(wait);
                if name == AT_MOST_ONCE {
                    request = request.at_most_once();
                }
                let run = request.await?.map(Self::Slot);
                return run.ok_or_else(|| Error::new(ErrorKind::Busy, "the slot is done"));
            }
            Style::Fair => locks.lock(name).fair(),
            Style::Read => locks.read(name),
            Style::Permits { permits, capacity } => {
                locks.semaphore(name, capacity).acquire(permits)
            }
            Style::Campaign => locks.election(name).campaign(id.to_string()),
            _ => locks.lock(name),
        };
        request.timeout(wait).await.map(Self::One)
    }

    pub(super) fn tokens(&self) -> Vec<(String, Token)> {
        match self {
            Self::One(guard) => vec![(guard.name().to_owned(), guard.token())],
            Self::Slot(run) => vec![(run.name().to_owned(), run.token())],
            Self::Many(guard) => (guard.tokens())
                .map(|(name, token)| (name.to_owned(), token))
                .collect(),
            Self::Writing(guard) => vec![(guard.name().to_owned(), guard.token())],
        }
    }

    pub(super) fn is_held(&self) -> bool {
        match self {
            Self::One(guard) => guard.is_held(),
            Self::Many(guard) => guard.is_held(),
            Self::Slot(run) => run.is_held(),
            Self::Writing(guard) => guard.is_held(),
        }
    }

    /// Only a writer has anything to give up.
    pub(super) async fn downgrade(self) -> Result<Self> {
        match self {
            Self::Writing(guard) => guard.downgrade().await.map(Self::One),
            other => Ok(other),
        }
    }

    pub(super) async fn unlock(self) -> Result<()> {
        match self {
            Self::One(guard) => guard.unlock().await,
            Self::Many(guard) => guard.unlock().await,
            Self::Slot(run) => run.unlock().await,
            Self::Writing(guard) => guard.unlock().await,
        }
    }
}
