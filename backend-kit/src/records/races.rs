//! Who wins the race to write a record.
//!
//! A client that wrote last need not read first, so one that locks and unlocks without a break would
//! beat every newcomer, and the queue's order would be of no use to them. Two rules let them in: such
//! a client now and then leaves a gap, and behind a short queue a newcomer tries often enough to hit it.

use std::time::Duration;

use fencelock_core::store::Moment;
use tokio::time::sleep;

const LONGEST_BACK_OFF: Duration = Duration::from_millis(500);

/// In round trips: for the rest of a newcomer's lost attempt, its pause, and its read and write.
const GAP: u32 = 5;
/// A write that took longer met an outage, and says nothing of what a newcomer needs.
const LONGEST_ROUND_TRIP: Duration = Duration::from_millis(200);
/// A gap is due after this many round trips, and this much time, with none.
const LONGEST_STREAK: (u32, Duration) = (32, Duration::from_millis(500));

/// Waits a random time after a lost race. That doubles with each conflict, as far as the number of
/// claims in the record suggests that there are rivals.
pub(super) async fn back_off(round_trip: Duration, conflicts: u32, claims: usize) {
    let rivals = u32::try_from(claims.saturating_sub(1)).unwrap_or(u32::MAX);
    let round_trips = rivals.saturating_mul(4).clamp(1, 1 << conflicts.min(8));
    let longest = round_trip
        .saturating_mul(round_trips)
        .min(LONGEST_BACK_OFF.max(round_trip));
    sleep(longest.mul_f64(fastrand::f64())).await;
}

/// One client's writes of one record, since it last left a gap.
#[derive(Clone, Copy)]
pub(super) struct Streak {
    began: Moment,
    last_answer: Moment,
    round_trip: Duration,
}

impl Streak {
    /// Adds a write that has just succeeded.
    pub(super) fn after_write(earlier: Option<Self>, sent: Moment) -> Self {
        let unbroken = earlier.filter(|it| sent < it.end_of_gap());
        let last_answer = Moment::now();
        Self {
            began: unbroken.map_or(sent, |it| it.began),
            last_answer,
            round_trip: last_answer.since(sent).min(LONGEST_ROUND_TRIP),
        }
    }

    /// Comes before a new claim, and never before a release or a renewal. `rivals_left` is when another
    /// client was last met, if the queue is empty now. That one may be trying to get back.
    ///
    /// Tells whether it left one, which ends the streak even if `limit` cut it short.
    pub(super) async fn leave_gap_if_due(
        self,
        rivals_left: Option<Moment>,
        limit: Duration,
    ) -> bool {
        let (round_trips, time) = LONGEST_STREAK;
        let longest = time.max(self.round_trip * round_trips);
        let is_due = self.last_answer.since(self.began) > longest
            || rivals_left.is_some_and(|left| left.elapsed() < longest);
        if is_due {
            sleep(self.end_of_gap().since(Moment::now()).min(limit)).await;
        }
        is_due
    }

    fn end_of_gap(&self) -> Moment {
        self.last_answer + self.round_trip * GAP
    }
}
