//! Waiting for the locks.

use std::io::{self, IsTerminal};
use std::pin::pin;
use std::time::Duration;

use fencelock::{Locks, MultiGuard};

use crate::args::RunOptions;
use crate::output;

/// A wait shorter than this is not worth a message.
const SILENT_WAIT: Duration = Duration::from_millis(250);

pub(super) async fn acquire(
    locks: &Locks,
    names: &[&str],
    options: &RunOptions,
) -> fencelock::Result<MultiGuard> {
    // `--lease` is not passed on: the library would free the lock at its end, job or no job.
    let mut request = locks.lock_all(names);
    if options.fair {
        request = request.fair();
    }
    if options.nonblock || options.at_least.is_some() {
        return request.timeout(Duration::ZERO).await;
    }
    if let Some(wait) = options.wait {
        request = request.timeout(wait);
    }
    let mut request = pin!(request);
    tokio::select! {
        biased;
        guard = &mut request => guard,
        () = show_holder(locks, names), if io::stderr().is_terminal() => request.await,
    }
}

async fn show_holder(locks: &Locks, names: &[&str]) {
    tokio::time::sleep(SILENT_WAIT).await;
    let us = fencelock::store::Settings::default().holder();
    // Names are taken in sorted order, so this process may hold the early ones itself.
    let mut names = names.to_vec();
    names.sort_unstable();
    for name in names.into_iter().rev() {
        let Ok(status) = locks.status(name).await else {
            break;
        };
        match status.holder {
            Some(holder) if (&holder.host, holder.pid) == (&us.host, us.pid) => {}
            Some(holder) => return output::say(&format!("waiting for {name:?}, held by {holder}")),
            None if status.held => {
                return output::say(&format!("waiting for {name:?}, whose holder is unknown"));
            }
            None => {}
        }
    }
    output::say(&format!("waiting for {locks}"));
}
