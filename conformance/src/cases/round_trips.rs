//! What an uncontended lock costs, counted and not timed.

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use futures_util::poll;

use super::cases;
use super::push::timeless;
use crate::lab::Lab;
use crate::link::Link;
use crate::waiting::{promptly, until};

cases!(
    lock_and_unlock_are_one_call_each,
    lock_and_unlock_are_one_round_trip_each,
    calls_that_are_ready_together_travel_together,
);

async fn lock_and_unlock_are_one_call_each(lab: Lab) -> Result<()> {
    let [a] = lab.steady().await?;
    a.lock("x").await?.unlock().await?;
    a.lock("x").fair().await?.unlock().await?;
    a.try_lock("x").await?.unlock().await?;
    a.lock_all(["x", "y", "z"]).await?.unlock().await?;
    let counts = a.tap.counts();
    ensure!(
        (counts.acquires, counts.releases, counts.waits_begun) == (4, 4, 0),
        "{counts:?}"
    );
    Ok(())
}

/// Lets through what the client sends before it hears anything, then the replies, and nothing
/// more. A call that needs a second round trip never ends.
async fn in_one_round_trip<T: Send + 'static>(
    link: &Link,
    call: impl Future<Output = fencelock_core::Result<T>> + Send + 'static,
) -> Result<T> {
    link.quiet().await;
    link.stall_replies();
    let before = link.bytes();
    let call = tokio::spawn(call);
    until("the request is sent", || link.bytes() > before).await?;
    link.quiet().await;
    ensure!(!call.is_finished(), "the call ended without an answer");
    link.stall_requests();
    let outcome = promptly("the call ends after one round trip", call).await;
    link.heal();
    Ok(outcome???)
}

/// For a name that is new to the store, and for one that is not.
async fn lock_and_unlock_are_one_round_trip_each(lab: Lab) -> Result<()> {
    let (a, link) = lab.linked(timeless(&lab)).await?;
    a.lock("warm").await?.unlock().await?;
    let guard = in_one_round_trip(&link, a.lock("x")).await?;
    in_one_round_trip(&link, guard.unlock()).await?;
    let guard = in_one_round_trip(&link, a.try_lock("x")).await?;
    in_one_round_trip(&link, guard.unlock()).await
}

async fn calls_that_are_ready_together_travel_together(lab: Lab) -> Result<()> {
    let (a, freezer) = lab.freezable().await?;
    let [b] = lab.steady().await?;
    let _taken = b.lock("n7").await?;
    let frozen = freezer.freeze().await?;
    let mut requests: Vec<_> = (0..20).map(|n| a.try_lock(format!("n{n}"))).collect();
    for request in &mut requests {
        ensure!(poll!(request).is_pending());
    }
    drop(frozen);
    // The one that is busy fails no other.
    let busy = requests.remove(7);
    let _guards = try_join_all(requests).await?;
    crate::waiting::fails_as(fencelock_core::ErrorKind::Busy, busy.await)?;
    ensure!(a.tap.counts().acquires == 1, "{:?}", a.tap.counts());
    Ok(())
}
