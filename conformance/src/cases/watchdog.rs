//! Rule 7: a held lock lives as long as its client does, and no longer.

use anyhow::{Result, ensure};
use fencelock_core::{ErrorKind, Token};
use tokio::time::sleep;

use super::cases;
use crate::child::Part;
use crate::lab::Lab;
use crate::waiting::{fails_as, within};

cases!(
    held_lock_outlives_its_ttl,
    short_stall_costs_nothing,
    short_run_of_failed_renewals_costs_nothing,
    killed_holder_is_replaced,
    frozen_holder_is_replaced,
);

async fn held_lock_outlives_its_ttl(lab: Lab) -> Result<()> {
    let [a, b] = lab.brief().await?;
    let guard = a.lock_all(["x", "y"]).await?;
    for _ in 0..5 {
        sleep(a.ttl() / 2).await;
        fails_as(ErrorKind::Busy, b.try_lock("y").await)?;
        ensure!(guard.is_held() && guard.valid_for() < a.ttl());
    }
    Ok(guard.unlock().await?)
}

/// The stalls begin at different points between two renewals.
async fn short_stall_costs_nothing(lab: Lab) -> Result<()> {
    let (a, link) = lab.linked(lab.brief_settings()).await?;
    let guard = a.lock("x").await?;
    for _ in 0..3 {
        link.stall();
        sleep(a.ttl().mul_f32(0.3)).await;
        link.heal();
        sleep(a.ttl().mul_f32(0.8)).await;
        ensure!(guard.is_held(), "the stall cost the lock");
    }
    Ok(guard.unlock().await?)
}

async fn short_run_of_failed_renewals_costs_nothing(lab: Lab) -> Result<()> {
    let [a] = lab.brief().await?;
    let guard = a.lock("x").await?;
    for _ in 0..3 {
        a.tap.faults().down = true;
        sleep(a.ttl().mul_f32(0.3)).await;
        a.tap.faults().down = false;
        sleep(a.ttl().mul_f32(0.8)).await;
        ensure!(guard.is_held(), "the failures cost the lock");
    }
    Ok(guard.unlock().await?)
}

/// The waiter has a long `ttl`, so it is not its own timers that notice.
async fn killed_holder_is_replaced(lab: Lab) -> Result<()> {
    let mut child = lab.child(&lab.brief_settings(), Part::Hold("x".into()))?;
    let token: Token = child.hear().await?.parse()?;
    let [b] = lab.steady().await?;
    let waiter = lab.queue(&b, b.lock("x")).await?;
    child.kill().await?;
    let guard = within(lab.expiry(), "the next grant", waiter).await???;
    ensure!(guard.token() > token);
    Ok(())
}

async fn frozen_holder_is_replaced(lab: Lab) -> Result<()> {
    let (a, freezer) = lab.freezable().await?;
    let [b] = lab.steady().await?;
    let old = a.lock("x").await?;
    let waiter = lab.queue(&b, b.lock("x")).await?;
    let _frozen = freezer.freeze().await?;
    let new = within(lab.expiry(), "the next grant", waiter).await???;
    ensure!(!old.is_held(), "overlap: the frozen holder does not know");
    ensure!(new.token() > old.token());
    Ok(())
}
