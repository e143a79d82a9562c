use std::fmt::Display;
use std::io;
use std::path::Path;

use fencelock_core::{Error, ErrorKind};

/// Turns a failure to do something to `path` into an error that names both.
pub(crate) fn cannot<'a>(verb: &'a str, path: &'a Path) -> impl Fn(io::Error) -> Error + 'a {
    move |error| {
        use io::ErrorKind::{InvalidFilename, InvalidInput, NotADirectory};
        use io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem};
        let kind = match error.kind() {
            PermissionDenied | ReadOnlyFilesystem => ErrorKind::Denied,
            NotADirectory | InvalidFilename | InvalidInput => ErrorKind::InvalidConfig,
            _ => ErrorKind::Unavailable,
        };
        Error::new(kind, format!("cannot {verb} {}: {error}", path.display()))
    }
}

/// Makes `None` of a missing file, since other processes remove files all the time.
pub(crate) fn found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

pub(crate) fn invalid(cause: impl Display) -> Error {
    Error::new(ErrorKind::InvalidConfig, cause)
}

pub(crate) fn unavailable(cause: impl Display) -> Error {
    Error::new(ErrorKind::Unavailable, cause)
}
