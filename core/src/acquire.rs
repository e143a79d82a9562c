//! The caller's side of a request: what to ask the engine for, and for how long to wait.

use std::pin::pin;
use std::slice;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::{timeout, timeout_at};
use tracing::Instrument;

use crate::clock::Moment;
use crate::engine::{
    AskId, Engine, Entry, Joined, Order, Outlook, Terms, Ticket, Timing, Tried, no_answer,
};
use crate::error::{Error, ErrorKind, Result};
use crate::holding::Holding;
use crate::name::Name;
use crate::owner::Owner;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Patience {
    Endless,
    For(Duration),
}

/// Everything that a request was built with.
pub(crate) struct Plan {
    pub(crate) owner: Owner,
    /// Sorted, distinct, and at least one.
    pub(crate) names: Vec<Name>,
    pub(crate) terms: Terms,
    pub(crate) order: Order,
    pub(crate) patience: Patience,
    pub(crate) lease: Option<Duration>,
}

impl Plan {
    pub(crate) fn new(owner: Owner, names: Vec<Name>, terms: Terms, order: Order) -> Self {
        Self {
            owner,
            names,
            terms,
            order,
            patience: Patience::Endless,
            lease: None,
        }
    }

    pub(crate) async fn acquire(self) -> Result<Holding> {
        let (engine, start) = (self.engine(), Moment::now());
        let wait = (engine.telemetry).wait(&self.names[0], self.names.len(), start);
        let result = self.take(start).instrument(wait.span.clone()).await;
        wait.end(result.as_ref().map(|holding| holding.first().token));
        if let Err(error) = &result
            && error.kind() == ErrorKind::Busy
            && !self.is_try()
        {
            // Whoever is told "busy" may count on this request having left the queue.
            let _ = timeout(engine.timing.grace(), engine.settled(&self.names)).await;
        }
        result.map_err(|error| engine.blame(error.on_lock(&self.names[0])))
    }

    fn engine(&self) -> &Engine {
        self.owner.engine()
    }

    fn is_try(&self) -> bool {
        self.patience == Patience::For(Duration::ZERO)
    }

    async fn take(&self, start: Moment) -> Result<Holding> {
        self.owner.engine().start()?;
        self.engine().check_kind(self.names[0].kind())?;
        if self.lease == Some(Duration::ZERO) {
            return Err(Error::new(ErrorKind::InvalidConfig, "the lease is zero"));
        }
        loop {
            let holding = if self.is_try() {
                self.try_until(start, self.engine().timing.request_timeout)
                    .await?
            } else {
                self.wait_for_all(start).await?
            };
            // An early name may have been lost during the wait for a later one.
            if holding.begin(self.lease) {
                return Ok(holding);
            }
        }
    }

    async fn wait_for_all(&self, start: Moment) -> Result<Holding> {
        let timing = &self.engine().timing;
        let mut seen_busy = false;
        if self.names.len() > 1 {
            let limit = match self.patience {
                Patience::For(wait) => wait.max(timing.grace()),
                Patience::Endless => Duration::MAX,
            };
            match self.try_until(start, limit).await {
                Err(error) if error.kind() == ErrorKind::Busy => seen_busy = true,
                Err(error) if error.is_outage() && start.elapsed() < limit => {}
                done => return done,
            }
        }
        // One name at a time. Queueing on all at once would deadlock with an owner that holds
        // the first and then asks for the second.
        let mut holding = Holding::new(self.owner.clone());
        for name in &self.names {
            let entry = self.wait_for(name, start, seen_busy).await;
            holding.add(entry.map_err(|error| error.on_lock(name))?);
        }
        Ok(holding)
    }

    async fn wait_for(&self, name: &Name, start: Moment, seen_busy: bool) -> Result<Entry> {
        let engine = self.engine();
        let joined = engine.with(|s| s.join(name, &self.terms, self.owner.caller, self.order));
        let (ticket, reply) = match joined? {
            Joined::Reentered(entry) => return Ok(entry),
            Joined::Waiting(ticket, reply) => (ticket, reply),
        };
        let mut waiting = Waiting {
            engine,
            name,
            ticket,
            reply: Some(reply),
        };
        let deadline = match self.patience {
            Patience::For(wait) => Some(start + wait),
            Patience::Endless => None,
        };
        let ttl = engine.timing.ttl;
        let (mut check, mut awake_since) = (start + ttl / 4, start);
        loop {
            let until = deadline.map_or(check, |deadline| deadline.min(check));
            if let Ok(outcome) = timeout_at(until.on_timer(), waiting.outcome()).await {
                return outcome;
            }
            if deadline.is_some_and(|deadline| deadline <= check) {
                return waiting.give_up(start, seen_busy).await;
            }
            let now = Moment::now();
            if now.since(check) > ttl / 8 {
                // This process was frozen. A call that went unanswered meanwhile shows no outage.
                awake_since = now;
            }
            check = now + ttl / 4;
            match waiting.outlook() {
                Outlook::Failing(trouble) if deadline.is_none() => {
                    let end = trouble.since.max(awake_since) + ttl;
                    if end <= now {
                        return Err(trouble.error);
                    }
                    check = check.min(end);
                }
                Outlook::Taken if now.since(start) >= ttl => {
                    engine.with(|state| state.report_long_wait(name));
                }
                _ => {}
            }
        }
    }

