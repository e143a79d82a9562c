//! A clerk moves money between two accounts while auditors add them up. Auditors share the books,
//! and none ever sees a transfer that is half done.
//!
//! ```sh
//! cargo run --example read_write
//! cargo run --example read_write --features redis -- redis://127.0.0.1
//! ```

mod support;

use std::process::ExitCode;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::time::Duration;

use anyhow::{Result, ensure};
use fencelock::Locks;
use tokio::time::sleep;

const BOOKS: &str = "example:books";
const TOTAL: i64 = 100;
const ROUNDS: i64 = 5;

/// In the place of two rows that no transaction spans.
type Accounts = [AtomicI64; 2];

fn main() -> Result<ExitCode> {
    support::run(story)
}

async fn story(url: &str) -> Result<()> {
    let (office, audit) = (
        fencelock::connect(url).await?,
        fencelock::connect(url).await?,
    );
    let accounts = [TOTAL, 0].map(AtomicI64::new);

    let first = audit.read(BOOKS).await?;
    let second = office.try_read(BOOKS).await?;
    ensure!(office.try_write(BOOKS).await.is_err());
    println!("On {office}, two readers share the books and keep a writer out.");
    first.unlock().await?;
    second.unlock().await?;

    tokio::try_join!(
        clerk(&office, &accounts),
        auditor(&audit, &accounts),
        auditor(&audit, &accounts),
    )?;
    println!("Every audit found {TOTAL} in all.");
    tokio::join!(office.close(), audit.close());
    Ok(())
}

async fn clerk(locks: &Locks, [from, to]: &Accounts) -> Result<()> {
    for round in 1..=ROUNDS {
        let writing = locks.write(BOOKS).await?;
        let transfer = async {
            from.fetch_sub(10, SeqCst);
            sleep(Duration::from_millis(10)).await;
            to.fetch_add(10, SeqCst);
        };
        writing.run(transfer).await?;

        // Auditors may come in now, but no other writer can before the receipt is printed.
        let reading = writing.downgrade().await?;
        println!("Transfer {round} leaves {from:?} and {to:?}.");
        reading.unlock().await?;
    }
    Ok(())
}

async fn auditor(locks: &Locks, [from, to]: &Accounts) -> Result<()> {
    for _ in 0..ROUNDS {
        let reading = locks.read(BOOKS).await?;
        let add_up = async {
            let first = from.load(SeqCst);
            sleep(Duration::from_millis(5)).await;
            first + to.load(SeqCst)
        };
        let total = reading.run(add_up).await?;
        ensure!(total == TOTAL, "an audit found {total}");
        reading.unlock().await?;
    }
    Ok(())
}
