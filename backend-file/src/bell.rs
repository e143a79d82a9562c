//! Waking waiters. A client that waits has one named pipe, to which others write the id of a
//! claim or an election that has news. Unlike a socket's, its path may be of any length, and unlike
//! inotify it has no small quota. A ring is only a hint to read the table.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use fencelock_core::Result;
use fencelock_core::store::ClaimId;
use rustix::fs::OFlags;
use rustix::io::Errno;
use tokio::net::unix::pipe::Receiver;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::error::{cannot, found};
use crate::folder::{Folder, names, open};

const RING_BYTES: usize = 32;
/// No pipe holds less.
const PIPE_BYTES: usize = 4096;

/// Never blocks. A ring that is lost is made up for by the waiter's timers.
pub(crate) fn ring(folder: &Folder, client: ClaimId, topic: ClaimId) {
    // Being a reader too rules out SIGPIPE.
    if let Ok(mut pipe) = open(&folder.bells().join(client.to_string()), OFlags::RDWR)
        && pipe.metadata().is_ok_and(|m| m.file_type().is_fifo())
    {
        let _ = pipe.write(topic.to_string().as_bytes());
    }
}

/// Rings every client, so that an election's observers need leave no trace of themselves.
pub(crate) fn ring_all(folder: &Folder, topic: ClaimId) {
    let names = names(&folder.bells()).unwrap_or_default();
    for client in names.iter().filter_map(|name| ClaimId::parse(name)) {
        ring(folder, client, topic);
    }
}

/// Removes the pipes that nobody reads, which are those of dead clients.
pub(crate) fn sweep(folder: &Folder) {
    let bells = folder.bells();
    for name in names(&bells).unwrap_or_default() {
        let path = bells.join(&name);
        if ClaimId::parse(&name).is_some()
            && let Err(error) = open(&path, OFlags::WRONLY)
            && Errno::from_io_error(&error) == Some(Errno::NXIO)
        {
            let _ = fs::remove_file(path);
        }
    }
}

/// One client's pipe, and the waits that listen to it.
#[derive(Debug)]
pub(crate) struct Bell {
    path: PathBuf,
    listeners: Arc<Listeners>,
    reader: Mutex<Option<JoinHandle<()>>>,
    /// The blocking half of a dropped wait may come to install the pipe after its removal.
    removed: AtomicBool,
}

type Listeners = Mutex<HashMap<ClaimId, watch::Sender<()>>>;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Hears the rings for one claim or election until it is dropped.
pub(crate) struct Listener<'a> {
    bell: &'a Bell,
    topic: ClaimId,
    /// Taken only by the destructor.
    rings: Option<watch::Receiver<()>>,
}

impl Listener<'_> {
    /// Waits for a ring that it has not heard yet, for `limit` at most.
    pub(crate) async fn rung(&mut self, limit: Duration) {
        if let Some(rings) = &mut self.rings {
            let _ = tokio::time::timeout(limit, rings.changed()).await;
        }
    }
}

impl Drop for Listener<'_> {
    fn drop(&mut self) {
        let mut listeners = lock(&self.bell.listeners);
        // Under the lock, so that of two that leave at once, one finds itself the last.
        self.rings = None;
        if (listeners.get(&self.topic)).is_some_and(watch::Sender::is_closed) {
            listeners.remove(&self.topic);
        }
    }
}

impl Bell {
    pub(crate) fn new(folder: &Folder, client: ClaimId) -> Self {
        Self {
            path: folder.bells().join(client.to_string()),
            listeners: Arc::default(),
            reader: Mutex::default(),
            removed: AtomicBool::new(false),
        }
    }

    pub(crate) fn listen(&self, topic: ClaimId) -> Listener<'_> {
        Listener {
            rings: Some(lock(&self.listeners).entry(topic).or_default().subscribe()),
            bell: self,
            topic,
        }
    }

    /// Makes the pipe and starts to read it, unless both are so already. It blocks.
    pub(crate) fn install(&self, folder: &Folder) -> Result<()> {
        let mut reader = lock(&self.reader);
        let reading = reader.as_ref().is_some_and(|task| !task.is_finished());
        if self.removed.load(Ordering::SeqCst) || (reading && self.path.exists()) {
            return Ok(());
        }
        let pipe = loop {
            folder.make(&folder.bells())?;
            let made = found(self.make_pipe(folder))
                .and_then(|pipe| pipe.map(Receiver::from_file).transpose());
            if let Some(pipe) = made.map_err(cannot("create the named pipe", &self.path))? {
                break pipe;
            }
        };
        let task = tokio::spawn(read(pipe, Arc::clone(&self.listeners)));
        if let Some(old) = reader.replace(task) {
            old.abort();
            wake_all(&self.listeners);
        }
        Ok(())
    }

    /// The pipe gets its name only once it is open, so that no sweep takes it for a dead one's.
    fn make_pipe(&self, folder: &Folder) -> io::Result<File> {
        let unfinished = self.path.with_file_name(ClaimId::random().to_string());
        make_fifo(&unfinished)?;
        // Being a writer too rules out an end of file after each ring.
        let pipe = open(&unfinished, OFlags::RDWR)?;
        folder.share(&pipe, 0o666);
        fs::rename(unfinished, &self.path)?;
        Ok(pipe)
    }

    pub(crate) fn remove(&self) {
        self.removed.store(true, Ordering::SeqCst);
        if let Some(task) = lock(&self.reader).take() {
            task.abort();
            let _ = fs::remove_file(&self.path);
        }
    }
}

impl Drop for Bell {
    fn drop(&mut self) {
        self.remove();
    }
}

fn wake_all(listeners: &Listeners) {
    for rings in lock(listeners).values() {
        rings.send_replace(());
    }
}

async fn read(pipe: Receiver, listeners: Arc<Listeners>) {
    let mut buffer = vec![0; PIPE_BYTES];
    while pipe.readable().await.is_ok() {
        match pipe.try_read(&mut buffer) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Ok(0) | Err(_) => return,
            // The pipe may have been full and have lost rings, or a stranger wrote to it.
            Ok(length) if length == PIPE_BYTES || length % RING_BYTES != 0 => wake_all(&listeners),
            Ok(length) => {
                let listeners = lock(&listeners);
                let rings = buffer[..length].chunks(RING_BYTES);
                let topics = rings.filter_map(|ring| ClaimId::parse(str::from_utf8(ring).ok()?));
                for rings in topics.filter_map(|topic| listeners.get(&topic)) {
                    rings.send_replace(());
                }
            }
        }
    }
}

#[cfg(not(target_vendor = "apple"))]
fn make_fifo(path: &Path) -> io::Result<()> {
    use rustix::fs::{CWD, FileType, Mode, mknodat};
    let mode = Mode::RUSR | Mode::WUSR;
    Ok(mknodat(CWD, path, FileType::Fifo, mode, 0)?)
}

/// rustix has no call for this on macOS.
#[cfg(target_vendor = "apple")]
fn make_fifo(path: &Path) -> io::Result<()> {
    let mut mkfifo = std::process::Command::new("/usr/bin/mkfifo");
    let output = mkfifo.arg(path).output().map_err(io::Error::other)?;
    match output.status.success() {
        true => Ok(()),
        false => Err(io::Error::other(String::from_utf8_lossy(&output.stderr))),
    }
}
