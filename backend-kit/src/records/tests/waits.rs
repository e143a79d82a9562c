//! Waiting for a turn, and for another leader.

use std::time::Duration;

use fencelock_core::Store;
use fencelock_core::store::{Claim, Waited};
use tokio::time::{Instant, sleep, timeout};

use super::server::{Client, ROUND_TRIP, Server};
use super::{TTL, claim, ms};

/// A holder and a waiter, each with its claim.
async fn queue_of_two(server: &Server) -> ((Client, Claim), (Client, Claim)) {
    let (holder, waiter) = (server.client().await, server.client().await);
    let held = holder.hold(claim("a")).await;
    let waiting = waiter.join(claim("a")).await;
    ((holder, held), (waiter, waiting))
}

/// How a wait ends, and how long after `event` has ended.
async fn wait_during(client: &Client, claim: &Claim, event: impl Future) -> (Waited, Duration) {
    let waiting = async { (timeout(TTL * 2, client.wait(claim)).await, Instant::now()) };
    let event = async {
        event.await;
        Instant::now()
    };
    let ((waited, ended), happened) = tokio::join!(waiting, event);
    (waited.unwrap().unwrap(), ended - happened)
}

#[tokio::test(start_paused = true)]
async fn watching_waiter_is_granted_by_the_release_with_no_request_of_its_own() {
    let server = Server::watching();
    let ((holder, held), (waiter, waiting)) = queue_of_two(&server).await;
    let release = async {
        sleep(ms(5000)).await;
        holder.release_one(&held).await;
    };
    let waited = wait_during(&waiter, &waiting, release).await;
    assert_eq!(waited, (Waited::Granted(server.queue(&held).last), ms(0)));
    assert_eq!(waiter.calls(), "watch");
}

#[tokio::test(start_paused = true)]
async fn wait_begins_with_a_read_unless_the_record_is_fresh() {
    for (age, calls) in [(100, "watch"), (101, "get watch")] {
        let (_, (waiter, waiting)) = queue_of_two(&Server::watching()).await;
        sleep(ms(age)).await;
        assert!(timeout(ms(1000), waiter.wait(&waiting)).await.is_err());
        assert_eq!(waiter.calls(), calls);
    }
}

#[tokio::test(start_paused = true)]
async fn grant_before_the_wait_is_found_by_its_first_read() {
    let server = Server::new();
    let ((holder, held), (waiter, waiting)) = queue_of_two(&server).await;
    holder.release_one(&held).await;
    sleep(ms(1000)).await;
    let granted = Waited::Granted(server.queue(&held).last);
    assert_eq!(waiter.wait(&waiting).await.unwrap(), granted);
}

#[tokio::test(start_paused = true)]
async fn polling_waiter_asks_ever_less_often_and_is_granted_within_a_second() {
    let server = Server::new();
    let ((holder, held), (waiter, waiting)) = queue_of_two(&server).await;
    let release = async {
        sleep(ms(10_000)).await;
        holder.release_one(&held).await;
    };
    let (waited, late) = wait_during(&waiter, &waiting, release).await;
    assert!(matches!(waited, Waited::Granted(_)) && late <= ms(1000) + ROUND_TRIP);
    let calls = waiter.calls();
    assert!(
        calls.split(' ').all(|call| call == "get") && calls.split(' ').count() < 30,
        "{calls}"
    );
}

