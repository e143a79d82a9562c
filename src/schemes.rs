//! From a URL's scheme to a store.

use std::collections::BTreeMap;
use std::sync::Arc;

use fencelock_core::store::{Settings, StoreUrl};
use fencelock_core::{MemoryStore, Result, Store};
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt};

use crate::invalid;

const BUILT_IN: &str = "memory, file, redis, rediss, redis+sentinel, redis+cluster, etcd, zk, \
    zookeeper, mysql, mariadb";

type Opening = BoxFuture<'static, Result<Arc<dyn Store>>>;

/// The built-in schemes, and those that an application added to one configuration.
#[derive(Clone, Default)]
pub(crate) struct Schemes(
    BTreeMap<String, Arc<dyn Fn(StoreUrl, Settings) -> Opening + Send + Sync>>,
);

fn erase(store: impl Store) -> Arc<dyn Store> {
    Arc::new(store)
}

/// The kind of store behind a scheme, which is also the name of its feature.
pub(crate) fn family(scheme: &str) -> &str {
    match scheme {
        "rediss" | "redis+sentinel" | "redis+cluster" => "redis",
        "zk" => "zookeeper",
        "mariadb" => "mysql",
        other => other,
    }
}

impl Schemes {
    pub(crate) fn register<S, F>(
        &mut self,
        scheme: &str,
        connect: impl Fn(StoreUrl, Settings) -> F + Send + Sync + 'static,
    ) where
        S: Store,
        F: Future<Output = Result<S>> + Send + 'static,
    {
        let connect = move |url, settings| connect(url, settings).map_ok(erase).boxed();
        self.0
            .insert(scheme.to_ascii_lowercase(), Arc::new(connect));
    }

    pub(crate) async fn open(&self, url: StoreUrl, settings: Settings) -> Result<Arc<dyn Store>> {
        if let Some(connect) = self.0.get(&url.scheme) {
            return connect(url, settings).await;
        }
        let scheme = url.scheme.clone();
        #[allow(
            unreachable_patterns,
            reason = "with every feature, no store is missing"
        )]
        match family(&scheme) {
            "memory" => memory(&url, settings).map(erase),
            #[cfg(feature = "file")]
            "file" => fencelock_file::FileStore::connect(url, settings)
                .await
                .map(erase),
            #[cfg(feature = "redis")]
            "redis" => fencelock_redis::RedisStore::connect(url, settings)
                .await
                .map(erase),
            #[cfg(feature = "etcd")]
            "etcd" => fencelock_etcd::EtcdStore::connect(url, settings)
                .await
                .map(erase),
            #[cfg(feature = "zookeeper")]
            "zookeeper" => fencelock_zk::ZooKeeperStore::connect(url, settings)
                .await
                .map(erase),
            #[cfg(feature = "mysql")]
            "mysql" => fencelock_mysql::MySqlStore::connect(url, settings)
                .await
                .map(erase),
            feature @ ("file" | "redis" | "etcd" | "zookeeper" | "mysql") => Err(invalid(format!(
                "{scheme}:// is not in this build; build with `--features {feature}`"
            ))),
            _ => {
                let valid: Vec<_> = [BUILT_IN]
                    .into_iter()
                    .chain(self.0.keys().map(|s| &**s))
                    .collect();
                Err(invalid(format!(
                    "unknown scheme `{scheme}`; the valid ones are {}",
                    valid.join(", ")
                )))
            }
        }
    }
}

fn memory(url: &StoreUrl, settings: Settings) -> Result<MemoryStore> {
    url.finish()?;
    let bare = url.user.is_none() && url.password.is_none() && matches!(&*url.path, "" | "/");
    let store = match url.hosts.as_slice() {
        [] if bare => MemoryStore::new(),
        [host] if bare && host.port.is_none() => MemoryStore::named(&host.name),
        _ => return Err(invalid("the memory store is memory:// or memory://name")),
    };
    settings.check(&store.guarantees())?;
    Ok(store.with_settings(settings))
}
