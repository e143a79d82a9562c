//! Makes claims and removes them, with one write for each name.

use std::collections::HashMap;

use fencelock_core::store::{Answer, Claim, Life, Moment, Name, Released, Request};
use fencelock_core::{Error, ErrorKind, Result};
use futures_util::future::join_all;

use super::Records;
use super::client::{Client, REQUESTS_AT_ONCE};
use super::plan::{Edit, Outcome};
use super::queue::Queue;
use crate::{batch, unavailable, unexpected_reply};

pub(super) async fn acquire<R: Records>(
    client: &Client<R>,
    requests: &[Request],
) -> Vec<Result<Answer>> {
    let called = Moment::now();
    let are_alike = |a: &Request, b: &Request| matches!((a.claims(), b.claims()), ([a], [b]) if a.name == b.name);
    let answer = async |requests: &[Request]| {
        check_time_is_left(client, called)?;
        match requests {
            [Request::Try(claims)] => Ok(vec![try_all(client, claims).await]),
            _ => on_one_name(client, requests).await,
        }
    };
    let mut calls = Vec::new();
    for alike in requests.chunk_by(are_alike) {
        let answering = answer(alike);
        calls.push(async move { batch::per_entry(answering.await, alike.len()) });
    }
    batch::concat(calls, REQUESTS_AT_ONCE).await
}

/// Core gives up on a whole batch, so one that is too large must leave its end for the next call.
fn check_time_is_left<R: Records>(client: &Client<R>, called: Moment) -> Result<()> {
    if called.elapsed() > client.settings.request_timeout.min(client.settings.ttl) / 2 {
        return Err(unavailable(
            "the server is too slow for so many names at once",
        ));
    }
    Ok(())
}

/// Each request has one claim.
async fn on_one_name<R: Records>(
    client: &Client<R>,
    requests: &[Request],
) -> Result<Vec<Result<Answer>>> {
    let claims = Vec::from_iter(requests.iter().flat_map(Request::claims));
    let state = client.state(&claims.first().ok_or_else(unexpected_reply)?.name);
    // Most of the call's time is for the call itself.
    state.give_way(client.settings.request_timeout / 4).await;
    let mut edits = Vec::new();
    for (request, &claim) in requests.iter().zip(&claims) {
        state.adopt(claim.id);
        edits.push(match request {
            Request::Try(_) => Edit::Try(claim.clone()),
            Request::Queue(_) => Edit::Enqueue(claim.clone()),
        });
    }
    let outcomes = client.edit(&state, edits).await?;
    let answer = |(claim, outcome): (&Claim, Outcome)| match outcome {
        Outcome::Holds(number) => Ok(Answer::Granted(vec![number], Life::Fresh)),
        Outcome::Waits => Ok(Answer::Queued(Life::Fresh)),
        Outcome::Absent | Outcome::Done => {
            state.disown(claim.id);
            Ok(Answer::Busy)
        }
        Outcome::OtherCapacity(capacity) => Err(claim.share.disagreement(capacity)),
        Outcome::Full => Err(Error::new(
            ErrorKind::LimitExceeded,
            format!(
                "the lock's queue is full: it takes {} holders and waiters, with {} bytes in all",
                Queue::MAX_CLAIMS,
                Queue::MAX_BYTES
            ),
        )),
    };
    Ok(claims.into_iter().zip(outcomes).map(answer).collect())
}

/// The first name goes alone, so that of rivals for the same names one wins.
async fn try_all<R: Records>(client: &Client<R>, claims: &[Claim]) -> Result<Answer> {
    let (first, rest) = claims.split_at(1);
    let mut numbers = Vec::new();
    let mut taken = Vec::new();
    for part in [first].into_iter().chain(rest.chunks(REQUESTS_AT_ONCE)) {
        let requests = Vec::from_iter(part.iter().map(|claim| [Request::Try(vec![claim.clone()])]));
        let mut tries = Vec::new();
        for request in &requests {
            tries.push(on_one_name(client, request));
        }
        let mut is_busy = false;
        for (claim, answers) in part.iter().zip(join_all(tries).await) {
            match answers?.pop().ok_or_else(unexpected_reply)?? {
                Answer::Granted(number, _) => {
                    numbers.extend(number);
                    taken.push(claim.clone());
                }
                _ => is_busy = true,
            }
        }
        if is_busy {
            release(client, &taken)
                .await
                .into_iter()
                .collect::<Result<Vec<_>>>()?;
            return Ok(Answer::Busy);
        }
    }
    Ok(Answer::Granted(numbers, Life::Fresh))
}

pub(super) async fn release<R: Records>(
    client: &Client<R>,
    claims: &[Claim],
) -> Vec<Result<Released>> {
    let called = Moment::now();
    let mut by_name: HashMap<&Name, Vec<usize>> = HashMap::new();
    for (index, claim) in claims.iter().enumerate() {
        client.state(&claim.name).disown(claim.id);
        by_name.entry(&claim.name).or_default().push(index);
    }
    let mut calls = Vec::new();
    for (name, indices) in by_name {
        calls.push(async move {
            let edits = indices
                .iter()
                .map(|&index| Edit::Release(claims[index].id))
                .collect();
            let outcomes = async {
                check_time_is_left(client, called)?;
                client.edit(&client.state(name), edits).await
            };
            let result = |outcome| {
                Ok(if outcome == Outcome::Done {
                    Released::Removed
                } else {
                    Released::Absent
                })
            };
            let results = outcomes
                .await
                .map(|outcomes| outcomes.into_iter().map(result).collect());
            Vec::from_iter(
                indices
                    .iter()
                    .copied()
                    .zip(batch::per_entry(results, indices.len())),
            )
        });
    }
    let mut results = batch::concat(calls, REQUESTS_AT_ONCE).await;
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}
