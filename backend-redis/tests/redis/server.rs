//! Servers that are set up, or change, in ways that matter. Each case has its own.

use anyhow::{Context, Result, ensure};
use fencelock_conformance::{Lab, eventually};
use fencelock_core::store::{Renewed, Request, Secret, Store, StoreUrl};
use fencelock_core::{Error, ErrorKind};
use fencelock_redis::RedisStore;

use crate::support::{Client, Raw, claim, key, private_server, soon};

async fn refusal(url: &StoreUrl, lab: &Lab) -> Result<Error> {
    let connected = RedisStore::connect(url.clone(), lab.settings()).await;
    connected.err().context("it connected")
}

pub(crate) async fn flushed_script_is_loaded_again(lab: Lab) -> Result<()> {
    let (_server, url) = private_server(&[])?;
    let raw = Raw::open(&url).await?;
    let client = Client::at(url, lab.settings()).await?;
    raw.run(&["SCRIPT", "FLUSH"]).await?;
    let (held, _) = client.take("a").await?;
    let waiting = client.join("a").await?;
    raw.run(&["SCRIPT", "FLUSH"]).await?;
    client.release(&held).await?;
    client.wait(&waiting).granted().await.map(drop)
}

pub(crate) async fn restart_without_data_is_reported_and_numbers_rise(lab: Lab) -> Result<()> {
    let (mut server, url) = private_server(&["--appendonly", "no"])?;
    let client = Client::at(url, lab.settings()).await?;
    let (held, before) = client.take("a").await?;
    tokio::task::block_in_place(|| server.restart())?;
    soon("the disturbance", client.0.disturbed()).await?;
    ensure!(client.renew(&held).await? == Renewed::Gone);
    ensure!(client.take("a").await?.1 > before);
    Ok(())
}

pub(crate) async fn wrong_credentials_are_denied_and_not_shown(lab: Lab) -> Result<()> {
    let (_server, mut url) = private_server(&[])?;
    let raw = Raw::open(&url).await?;
    url.user = Some("nobody".to_owned());
    ensure!(refusal(&url, &lab).await?.kind() == ErrorKind::Denied);
    url.user = None;

    raw.run(&["CONFIG", "SET", "requirepass", "right"]).await?;
    for password in [None, Some(Secret::new("hunter2"))] {
        url.password = password;
        let error = refusal(&url, &lab).await?;
        ensure!(error.kind() == ErrorKind::Denied, "{error}");
        let message = error.to_string();
        ensure!(message.contains(&url.to_string()) && !message.contains("hunter2"));
    }
    url.password = Some(Secret::new("right"));
    let client = Client::at(url, lab.settings()).await?;
    client.take("a").await.map(drop)
}

pub(crate) async fn missing_privilege_is_denied_and_redissons_channel_optional(
    lab: Lab,
) -> Result<()> {
    let (_server, mut url) = private_server(&[])?;
    let raw = Raw::open(&url).await?;
    let user = "ACL SETUSER app on >secret +@all ~* resetchannels &fencelock:wake:*";
    raw.run(&user.split(' ').collect::<Vec<_>>()).await?;
    (url.user, url.password) = (Some("app".to_owned()), Some(Secret::new("secret")));
    let client = Client::at(url, lab.settings()).await?;
    let (held, _) = client.take("a").await?;
    let wait = client.wait(&client.join("a").await?);
    client.release(&held).await?;
    wait.granted().await?;

    raw.run(&["ACL", "SETUSER", "app", "-hset"]).await?;
    let answer = client.ask(Request::Queue(claim("b")?)).await;
    let error = answer.err().context("it was granted")?;
    ensure!(error.kind() == ErrorKind::Denied, "{error}");
    Ok(())
}

pub(crate) async fn databases_are_apart_and_a_missing_one_is_refused(lab: Lab) -> Result<()> {
    let (_server, mut url) = private_server(&[])?;
    for path in ["", "/1"] {
        url.path = path.to_owned();
        let client = Client::at(url.clone(), lab.settings()).await?;
        client.take("a").await?;
    }
    url.path = "/99".to_owned();
    let error = refusal(&url, &lab).await?;
    ensure!(error.kind() == ErrorKind::InvalidConfig, "{error}");
    Ok(())
}

pub(crate) async fn demoted_primary_is_left_and_a_replica_refused(lab: Lab) -> Result<()> {
    let (primary, _) = private_server(&[])?;
    let (_server, url) = private_server(&[])?;
    let raw = Raw::open(&url).await?;
    let client = Client::at(url.clone(), lab.settings()).await?;
    let port = primary.port().to_string();
    raw.run(&["REPLICAOF", "127.0.0.1", &port]).await?;

    let answer = client.ask(Request::Queue(claim("a")?)).await;
    ensure!(answer.is_err_and(|error| error.kind() == ErrorKind::Unavailable));
    eventually("the client to leave", || async {
        let again = client.ask(Request::Queue(claim("a")?)).await;
        Ok(again.is_err_and(|error| error.cause().contains("is a replica")))
    })
    .await?;
    ensure!(refusal(&url, &lab).await?.cause().contains("is a replica"));
    raw.run(&["REPLICAOF", "NO", "ONE"]).await?;
    client.take("a").await.map(drop)
}

pub(crate) async fn full_server_refuses_new_claims_and_keeps_old_ones(lab: Lab) -> Result<()> {
    let (_server, url) = private_server(&[])?;
    let raw = Raw::open(&url).await?;
    let client = Client::at(url, lab.settings()).await?;
    let (held, _) = client.take("a").await?;
    let waiting = client.join("a").await?;
    raw.run(&["CONFIG", "SET", "maxmemory", "1"]).await?;

    let error = client.ask(Request::Queue(claim("b")?)).await.err();
    let error = error.context("it was granted")?;
    ensure!(error.kind() == ErrorKind::Unavailable && error.cause().contains("OOM"));
    for claim in [&held, &waiting] {
        ensure!(matches!(client.renew(claim).await?, Renewed::Alive(_)));
    }
    client.release(&held).await?;
    client.wait(&waiting).granted().await.map(drop)
}

pub(crate) async fn eviction_is_warned_of_and_ends_the_claim(lab: Lab) -> Result<()> {
    let (_server, url) = private_server(&["--appendonly", "yes", "--appendfsync", "always"])?;
    let raw = Raw::open(&url).await?;
    let client = Client::at(url, lab.settings()).await?;
    let warnings = client.0.warnings().await?;
    ensure!(warnings.is_empty(), "{warnings:?}");

    let (held, _) = client.take("a").await?;
    for (setting, value) in [
        ("appendonly", "no"),
        ("maxmemory-policy", "volatile-lru"),
        ("maxmemory", "1"),
    ] {
        raw.run(&["CONFIG", "SET", setting, value]).await?;
    }
    eventually("the eviction", || async {
        Ok(!raw.ask::<bool>(&["EXISTS", &key(&lab, "a")]).await?)
    })
    .await?;
    ensure!(client.renew(&held).await? == Renewed::Gone);
    let warnings = client.0.warnings().await?;
    ensure!(
        matches!(&warnings[..], [a, b] if a.contains("volatile-lru") && b.contains("appendonly")),
        "{warnings:?}"
    );
    Ok(())
}
