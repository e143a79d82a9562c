//! Making claims, and removing them.

use fencelock_core::ErrorKind::{InvalidConfig, LimitExceeded, Unavailable};
use fencelock_core::Store;
use fencelock_core::store::{Answer, Life, Released, Renewed, Request, Share};
use tokio::time::{Instant, sleep};

use super::server::{ROUND_TRIP, Server, Trouble};
use super::{TTL, claim, kind, ms, name, sharing};
use crate::records::Queue;
use crate::records::client::{Client, Purpose};

#[tokio::test(start_paused = true)]
async fn free_lock_takes_one_write_and_so_does_its_release() {
    let client = Server::new().client().await;
    let mut last = 0;
    for _ in 0..3 {
        let claim = claim("a");
        let number = client.try_one(&claim).await.unwrap();
        assert!(number > std::mem::replace(&mut last, number));
        assert_eq!(client.release_one(&claim).await, Released::Removed);
        assert_eq!(client.calls(), "put put");
    }
}

#[tokio::test(start_paused = true)]
async fn answer_that_changes_nothing_rests_on_a_new_read() {
    let server = Server::new();
    let (client, rival) = (server.client().await, server.client().await);
    let held = rival.hold(claim("a")).await;
    for calls in ["put get", "get"] {
        assert_eq!(client.try_one(&claim("a")).await, None);
        assert_eq!(client.calls(), calls);
    }
    rival.release_one(&held).await;
    assert!(client.try_one(&claim("a")).await.is_some());
    assert_eq!(client.calls(), "get put");
    assert_eq!(rival.release_one(&held).await, Released::Absent);
}

#[tokio::test(start_paused = true)]
async fn write_that_landed_counts_although_it_was_reported_as_a_conflict() {
    let client = Server::new().client().await;
    let held = client.hold(claim("a")).await;
    client.meet("put", Trouble::Repeated);
    assert_eq!(client.release_one(&held).await, Released::Removed);
    assert_eq!(client.calls(), "put get");
}

#[tokio::test(start_paused = true)]
async fn claims_on_one_name_share_a_write_and_keep_their_order() {
    let client = Server::new().client().await;
    let claims = ["a", "a", "a", "b"].map(claim);
    let answers = client.acquire(&claims.clone().map(Request::Queue)).await;
    let holds = |answer: &_| matches!(answer, Ok(Answer::Granted(..)));
    assert_eq!(
        Vec::from_iter(answers.iter().map(holds)),
        [true, false, false, true]
    );
    assert_eq!(client.calls(), "put put");

    let [first, second, _, other] = claims;
    let released = client.release(&[first, claim("b"), other, second]).await;
    let is_removed = |released: &_| matches!(released, Ok(Released::Removed));
    assert_eq!(
        Vec::from_iter(released.iter().map(is_removed)),
        [true, false, true, true]
    );
    assert_eq!(client.calls(), "put put");
}

#[tokio::test(start_paused = true)]
async fn multi_lock_takes_all_of_its_names_or_none() {
    let server = Server::new();
    let (client, rival) = (server.client().await, server.client().await);
    let held = rival.hold(claim("b")).await;
    let claims = ["a", "b", "c"].map(claim);
    assert_eq!(client.try_all(&claims).await.unwrap(), Answer::Busy);
    assert_eq!(client.list().await.unwrap().len(), 1);
    client.calls();
    assert_eq!(
        client.try_all(&["b", "c"].map(claim)).await.unwrap(),
        Answer::Busy
    );
    assert_eq!(client.calls(), "get", "the first name goes alone");

    rival.release_one(&held).await;
    let answer = client.try_all(&claims).await.unwrap();
    let numbers = claims.iter().map(|claim| server.queue(claim).last);
    assert_eq!(answer, Answer::Granted(numbers.collect(), Life::Fresh));
}

#[tokio::test(start_paused = true)]
async fn batch_that_is_too_large_leaves_its_end_for_the_next_call() {
    let mut server = Server::new();
    server.round_trip = ms(1250);
    let client = server.client().await;
    let claims = Vec::from_iter((0..100).map(|number| claim(&number.to_string())));
    let requests = Vec::from_iter(claims.iter().cloned().map(Request::Queue));
    // Sixteen at once, for half of `request_timeout`.
    let expected = [vec![None; 48], vec![Some(Unavailable); 52]].concat();
    let answers = client.acquire(&requests).await;
    assert_eq!(Vec::from_iter(answers.iter().map(kind)), expected);
    let released = client.release(&claims).await;
    assert_eq!(released.iter().filter(|it| it.is_ok()).count(), 48);
}

