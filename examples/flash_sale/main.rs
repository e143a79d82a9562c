//! Several copies of a shop sell a limited stock, one item to a buyer.
//!
//! The sale runs twice. With a mutex in each process the copies oversell; with fencelock they sell
//! exactly the stock.
//!
//! ```sh
//! cargo run --example flash_sale
//! cargo run --example flash_sale --features redis -- --store redis://127.0.0.1
//! cargo run --example flash_sale --features full -- --config fencelock.toml
//! ```

mod shop;

use std::collections::HashSet;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use fencelock::{Config, Locks, Reach};
use futures_util::future::try_join_all;
use tokio::sync::Mutex;

use self::shop::{STOCK, Shop};

const COPIES: usize = 4;
const BUYERS: usize = 200;

/// Sells a limited stock from several processes, without and with fencelock.
#[derive(Parser)]
struct Arguments {
    /// The store's URL [default: the embedded store]
    #[arg(long, value_name = "URL", conflicts_with = "config")]
    store: Option<String>,
    /// A configuration file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Be one of the copies, with the shop's data in this folder
    #[arg(long, hide = true, requires = "protection")]
    copy: Option<PathBuf>,
    #[arg(long, hide = true)]
    protection: Option<Protection>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Protection {
    Mutex,
    Fencelock,
}

impl Arguments {
    async fn connect(&self, folder: &Path) -> Result<Locks> {
        let config = match (&self.store, &self.config) {
            (Some(url), _) => Config::from_url(url)?,
            (_, Some(file)) => Config::from_file(file)?,
            _ => {
                let folder = folder.join("locks").display().to_string();
                let path = folder.replace('%', "%25").replace('?', "%3F");
                Config::from_url(format!("file:///{}", path.trim_start_matches('/')))?
            }
        };
        Ok(config.connect().await?)
    }
}

#[tokio::main(flavor = "current_thread")]
pub(crate) async fn main() -> Result<()> {
    let arguments = Arguments::parse();
    if let (Some(folder), Some(protection)) = (&arguments.copy, arguments.protection) {
        return serve(&arguments, folder, protection).await;
    }
    let folder = tempfile::tempdir()?;
    let locks = arguments.connect(folder.path()).await?;
    ensure!(
        locks.guarantees().reach != Reach::Process,
        "{locks} locks within one process, and this sale has several"
    );
    println!("{COPIES} processes sell {STOCK} items to {BUYERS} buyers. The store is {locks}.");
    locks.close().await;

    let (sold, repeats) = hold_sale(folder.path(), "mutex")?;
    println!("With a mutex in each process: {sold} sold, {repeats} to a buyer who had one.");
    let (sold, repeats) = hold_sale(folder.path(), "fencelock")?;
    println!("With fencelock:               {sold} sold, {repeats} to a buyer who had one.");
    ensure!(
        (sold, repeats) == (STOCK, 0),
        "the lock did not protect the sale"
    );
    Ok(())
}

/// Starts the copies, opens the doors when all are ready, and counts the orders and the repeats.
fn hold_sale(folder: &Path, protection: &str) -> Result<(usize, usize)> {
    let shop = Shop::create(folder)?;
    let mut command = Command::new(std::env::current_exe()?);
    command
        .args(std::env::args_os().skip(1))
        .arg("--copy")
        .arg(folder);
    command
        .args(["--protection", protection])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    let mut copies = (0..COPIES)
        .map(|_| command.spawn())
        .collect::<Result<Vec<_>, _>>()?;
    for copy in &mut copies {
        let output = copy.stdout.as_mut().context("no pipe from a copy")?;
        BufReader::new(output).read_line(&mut String::new())?;
    }
    copies.iter_mut().for_each(|copy| drop(copy.stdin.take()));
    for mut copy in copies {
        ensure!(copy.wait()?.success(), "a copy of the shop failed");
    }
    let orders = shop.orders()?;
    let buyers: HashSet<_> = orders.iter().collect();
    Ok((orders.len(), orders.len() - buyers.len()))
}

/// One copy of the service. Every buyer clicks so often that every copy gets a request.
async fn serve(arguments: &Arguments, folder: &Path, protection: Protection) -> Result<()> {
    let locks = arguments.connect(folder).await?;
    let (shop, mutex) = (Shop::open(folder), Mutex::new(()));
    println!("ready");
    std::io::stdin().read_line(&mut String::new())?;

    let handle_request = async |buyer: String| {
        match protection {
            Protection::Mutex => {
                let _guard = mutex.lock().await;
                shop.sell(&buyer).await?;
            }
            Protection::Fencelock => {
                let guard = locks.lock("flash-sale:stock").await?;
                guard.run(shop.sell(&buyer)).await??;
            }
        }
        anyhow::Ok(())
    };
    try_join_all((0..BUYERS).map(|n| handle_request(format!("buyer-{n}")))).await?;
    locks.close().await;
    Ok(())
}
