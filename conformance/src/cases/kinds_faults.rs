//! The contract's rules for read-write locks, semaphores and elections, when clients and messages
//! fail. A case that waits out a `ttl` does so once, for all kinds together.

use anyhow::{Context, Result, ensure};
use fencelock_core::ErrorKind;
use futures_util::future::{join_all, try_join_all};
use tokio::time::sleep;

use super::kinds::{all_granted, expect_all_busy, queue_rivals, unlock_all};
use super::litter::expect_no_litter;
use super::push::timeless;
use super::{cases, millis, still_wait};
use crate::child::Part;
use crate::lab::{Lab, Pending};
use crate::seat::{Role, Seat, Seated};
use crate::source::Skip;
use crate::waiting::{fails_as, promptly, until, within};

cases!(
    holders_and_waiters_outlive_their_ttl,
    killed_holders_share_returns,
    frozen_holder_knows_first_and_leaves_no_litter,
    killed_waiters_cost_one_ttl_in_all,
    frozen_waiters_expire_and_queue_again,
    acquire_that_lands_after_its_withdrawal_goes_away,
    lost_reply_to_an_acquire_leaves_one_claim,
    repeated_release_frees_only_its_own_share,
    release_just_after_the_attempt_is_not_missed,
    waiter_is_woken_after_its_link_was_reset,
);

async fn granted_on_expiry(lab: &Lab, waiters: Vec<Pending<Seated>>) -> Result<Vec<Seated>> {
    let grant = async |(seat, waiter): (Seat<'static>, Pending<Seated>)| {
        let what = format!("the next grant of {:?}", seat.name);
        anyhow::Ok(within(lab.expiry(), &what, waiter).await???)
    };
    try_join_all(Seat::ALL.into_iter().zip(waiters).map(grant)).await
}

async fn holders_and_waiters_outlive_their_ttl(lab: Lab) -> Result<()> {
    let [a, b] = lab.brief().await?;
    let [c] = lab.steady().await?;
    let held = Seat::take_all(&a).await?;
    let waiters = queue_rivals(&lab, &b).await?;
    sleep(a.ttl() * 3 / 2).await;
    still_wait("a rival of a living holder", &waiters).await?;
    expect_all_busy(&c).await?;
    unlock_all(held).await?;
    let next = all_granted(waiters).await?;
    let queued = b.tap.counts().queued;
    ensure!(queued == Seat::ALL.len(), "a waiter lost its place");
    unlock_all(next).await
}

/// The waiters have a long `ttl`, so it is not their own timers that notice. A living holder of a
/// permit stands between the dead one and the waiter, and keeps its permit.
async fn killed_holders_share_returns(lab: Lab) -> Result<()> {
    let mut child = lab.child(&lab.brief_settings(), Part::HoldSeats)?;
    child.hear().await?;
    let [a, b] = lab.steady().await?;
    let living = Role::Permits(1).on("permits").take(&a).await?;
    let waiters = queue_rivals(&lab, &b).await?;
    child.kill().await?;
    let next = granted_on_expiry(&lab, waiters).await?;
    let beyond = Role::Permits(1).on("permits").try_take(&a).await;
    fails_as(ErrorKind::Busy, beyond)?;
    living.unlock().await?;
    unlock_all(next).await
}

/// A living holder shares the semaphore. Its renewals must not keep the frozen claim alive.
async fn frozen_holder_knows_first_and_leaves_no_litter(lab: Lab) -> Result<()> {
    let (a, freezer) = lab.freezable().await?;
    // A store may remember a name for one `ttl` of its last user's.
    let [b, c] = lab.brief().await?;
    let old = Seat::take_all(&a).await?;
    let permit = Role::Permits(1).on("permits").take(&c).await?;
    let waiters = queue_rivals(&lab, &b).await?;
    let _frozen = freezer.freeze().await?;
    let new = granted_on_expiry(&lab, waiters).await?;
    for (old, new) in old.iter().zip(&new) {
        ensure!(!old.is_held(), "overlap: the frozen {old:?} does not know");
        ensure!(new.token() > old.token(), "{new:?} follows {old:?}");
    }
    permit.unlock().await?;
    unlock_all(new).await?;
    match expect_no_litter(&lab).await {
        Err(error) if error.is::<Skip>() => Ok(()),
        outcome => outcome,
    }
}

async fn killed_waiters_cost_one_ttl_in_all(lab: Lab) -> Result<()> {
    let start = |_| lab.child(&lab.brief_settings(), Part::WaitBehindSeats);
    let [a, b] = lab.steady().await?;
    let held = Seat::take_all(&a).await?;
    let mut doomed = (0..3).map(start).collect::<Result<Vec<_>>>()?;
    for child in &mut doomed {
        child.hear().await?;
    }
    lab.settle().await;
    let last = lab.queue_all(&b, Seat::ALL.map(|s| s.take(&b))).await?;
    for child in doomed {
        child.kill().await?;
    }
    unlock_all(held).await?;
    unlock_all(granted_on_expiry(&lab, last).await?).await
}

