//! Renewing in the queue, and in the extensions.

use fencelock_core::Store;
use fencelock_core::store::{Claim, Life, Moment, Renewed, Request, Share};
use tokio::time::{Instant, sleep};

use super::server::{Client, ROUND_TRIP, Server, Trouble};
use super::{TTL, claim, ms, sharing};

/// The calls of a renewal, which must give the claim a new life.
async fn renew(client: &Client, claim: &Claim) -> String {
    let called = Moment::now();
    let renewed = client.renew_one(claim).await.unwrap();
    assert_eq!(renewed, Renewed::Alive(Life::Since(called)));
    client.calls()
}

/// A holder that knows of a waiter, which lives for long.
async fn holder_with_company(server: &Server) -> (Client, Claim) {
    let client = server.client().await;
    let held = client.hold(claim("a")).await;
    server.client().await.join(claim("a")).await;
    server.change(&held, |queue| queue.claims[1].expires = u64::MAX);
    client.inspect(&held.name).await.unwrap();
    client.calls();
    (client, held)
}

async fn hold_many(client: &Client, count: usize) -> Vec<Claim> {
    let mut claims = Vec::new();
    for number in 0..count {
        claims.push(client.hold(claim(&number.to_string())).await);
    }
    claims
}

#[tokio::test(start_paused = true)]
async fn lone_holder_renews_in_the_queue_until_it_meets_a_waiter_there() {
    let server = Server::new();
    let (client, rival) = (server.client().await, server.client().await);
    let held = client.hold(claim("a")).await;
    sleep(TTL / 4).await;
    assert_eq!(renew(&client, &held).await, "put");
    assert!(server.queue(&held).claims[0].expires > server.now() + 30_000);

    let waiting = rival.join(claim("a")).await;
    assert_eq!(renew(&client, &held).await, "put put+ get");
    assert_eq!(renew(&client, &held).await, "put+ get");
    assert_eq!(renew(&rival, &waiting).await, "put");
}

#[tokio::test(start_paused = true)]
async fn extensions_keep_a_holder_alive_for_ttl_after_the_last() {
    let server = Server::new();
    let (client, held) = holder_with_company(&server).await;
    for _ in 0..8 {
        sleep(TTL / 4).await;
        assert_eq!(renew(&client, &held).await, "put+ get");
    }
    let is_held = async || {
        server
            .client()
            .await
            .inspect(&held.name)
            .await
            .unwrap()
            .held
    };
    sleep(TTL - ms(100)).await;
    assert!(is_held().await);
    sleep(ms(500)).await;
    assert!(!is_held().await);
}

#[tokio::test(start_paused = true)]
async fn late_extension_does_not_count_and_the_queue_is_written_instead() {
    let server = Server::new();
    let (client, held) = holder_with_company(&server).await;
    sleep(TTL - TTL / 20).await;
    assert_eq!(renew(&client, &held).await, "get+ get put+ put");
}

#[tokio::test(start_paused = true)]
async fn lock_that_another_library_shares_is_renewed_in_the_queue() {
    let mut server = Server::new();
    server.is_shared_with_others = true;
    let (client, held) = holder_with_company(&server).await;
    assert_eq!(renew(&client, &held).await, "put");
}

#[tokio::test(start_paused = true)]
async fn claim_that_was_removed_is_gone_whatever_its_extension_says() {
    let server = Server::new();
    let (client, held) = holder_with_company(&server).await;
    server.change(&held, |queue| drop(queue.claims.remove(0)));
    assert_eq!(client.renew_one(&held).await.unwrap(), Renewed::Gone);
}

#[tokio::test(start_paused = true)]
async fn readers_of_two_clients_keep_each_others_extensions() {
    let server = Server::new();
    let (first, second) = (server.client().await, server.client().await);
    let ours = first.hold(sharing(Share::READ)).await;
    let theirs = second.hold(sharing(Share::READ)).await;
    for _ in 0..8 {
        sleep(TTL / 4).await;
        renew(&first, &ours).await;
        let start = Instant::now();
        assert_eq!(renew(&second, &theirs).await, "put+ get get+ put+");
        assert_eq!(
            start.elapsed(),
            ROUND_TRIP * 3,
            "the first conflict is no race"
        );
    }
    let found = server.client().await.inspect(&ours.name).await.unwrap();
    assert_eq!(found.load.unwrap().holders, 2);
}

#[tokio::test(start_paused = true)]
async fn extension_that_loses_a_race_backs_off() {
    fastrand::seed(1);
    let (client, held) = holder_with_company(&Server::new()).await;
    (0..6).for_each(|_| client.meet("put+", Trouble::Conflict));
    let start = Instant::now();
    renew(&client, &held).await;
    assert!(start.elapsed() > ROUND_TRIP * 14, "{:?}", start.elapsed());
}

#[tokio::test(start_paused = true)]
async fn failure_of_one_name_is_told_for_that_name_alone() {
    let client = Server::new().client().await;
    let claims = hold_many(&client, 2).await;
    client.meet("put", Trouble::Fail);
    let renewed = client.renew(&claims).await;
    assert_eq!(renewed[0].as_ref().unwrap_err().cause(), "told to fail");
    assert!(renewed[1].is_ok());
}

#[tokio::test(start_paused = true)]
async fn holders_go_before_waiters_and_past_other_requests() {
    let server = Server::new();
    let client = server.client().await;
    server.client().await.hold(claim("a")).await;
    let claims = [client.join(claim("a")).await, client.hold(claim("b")).await];
    let others = Vec::from_iter((0..16).map(|n| Request::Queue(claim(&n.to_string()))));
    others
        .iter()
        .for_each(|_| client.meet("put", Trouble::LateReply(ms(1000))));
    client.meet("put", Trouble::Fail);
    let renewing = async {
        sleep(ms(1)).await;
        let start = Instant::now();
        let renewed = client.renew(&claims).await;
        assert!(renewed[0].is_ok() && renewed[1].is_err());
        assert_eq!(start.elapsed(), ROUND_TRIP);
    };
    tokio::join!(client.acquire(&others), renewing);
}

#[tokio::test(start_paused = true)]
async fn round_that_runs_out_of_time_answers_for_what_is_done_and_the_next_does_the_rest() {
    for (pause, writes) in [(ms(0), 1), (TTL / 2 - ms(4501), 1), (TTL / 2 - ms(4500), 2)] {
        let client = Server::new().client().await;
        let claims = hold_many(&client, 2).await;
        client.meet("put", Trouble::LateRequest(TTL));
        let start = Instant::now();
        let renewed = client.renew(&claims).await;
        assert_eq!(start.elapsed(), ms(4500));
        assert!(renewed[0].is_err() && renewed[1].is_ok());
        assert_eq!(client.calls(), "put put stalled");

        sleep(pause).await;
        assert!(client.renew(&claims).await.iter().all(Result::is_ok));
        assert_eq!(
            client.calls().matches("put").count(),
            writes,
            "after {pause:?}"
        );
        assert!(client.renew(&claims).await.iter().all(Result::is_ok));
        assert_eq!(client.calls(), "put put");
    }
}

#[tokio::test(start_paused = true)]
async fn renewal_that_never_wins_a_race_stops_after_half_of_ttl() {
    let (client, held) = holder_with_company(&Server::new()).await;
    (0..10_000).for_each(|_| client.meet("put+", Trouble::Conflict));
    assert!(client.renew_one(&held).await.is_err());
    sleep(ms(10_000)).await;
    client.calls();
    sleep(ms(501)).await;
    assert_ne!(client.calls(), "");
    sleep(TTL).await;
    assert_eq!(client.calls(), "");
}
