//! What a store URL says about the cluster.

use std::time::Duration;

use etcd_client::ConnectOptions;
use fencelock_core::store::StoreUrl;
use fencelock_core::{Error, ErrorKind, Result};

const DEFAULT_PORT: u16 = 2379;

/// How to reach the cluster. It has no `Debug`, because the client's options show the password.
pub(crate) struct Config {
    /// One URI for each member, and at least one.
    pub(crate) members: Vec<String>,
    /// The same for every member.
    pub(crate) options: ConnectOptions,
}

impl Config {
    pub(crate) fn new(url: &StoreUrl, request_timeout: Duration) -> Result<Self> {
        let invalid = |cause| Err(Error::new(ErrorKind::InvalidConfig, cause));
        url.finish()?;
        if url.scheme != "etcd" {
            return invalid("an etcd URL starts with etcd://");
        }
        if url.hosts.is_empty() {
            return invalid("the URL names no host; write etcd://host[:port][,host...]");
        }
        if !matches!(url.path.as_str(), "" | "/") {
            return invalid("an etcd URL has no path; `namespace` sets the prefix of the keys");
        }
        // A member without a leader would otherwise hold calls, and keep silent watches open.
        let options = ConnectOptions::new()
            .with_require_leader(true)
            .with_connect_timeout(request_timeout);
        let options = match (&url.user, &url.password) {
            (None, None) => options,
            (Some(user), Some(password)) => options
                .with_user(user, password.expose())
                .with_auto_token_refresh(true),
            _ => return invalid("etcd needs both a user and a password, or neither"),
        };
        let members = (url.hosts.iter())
            .map(|host| format!("http://{}", host.address(DEFAULT_PORT)))
            .collect();
        Ok(Self { members, options })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(url: &str) -> Result<Config> {
        Config::new(&url.parse().unwrap(), Duration::from_secs(1))
    }

    #[test]
    fn members_keep_their_order_and_get_the_default_port() {
        let members = config("etcd://b,[::1]:7,a/").unwrap().members;
        assert_eq!(
            members,
            ["http://b:2379", "http://[::1]:7", "http://a:2379"]
        );
    }

    #[test]
    fn no_part_of_a_url_is_ignored() {
        for (url, cause) in [
            ("etcds://a", "starts with etcd://"),
            ("etcd://", "no host"),
            ("etcd://a/locks", "no path"),
            ("etcd://a?tls=true", "`tls`"),
            ("etcd://me@a", "both a user and a password"),
            ("etcd://:secret@a", "both a user and a password"),
        ] {
            let error = config(url).err().unwrap();
            assert_eq!(error.kind(), ErrorKind::InvalidConfig, "{url}");
            assert!(error.cause().contains(cause), "{url}: {error}");
        }
    }
}
