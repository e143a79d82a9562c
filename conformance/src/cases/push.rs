//! Rule 16: a release wakes one waiter, by push, and nobody polls.

use std::time::Duration;

use anyhow::{Result, ensure};
use fencelock_core::store::Settings;
use futures_util::future::join_all;
use tokio::time::sleep;

use super::{cases, millis};
use crate::lab::Lab;
use crate::link::Link;
use crate::waiting::{promptly, within};

cases!(
    release_wakes_one_waiter,
    release_is_not_heard_further_back,
    idle_waiter_is_silent_between_renewals,
    idle_waiter_makes_only_the_backup_check,
    release_just_after_the_attempt_is_not_missed,
    waiter_is_woken_after_its_link_was_reset,
);

/// No renewal and no back-up check falls into a case that uses these.
pub(super) fn timeless(lab: &Lab) -> Settings {
    let mut settings = lab.settings();
    settings.ttl = Duration::from_secs(300);
    settings
}

async fn release_wakes_one_waiter(lab: Lab) -> Result<()> {
    let [a] = lab.steady().await?;
    let mut holder = a.lock("x").await?;
    let (mut clients, mut waiters) = (Vec::new(), Vec::new());
    for _ in 0..5 {
        let client = lab.tapped(lab.url(), timeless(&lab)).await?;
        waiters.push(lab.queue(&client, client.lock("x")).await?);
        clients.push(client);
    }
    for (earlier, waiter) in waiters.into_iter().enumerate() {
        holder.unlock().await?;
        holder = promptly("the next grant", waiter).await???;
        sleep(millis(50)).await;
        let woken: usize = clients.iter().map(|c| c.tap.counts().waits_answered).sum();
        ensure!(
            woken == earlier + 1,
            "{woken} waits ended after {} releases",
            earlier + 1
        );
    }
    Ok(())
}

/// The waiter that moves to the front may be told so; those behind it hear nothing.
async fn release_is_not_heard_further_back(lab: Lab) -> Result<()> {
    let [a] = lab.steady().await?;
    let holder = a.lock("x").await?;
    let (mut links, mut waiters) = (Vec::new(), Vec::new());
    for _ in 0..5 {
        let (client, link) = lab.linked(timeless(&lab)).await?;
        waiters.push(lab.queue(&client, client.lock("x")).await?);
        links.push(link);
    }
    join_all(links.iter().map(Link::quiet)).await;
    let further_back = || links[2..].iter().map(Link::bytes).sum::<usize>();
    let before = further_back();
    holder.unlock().await?;
    let _next = promptly("the next grant", waiters.remove(0)).await???;
    join_all(links.iter().map(Link::quiet)).await;
    ensure!(
        further_back() == before,
        "the release stirred the whole queue"
    );
    Ok(())
}

async fn idle_waiter_is_silent_between_renewals(lab: Lab) -> Result<()> {
    let a = lab.tapped(lab.url(), timeless(&lab)).await?;
    let (b, link) = lab.linked(timeless(&lab)).await?;
    let _held = a.lock("x").await?;
    let _waiter = lab.queue(&b, b.lock("x")).await?;
    promptly("the waiter falls silent", link.quiet()).await?;
    let before = link.bytes();
    sleep(millis(3000)).await;
    ensure!(link.bytes() == before, "the waiter polls");
    Ok(())
}

async fn idle_waiter_makes_only_the_backup_check(lab: Lab) -> Result<()> {
    let [a, b] = lab.brief().await?;
    let _held = a.lock("x").await?;
    let start = tokio::time::Instant::now();
    let _waiter = lab.queue(&b, b.lock("x")).await?;
    sleep(b.ttl() * 2).await;
    let (counts, checks) = (
        b.tap.counts(),
        start.elapsed().div_duration_f64(b.ttl() / 2),
    );
    ensure!(
        (counts.acquires, counts.releases, counts.waits_answered) == (1, 0, 0),
        "{counts:?}"
    );
    ensure!(counts.waits_begun as f64 <= checks + 1.0, "{counts:?}");
    Ok(())
}

async fn release_just_after_the_attempt_is_not_missed(lab: Lab) -> Result<()> {
    let [a, b] = lab.steady().await?;
    let holder = a.lock("x").await?;
    b.tap.faults().delay_acquire_reply = Some(millis(1000));
    let waiter = lab.queue(&b, b.lock("x")).await?;
    holder.unlock().await?;
    Ok(promptly("the grant", waiter).await???.unlock().await?)
}

/// Whether the release comes while the link is being restored, or after.
async fn waiter_is_woken_after_its_link_was_reset(lab: Lab) -> Result<()> {
    let [a] = lab.steady().await?;
    let (b, link) = lab.linked(timeless(&lab)).await?;
    for pause in [0, 1000] {
        let holder = a.lock("x").await?;
        let waiter = lab.queue(&b, b.lock("x")).await?;
        link.reset();
        sleep(millis(pause)).await;
        holder.unlock().await?;
        within(b.ttl() / 20, "the grant", waiter)
            .await???
            .unlock()
            .await?;
    }
    Ok(())
}
