//! The edges of the pure functions.

use std::time::Duration;

use fencelock_core::store::{Claim, Settings};

use super::{claim, ms};
use crate::records::Queue;
use crate::records::leases::{Extensions, extension_counts, latest_server_time, millis};
use crate::records::plan::Outcome::{Absent, Done, Full, Waits};
use crate::records::plan::{Author, Edit, Outcome, Plan, View, plan};

const NOW: u64 = 5000;

fn decide(view: &View, edits: &[Edit]) -> Plan {
    let author = Author {
        holder: &Settings::default().holder(),
        ttl: 100,
        latest_server_time: NOW,
        wall_time: 1,
    };
    plan(view, edits, &author)
}

fn written(queue: Queue, edits: &[Edit]) -> (Queue, Vec<Outcome>) {
    match decide(&View::new(queue, Some(NOW)), edits) {
        Plan::Write(queue, outcomes) => (queue, outcomes),
        other => panic!("{other:?}"),
    }
}

fn held_by(claim: &Claim) -> Queue {
    written(Queue::default(), &[Edit::Try(claim.clone())]).0
}

#[test]
fn times_are_rounded_to_the_safe_side() {
    assert_eq!([ms(7), ms(7) + Duration::from_nanos(1)].map(millis), [7, 8]);
    assert_eq!(latest_server_time(1000, 300, 20), 1000 + 300 + 20 + 2);
    assert_eq!(
        [949, 950].map(|age| extension_counts(age, 1000)),
        [true, false]
    );
}

#[test]
fn extensions_only_grow_and_are_dropped_once_they_have_ended() {
    let [first, second] = ["a", "a"].map(|name| claim(name).id);
    let extensions = Extensions::default().with(&[first], 100, 0);
    assert_eq!(extensions.with(&[first], 50, 0).of(first), 100);
    assert_eq!(
        [99, 100].map(|now| extensions.with(&[second], 200, now).of(first)),
        [100, 0]
    );
}

#[test]
fn remembered_record_with_a_claim_that_may_have_expired_is_read_again() {
    let held = claim("a");
    for (expires, must_read) in [(NOW, true), (NOW + 1, false)] {
        let mut queue = held_by(&held);
        queue.claims[0].expires = expires;
        let plan = decide(&View::new(queue, None), &[Edit::Enqueue(claim("a"))]);
        assert_eq!(matches!(plan, Plan::Read), must_read);
    }
}

#[test]
fn renewal_and_resume_are_written_even_if_they_change_nothing() {
    let held = claim("a");
    let queue = held_by(&held);
    let resume = Edit::Replace {
        old: claim("a").id,
        new: held.id,
        lease: 100,
    };
    for edit in [Edit::Renew(held.id), resume] {
        assert_eq!(written(queue.clone(), &[edit.clone(), edit]).0, queue);
    }
}

#[test]
fn only_a_holder_is_replaced_and_only_a_holder_raises_the_mark() {
    let [held, waiting] = ["a", "a"].map(claim);
    let edits = [
        Edit::Enqueue(waiting.clone()),
        Edit::Replace {
            old: waiting.id,
            new: claim("a").id,
            lease: 1,
        },
        Edit::RaiseMark(Some(waiting.id), 9),
        Edit::RaiseMark(Some(held.id), 7),
        Edit::RaiseMark(None, 6),
    ];
    let (queue, outcomes) = written(held_by(&held), &edits);
    assert_eq!(outcomes, [Waits, Absent, Absent, Done, Done]);
    assert_eq!(queue.mark, Some(7));
}

#[test]
fn queue_takes_exactly_its_bytes() {
    let with_value = |length| {
        let mut claim = claim("a");
        claim.value = Some("v".repeat(length).into());
        Edit::Enqueue(claim)
    };
    let held = held_by(&claim("a"));
    let (small, _) = written(held.clone(), &[with_value(0), with_value(0)]);
    let used = small
        .claims
        .iter()
        .map(|entry| serde_json::to_string(entry).unwrap().len());
    let room = Queue::MAX_BYTES - used.sum::<usize>();
    for (length, outcome) in [(room, Waits), (room + 1, Full)] {
        let (_, outcomes) = written(held.clone(), &[with_value(0), with_value(length)]);
        assert_eq!(outcomes[1], outcome);
    }
}
