//! Three schedulers stand for election, and a router follows whichever leads. Each leader is shut
//! down in turn, as in a rolling deploy, and the router learns where to send its work next.
//!
//! ```sh
//! cargo run --example election
//! cargo run --example election --features redis -- redis://127.0.0.1
//! ```

mod support;

use std::collections::HashMap;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use fencelock::{Locks, Token};
use tokio::sync::oneshot;

const NAME: &str = "example:scheduler";

fn main() -> Result<ExitCode> {
    support::run(story)
}

async fn story(url: &str) -> Result<()> {
    let mut running = HashMap::new();
    for address in ["a.example:80", "b.example:80", "c.example:80"] {
        let (stop, stopped) = oneshot::channel();
        let task = tokio::spawn(scheduler(fencelock::connect(url).await?, address, stopped));
        running.insert(address, (stop, task));
    }

    let router = fencelock::connect(url).await?;
    println!("The router follows the election on {router}.");
    let mut changes = router.election(NAME).changes();
    let mut last_term = None;
    while !running.is_empty() {
        let Some(leader) = changes.next().await.context("the router was closed")?? else {
            continue;
        };
        println!("In term {}, work goes to {:?}.", leader.term, leader.value);
        ensure!(last_term.replace(leader.term) < Some(leader.term));

        let (stop, task) = running.remove(&*leader.value).context("a stranger leads")?;
        drop(stop);
        ensure!(task.await?? == leader.term, "the router had another term");
    }
    ensure!(router.election(NAME).leader().await?.is_none());
    println!("Each led once, and now nobody does.");
    router.close().await;
    Ok(())
}

/// Leads until it is stopped, and returns its term.
async fn scheduler(locks: Locks, address: &str, stopped: oneshot::Receiver<()>) -> Result<Token> {
    let leadership = locks.election(NAME).campaign(address).await?;
    let term = leadership.token();
    // A leader's work goes here. It is dropped if the leadership is lost.
    let _ = leadership.run(stopped).await?;
    leadership.unlock().await?;
    locks.close().await;
    Ok(term)
}
