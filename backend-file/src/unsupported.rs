//! The same API for systems without Unix's renames and named pipes, so that programs which use
//! another store there still build with the default features.

use std::convert::Infallible;
use std::path::PathBuf;

use fencelock_core::store::{
    Answer, Claim, Inspection, Name, Released, Renewed, Request, Settings, StoreUrl, Waited,
    async_trait,
};
use fencelock_core::{Error, ErrorKind, Guarantees, Result, Store};

fn unsupported() -> Error {
    let cause = "the embedded store works on Linux and macOS only";
    Error::new(ErrorKind::Unsupported, cause)
}

/// The per-user folder for the embedded store, which this system cannot run.
///
/// # Errors
/// Always [`ErrorKind::Unsupported`].
pub fn local_folder() -> Result<PathBuf> {
    Err(unsupported())
}

/// The embedded store, which this system cannot run.
#[derive(Debug)]
pub struct FileStore(Infallible);

impl FileStore {
    /// Refuses to connect.
    ///
    /// # Errors
    /// Always [`ErrorKind::Unsupported`].
    pub async fn connect(url: StoreUrl, _settings: Settings) -> Result<Self> {
        Err(unsupported().on_store(url))
    }
}

#[async_trait]
impl Store for FileStore {
    fn describe(&self) -> String {
        match self.0 {}
    }

    fn settings(&self) -> &Settings {
        match self.0 {}
    }

    fn guarantees(&self) -> Guarantees {
        match self.0 {}
    }

    async fn acquire(&self, _: &[Request]) -> Vec<Result<Answer>> {
        match self.0 {}
    }

    async fn wait(&self, _: &Claim) -> Result<Waited> {
        match self.0 {}
    }

    async fn release(&self, _: &[Claim]) -> Vec<Result<Released>> {
        match self.0 {}
    }

    async fn renew(&self, _: &[Claim]) -> Vec<Result<Renewed>> {
        match self.0 {}
    }

    async fn inspect(&self, _: &Name) -> Result<Inspection> {
        match self.0 {}
    }
}