#[tokio::test(start_paused = true)]
async fn polling_waiter_far_back_asks_later_than_the_next_in_line() {
    let server = Server::new();
    let ((holder, _), (next, waiting)) = queue_of_two(&server).await;
    for _ in 0..7 {
        holder.join(claim("a")).await;
    }
    let last = server.client().await;
    let ninth = last.join(claim("a")).await;
    // Half a turn, and nine turns less their root. Until it knows better, a turn is a round trip.
    for (client, claim, pause) in [
        (next, waiting, ROUND_TRIP / 2),
        (last, ninth, ROUND_TRIP * 6),
    ] {
        for (limit, calls) in [(pause - ms(1), ""), (pause + ms(1), "get")] {
            client.inspect(&claim.name).await.unwrap();
            client.calls();
            assert!(timeout(limit, client.wait(&claim)).await.is_err());
            assert_eq!(client.calls(), calls, "within {limit:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn waiter_takes_over_as_soon_as_a_dead_holder_has_expired() {
    for server in [Server::new, Server::watching] {
        let server = server();
        let ((_, held), (waiter, waiting)) = queue_of_two(&server).await;
        server.change(&held, |queue| queue.claims[1].expires = u64::MAX);
        let expiry = sleep(ms(server.queue(&held).claims[0].expires - server.now()));
        let (waited, late) = wait_during(&waiter, &waiting, expiry).await;
        assert!(matches!(waited, Waited::Granted(_)));
        assert!((ms(1)..ms(200)).contains(&late), "{late:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn watching_waiter_reads_only_the_extensions_of_a_living_holder() {
    let server = Server::watching();
    let ((holder, held), (waiter, waiting)) = queue_of_two(&server).await;
    let renew_and_release = async {
        for _ in 0..6 {
            sleep(TTL / 4).await;
            holder.renew_one(&held).await.unwrap();
        }
        holder.release_one(&held).await;
    };
    server.change(&held, |queue| queue.claims[1].expires = u64::MAX);
    let (waited, _) = wait_during(&waiter, &waiting, renew_and_release).await;
    assert!(matches!(waited, Waited::Granted(_)));
    assert_eq!(waiter.calls(), "watch get+");
}

#[tokio::test(start_paused = true)]
async fn waiter_grants_itself_a_turn_that_another_library_has_left() {
    let server = Server::watching();
    let ((_, held), (waiter, waiting)) = queue_of_two(&server).await;
    let leave = async {
        sleep(ms(1000)).await;
        server.change(&held, |queue| drop(queue.claims.remove(0)));
    };
    let waited = wait_during(&waiter, &waiting, leave).await;
    assert_eq!(
        waited,
        (Waited::Granted(server.queue(&held).last), ROUND_TRIP)
    );
}

#[tokio::test(start_paused = true)]
async fn waiter_whose_record_was_deleted_is_gone() {
    let server = Server::watching();
    let ((_, held), (waiter, waiting)) = queue_of_two(&server).await;
    let delete = async {
        sleep(ms(1000)).await;
        server.delete(&held);
    };
    assert_eq!(
        wait_during(&waiter, &waiting, delete).await,
        (Waited::Gone, ROUND_TRIP)
    );
}

#[tokio::test(start_paused = true)]
async fn observer_is_told_of_another_leader_or_an_expired_one_and_of_nothing_else() {
    let server = Server::watching();
    let ((holder, held), (_, waiting)) = queue_of_two(&server).await;
    let observer = server.client().await;
    let time_to_tell = async |seen, event: &dyn Fn()| {
        let start = Instant::now();
        let event = async {
            sleep(ms(1000)).await;
            event();
        };
        let told = async {
            observer.leader_changed(&held.name, seen).await.unwrap();
            start.elapsed()
        };
        tokio::join!(told, event).0
    };
    let leader = Some(server.queue(&held).last);
    assert_eq!(time_to_tell(None, &|| ()).await, ROUND_TRIP);
    let raise_mark = || server.change(&held, |queue| queue.mark = Some(1));
    let until_expiry = time_to_tell(leader, &raise_mark).await;
    assert!(
        (TTL - ms(1200)..TTL - ms(1000)).contains(&until_expiry),
        "{until_expiry:?}"
    );

    holder.release(&[held.clone(), waiting]).await;
    holder.hold(claim("a")).await;
    let leader = Some(server.queue(&held).last);
    assert_eq!(
        time_to_tell(leader, &|| server.delete(&held)).await,
        ms(1000)
    );
}

#[tokio::test(start_paused = true)]
async fn observer_without_a_watch_looks_again_after_a_second() {
    let observer = Server::new().client().await;
    let start = Instant::now();
    observer
        .leader_changed(&claim("a").name, None)
        .await
        .unwrap();
    assert_eq!((start.elapsed(), &*observer.calls()), (ms(1000), ""));
}
