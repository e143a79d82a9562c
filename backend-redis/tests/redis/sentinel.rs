//! Failovers under Sentinel. Each case has a deployment of its own.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fencelock_conformance::{TestContext, eventually};
use fencelock_core::store::{Request, StoreUrl};
use fencelock_core::{ErrorKind, Fault};
use fencelock_testbed::{RedisSentinel, Replicated};
use tokio::task::block_in_place;

use crate::security::privileges;
use crate::support::{Client, Raw, claim, key, refusal, soon, with};

fn start() -> Result<(RedisSentinel, StoreUrl)> {
    let group = block_in_place(RedisSentinel::start)?;
    let url = group.url().parse()?;
    Ok((group, url))
}

pub(crate) async fn replicated_lock_and_its_queue_survive_a_failover(
    context: TestContext,
) -> Result<()> {
    let (mut group, url) = start()?;
    let mut settings = context.settings();
    // No timer of core's fires during the case.
    settings.ttl *= 20;
    let a = context.client_with(url.clone(), settings.clone()).await?;
    let b = context.client_with(url, settings).await?;
    let guard = a.lock("x").await?;
    let waiter = tokio::spawn(b.lock("x").fair());
    let queued = || async { Ok(a.status("x").await?.waiters == Some(1)) };
    eventually("a place in the queue", queued).await?;
    let primary = Raw::at(group.port(0)).await?;
    primary.run(&["INCR", "writes"]).await?;
    ensure!(primary.ask::<u32>(&["WAIT", "2", "10000"]).await? == 2);

    group.kill(0);
    let deadline = || Instant::now() + guard.valid_for();
    let unrenewed = deadline() + Duration::from_secs(1);
    ensure!(block_in_place(|| group.leader())? != 0);
    let renewed = || async { Ok(deadline() > unrenewed) };
    eventually("a renewal on the new primary", renewed).await?;
    ensure!(guard.is_held() && !waiter.is_finished());
    let token = guard.token();
    guard.unlock().await?;
    ensure!(soon("the grant", waiter).await???.token() > token);
    Ok(())
}

pub(crate) async fn replaced_primary_is_not_believed(context: TestContext) -> Result<()> {
    let (group, url) = start()?;
    let a = Client::at(url, context.settings()).await?;
    group.freeze(0);
    // The old primary would grant this as soon as it thaws. The store gives it up before that.
    let answer = a.ask(Request::Try(vec![claim("x")?])).await;
    let error = answer.err().context("it was answered")?;
    ensure!(error.cause().contains("no longer a primary"), "{error}");
    let leader = block_in_place(|| group.leader())?;
    group.thaw(0);
    a.take("y").await?;
    let primary = Raw::at(group.port(leader)).await?;
    ensure!(
        primary
            .ask::<bool>(&["EXISTS", &key(&context, "y")])
            .await?
    );
    Ok(())
}

pub(crate) async fn grant_that_the_promoted_replica_missed_repeats_no_token(
    context: TestContext,
) -> Result<()> {
    let (mut group, url) = start()?;
    let mut settings = context.settings();
    settings.ttl *= 20;
    let a = context.client_with(url.clone(), settings).await?;
    let b = context.client_with(url.clone(), context.settings()).await?;
    let careful = Client::at(with(&url, "wait_replicas=1")?, context.settings()).await?;
    let primary = Raw::at(group.port(0)).await?;
    primary
        .run(&["ACL", "SETUSER", "peer", "-psync", "-sync"])
        .await?;
    primary.run(&["CLIENT", "KILL", "TYPE", "replica"]).await?;
    let first = a.lock("x").await?;
    let unconfirmed = careful.ask(Request::Try(vec![claim("y")?])).await;
    ensure!(unconfirmed.is_err_and(|error| error.cause().contains("wait_replicas")));

    group.kill(0);
    // The first holder's lease has minutes left, so only the token stands between the two.
    let second = b.lock("x").await?;
    ensure!(a.guarantees().token_only_under.contains(&Fault::Failover));
    ensure!(second.token() > first.token());
    soon("the news of the loss", first.lost()).await?;
    ensure!(
        first
            .unlock()
            .await
            .is_err_and(|it| it.kind() == ErrorKind::Lost)
    );
    Ok(second.unlock().await?)
}

pub(crate) async fn sentinels_are_logged_in_to_and_one_may_be_silent(
    context: TestContext,
) -> Result<()> {
    let (group, url) = start()?;
    for host in &url.hosts {
        let sentinel = Raw::at(host.port.context("no port")?).await?;
        sentinel
            .add_user("watcher", &privileges("On the sentinels", "")?)
            .await?;
    }
    let login = |password| format!("sentinel_user=watcher&sentinel_password={password}");
    let error = refusal(&with(&url, &login("hunter2"))?, &context).await?;
    ensure!(error.kind() == ErrorKind::Denied, "{error}");
    ensure!(!error.to_string().contains("hunter2"));

    let sentinel = &url.hosts[0];
    let primary = group.port(0);
    for (url, cause) in [
        (format!("{url}x"), "no primary called \"locksx\""),
        (format!("redis://{sentinel}"), "use redis+sentinel://"),
        (
            format!("redis+sentinel://127.0.0.1:{primary}/locks"),
            "no sentinel",
        ),
        (
            format!("redis+cluster://127.0.0.1:{primary}"),
            "no node of a Redis Cluster",
        ),
    ] {
        let error = refusal(&url.parse()?, &context).await?;
        let is_clear = error.kind() == ErrorKind::InvalidConfig && error.cause().contains(cause);
        ensure!(is_clear, "{error}");
    }

    group.freeze_sentinel(0);
    let a = Client::at(with(&url, &login("secret"))?, context.settings()).await?;
    a.take("x").await?;
    let sentinel = Raw::at(url.hosts[1].port.context("no port")?).await?;
    eventually("the subscription to failovers", || async {
        let clients: String = sentinel.ask(&["CLIENT", "LIST"]).await?;
        Ok(clients
            .lines()
            .any(|it| it.contains("user=watcher") && it.contains(" sub=2")))
    })
    .await
}
