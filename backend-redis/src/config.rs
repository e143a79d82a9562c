//! Reads a `redis://` URL.

use fencelock_core::store::StoreUrl;
use fencelock_core::{Error, ErrorKind, Result};
use redis::io::tcp::TcpSettings;
use redis::{Client, ConnectionAddr, IntoConnectionInfo, ProtocolVersion, RedisConnectionInfo};

use crate::error;

const DEFAULT_PORT: u16 = 6379;

/// A client for the server that the URL names. It has not connected yet.
pub(crate) fn client(url: &StoreUrl) -> Result<Client> {
    if url.scheme != "redis" {
        let cause = format!("the Redis store takes redis://, not {}://", url.scheme);
        return Err(Error::new(ErrorKind::Unsupported, cause));
    }
    url.finish()?;
    let [host] = url.hosts.as_slice() else {
        return Err(invalid(
            "a redis:// URL names one server, as in redis://127.0.0.1:6379",
        ));
    };
    // RESP3 lets one connection carry both calls and notifications.
    let mut session = RedisConnectionInfo::default()
        .set_protocol(ProtocolVersion::RESP3)
        .set_skip_set_lib_name()
        .set_db(database(&url.path)?.into());
    if let Some(user) = &url.user {
        // With no password at all, the client would silently act as the default user.
        session = session.set_username(user).set_password("");
    }
    if let Some(password) = &url.password {
        session = session.set_password(password.expose());
    }
    ConnectionAddr::Tcp(host.name.clone(), host.port.unwrap_or(DEFAULT_PORT))
        .into_connection_info()
        .map(|info| info.set_redis_settings(session))
        .map(|info| info.set_tcp_settings(TcpSettings::default().set_nodelay(true)))
        .and_then(Client::open)
        .map_err(error::from_client)
}

fn database(path: &str) -> Result<u32> {
    match path.strip_prefix('/').unwrap_or(path) {
        "" => Ok(0),
        number => number
            .parse()
            .map_err(|_| invalid("the path of a redis:// URL is a database number, as in /0")),
    }
}

fn invalid(cause: &str) -> Error {
    Error::new(ErrorKind::InvalidConfig, cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(url: &str) -> Result<Client> {
        client(&url.parse().unwrap())
    }

    #[test]
    fn reads_address_credentials_and_database() {
        let client = read("redis://me:p%40ss@db/3").unwrap();
        let info = client.get_connection_info();
        assert_eq!(info.addr().to_string(), "db:6379");
        assert!(info.tcp_settings().nodelay());
        let session = info.redis_settings();
        assert_eq!(
            (session.username(), session.password(), session.db()),
            (Some("me"), Some("p@ss"), 3)
        );
    }

    #[test]
    fn bad_urls_are_refused_with_the_cause() {
        for (url, kind, cause) in [
            ("redis://", ErrorKind::InvalidConfig, "one server"),
            ("redis://a,b", ErrorKind::InvalidConfig, "one server"),
            ("redis://a/x", ErrorKind::InvalidConfig, "database number"),
            ("redis://a/-1", ErrorKind::InvalidConfig, "database number"),
            ("redis://a?tll=1", ErrorKind::InvalidConfig, "`tll`"),
            ("other://a", ErrorKind::Unsupported, "other://"),
        ] {
            let error = read(url).unwrap_err();
            assert_eq!(error.kind(), kind, "{url}");
            assert!(error.cause().contains(cause), "{url}: {error}");
        }
    }
}
