use tokio::sync::oneshot::error::TryRecvError::{Closed, Empty};

use super::*;
use crate::store::{ClaimId, Life};

fn name(kind: Kind) -> Name {
    Name::new("a").unwrap().with_kind(kind)
}

/// Of a semaphore with five.
fn permits(weight: u32) -> Claim {
    let mut claim = Claim::new(name(Kind::Semaphore), ClaimId::random());
    claim.share = Share::new(weight, 5).unwrap();
    claim
}

#[test]
fn acquire_can_be_recalled_only_until_it_is_sent() {
    let mut outbox = Outbox::default();
    let [first, second] = [1, 2].map(|weight| outbox.submit(Request::Queue(permits(weight))));
    assert_eq!(
        (outbox.unsent_count(), outbox.last_submitted()),
        (2, second)
    );
    let (sent, request) = outbox.pop_acquire().unwrap();
    assert!(sent == first && outbox.recall(first).is_none());
    assert!(outbox.recall(second).is_some());
    outbox.finish(first, &request);
    assert!(outbox.is_idle() && outbox.unsent_count() == 0);
}

#[test]
fn answer_tells_which_earlier_tries_cannot_fit() {
    let busy_weights = |answer: Answer| {
        let mut outbox = Outbox::default();
        let earlier = outbox.submit(Request::Queue(permits(2)));
        outbox.note_room(&permits(2), &answer, earlier);
        let later = outbox.submit(Request::Queue(permits(5)));
        assert!(!outbox.is_known_busy(later, &[permits(5)]));
        Vec::from_iter((1..=5).filter(|&weight| outbox.is_known_busy(earlier, &[permits(weight)])))
    };
    assert_eq!(busy_weights(Answer::Granted(vec![1], Life::Fresh)), [4, 5]);
    assert_eq!(busy_weights(Answer::Busy), [2, 3, 4, 5]);
    assert_eq!(busy_weights(Answer::Queued(Life::Fresh)), [1, 2, 3, 4, 5]);
}

#[test]
fn progress_is_kept_only_for_a_lock_with_several_holders() {
    for (kind, is_kept) in [(Kind::Semaphore, true), (Kind::Mutex, false)] {
        let mut outbox = Outbox::default();
        outbox.announce_release(&name(kind));
        outbox.note_progress(&name(kind));
        assert_eq!(outbox.last_progress(&name(kind)).is_some(), is_kept);
    }
}

#[test]
fn watcher_waits_for_the_acquires_before_it_and_for_no_later_one() {
    let mut outbox = Outbox::default();
    let name = name(Kind::Semaphore);
    assert!(outbox.watch(&name).is_none());
    let submit = |outbox: &mut Outbox| outbox.submit(Request::Queue(permits(1)));
    submit(&mut outbox);
    submit(&mut outbox);
    let mut watcher = outbox.watch(&name).unwrap();
    submit(&mut outbox);
    submit(&mut outbox);
    for expected in [Empty, Closed] {
        let (id, request) = outbox.pop_acquire().unwrap();
        outbox.finish(id, &request);
        assert_eq!(watcher.try_recv(), Err(expected));
    }
}
