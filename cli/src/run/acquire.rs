//! Waiting for the locks.

use std::io::{self, IsTerminal};
use std::pin::pin;
use std::time::Duration;

use fencelock::{ErrorKind, Kind, Lock, Locks, Result};

use super::held::Held;
use crate::args::RunOptions;
use crate::output;

/// A wait shorter than this is not worth a message.
const SILENT_WAIT: Duration = Duration::from_millis(250);

pub(super) async fn acquire(locks: &Locks, names: &[&str], options: &RunOptions) -> Result<Held> {
    let (&[name], false) = (names, options.kind() == Kind::Mutex) else {
        let request = locks.lock_all(names);
        return wait(request, locks, names, options)
            .await
            .map(Held::Mutexes);
    };
    let request = async {
        let part = match options.permits {
            Some(capacity) => locks.semaphore(name, capacity).acquire(1),
            None if options.shared => locks.read(name),
            None => {
                let request = locks.write(name);
                return wait(request, locks, names, options).await.map(Held::Write);
            }
        };
        wait(part, locks, names, options).await.map(Held::Part)
    };
    let mut request = pin!(request);
    let mut warning = pin!(warn_of_mutex(locks, name, options.kind()));
    let outcome = tokio::select! {
        outcome = &mut request => outcome,
        () = &mut warning => return request.await,
    };
    // A store that has just failed is not waited for again.
    if (outcome.as_ref().err()).is_none_or(|error| error.kind() == ErrorKind::Busy) {
        warning.await;
    }
    outcome
}

/// Users of flock(1) expect a plain run and a shared one to exclude each other.
async fn warn_of_mutex(locks: &Locks, name: &str, kind: Kind) {
    if locks.status(name).await.is_ok_and(|status| status.held) {
        let advice = match kind {
            Kind::Semaphore => "give every run the same --permits",
            _ => "give the other run --exclusive",
        };
        output::say(&format!(
            "warning: the mutex {name:?} is held, as by a plain `run`, and does not exclude the \
             {kind} of that name; if it should, {advice}"
        ));
    }
}

async fn wait<G>(
    mut request: Lock<G>,
    locks: &Locks,
    names: &[&str],
    options: &RunOptions,
) -> Result<G> {
    // `--lease` is not passed on: the library would free the lock at its end, job or no job.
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
        () = show_holder(locks, options.kind(), names), if io::stderr().is_terminal() => request.await,
    }
}

async fn show_holder(locks: &Locks, kind: Kind, names: &[&str]) {
    tokio::time::sleep(SILENT_WAIT).await;
    let us = fencelock::store::Settings::default().holder();
    // Names are taken in sorted order, so this process may hold the early ones itself.
    let mut names = names.to_vec();
    names.sort_unstable();
    for name in names.into_iter().rev() {
        let Ok(status) = locks.status_of(kind, name).await else {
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
