//! Two services export reports from a database that can spare three connections. A small report
//! needs one and a large one two, and together they never take more than three.
//!
//! ```sh
//! cargo run --example semaphore
//! cargo run --example semaphore --features redis -- redis://127.0.0.1
//! ```

mod support;

use std::process::ExitCode;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use anyhow::{Result, ensure};
use fencelock::Semaphore;
use futures_util::future::try_join_all;

const NAME: &str = "example:connections";
const CAPACITY: u32 = 3;

fn main() -> Result<ExitCode> {
    support::run(story)
}

async fn story(url: &str) -> Result<()> {
    let services = [
        fencelock::connect(url).await?,
        fencelock::connect(url).await?,
    ];
    let [east, west] = services.each_ref().map(|s| s.semaphore(NAME, CAPACITY));

    let (large, small) = (east.acquire(2).await?, west.try_acquire(1).await?);
    ensure!(west.try_acquire(1).await.is_err());
    println!(
        "On {}, all {CAPACITY} permits can be out, and no more.",
        services[0]
    );
    large.unlock().await?;
    small.unlock().await?;

    let open = AtomicU32::new(0);
    let reports = [1, 2, 1, 1, 2, 1, 2, 1].into_iter();
    let exports = reports.zip([&east, &west].into_iter().cycle());
    try_join_all(exports.map(|(needs, semaphore)| export(semaphore, needs, &open))).await?;
    println!("All reports are done, and the database refused none.");
    tokio::join!(services[0].close(), services[1].close());
    Ok(())
}

/// `open` stands for the database's count of connections.
async fn export(semaphore: &Semaphore, needs: u32, open: &AtomicU32) -> Result<()> {
    let permits = semaphore.acquire(needs).await?;
    let work = async {
        let in_use = open.fetch_add(needs, SeqCst) + needs;
        ensure!(in_use <= CAPACITY, "too many connections: {in_use}");
        println!("A report takes {needs}, which makes {in_use} of {CAPACITY}.");
        tokio::time::sleep(Duration::from_millis(20)).await;
        open.fetch_sub(needs, SeqCst);
        Ok(())
    };
    permits.run(work).await??;
    Ok(permits.unlock().await?)
}
