//! Sorts the client's errors by what they mean for the connection and for the caller.

use std::fmt;

use fencelock_core::{Error, ErrorKind};
use sqlx::mysql::MySqlDatabaseError;

/// Why a flight failed.
#[derive(Debug)]
pub(crate) enum Failure {
    /// The connection is gone, and with it every lock that it held.
    Broken(Error),
    /// The server refused a statement with this error number, and skipped the rest of the flight.
    Refused(u16, Error),
    /// The server has become read-only, so another one may be giving out the same locks.
    Demoted,
    /// Anything else that leaves the connection as it was.
    Other(Error),
}

impl Failure {
    pub(crate) fn unexpected_reply() -> Self {
        Self::Other(unavailable("the server's reply has an unexpected form"))
    }

    pub(crate) fn is_deadlock(&self) -> bool {
        // MariaDB's number, and MySQL's.
        matches!(self, Self::Refused(1213 | 3058, _))
    }

    pub(crate) fn is_missing_table(&self) -> bool {
        matches!(self, Self::Refused(1146, _))
    }

    pub(crate) fn error(&self) -> Error {
        match self {
            Self::Broken(error) | Self::Refused(_, error) | Self::Other(error) => error.clone(),
            Self::Demoted => unavailable("the server has become read-only, as a replica is"),
        }
    }
}

impl From<sqlx::Error> for Failure {
    fn from(error: sqlx::Error) -> Self {
        let from_server = (error.as_database_error())
            .and_then(|error| error.try_downcast_ref::<MySqlDatabaseError>());
        let Some(refusal) = from_server else {
            return Self::Broken(unavailable(error));
        };
        let number = refusal.number();
        let cause = format!("{} (error {number})", refusal.message());
        match number {
            // A server's last words: shutting down, connection killed, idle for too long.
            1053 | 1927 | 4031 => Self::Broken(unavailable(cause)),
            _ => Self::Refused(number, Error::new(kind_of(number), cause)),
        }
    }
}

fn kind_of(number: u16) -> ErrorKind {
    match number {
        // Wrong credentials, or a host that may not connect.
        1045 | 1130 | 1698 => ErrorKind::Denied,
        // An expired password or a locked account.
        1820 | 1862 | 3118 | 4151 => ErrorKind::Denied,
        // A missing privilege.
        1044 | 1095 | 1142 | 1143 | 1227 => ErrorKind::Denied,
        // An unknown or impossible database, a token table with other columns, or TLS required.
        1049 | 1102 | 1054 | 3159 => ErrorKind::InvalidConfig,
        // Syntax, a variable, a feature or a function that this server lacks.
        1064 | 1193 | 1235 | 1305 => ErrorKind::Unsupported,
        _ => ErrorKind::Unavailable,
    }
}

pub(crate) fn unavailable(cause: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Unavailable, cause)
}
