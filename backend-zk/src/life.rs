//! From when the leader is known to count a session's timeout.
//!
//! Only the leader expires sessions. A follower tells it of a session's activity with its next
//! reply to the leader's ping, which comes twice a tick, and a follower that is cut off answers
//! reads for a while. So an answered request proves nothing yet. It counts once a write that was
//! sent a tick or more later has been committed: that write followed the ping reply down the same
//! link. If the client has reconnected in between, it counts as well, because the leader restarts
//! the timeout before it lets a session move.

use std::collections::VecDeque;
use std::time::Duration;

use fencelock_core::store::Moment;

/// The evidence for one session's life.
pub(crate) struct Proof {
    /// Stands in for the tick, which a server does not tell. It is less than core's quarter of
    /// `ttl` between renewals, so that each renewal confirms the one before it.
    lag: Duration,
    confirmed: Moment,
    /// Requests that do not count yet, oldest first.
    pending: VecDeque<Exchange>,
}

struct Exchange {
    sent: Moment,
    answered: Moment,
}

impl Proof {
    /// For a session that was asked for at `dialled`. The leader itself creates a session.
    pub(crate) fn new(dialled: Moment, ttl: Duration) -> Self {
        Self {
            lag: ttl / 5,
            confirmed: dialled,
            pending: VecDeque::new(),
        }
    }

    /// The session lives for at least `ttl` from this moment.
    pub(crate) fn since(&self) -> Moment {
        self.confirmed
    }

    /// Notes a write that passed through the leader.
    pub(crate) fn record(&mut self, sent: Moment, answered: Moment) {
        let lag = self.lag;
        while let Some(earlier) = self.pending.pop_front_if(|e| e.answered + lag <= sent) {
            self.confirmed = self.confirmed.max(earlier.sent);
        }
        // A busy client would otherwise keep thousands.
        if (self.pending.back()).is_none_or(|last| last.sent + lag / 20 <= sent) {
            self.pending.push_back(Exchange { sent, answered });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn start() -> (Proof, impl Fn(u64) -> Moment) {
        let zero = Moment::now();
        let at = move |millis| zero + Duration::from_millis(millis);
        (Proof::new(zero, Duration::from_secs(20)), at)
    }

    #[test]
    fn renewal_counts_only_after_a_much_later_write() {
        let (mut proof, at) = start();
        proof.record(at(5_000), at(5_010));
        proof.record(at(9_000), at(9_010));
        assert_eq!(proof.since(), at(0));
        proof.record(at(10_000), at(10_010));
        assert_eq!(proof.since(), at(5_000));
    }

    #[test]
    fn requests_that_were_held_up_together_do_not_confirm_each_other() {
        let (mut proof, at) = start();
        proof.record(at(1_000), at(9_000));
        proof.record(at(8_000), at(9_001));
        assert_eq!(proof.since(), at(0));
    }

    #[test]
    fn busy_session_keeps_little_and_stays_fresh() {
        let (mut proof, at) = start();
        (0..20_000).for_each(|millis| proof.record(at(millis), at(millis + 1)));
        assert!(proof.pending.len() <= 21);
        assert_eq!(proof.since(), at(15_800));
    }
}
