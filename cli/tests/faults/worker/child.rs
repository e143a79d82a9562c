//! The child of a `fencelock run`. It knows nothing of the lock but its token, and takes being alive
//! for holding it.

use anyhow::{Context, Result};
use fencelock_conformance::history::{Event, Style};
use tokio::time::sleep;

use super::runner::{Runner, record, record_grant};
use super::turn::CHECK_INTERVAL;
use crate::plan::COMMAND;
use crate::protocol::{ChildSetup, now};

pub(super) async fn work(setup: ChildSetup) -> Result<()> {
    let (runner, _) = Runner::listen(0);
    let token = std::env::var("FENCELOCK_TOKEN").context("there is no token")?;
    let tokens = vec![(COMMAND.to_owned(), token.parse()?)];
    let guard = setup.guard;
    let event = Event::Granted {
        guard,
        worker: setup.worker,
        style: Style::Command,
        tokens: tokens.clone(),
        held: true,
    };
    record_grant(guard, setup.asked, now(), event);
    tokio::spawn(async move {
        loop {
            sleep(CHECK_INTERVAL * 2).await;
            record(Event::Held { guard });
        }
    });
    let sets = runner.read(guard, tokens).await;
    sleep(setup.pause).await;
    runner.write(guard, sets).await;
    Ok(())
}