    async fn try_until(&self, start: Moment, limit: Duration) -> Result<Holding> {
        let attempts = async {
            let mut failures = 0;
            loop {
                match self.try_once().await {
                    Ok(Some(holding)) => return Ok(holding),
                    Ok(None) => {}
                    Err(error) if error.is_outage() && failures + 1 < Timing::PROMPT_ATTEMPTS => {
                        failures += 1;
                        tokio::time::sleep(self.engine().timing.pause(failures)).await;
                    }
                    Err(error) => return Err(error),
                }
            }
        };
        let request_timeout = self.engine().timing.request_timeout;
        let limit = limit.min(start.elapsed().saturating_add(request_timeout));
        let (mut attempts, mut since) = (pin!(attempts), start);
        loop {
            if let Ok(outcome) = timeout_at((since + limit).on_timer(), &mut attempts).await {
                return outcome;
            }
            let progress = self.engine().with(|state| state.progress(&self.names[0]));
            since = progress
                .filter(|at| *at > since)
                .ok_or_else(|| no_answer(limit))?;
        }
    }

    /// `None` if it must be done again.
    async fn try_once(&self) -> Result<Option<Holding>> {
        let (engine, caller) = (self.engine(), self.owner.caller);
        let mut holding = Holding::new(self.owner.clone());
        let asked = engine.with(|state| {
            state.check_open()?;
            let mut needed = Vec::with_capacity(self.names.len());
            for name in &self.names {
                match state.reenter(name, self.terms.share, caller)? {
                    Some(entry) => holding.add(entry),
                    None => needed.push(name.clone()),
                }
            }
            Ok::<_, Error>(
                (!needed.is_empty()).then(|| state.begin_try(needed, &self.terms, caller)),
            )
        })?;
        let Some((id, reply)) = asked else {
            return Ok(Some(holding));
        };
        let mut trying = Trying {
            engine,
            id,
            reply: Some(reply),
        };
        match receive(&mut trying.reply).await? {
            Tried::Taken(entries) => {
                entries.into_iter().for_each(|entry| holding.add(entry));
                Ok(Some(holding))
            }
            Tried::Again => Ok(None),
            Tried::Busy => Err(Error::new(
                ErrorKind::Busy,
                match self.names.len() {
                    1 => "it is held or waited for".to_owned(),
                    n => format!("it, or another of these {n} names, is held or waited for"),
                },
            )),
        }
    }
}

/// Awaits the engine's reply, and empties the slot so that no destructor looks for it again.
async fn receive<T>(slot: &mut Option<oneshot::Receiver<Result<T>>>) -> Result<T> {
    let reply = match slot {
        Some(receiver) => receiver.await.ok(),
        None => None,
    };
    *slot = None;
    reply.unwrap_or_else(|| Err(Error::new(ErrorKind::Closed, "the client has stopped")))
}

/// A waiter in the engine. Dropping it takes the waiter out, and gives back a grant that it has
/// not collected.
struct Waiting<'a> {
    engine: &'a Engine,
    name: &'a Name,
    ticket: Ticket,
    reply: Option<oneshot::Receiver<Result<Entry>>>,
}

impl Waiting<'_> {
    async fn outcome(&mut self) -> Result<Entry> {
        receive(&mut self.reply).await
    }

    fn outlook(&self) -> Outlook {
        self.engine.with(|s| s.outlook(self.name, self.ticket))
    }

    /// The timeout has passed. Tells a busy lock from a broken store.
    async fn give_up(&mut self, start: Moment, seen_busy: bool) -> Result<Entry> {
        let (engine, name) = (self.engine, self.name);
        if !seen_busy && matches!(self.outlook(), Outlook::Unanswered) {
            let grace = start + engine.timing.grace();
            tokio::select! {
                biased;
                outcome = self.outcome() => return outcome,
                () = engine.settled(slice::from_ref(name)) => {}
                () = grace.reached() => {}
            }
        }
        let outlook = self.outlook();
        // Once a waiter is granted, the outlook is no longer about it.
        if let Some(Ok(outcome)) = self.reply.as_mut().map(oneshot::Receiver::try_recv) {
            self.reply = None;
            return outcome;
        }
        let waited = Duration::from_millis(start.elapsed().as_millis().try_into().unwrap_or(0));
        let seen_busy = seen_busy || engine.with(|state| state.progress(name)) >= Some(start);
        Err(match outlook {
            Outlook::Failing(trouble) => trouble.error,
            Outlook::Unanswered if !seen_busy => no_answer(waited),
            _ => Error::new(ErrorKind::Busy, format!("still taken after {waited:?}")),
        })
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        let Some(reply) = &mut self.reply else { return };
        self.engine.with(|state| {
            state.cancel_wait(self.name, self.ticket);
            if let Ok(Ok(entry)) = reply.try_recv() {
                state.leave(&entry);
            }
        });
    }
}

/// Like [`Waiting`], for a try.
struct Trying<'a> {
    engine: &'a Engine,
    id: AskId,
    reply: Option<oneshot::Receiver<Result<Tried>>>,
}

impl Drop for Trying<'_> {
    fn drop(&mut self) {
        let Some(reply) = &mut self.reply else { return };
        self.engine.with(|state| {
            state.cancel_try(self.id);
            if let Ok(Ok(Tried::Taken(entries))) = reply.try_recv() {
                entries.iter().for_each(|entry| state.leave(entry));
            }
        });
    }
}
