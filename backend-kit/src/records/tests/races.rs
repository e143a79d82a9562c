//! Who gets to write.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use fencelock_core::Locks;
use fencelock_core::store::Moment;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::server::{ROUND_TRIP, Server, Trouble};
use super::{claim, ms};
use crate::records::races::{Streak, back_off};

/// Starts a client that locks and unlocks without a break, and counts its turns.
async fn keep_busy(server: &Server, tasks: &mut JoinSet<()>) -> Arc<AtomicU32> {
    let locks = Locks::new(server.client().await.store);
    let turns = Arc::<AtomicU32>::default();
    let counted = Arc::clone(&turns);
    tasks.spawn(async move {
        loop {
            locks.lock("a").await.unwrap().unlock().await.unwrap();
            counted.fetch_add(1, Ordering::Relaxed);
        }
    });
    turns
}

#[tokio::test(start_paused = true)]
async fn newcomer_gets_past_clients_that_lock_without_a_break() {
    fastrand::seed(1);
    for (busy_clients, millis) in [(1, 2), (1, 30), (1, 100), (2, 2), (2, 30), (7, 2), (7, 30)] {
        let mut server = Server::new();
        server.round_trip = ms(millis);
        let mut tasks = JoinSet::new();
        for _ in 0..busy_clients {
            keep_busy(&server, &mut tasks).await;
        }
        let newcomer = Locks::new(server.client().await.store);
        for _ in 0..20 {
            sleep(ms(fastrand::u64(100..600))).await;
            let guard = newcomer.lock("a").timeout(ms(5000)).await;
            let guard =
                guard.unwrap_or_else(|error| panic!("{busy_clients}, {millis} ms: {error}"));
            guard.unlock().await.unwrap();
        }
        assert!(tasks.try_join_next().is_none(), "a busy client failed");
    }
}

#[tokio::test(start_paused = true)]
async fn write_that_met_an_outage_does_not_stretch_the_gap() {
    let sent = Moment::now();
    sleep(ms(4000)).await;
    let streak = Streak::after_write(None, sent);
    let answered = Instant::now();
    streak
        .leave_gap_if_due(Some(Moment::now()), Duration::MAX)
        .await;
    assert_eq!(answered.elapsed(), ms(1000));
}

#[tokio::test(start_paused = true)]
async fn gaps_cost_a_lone_client_little() {
    // In the last case the timeout cuts each gap short.
    for (millis, timeout, least_share) in [(2, 5000, 0.97), (30, 5000, 0.85), (30, 400, 0.85)] {
        let mut tasks = JoinSet::new();
        let mut server = Server::new();
        server.round_trip = ms(millis);
        server.settings.request_timeout = ms(timeout);
        let turns = keep_busy(&server, &mut tasks).await;
        sleep(server.round_trip * 2 * 1000).await;
        let share = f64::from(turns.load(Ordering::Relaxed)) / 1000.0;
        assert!(share >= least_share, "{share} at {millis} ms");
    }
}

#[tokio::test(start_paused = true)]
async fn gap_is_due_after_32_round_trips_with_no_break() {
    let is_due_after = async |writes, pause| {
        let mut streak = None;
        for _ in 0..writes {
            sleep(pause).await;
            let sent = Moment::now();
            sleep(ROUND_TRIP).await;
            streak = Some(Streak::after_write(streak, sent));
        }
        streak.unwrap().leave_gap_if_due(None, ms(0)).await
    };
    assert!(!is_due_after(32, ms(0)).await);
    assert!(is_due_after(33, ms(0)).await);
    assert!(is_due_after(33, ROUND_TRIP * 5 - ms(1)).await);
    assert!(!is_due_after(33, ROUND_TRIP * 5).await);
}

#[tokio::test(start_paused = true)]
async fn gap_is_due_for_as_long_after_rivals_have_left() {
    for (ago, is_due) in [(639, true), (640, false)] {
        let left = Moment::now();
        sleep(ms(ago) - ROUND_TRIP).await;
        let sent = Moment::now();
        sleep(ROUND_TRIP).await;
        let streak = Streak::after_write(None, sent);
        assert_eq!(streak.leave_gap_if_due(Some(left), ms(0)).await, is_due);
    }
}

#[tokio::test(start_paused = true)]
async fn gap_is_five_round_trips_and_takes_at_most_a_quarter_of_the_timeout() {
    for (timeout, gap) in [(5000, 100), (200, 50)] {
        let mut server = Server::new();
        server.settings.request_timeout = ms(timeout);
        let (client, rival) = (server.client().await, server.client().await);
        let theirs = rival.hold(claim("a")).await;
        let ours = client.join(claim("a")).await;
        rival.release_one(&theirs).await;
        client.release_one(&ours).await;
        let start = Instant::now();
        client.hold(claim("a")).await;
        assert_eq!(start.elapsed(), ms(gap) + ROUND_TRIP);
    }
}

#[tokio::test(start_paused = true)]
async fn back_off_doubles_as_far_as_there_are_rivals() {
    fastrand::seed(1);
    for (round_trip, conflicts, claims, most) in [
        (10, 5, 1, 10),
        (10, 1, 9, 20),
        (10, 3, 9, 80),
        (10, 8, 3, 80),
        (10, 99, 99, 500),
        (900, 3, 9, 900),
    ] {
        let mut longest = ms(0);
        for _ in 0..200 {
            let start = Instant::now();
            back_off(ms(round_trip), conflicts, claims).await;
            longest = longest.max(start.elapsed());
        }
        assert!(
            (ms(most) * 9 / 10..=ms(most)).contains(&longest),
            "{longest:?} for {most}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn loser_of_races_backs_off_ever_longer_in_a_crowd() {
    fastrand::seed(1);
    let server = Server::new();
    let client = server.client().await;
    client.hold(claim("a")).await;
    for _ in 0..20 {
        client.join(claim("a")).await;
    }
    (0..9).for_each(|_| client.meet("put", Trouble::Conflict));
    let start = Instant::now();
    client.join(claim("a")).await;
    // With no doubling, each of the eight pauses would be at most two round trips.
    assert!(
        start.elapsed() > ROUND_TRIP * (19 + 16 + 5),
        "{:?}",
        start.elapsed()
    );
}

#[tokio::test(start_paused = true)]
async fn back_off_allows_for_the_servers_interval_between_writes() {
    fastrand::seed(1);
    let mut server = Server::new();
    server.profile.write_interval = ms(200);
    let client = server.client().await;
    let held = client.hold(claim("a")).await;
    client.join(claim("a")).await;
    for call in ["put", "put+"] {
        (0..10).for_each(|_| client.meet(call, Trouble::Conflict));
    }
    let start = Instant::now();
    client.renew_one(&held).await.unwrap();
    assert!(
        start.elapsed() > ROUND_TRIP * 21 + ms(1000),
        "{:?}",
        start.elapsed()
    );
    client.calls();
    client.release_one(&held).await;
    assert_eq!(client.calls(), "put get ".repeat(10) + "put");
}
