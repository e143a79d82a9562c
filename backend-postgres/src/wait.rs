//! Waits for a claim's turn, or for another leader.
//!
//! A release grants the lock to a waiter whose client listens, and tells it so. Any other waiter
//! takes its own grant, so one that has died is never made a holder. It asks by the clock, and more
//! often near the front.

use std::collections::HashMap;
use std::time::Duration;

use fencelock_core::Result;
use fencelock_core::store::{Claim, Name, Waited};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::client::Client;
use crate::connection::{Connection, Priority};
use crate::format::{ids, parse_id};
use crate::inspect;
use crate::news::News;

/// How often a waiter asks while a fenced transaction outlasts its holder, which sends no news.
const WHILE_FENCED: Duration = Duration::from_millis(100);
const LONGEST_POLL: Duration = Duration::from_millis(200);
/// For waiters behind the first hundred. One that is silent for 1.5 s is passed over.
const FAR_BACK_POLL: Duration = Duration::from_secs(1);
/// Among more waiters of one client than this, those far back put off their questions, by up to a
/// millisecond for each.
const SMALLEST_CROWD: u64 = 100;
/// With the 1.5 s for which a silent waiter keeps its turn, a killed one still costs under 2 s.
const LONGEST_GATHERING_MS: u64 = 400;

#[derive(Clone, Copy)]
pub(crate) enum Standing {
    Settled(Waited),
    Queued {
        /// From 1, among the first hundred.
        place: Option<u32>,
        /// By when something may have changed of which nobody tells.
        again: Duration,
    },
}

pub(crate) async fn wait(client: &Client, claim: &Claim) -> Result<Waited> {
    let news = client.news.about(claim.id);
    let mut listening_until = None;
    news.send_modify(|news| listening_until = news.listening_until.take());
    let mut last_move = (None, Instant::now());
    loop {
        if let Some(retired) = listening_until
            && let Some(Some(number)) = retired.run_until_cancelled(grant_before_due(&news)).await
        {
            return Ok(Waited::Granted(number));
        }
        news.send_modify(|news| news.due = None);
        let connection = client.connection();
        if client.listens && !news.borrow().is_near_front {
            let gathered = ask_together(client, &connection);
            if let Some(number) = grant_before(&news, gathered).await {
                return Ok(Waited::Granted(number));
            }
        }
        let checking = connection
            .checks
            .call_repeatable(claim.clone(), |claims| check(client, claims));
        let (place, again) = match checking.await? {
            Standing::Settled(waited) => return Ok(waited),
            Standing::Queued { place, again } => (place, again),
        };
        if place != last_move.0 {
            last_move = (place, Instant::now());
        }
        let pause = match place {
            _ if client.listens && again.is_zero() => WHILE_FENCED,
            _ if client.listens => again,
            Some(place) => {
                LONGEST_POLL.min(Duration::from_millis(place.into()) + last_move.1.elapsed() / 8)
            }
            None => FAR_BACK_POLL,
        };
        news.send_modify(|news| {
            news.is_near_front = place.is_some();
            news.ask_within(pause);
        });
        listening_until = Some(connection.retired.clone());
    }
}

/// Has a crowd of waiters ask at the same moments. Their timers would otherwise keep a query of every
/// client's waiting for the name, and each hand-over would stand behind them all.
async fn ask_together(client: &Client, connection: &Connection) {
    let age = connection.created.elapsed().as_millis() as u64;
    if let Some(period) = gathering_period_ms(client.news.len()) {
        sleep(Duration::from_millis(period - age % period)).await;
    }
}

fn gathering_period_ms(waiters: usize) -> Option<u64> {
    let waiters = waiters as u64;
    (waiters > SMALLEST_CROWD).then_some(waiters.min(LONGEST_GATHERING_MS))
}

/// When a new waiter first asks. It may be at the front, so a gathering must not make it late.
pub(crate) fn first_question(waiters: usize, again_ms: u64) -> Duration {
    Duration::from_millis(again_ms.saturating_sub(gathering_period_ms(waiters).unwrap_or(0)))
}

async fn grant_before(news: &watch::Sender<News>, end: impl Future<Output = ()>) -> Option<u64> {
    let mut news = news.subscribe();
    tokio::select! {
        biased;
        () = end => None,
        news = news.wait_for(|news| news.granted.is_some()) => news.ok()?.granted,
    }
}

async fn grant_before_due(news: &watch::Sender<News>) -> Option<u64> {
    let mut news = news.subscribe();
    loop {
        let due = match &*news.borrow_and_update() {
            News {
                granted: Some(number),
                ..
            } => return Some(*number),
            News { due, .. } => (*due)?,
        };
        timeout_at(due, news.changed()).await.ok()?.ok()?;
    }
}

async fn check(client: &Client, claims: Vec<Claim>) -> Result<Vec<Standing>> {
    let sql = format!(
        "SELECT * FROM {}.fencelock_check({}, {}, {})",
        client.schema(),
        client.keys(claims.iter().map(|claim| &claim.name)),
        ids(&claims),
        client.listener(),
    );
    let rows = client.write(Priority::Usual, &sql).await?;
    let rows: HashMap<_, _> = rows
        .iter()
        .filter_map(|row| Some((parse_id(row.text(0)?)?, row)))
        .collect();
    let standing = |claim: &Claim| match rows.get(&claim.id).map(|row| (row.get(1), row)) {
        None => Standing::Settled(Waited::Gone),
        Some((Some(number), _)) => Standing::Settled(Waited::Granted(number)),
        Some((None, row)) => Standing::Queued {
            place: row.get(2),
            again: Duration::from_millis(row.get(3).unwrap_or(0)),
        },
    };
    Ok(claims.iter().map(standing).collect())
}

pub(crate) async fn leader_changed(client: &Client, name: &Name, seen: Option<u64>) -> Result<()> {
    if !client.listens {
        sleep(LONGEST_POLL).await;
        return Ok(());
    }
    let mut elections = client.news.elections.subscribe();
    let connection = client.connection();
    let (found, left) = inspect::inspect(client, name).await?;
    if found.number == seen {
        let pause = left.unwrap_or(client.settings().ttl).max(WHILE_FENCED);
        let key = client.key(name);
        let announced = async { while elections.recv().await.is_ok_and(|other| other != key) {} };
        connection
            .retired
            .run_until_cancelled(timeout(pause, announced))
            .await;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn first_question_comes_early_by_as_much_as_a_gathering_can_delay_it() {
        let asks_after = |waiters, again_ms| first_question(waiters, again_ms).as_millis();
        assert_eq!(asks_after(100, 2000), 2000);
        assert_eq!(asks_after(101, 2000), 1899);
        assert_eq!(asks_after(50_000, 2000), 1600);
        assert_eq!(asks_after(50_000, 300), 0);
    }
}
