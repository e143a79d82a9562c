//! Tokens keep rising through restarts and the loss of their table.

use anyhow::{Context, Result, ensure};
use fencelock_conformance::TestContext;
use fencelock_testbed::Kind;

use crate::relay::{Fault, Relay};
use crate::support::{Client, Sql, restart, start};

/// Spends this many values of the counter that tokens are made from.
fn burn(count: u32) -> String {
    format!("DO BENCHMARK({count}, UUID_SHORT())")
}

pub(crate) async fn tokens_rise_across_kills_whatever_the_server_defaults(
    context: TestContext,
    kind: Kind,
) -> Result<()> {
    const UNHELPFUL: &[&str] = &[
        "--server-id=255",
        "--autocommit=0",
        "--sql-mode=ANSI,TRADITIONAL,NO_BACKSLASH_ESCAPES,NO_UNSIGNED_SUBTRACTION",
        "--transaction-isolation=SERIALIZABLE",
        "--default-storage-engine=MEMORY",
        "--loose-max-statement-time=0.2",
        "--loose-max-execution-time=200",
    ];
    let (mut server, url) = start(kind, UNHELPFUL).await?;
    let client = Client::at(&context, url.clone()).await?;
    // A year ahead, so that the clock cannot hide a row that did not last.
    let ahead = "UPDATE fencelock_tokens SET reserved = reserved + 31536000000000, ceiling = 0";
    let mut sql = Sql::connect(&url).await?;
    sql.run(&format!("{ahead}; COMMIT")).await?;

    let mut last = 0;
    for _ in 0..4 {
        let (held, first) = client.take("a").await?;
        let other = Client::at(&context, url.clone()).await?;
        let claim = other.queue("a").await?;
        // Longer than the server lets a statement run.
        tokio::time::sleep(std::time::Duration::from_millis(400)).await;
        client.release(&held).await?;
        let second = other.granted(&claim).await?;
        ensure!(last < first && first < second, "{last}, {first}, {second}");
        ensure!(second < 1 << 55);
        last = second;

        server = restart(server).await?;
        // The counter repeats itself if two starts fall in one second. This has the same effect.
        let repeat = format!(
            "UPDATE fencelock_tokens \
             SET shift = {last} - 100 - CAST(UUID_SHORT() & ((1 << 56) - 1) AS SIGNED); COMMIT"
        );
        Sql::connect(&url).await?.run(&repeat).await?;
        // This call finds the old connection broken.
        ensure!(client.0.inspect(&held.name).await.is_err());
    }
    Ok(())
}

pub(crate) async fn tokens_rise_past_the_ceiling_and_a_dropped_table(
    context: TestContext,
    kind: Kind,
) -> Result<()> {
    let (_server, url) = start(kind, &[]).await?;
    let clients = [
        Client::at(&context, url.clone()).await?,
        Client::at(&context, url.clone()).await?,
    ];
    let mut sql = Sql::connect(&url).await?;
    let mut last = 0;
    for client in clients.iter().cycle().take(40) {
        sql.run(&burn(3000)).await?;
        let number = client.cycle("a").await?;
        ensure!(number > last, "{number} after {last}");
        let is_covered =
            format!("{number} <= ceiling AND ceiling <= reserved FROM fencelock_tokens");
        ensure!(sql.is_true(&is_covered).await?);
        last = number;
    }

    // From here on tokens rest on the clock, which they had run ahead of.
    let lead = format!("GREATEST({last} / 1e6 - UNIX_TIMESTAMP(NOW(6)), 0)");
    sql.run(&format!(
        "DO SLEEP({lead} + 0.1); DROP TABLE fencelock_tokens"
    ))
    .await?;
    ensure!(clients[0].take("a").await.is_err());
    ensure!(clients[1].cycle("a").await? > last);
    Ok(())
}

pub(crate) async fn tokens_rise_whether_or_not_their_read_can_be_prepared(
    context: TestContext,
    kind: Kind,
) -> Result<()> {
    let (_server, url) = start(kind, &[]).await?;
    let mut sql = Sql::connect(&url).await?;
    let mut last = 0;
    for limit in [0, 100] {
        sql.run(&format!("SET GLOBAL max_prepared_stmt_count = {limit}"))
            .await?;
        let client = Client::at(&context, url.clone()).await?;
        for _ in 0..40 {
            sql.run(&burn(1000)).await?;
            let number = client.cycle("a").await?;
            ensure!(number > last, "{number} after {last}");
            last = number;
        }
        let prepared =
            "SHOW GLOBAL STATUS WHERE Variable_name = 'Prepared_stmt_count' AND Value > 0";
        ensure!(sql.run(prepared).await?.is_empty() == (limit == 0));

        sql.run("DROP TABLE fencelock_tokens").await?;
        ensure!(client.take("a").await.is_err());
        last = client.cycle("a").await?;

        sql.run("SET GLOBAL read_only = ON").await?;
        ensure!(client.take("a").await.is_err(), "a demoted server granted");
        sql.run("SET GLOBAL read_only = OFF").await?;
    }
    Ok(())
}

pub(crate) async fn release_succeeds_although_preparing_then_breaks_the_connection(
    context: TestContext,
) -> Result<()> {
    let mut relay = Relay::open(context.url()).await?;
    let client = Client::at(&context, relay.url.clone()).await?;
    relay
        .apply(Fault::CloseAt("PREPARE fencelock_token"))
        .await?;
    let mut cycles = 0;
    for _ in 0..20 {
        if let Ok((claim, _)) = client.take("a").await {
            client.release(&claim).await?;
            cycles += 1;
        }
    }
    ensure!(cycles >= 19, "only {cycles} of the locks were taken");
    let reconnected = relay.apply(Fault::Silence).await;
    reconnected.context("the first connection never broke")
}
