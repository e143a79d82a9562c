//! A thread for clients whose renewals must not depend on the application's runtime.

use std::sync::{Mutex, PoisonError};
use std::{future, io, thread};

use fencelock_core::{Error, ErrorKind, Result};
use tokio::runtime::{Builder, Handle};

/// The thread's runtime. The first call starts it, and it lasts as long as the process, so no
/// client's timers can outlive it.
pub(crate) fn runtime() -> Result<Handle> {
    static STARTED: Mutex<Option<Handle>> = Mutex::new(None);
    let mut started = STARTED.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(handle) = &*started {
        return Ok(handle.clone());
    }
    let handle = start().map_err(|error| {
        let cause = format!("cannot start the watchdog's thread: {error}");
        Error::new(ErrorKind::LimitExceeded, cause)
    })?;
    Ok(started.insert(handle).clone())
}

fn start() -> io::Result<Handle> {
    // It is built on its own thread, since dropping a runtime in an async caller would panic.
    let (sender, receiver) = std::sync::mpsc::channel();
    let serve = move || match Builder::new_current_thread().enable_all().build() {
        Ok(runtime) => {
            let _ = sender.send(Ok(runtime.handle().clone()));
            runtime.block_on(future::pending::<()>());
        }
        Err(error) => drop(sender.send(Err(error))),
    };
    let thread = thread::Builder::new().name("fencelock".to_owned());
    thread.spawn(serve)?;
    receiver.recv().map_err(io::Error::other)?
}

/// Runs `job` on the thread.
pub(crate) async fn run<T: Send + 'static>(
    job: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let panicked = |_| Err(Error::new(ErrorKind::Closed, "the store panicked"));
    runtime()?.spawn(job).await.unwrap_or_else(panicked)
}
