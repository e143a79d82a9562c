//! Sorts what the server and the client report into fencelock's kinds of error.

use fencelock_core::{Error, ErrorKind};
use redis::{RedisError, ServerError};

pub(crate) const TOO_OLD: &str = "fencelock needs Redis 6.2 or later, with the HELLO command";

pub(crate) fn from_client(error: RedisError) -> Error {
    match (error.kind(), error.code(), error.detail()) {
        (redis::ErrorKind::RESP3NotSupported, ..) => Error::new(ErrorKind::Unsupported, TOO_OLD),
        (_, Some(code), Some(detail)) => from_reply(code, detail),
        _ => Error::new(ErrorKind::Unavailable, error),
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
    Error::new(
        ErrorKind::Unavailable,
        "the server's reply has an unexpected form",
    )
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
