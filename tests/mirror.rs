//! The conformance suite on a mirrored pair of stores.

use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Result, ensure};
use fencelock::store::Settings;
use fencelock::{Config, ErrorKind, Locks, MemoryStore};
use fencelock_conformance::{Lab, Source, Target, eventually};

/// Both roles, since the order in which the two are taken is the same for both.
const PAIRS: [(&str, &str); 2] = [
    ("store_first", "memory://a?mirror=memory://b"),
    ("mirror_first", "memory://b?mirror=memory://a"),
];

fn main() -> ExitCode {
    fencelock_conformance::run(PAIRS.map(|(name, url)| {
        let connect = move |_, settings: Settings| async move {
            let config = Config::from_url(url)?.with_settings(|s| *s = settings.clone());
            config.connect_store().await
        };
        Target::new(name, Source::Url("memory://".into()), connect)
            .case(
                "excludes_the_clients_of_either_store",
                excludes_the_clients_of_either_store,
            )
            .case(
                "loss_in_either_store_loses_the_lock",
                loss_in_either_store_loses_the_lock,
            )
    }))
}

fn halves(lab: &Lab) -> [Arc<MemoryStore>; 2] {
    ["a", "b"].map(|name| Arc::new(MemoryStore::named(name).with_settings(lab.settings())))
}

async fn excludes_the_clients_of_either_store(lab: Lab) -> Result<()> {
    let both = lab.client().await?;
    let singles = halves(&lab).map(Locks::new);
    for (single, other) in singles.iter().zip(singles.iter().rev()) {
        let held = single.lock("x").await?;
        ensure!(both.status("x").await?.held && both.list().await?.len() == 1);
        ensure!(
            both.try_lock("x")
                .await
                .is_err_and(|error| error.kind() == ErrorKind::Busy)
        );
        other.try_lock("x").await?.unlock().await?;

        let waiter = tokio::spawn(both.lock("x"));
        eventually("it queues", || async {
            Ok(single.status("x").await?.waiters == Some(1))
        })
        .await?;
        held.unlock().await?;
        let guard = waiter.await??;
        ensure!(single.try_lock("x").await.is_err() && other.try_lock("x").await.is_err());
        guard.unlock().await?;
    }
    Ok(())
}

async fn loss_in_either_store_loses_the_lock(lab: Lab) -> Result<()> {
    let both = lab.client().await?;
    for half in halves(&lab) {
        let guard = both.lock("x").await?;
        ensure!(half.expire("x"));
        guard.lost().await;
        both.try_lock("x").await?.unlock().await?;
    }
    Ok(())
}
