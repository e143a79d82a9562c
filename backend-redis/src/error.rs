//! Sorts what the server and the client report into fencelock's kinds of error.

use std::fmt;

use fencelock_core::{Error, ErrorKind};
use redis::{RedisError, ServerError};

pub(crate) const TOO_OLD: &str = "fencelock needs Redis 6.2 or later, with the HELLO command";

/// Why a call has no results.
pub(crate) enum Miss {
    /// Its Cluster slot belongs to this host and port.
    Moved(String, u16),
    /// Its slot is on its way there, and the call may follow this once.
    Ask(String, u16),
    /// Its slot is split between two nodes.
    Migrating,
    Failed(Error),
}

impl Miss {
    pub(crate) fn redirection(refusal: &ServerError) -> Option<Self> {
        let target = || {
            let (_slot, address) = refusal.details()?.split_once(' ')?;
            let (host, port) = address.rsplit_once(':')?;
            Some((host.to_owned(), port.parse().ok()?))
        };
        match refusal.code() {
            "MOVED" => target().map(|(host, port)| Self::Moved(host, port)),
            "ASK" => target().map(|(host, port)| Self::Ask(host, port)),
            "TRYAGAIN" => Some(Self::Migrating),
            _ => None,
        }
    }
}

impl From<Error> for Miss {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl From<Miss> for Error {
    fn from(miss: Miss) -> Self {
        match miss {
            Miss::Failed(error) => error,
            _ => outage("the lock's Cluster slot is being moved"),
        }
    }
}

pub(crate) fn outage(cause: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Unavailable, cause)
}

/// Of several servers' errors, one that will not pass, if there is one.
pub(crate) fn most_telling(errors: impl IntoIterator<Item = Error>) -> Error {
    let found = (errors.into_iter()).min_by_key(|error| error.kind() == ErrorKind::Unavailable);
    found.unwrap_or_else(|| outage("no server is known"))
}

pub(crate) fn from_client(error: RedisError) -> Error {
    match (error.kind(), error.code(), error.detail()) {
        (redis::ErrorKind::RESP3NotSupported, ..) => Error::new(ErrorKind::Unsupported, TOO_OLD),
        (_, Some(code), Some(detail)) => from_reply(code, detail),
        _ => outage(error),
    }
}

pub(crate) fn from_server(error: &ServerError) -> Error {
    from_reply(error.code(), error.details().unwrap_or_default())
}

/// Whether the server has become a replica. Its address may lead to the new primary by now.
pub(crate) fn is_demotion(error: &ServerError) -> bool {
    error.code() == "READONLY" || error.details().is_some_and(|it| it.contains("READONLY "))
}

pub(crate) fn unexpected_reply() -> Error {
    outage("the server's reply has an unexpected form")
}

fn from_reply(code: &str, detail: &str) -> Error {
    // The reply to an unknown command repeats its arguments, and those of HELLO hold the password.
    let detail = detail.split(", with args").next().unwrap_or_default();
    let says = |text| detail.contains(text);
    let kind = match code {
        "NOTALOCK" => return Error::new(ErrorKind::InvalidName, detail),
        "WRONGTYPE" => ErrorKind::InvalidName,
        "NOAUTH" | "WRONGPASS" | "NOPERM" | "DENIED" => ErrorKind::Denied,
        // Inside a script, the refusal of an ACL has no code of its own.
        _ if says("user executing the script") || says("ACL failure") || says("NOPERM") => {
            ErrorKind::Denied
        }
        _ if says("DB index") || says("SELECT is not allowed") => ErrorKind::InvalidConfig,
        _ if code == "NOPROTO" || says("unknown command") => ErrorKind::Unsupported,
        _ => ErrorKind::Unavailable,
    };
    Error::new(kind, format!("{code} {detail}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn password_repeated_by_the_server_is_cut() {
        let detail = "unknown command 'HELLO', with args beginning with: '3' 'AUTH' 'me' 'hunter2'";
        let error = from_reply("ERR", detail);
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert_eq!(error.cause(), "ERR unknown command 'HELLO'");
    }

    #[test]
    fn states_that_pass_are_outages() {
        for code in [
            "LOADING",
            "BUSY",
            "READONLY",
            "OOM",
            "MISCONF",
            "NOREPLICAS",
        ] {
            assert_eq!(from_reply(code, "now").kind(), ErrorKind::Unavailable);
        }
    }
}
