//! One turn of work: lock, read, pause, write back, release.

use std::time::Duration;

use fencelock::{Error, ErrorKind, Guard, MultiGuard, Token};
use fencelock_conformance::history::{Entry, Event, GuardId, Release, Style};
use tokio::time::sleep;

use super::runner::{record, say};
use super::{Worker, give_up};
use crate::Bug;
use crate::protocol::{Access, Errand, FromWorker, now};

/// How often a paused holder looks at its guard. An overlap shorter than this can go unseen.
const GLANCE: Duration = Duration::from_millis(5);

pub(super) struct Request {
    pub(super) style: Style,
    pub(super) names: Vec<String>,
    /// `None` for a try.
    pub(super) wait: Option<Duration>,
    pub(super) pause: Duration,
    /// Otherwise the guard is dropped.
    pub(super) unlocks: bool,
    pub(super) errand: Option<Errand>,
}

#[derive(PartialEq)]
pub(super) enum Turn {
    /// It came as far as writing, whatever the resource said to that.
    Wrote,
    Busy,
    Failed,
}

enum Holding {
    One(Guard),
    Many(MultiGuard),
}

impl Holding {
    fn tokens(&self) -> Vec<(String, Token)> {
        match self {
            Self::One(guard) => vec![(guard.name().to_owned(), guard.token())],
            Self::Many(guard) => (guard.tokens())
                .map(|(name, token)| (name.to_owned(), token))
                .collect(),
        }
    }

    async fn unlock(self) -> fencelock::Result<()> {
        match self {
            Self::One(guard) => guard.unlock().await,
            Self::Many(guard) => guard.unlock().await,
        }
    }
}

impl Worker {
    pub(super) async fn turn(&self, request: &Request) -> Turn {
        let mut holding = match self.acquire(request).await {
            Ok(holding) => holding,
            Err(error) if error.kind() == ErrorKind::Busy => return Turn::Busy,
            Err(error) => {
                self.note(&error);
                return Turn::Failed;
            }
        };
        let (guard, tokens) = (self.new_guard_id(), holding.tokens());
        let at = now();
        let event = Event::Granted {
            guard,
            worker: self.role.worker,
            style: request.style,
            tokens: tokens.clone(),
            held: self.is_held(&holding),
        };
        say(&FromWorker::Record(Entry { at, event }));
        if request.style == Style::Reentrant {
            self.reenter(guard, &mut holding).await;
        }

        let access = |name: &str, token| Access {
            guard,
            name: name.to_owned(),
            token,
        };
        let answered = |name, accepted| {
            record(Event::Answered {
                guard,
                name,
                accepted,
            });
        };
        let mut sets = Vec::new();
        for (name, token) in tokens {
            let read = FromWorker::Read(access(&name, token));
            match self.runner.ask(guard, &read).await {
                Some(set) => sets.push((name, token, set)),
                None => answered(name, false),
            }
        }
        let writes = !sets.is_empty();
        match request.errand {
            Some(errand) if errand.pauses && writes => self.linger(errand, guard, &holding).await,
            _ => sleep(request.pause).await,
        }
        // It writes even if the guard is lost, as does a process that was paused after its check.
        for (name, token, set) in sets {
            let write = FromWorker::Write(access(&name, token), set);
            record(Event::Writing {
                guard,
                name: name.clone(),
            });
            answered(name, self.runner.ask(guard, &write).await.is_some());
        }
        if let Some(errand) = request.errand.filter(|errand| !errand.pauses && writes) {
            say(&FromWorker::Reached(errand.number, guard));
        }
        self.glance(guard, &holding);
        let outcome = self.release(holding, request.unlocks).await;
        record(Event::Released { guard, outcome });
        if writes { Turn::Wrote } else { Turn::Failed }
    }

    async fn acquire(&self, request: &Request) -> fencelock::Result<Holding> {
        let (locks, names) = (&self.locks, &request.names);
        Ok(match (request.style, request.wait) {
            (Style::Multi, Some(wait)) => Holding::Many(locks.lock_all(names).timeout(wait).await?),
            (Style::Multi, None) => Holding::Many(locks.try_lock_all(names).await?),
            (Style::Fair, Some(wait)) => {
                Holding::One(locks.lock(&names[0]).fair().timeout(wait).await?)
            }
            (_, Some(wait)) => Holding::One(locks.lock(&names[0]).timeout(wait).await?),
            (_, None) => Holding::One(locks.try_lock(&names[0]).await?),
        })
    }

    /// Swaps the guard for an inner one, which must keep the lock when the outer one goes.
    async fn reenter(&self, guard: GuardId, holding: &mut Holding) {
        let Holding::One(outer) = holding else { return };
        match outer.owner().lock(outer.name()).await {
            Ok(inner) => {
                let token = inner.token();
                record(Event::Reentered { guard, token });
                *outer = inner;
            }
            Err(error) => self.note(&error),
        }
    }

    async fn linger(&self, errand: Errand, guard: GuardId, holding: &Holding) {
        let before = self.runner.go_ons();
        say(&FromWorker::Reached(errand.number, guard));
        while self.runner.go_ons() == before {
            sleep(GLANCE).await;
            self.glance(guard, holding);
        }
    }

    fn glance(&self, guard: GuardId, holding: &Holding) {
        let at = now();
        if self.is_held(holding) {
            let event = Event::Held { guard };
            say(&FromWorker::Record(Entry { at, event }));
        }
    }

    fn is_held(&self, holding: &Holding) -> bool {
        self.role.bug == Some(Bug::AlwaysHeld)
            || match holding {
                Holding::One(guard) => guard.is_held(),
                Holding::Many(guard) => guard.is_held(),
            }
    }

    async fn release(&self, holding: Holding, unlocks: bool) -> Release {
        if !unlocks {
            return Release::Dropped;
        }
        match holding.unlock().await {
            Ok(()) => Release::Confirmed,
            Err(error) if error.kind() == ErrorKind::Lost => Release::Lost,
            Err(error) if error.kind() == ErrorKind::Unavailable => Release::Unknown,
            Err(error) => give_up(error),
        }
    }

    /// No fault accounts for any other kind of error.
    fn note(&self, error: &Error) {
        match error.kind() {
            ErrorKind::Unavailable | ErrorKind::Lost => record(Event::Failed {
                worker: self.role.worker,
                error: error.to_string(),
            }),
            _ => give_up(error),
        }
    }
}
