//! Makes a batch of claims in one query.

use std::collections::{HashMap, HashSet};

use fencelock_core::store::{Answer, Life, Request};
use fencelock_core::{Kind, Result};
use fencelock_kit::{batch, unexpected_reply};

use crate::client::{CLAIMS_TOGETHER, Client};
use crate::connection::Priority;
use crate::format::{array, ids, interval, parse_id};

pub(crate) async fn acquire(client: &Client, requests: &[Request]) -> Vec<Result<Answer>> {
    let together = async |calls: Vec<Vec<Request>>| {
        let mut answers = Vec::new();
        for part in batch::split_by_size(&calls.concat(), CLAIMS_TOGETHER, |it| it.claims().len()) {
            answers.extend(batch::per_entry(
                acquire_part(client, part).await,
                part.len(),
            ));
        }
        Ok(batch::regroup(answers, calls.iter().map(Vec::len)))
    };
    let connection = client.connection();
    let mut news = Vec::new();
    for request in requests {
        if let (Request::Queue(claim), true) = (request, client.listens) {
            news.push(client.news.about(claim.id));
        }
    }
    let answers = connection.acquires.call(requests.to_vec(), together).await;
    for news in news {
        news.send_modify(|news| news.listening_until = Some(connection.retired.clone()));
    }
    batch::per_entry(answers, requests.len())
}

async fn acquire_part(client: &Client, requests: &[Request]) -> Result<Vec<Result<Answer>>> {
    let claims = || requests.iter().flat_map(Request::claims);
    let tries = (1..).zip(requests).flat_map(|(index, request)| {
        let number = if matches!(request, Request::Try(_)) {
            index
        } else {
            0
        };
        request.claims().iter().map(move |_| number)
    });
    let values = claims().map(|claim| match &claim.value {
        Some(value) => format!("\"{}\"", hex::encode(value.as_bytes())),
        None => "NULL".to_owned(),
    });
    let mut seen = HashSet::new();
    let are_distinct = claims().all(|it| it.name.kind() != Kind::Election && seen.insert(&it.name));
    let sql = format!(
        "SELECT * FROM {}.fencelock_acquire({}, {}, {}, {}, {}, {}, {are_distinct}, {}, {}, {}, {})",
        client.schema(),
        client.keys(claims().map(|claim| &claim.name)),
        ids(claims()),
        array(claims().map(|claim| claim.share.weight())),
        array(claims().map(|claim| claim.share.capacity())),
        array(values),
        array(tries),
        interval(client.settings().ttl),
        client.holder,
        client.token_offset,
        client.listener(),
    );
    let rows = client.write(Priority::Usual, &sql).await?;
    let rows: HashMap<_, _> = rows
        .iter()
        .filter_map(|row| Some((parse_id(row.text(0)?)?, row)))
        .collect();
    let answer = |request: &Request| {
        let mut numbers = Vec::new();
        for claim in request.claims() {
            let found = rows
                .get(&claim.id)
                .map(|row| (row.get(1), row.get(2), row.get(3)));
            match (found, request) {
                (Some((Some(number), ..)), _) => numbers.push(number),
                (Some((_, Some(capacity), _)), _) => {
                    return Err(claim.share.disagreement(capacity));
                }
                (Some((.., Some(again))), Request::Queue(_)) => {
                    let delay = crate::wait::first_question(client.news.len(), again);
                    client.news.update(claim.id, |news| news.ask_within(delay));
                    return Ok(Answer::Queued(Life::Fresh));
                }
                (None, Request::Try(_)) => return Ok(Answer::Busy),
                _ => return Err(unexpected_reply()),
            }
        }
        request
            .claims()
            .iter()
            .for_each(|claim| client.news.forget(claim.id));
        Ok(Answer::Granted(numbers, Life::Fresh))
    };
    Ok(requests.iter().map(answer).collect())
}
