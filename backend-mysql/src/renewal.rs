//! Renews any number of claims with one flight on each connection.

use fencelock_core::Result;
use fencelock_core::store::{Life, Moment, Renewed};
use futures_util::future::{join, join_all};
use tokio::time::timeout;

use crate::connection::Row;
use crate::error::{Failure, unavailable};
use crate::places::Place;
use crate::pool::Pool;
use crate::session::Session;
use crate::waiter::{Spot, Waiter};
use crate::{index_of, locked};

/// What vouches for one claim.
enum Evidence {
    None,
    /// The ping with this index.
    Ping(usize),
    /// The probe's row with this index.
    Probe(usize),
    /// That the probe was answered: a claim that the server does not know of cannot expire.
    Reachable,
}

pub(crate) async fn renew(pool: &Pool, places: Vec<Option<Place>>) -> Vec<Result<Renewed>> {
    let called = Moment::now();
    let mut pinged = Vec::new();
    let mut probes = Vec::new();
    let mut evidence_for = |place: &Option<Place>| match place {
        None => Evidence::None,
        Some(Place::Shared(session)) => Evidence::Ping(index_of(&mut pinged, session)),
        Some(Place::Waiter(waiter)) => match waiter.spot() {
            None => Evidence::None,
            Some(Spot::Nowhere) => Evidence::Reachable,
            Some(Spot::On(session)) => Evidence::Ping(index_of(&mut pinged, &session)),
            Some(Spot::Blocked(session)) => {
                probes.push(probe(waiter, &session));
                Evidence::Probe(probes.len() - 1)
            }
        },
    };
    let evidence: Vec<_> = places.iter().map(&mut evidence_for).collect();
    if probes.is_empty() && evidence.iter().any(|e| matches!(e, Evidence::Reachable)) {
        probes.push("DO 0".to_owned());
    }

    let shared = pool.shared();
    if probes.is_empty() && !pinged.contains(&shared) {
        // Keeps it open for the next lock. No claim depends on the answer.
        drop(shared.ping());
    }
    let pings = join_all(pinged.iter().map(|session| ping(pool, session)));
    let probed = async {
        if probes.is_empty() {
            return Ok(Vec::new());
        }
        patiently(pool, shared.ask(probes.join("; "))).await
    };
    let (pings, probed) = join(pings, probed).await;

    let judge = |(place, evidence): (Option<Place>, Evidence)| {
        let waiter = match place {
            Some(Place::Waiter(waiter)) => Some(waiter),
            _ => None,
        };
        let rows = || probed.as_ref().map_err(Clone::clone);
        let renewed = match (evidence, &waiter) {
            (Evidence::Ping(index), _) => pings[index].clone()?,
            (Evidence::Reachable, _) => rows().map(|_| Renewed::Alive(Life::Fresh))?,
            (Evidence::Probe(index), Some(waiter)) => read_probe(pool, waiter, rows()?.get(index))?,
            (Evidence::None | Evidence::Probe(_), _) => Renewed::Gone,
        };
        if let Some(waiter) = waiter {
            record(&waiter, renewed, called);
        }
        Ok(renewed)
    };
    places.into_iter().zip(evidence).map(judge).collect()
}

async fn ping(pool: &Pool, session: &Session) -> Result<Renewed> {
    match patiently(pool, session.ping()).await {
        Ok(()) => Ok(Renewed::Alive(Life::Fresh)),
        Err(_) if session.has_ended() => Ok(Renewed::Gone),
        Err(error) => Err(error),
    }
}

/// A blocked connection cannot be pinged, so another one asks who has the lock, and whether the
/// blocked one is still there.
fn probe(waiter: &Waiter, session: &Session) -> String {
    format!(
        "SELECT IS_USED_LOCK({}) AS holder, IS_USED_LOCK({}) AS waiter",
        waiter.lock.key,
        session.marker()
    )
}

fn read_probe(pool: &Pool, waiter: &Waiter, row: Option<&Row>) -> Result<Renewed> {
    let row = row.ok_or_else(|| Failure::unexpected_reply().error())?;
    let life = *locked(&waiter.life);
    Ok(match (row.text(0), row.text(1)) {
        (_, None) => Renewed::Gone,
        // Granted, and the reply is on its way. `wait_timeout` has run since the grant.
        (holder, connection) if holder == connection => Renewed::Alive(Life::Since(life)),
        // A grant may have come and expired unseen, on a connection that is being closed.
        _ if life.elapsed() >= pool.config().settings.ttl => Renewed::Gone,
        // Still waiting, and `wait_timeout` starts only with the grant.
        _ => Renewed::Alive(Life::Fresh),
    })
}

fn record(waiter: &Waiter, renewed: Renewed, called: Moment) {
    match renewed {
        Renewed::Alive(renewed) => {
            let mut life = locked(&waiter.life);
            *life = renewed.start(called).max(*life);
        }
        Renewed::Gone => waiter.withdraw(),
    }
}

async fn patiently<T>(pool: &Pool, reply: impl Future<Output = Result<T>>) -> Result<T> {
    let patience = pool.config().patience();
    let silence = || unavailable(format!("the server did not answer within {patience:?}"));
    timeout(patience, reply).await.map_err(|_| silence())?
}
