//! What the URL and the settings mean for the client.

use std::time::Duration;

use fencelock_core::store::{Moment, Settings, StoreUrl};
use fencelock_core::{Error, ErrorKind, Result};
use zookeeper_client as zk;

use crate::keys::Keys;

const DEFAULT_PORT: u16 = 2181;

/// How to reach the servers, and what to write there.
pub(crate) struct Config {
    /// `host:port` of each server.
    servers: Vec<String>,
    pub(crate) keys: Keys,
    /// The data of each of our claims.
    pub(crate) holder: String,
    pub(crate) request_timeout: Duration,
}

impl Config {
    pub(crate) fn new(url: &StoreUrl, settings: &Settings) -> Result<Self> {
        url.finish()?;
        let invalid = |cause| Err(Error::new(ErrorKind::InvalidConfig, cause));
        if !matches!(url.scheme.as_str(), "zk" | "zookeeper") {
            return invalid("a ZooKeeper URL starts with zk:// or zookeeper://");
        }
        if url.hosts.is_empty() {
            return invalid("the URL names no server; write zk://host[:port][,host...][/chroot]");
        }
        if url.user.is_some() || url.password.is_some() {
            return invalid("the ZooKeeper store takes no user or password");
        }
        let servers = url.hosts.iter().map(|host| host.address(DEFAULT_PORT));
        Ok(Self {
            servers: servers.collect(),
            keys: Keys::new(&url.path, &settings.namespace)?,
            holder: settings.holder().encode(),
            request_timeout: settings.request_timeout,
        })
    }

    /// Opens a session, and tells when it was asked for. This fails at once if every server
    /// refuses, and goes on while one is silent, so the caller sets the time limit.
    ///
    /// The chroot is not the client's: it is a part of our paths, so that it is created like the
    /// namespace and counted in every size.
    pub(crate) async fn dial(&self, ttl: Duration) -> Result<(zk::Client, Moment), zk::Error> {
        let patience = self.patience(ttl);
        loop {
            let connector = zk::Client::connector()
                .with_session_timeout(ttl)
                .with_connection_timeout(patience)
                .with_fail_eagerly();
            let dialled = Moment::now();
            match connector.connect(&self.servers.join(",")).await {
                Err(zk::Error::NoHosts | zk::Error::Timeout) if dialled.elapsed() >= patience => {}
                client => return Ok((client?, dialled)),
            }
        }
    }

    /// How long a connection may be silent before the client moves the session to a new one.
    ///
    /// A lock has 0.45 `ttl` left just before a renewal, so the client's default of 0.4 `ttl`
    /// would leave no time to reconnect.
    fn patience(&self, ttl: Duration) -> Duration {
        match self.servers.len() {
            1 => ttl / 4,
            // One silent server must not use up a whole request's time.
            _ => (ttl / 4).min(self.request_timeout / 2),
        }
    }

    /// The options for a new node.
    pub(crate) fn node(&self, mode: zk::CreateMode) -> zk::CreateOptions<'static> {
        mode.with_acls(zk::Acls::anyone_all())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(url: &str) -> Result<Config> {
        Config::new(&url.parse().unwrap(), &Settings::default())
    }

    #[test]
    fn servers_get_the_default_port() {
        let config = config("zookeeper://a,b:7,[::1]/apps").unwrap();
        assert_eq!(config.servers, ["a:2181", "b:7", "[::1]:2181"]);
        assert_eq!(config.keys.root(), "/apps/fencelock");
    }

    #[test]
    fn what_cannot_be_honoured_is_refused_by_name() {
        for (url, cause) in [
            ("zk://", "names no server"),
            ("etcd://a", "zk://"),
            ("zk://me@a", "no user or password"),
            ("zk://:hunter2@a", "no user or password"),
            ("zk://a?colour=red", "`colour`"),
        ] {
            let error = config(url).err().unwrap();
            assert_eq!(error.kind(), ErrorKind::InvalidConfig, "{url}");
            assert!(error.cause().contains(cause), "{error}");
            assert!(!error.cause().contains("hunter2"));
        }
    }
}