#[tokio::test(start_paused = true)]
async fn full_queue_and_another_capacity_are_refused() {
    let client = Server::new().client().await;
    let readers = (0..=Queue::MAX_CLAIMS).map(|_| Request::Queue(sharing(Share::READ)));
    let answers = client.acquire(&Vec::from_iter(readers)).await;
    let expected = [vec![None; Queue::MAX_CLAIMS], vec![Some(LimitExceeded)]].concat();
    assert_eq!(Vec::from_iter(answers.iter().map(kind)), expected);
    assert_eq!(
        kind(&client.try_all(&[sharing(Share::SOLE)]).await),
        Some(InvalidConfig)
    );
}

#[tokio::test(start_paused = true)]
async fn lease_is_counted_from_the_latest_that_the_servers_clock_can_show() {
    let mut server = Server::new();
    server.profile.clock_error = ms(1000);
    let client = server.client().await;
    sleep(ms(1900) - ROUND_TRIP).await;
    let called = server.now();
    let held = client.hold(claim("a")).await;
    // Half a round trip, the clock's error, and 5% of the reading's age.
    let latest = called + 10 + 1000 + 100;
    let queue = server.queue(&held);
    assert_eq!(
        (queue.claims[0].expires, queue.last),
        (latest + 30_000, latest * 1000)
    );
}

#[tokio::test(start_paused = true)]
async fn old_reading_of_the_clock_is_replaced_before_a_write() {
    for (age, calls) in [(8000, "put"), (8001, "get put")] {
        let client = Server::new().client().await;
        sleep(ms(age) - ROUND_TRIP).await;
        client.try_one(&claim("a")).await.unwrap();
        assert_eq!(client.calls(), calls);
        client.try_one(&claim("b")).await.unwrap();
        assert_eq!(client.calls(), "put");
    }
}

#[tokio::test(start_paused = true)]
async fn newcomers_one_try_gets_a_dead_holders_lock_after_ttl() {
    let server = Server::new();
    server.client().await.hold(claim("a")).await;
    sleep(TTL - ms(200)).await;
    assert_eq!(server.client().await.try_one(&claim("a")).await, None);
    sleep(ms(200)).await;
    let newcomer = server.client().await;
    assert!(newcomer.try_one(&claim("a")).await.is_some());
    assert_eq!(newcomer.calls(), "put get get+ put");
}

#[tokio::test(start_paused = true)]
async fn writes_of_one_record_keep_the_servers_interval() {
    let mut server = Server::new();
    server.profile.write_interval = ms(1000);
    let client = server.client().await;
    let held = client.hold(claim("a")).await;
    let start = Instant::now();
    client.release_one(&held).await;
    assert_eq!(start.elapsed(), ms(1000) + ROUND_TRIP);
}

#[tokio::test(start_paused = true)]
async fn claim_that_was_refused_or_released_is_no_longer_renewed() {
    let client = Server::new().client().await;
    let held = client.hold(claim("a")).await;
    let refused = claim("a");
    client.try_one(&refused).await;
    client.release_one(&held).await;
    client.calls();
    for claim in [held, refused] {
        assert_eq!(client.renew_one(&claim).await.unwrap(), Renewed::Gone);
    }
    assert_eq!(client.calls(), "");
}

#[tokio::test(start_paused = true)]
async fn names_are_forgotten_unless_they_have_a_claim_or_a_call() {
    let server = Server::new();
    let client = Client::start(server.link(), server.settings.clone())
        .await
        .unwrap();
    let is_known = |text| client.state(&name(text)).known.borrow().learned.is_some();
    let learn = async |text| {
        let state = client.state(&name(text));
        client.read(&state, Purpose::Usual).await.unwrap();
        state
    };
    let _in_a_call = learn("called").await;
    learn("claimed").await.adopt(claim("claimed").id);
    for round in 0..2 {
        learn("idle").await;
        let touch = |number| drop(client.state(&name(&format!("{round} {number}"))));
        (0..2000).for_each(touch);
        assert!(is_known("idle"));
        (2000..2046).for_each(touch);
        assert_eq!(
            ["idle", "called", "claimed"].map(is_known),
            [false, true, true]
        );
    }
}
