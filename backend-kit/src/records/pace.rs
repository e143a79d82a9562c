//! How long a waiter sleeps between polls.
//!
//! It sleeps until it expects to be near the front, so its polls hardly grow with the queue's length.
//! The longer nothing moves, the less often it asks.

use std::time::Duration;

use fencelock_core::store::Moment;

const SHORTEST_POLL: Duration = Duration::from_millis(5);
pub(super) const LONGEST_POLL: Duration = Duration::from_secs(1);

/// How fast one name's queue moves.
#[derive(Default)]
pub(super) struct Pace {
    /// The place at which this wait began, and the latest, each with when it was first seen.
    places: Option<[(u32, Moment); 2]>,
    /// The time for one place, and when that was measured. It may be from an earlier wait.
    turn: Option<(Duration, Moment)>,
}

impl Pace {
    pub(super) fn begin_wait(&mut self) {
        self.places = None;
        self.turn
            .take_if(|(_, measured)| measured.elapsed() > LONGEST_POLL);
    }

    /// `place` is 1 for the next in line.
    pub(super) fn pause(&mut self, place: u32, round_trip: Duration) -> Duration {
        let now = Moment::now();
        let [first, mut latest] = self
            .places
            .filter(|[_, latest]| place <= latest.0)
            .unwrap_or([(place, now); 2]);
        if place < latest.0 {
            latest = (place, now);
            self.turn = Some((now.since(first.1) / (first.0 - place), now));
        }
        self.places = Some([first, latest]);
        let turn = self.turn.map_or(round_trip, |(turn, _)| turn);
        // The sum of so many turns strays by about its square root.
        let expected = turn.mul_f64((f64::from(place) - f64::from(place).sqrt()).max(0.5));
        expected
            .max(now.since(latest.1) / 4)
            .clamp(SHORTEST_POLL, LONGEST_POLL)
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{Instant, sleep};

    use super::*;

    const TURN: Duration = Duration::from_millis(40);

    /// How often a waiter polls in a queue that moves steadily, and how late it learns of its turn.
    async fn wait(pace: &mut Pace, places: u32) -> (u32, Duration) {
        let due = Instant::now() + TURN * places;
        let mut polls = 0;
        pace.begin_wait();
        while Instant::now() < due {
            let place = (due - Instant::now()).div_duration_f64(TURN).ceil() as u32;
            sleep(pace.pause(place, TURN / 10)).await;
            polls += 1;
        }
        (polls, due.elapsed())
    }

    #[tokio::test(start_paused = true)]
    async fn four_times_the_queue_costs_at_most_two_more_polls_and_no_delay() {
        let mut pace = Pace::default();
        wait(&mut pace, 16).await;
        let (short, long) = (wait(&mut pace, 4).await, wait(&mut pace, 16).await);
        assert!(long.0 <= short.0 + 2 && long.1 < TURN, "{short:?} {long:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn measured_turn_serves_the_next_wait_only_while_it_is_recent() {
        let round_trip = TURN / 4;
        for (age, turn) in [(1000, TURN), (1001, round_trip)] {
            let mut pace = Pace::default();
            pace.pause(7, round_trip);
            sleep(TURN * 3).await;
            assert_eq!(pace.pause(4, round_trip), TURN * 2);
            sleep(Duration::from_millis(age)).await;
            pace.begin_wait();
            assert_eq!(pace.pause(4, round_trip), turn * 2);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn idle_waiter_slows_to_the_longest_poll() {
        let mut pace = Pace::default();
        assert_eq!(pace.pause(1, Duration::ZERO), SHORTEST_POLL);
        sleep(LONGEST_POLL * 4).await;
        assert_eq!(pace.pause(1, Duration::ZERO), LONGEST_POLL);
    }
}