/// They wake to find that those ahead of them have gone, which must not pass for a grant.
async fn frozen_waiters_expire_and_queue_again(lab: Lab) -> Result<()> {
    let [a, c] = lab.steady().await?;
    let (b, freezer) = lab.freezable().await?;
    let held = Seat::take_all(&a).await?;
    let sleepers = queue_rivals(&lab, &b).await?;
    let last = lab.queue_all(&c, Seat::ALL.map(|s| s.take(&c))).await?;
    let frozen = freezer.freeze().await?;
    unlock_all(held).await?;
    let held = granted_on_expiry(&lab, last).await?;

    drop(frozen);
    let queued_again = || b.tap.counts().queued >= 2 * Seat::ALL.len();
    let ended = || sleepers.iter().any(Pending::is_finished);
    until("they queue again", || queued_again() || ended()).await?;
    ensure!(!ended(), "overlap: a waiter that had expired did not wait");
    unlock_all(held).await?;
    unlock_all(all_granted(sleepers).await?).await
}

/// The acquire sticks in one connection while the withdrawal may take another. Its client lives
/// on, and with it any lease or session that the late claim belongs to.
async fn acquire_that_lands_after_its_withdrawal_goes_away(lab: Lab) -> Result<()> {
    let mut settings = lab.brief_settings();
    settings.request_timeout = settings.ttl / 6;
    let (a, link) = lab.linked(settings).await?;
    let [b] = lab.steady().await?;
    a.recovered().await?;
    link.strand();
    drop(join_all(Seat::ALL.map(|seat| seat.try_take(&a))).await);
    sleep(a.ttl() / 8).await;
    link.heal();
    sleep(millis(300)).await;
    let rivals = Seat::ALL.map(|seat| tokio::spawn(seat.rival().take(&b)));
    unlock_all(granted_on_expiry(&lab, rivals.into()).await?).await?;
    a.recovered().await
}

async fn lost_reply_to_an_acquire_leaves_one_claim(lab: Lab) -> Result<()> {
    let [a, b] = lab.steady().await?;
    for seat in Seat::ALL {
        for request in [seat.take(&a), seat.try_take(&a)] {
            a.tap.faults().lose_acquire_reply = true;
            let guard = promptly("the repeated acquire", request).await??;
            guard.unlock().await?;
            let next = seat.rival().try_take(&b).await;
            let next = next.with_context(|| format!("after {seat:?}"))?;
            next.unlock().await?;
        }
    }
    Ok(())
}

/// One client has two equal shares, and the release of one is first lost and then sent twice.
async fn repeated_release_frees_only_its_own_share(lab: Lab) -> Result<()> {
    let [a, b] = lab.steady().await?;
    for seat in [Role::Reader.on("x"), Role::Permits(1).on("x")] {
        let (going, staying) = (seat.take(&a).await?, seat.take(&a).await?);
        a.tap.faults().lose_releases = 1;
        a.tap.faults().lose_release_reply = true;
        going.unlock().await?;
        fails_as(ErrorKind::Busy, seat.rival().try_take(&b).await)?;
        staying.unlock().await?;
        seat.rival().try_take(&b).await?.unlock().await?;
    }
    Ok(())
}

async fn release_just_after_the_attempt_is_not_missed(lab: Lab) -> Result<()> {
    let check = async |seat: Seat<'static>| {
        let [a, b] = lab.steady().await?;
        let holder = seat.take(&a).await?;
        b.tap.faults().delay_acquire_reply = Some(millis(500));
        let waiter = lab.queue(&b, seat.rival().take(&b)).await?;
        holder.unlock().await?;
        let what = format!("the grant behind {seat:?}");
        anyhow::Ok(promptly(&what, waiter).await???.unlock().await?)
    };
    try_join_all(Seat::ALL.map(check)).await.map(drop)
}

async fn waiter_is_woken_after_its_link_was_reset(lab: Lab) -> Result<()> {
    let (b, link) = lab.linked(timeless(&lab)).await?;
    let [a] = lab.steady().await?;
    let held = Seat::take_all(&a).await?;
    let waiters = queue_rivals(&lab, &b).await?;
    link.reset();
    unlock_all(held).await?;
    for guard in within(b.ttl() / 20, "the grants", try_join_all(waiters)).await?? {
        guard?.unlock().await?;
    }
    Ok(())
}
