//! The cases, with one module for each rule of the contract.

mod admin;
mod cancellation;
mod default_order;
mod exclusion;
mod fair;
mod fencing;
mod fixed_lease;
mod litter;
mod loss;
mod messages;
mod multi;
mod names;
mod outage;
mod push;
mod reentrant;
mod release;
mod round_trips;
mod watchdog;

use std::time::Duration;

use anyhow::Result;
use tokio::task::JoinSet;

use crate::lab::Lab;
use crate::source::skip;
use crate::target::Case;

/// Lists a module's cases. One that is left out is dead code, which the compiler reports.
macro_rules! cases {
    ($($case:ident),* $(,)?) => {
        pub(super) fn cases() -> Vec<crate::target::Case> {
            let rule = module_path!().rsplit("::").next().unwrap_or_default();
            vec![$(crate::target::Case::new(format!("{rule}::{}", stringify!($case)), $case)),*]
        }
    };
}
use cases;

pub(crate) fn all() -> Vec<Case> {
    let rules = [
        exclusion::cases,
        fencing::cases,
        reentrant::cases,
        fair::cases,
        default_order::cases,
        multi::cases,
        watchdog::cases,
        fixed_lease::cases,
        loss::cases,
        release::cases,
        cancellation::cases,
        messages::cases,
        outage::cases,
        names::cases,
        litter::cases,
        push::cases,
        round_trips::cases,
        admin::cases,
    ];
    rules.iter().flat_map(|cases| cases()).collect()
}

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Waits for all tasks, or the first failure.
async fn all_succeed(mut tasks: JoinSet<Result<()>>) -> Result<()> {
    while let Some(outcome) = tasks.join_next().await {
        outcome??;
    }
    Ok(())
}

fn needs_force(lab: &Lab) -> Result<()> {
    match lab.guarantees().forces_unlock {
        true => Ok(()),
        false => Err(skip("the store declares that it cannot force an unlock")),
    }
}
