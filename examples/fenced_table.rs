//! A holder freezes between its read and its write, and a SQL table rejects the write by its token.
//!
//! It needs a MySQL or MariaDB database, where it makes and drops one table. The locks are kept
//! there too, unless a second URL names another store.
//!
//! ```sh
//! cargo run --example fenced_table --features mysql -- mysql://root@127.0.0.1/test
//! cargo run --example fenced_table --features full -- mysql://root@127.0.0.1/test etcd://127.0.0.1
//! ```

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fencelock::{Config, Locks, Token};
use sqlx::{Connection, Executor, MySqlConnection};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

const BE_THE_SLEEPER: &str = "FENCED_TABLE_SLEEPER";

struct Stock(MySqlConnection);

impl Stock {
    /// Stamps the row first. From then on no earlier holder can write, so the read stays true.
    async fn read(&mut self, token: Token) -> Result<i64> {
        let stamp = sqlx::query("UPDATE fencelock_example SET fence = ? WHERE fence <= ?");
        let stamp = stamp.bind(token.as_i64()).bind(token.as_i64());
        let stamped = stamp.execute(&mut self.0).await?.rows_affected() == 1;
        ensure!(stamped, "a later holder has been here");
        let read = sqlx::query_scalar("SELECT count FROM fencelock_example");
        Ok(read.fetch_one(&mut self.0).await?)
    }

    /// Returns whether the table took the write.
    async fn write(&mut self, token: Token, count: i64) -> Result<bool> {
        let write = sqlx::query("UPDATE fencelock_example SET count = ? WHERE fence = ?");
        let write = write.bind(count).bind(token.as_i64());
        Ok(write.execute(&mut self.0).await?.rows_affected() == 1)
    }
}

#[tokio::main(flavor = "current_thread")]
pub(crate) async fn main() -> Result<()> {
    let mut urls = std::env::args().skip(1);
    let database = urls.next().context("give a mysql:// URL")?;
    let config = Config::from_url(urls.next().as_ref().unwrap_or(&database))?;
    let locks = config.with_ttl(Duration::from_secs(4)).connect().await?;
    let mut stock = Stock(MySqlConnection::connect(&database).await?);
    if std::env::var_os(BE_THE_SLEEPER).is_some() {
        return sell_one_slowly(&locks, &mut stock).await;
    }

    let create = "CREATE TABLE fencelock_example (count BIGINT, fence BIGINT)
                  SELECT 100 AS count, 0 AS fence";
    stock.0.execute(create).await?;
    let outcome = overtake_the_sleeper(&locks, &mut stock).await;
    stock.0.execute("DROP TABLE fencelock_example").await?;
    outcome
}

/// The first process does all that it can, and still writes too late.
async fn sell_one_slowly(locks: &Locks, stock: &mut Stock) -> Result<()> {
    let guard = locks.lock("stock").await?;
    let (token, count) = (guard.token(), stock.read(guard.token()).await?);
    ensure!(guard.is_held());
    println!("A holds token {token}, reads {count}, finds its lock held, and freezes.");
    signal("-STOP", std::process::id()).await?;

    let taken = stock.write(token, count - 1).await?;
    let verdict = if taken { "takes" } else { "rejects" };
    println!(
        "A wakes up and writes {}. The table {verdict} it.",
        count - 1
    );
    Ok(())
}

async fn overtake_the_sleeper(locks: &Locks, stock: &mut Stock) -> Result<()> {
    let mut command = Command::new(std::env::current_exe()?);
    command
        .args(std::env::args_os().skip(1))
        .env(BE_THE_SLEEPER, "1");
    let mut sleeper = command.stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
    let mut story = BufReader::new(sleeper.stdout.take().context("no pipe")?).lines();
    println!("{}", story.next_line().await?.context("A failed")?);

    let guard = locks.lock("stock").await?;
    let (token, count) = (guard.token(), stock.read(guard.token()).await?);
    ensure!(stock.write(token, count - 10).await?);
    println!(
        "A's lock expires. B gets token {token}, and writes {}.",
        count - 10
    );

    signal("-CONT", sleeper.id().context("A is gone")?).await?;
    println!("{}", story.next_line().await?.context("A failed")?);
    sleeper.wait().await?;

    let left = stock.read(token).await?;
    println!("The stock is {left}.");
    ensure!(left == count - 10, "B's write was lost");
    Ok(guard.unlock().await?)
}

async fn signal(name: &str, process: u32) -> Result<()> {
    let kill = format!("kill {name} {process}");
    let status = Command::new("sh").args(["-c", &kill]).status().await?;
    ensure!(status.success(), "`{kill}` failed");
    Ok(())
}
