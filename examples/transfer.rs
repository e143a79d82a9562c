//! Transfers between accounts, each under one multi-lock.
//!
//! Two clients move money around a ring of accounts in opposite directions. Taking one lock and then
//! the other would deadlock, and taking none would lose money.
//!
//! ```sh
//! cargo run --example transfer
//! cargo run --example transfer --features redis -- redis://127.0.0.1
//! ```

use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::{Result, ensure};
use fencelock::Locks;
use futures_util::future::try_join_all;

const DEFAULT_STORE: &str = "memory://bank";
const TRANSFERS: usize = 60;

/// Stands for a database that can only read and write one balance.
type Balances = [AtomicI64; 3];

async fn transfer(
    locks: &Locks,
    balances: &Balances,
    (from, to): (usize, usize),
    amount: i64,
) -> fencelock::Result<()> {
    // The order in which the names are written does not matter.
    let names = [from, to].map(|account| format!("account:{account}"));
    let both = locks.lock_all(names).await?;
    both.run(async {
        let (source, target) = (balances[from].load(SeqCst), balances[to].load(SeqCst));
        tokio::task::yield_now().await;
        balances[from].store(source - amount, SeqCst);
        balances[to].store(target + amount, SeqCst);
    })
    .await?;
    both.unlock().await
}

#[tokio::main]
async fn run(store: &str) -> Result<()> {
    let balances: Balances = [1000; 3].map(AtomicI64::new);
    let east = fencelock::connect(store).await?;
    let west = fencelock::connect(store).await?;

    let transfers = (0..TRANSFERS).flat_map(|n| {
        let (here, next) = (n % 3, (n + 1) % 3);
        [
            transfer(&east, &balances, (here, next), 7),
            transfer(&west, &balances, (next, here), 5),
        ]
    });
    let done = try_join_all(transfers).await?.len();

    let balances = balances.map(AtomicI64::into_inner);
    println!("After {done} transfers around the ring, the balances are {balances:?}.");
    ensure!(balances == [1000; 3], "an update was lost");
    Ok(())
}

fn main() -> Result<()> {
    run(std::env::args().nth(1).as_deref().unwrap_or(DEFAULT_STORE))
}

#[test]
fn no_update_is_lost() -> Result<()> {
    run(DEFAULT_STORE)
}
