//! The layout of the store's folder, and the making of files that all its users can use.

use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use fencelock_core::store::ClaimId;
use fencelock_core::{Error, ErrorKind, Result};
use rustix::fs::{Mode, OFlags};

use crate::error::{cannot, found, invalid, unavailable};
use crate::format::Shard;
use crate::host::{self, Clock};

/// Everything is in here, so the user's folder may hold other things, and may be sticky.
const STORE: &str = "fencelock-store";
const VERSION: &str = "v1";
const BOOT: &str = "boot-";
const UNFINISHED: &str = "fencelock-new-";

#[derive(Debug)]
pub(crate) struct Folder {
    root: PathBuf,
    /// Whose owner, group and permissions everything inside takes on, whatever the umask.
    model: Metadata,
    version: PathBuf,
    /// All claims are in here. So those of an earlier boot are never read, and neither are the
    /// files that a power loss left half written.
    boot: PathBuf,
    pub(crate) clock: Clock,
    pub(crate) network: Option<&'static str>,
}

impl Folder {
    pub(crate) fn open(root: PathBuf) -> Result<Self> {
        match fs::create_dir_all(&root) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                return Err(not_a_folder(&root));
            }
            made => made.map_err(cannot("create the folder", &root))?,
        }
        let version = root.join(STORE).join(VERSION);
        let folder = Self {
            model: fs::metadata(&root).map_err(cannot("read", &root))?,
            boot: version.join(format!("{BOOT}{}", host::boot_id()?)),
            clock: Clock::new(),
            network: host::network_file_system(&root),
            version,
            root,
        };
        folder.check_version()?;
        let bells = folder.bells();
        folder.make(&bells)?;
        // Only a write tells whether this user may write.
        let probe = bells.join(format!("{UNFINISHED}{}", ClaimId::random()));
        fs::create_dir(&probe).map_err(cannot("write in", &bells))?;
        folder.sweep();
        Ok(folder)
    }

    pub(crate) fn ceilings(&self) -> PathBuf {
        self.version.join("ceilings")
    }

    pub(crate) fn bells(&self) -> PathBuf {
        self.boot.join("bells")
    }

    pub(crate) fn shard(&self, shard: Shard) -> PathBuf {
        self.boot.join(shard.to_string())
    }

    /// Releases with different formats would not exclude each other.
    fn check_version(&self) -> Result<()> {
        let store = self.root.join(STORE);
        let is_version = |name: &str| {
            let number = name.strip_prefix('v');
            number.is_some_and(|number| number.parse::<u32>().is_ok())
        };
        let names = names(&store).map_err(cannot("read", &store))?;
        let Some(other) = names.iter().find(|n| is_version(n) && *n != VERSION) else {
            return Ok(());
        };
        let store = store.display();
        let cause = format!("{store} has the format {other}, and this release reads {VERSION}");
        Err(Error::new(ErrorKind::Unsupported, cause))
    }

    /// Removes what earlier boots and killed processes left. Whatever stays does no harm.
    fn sweep(&self) {
        let store = self.root.join(STORE);
        for parent in [&self.root, &store, &self.version, &self.boot, &self.bells()] {
            for name in names(parent).unwrap_or_default() {
                let path = parent.join(&name);
                let is = |prefix| name.strip_prefix(prefix).and_then(ClaimId::parse).is_some();
                // On a network file system another boot may be another host's, and still running.
                let is_old_boot = *parent == self.version && is(BOOT) && path != self.boot;
                if is(UNFINISHED) {
                    let _ = fs::remove_dir(path);
                } else if is_old_boot && self.network.is_none() {
                    let _ = fs::remove_dir_all(path);
                }
            }
        }
    }

    /// Makes a folder inside the root, and those that lead to it.
    pub(crate) fn make(&self, path: &Path) -> Result<()> {
        let Some(parent) = path.parent().filter(|_| path != self.root) else {
            return match self.root.is_dir() {
                true => Ok(()),
                false => Err(unavailable("the store's folder has been removed")),
            };
        };
        loop {
            self.make(parent)?;
            match found(fs::symlink_metadata(path)).map_err(cannot("read", path))? {
                Some(existing) if existing.is_dir() => return Ok(()),
                Some(_) => return Err(not_a_folder(path)),
                None => {}
            }
            // It gets its name only once it has its permissions, or a kill in between would shut
            // other users out for good. Losing a race or being swept just means looking again.
            let unfinished = parent.join(format!("{UNFINISHED}{}", ClaimId::random()));
            fs::create_dir(&unfinished).map_err(cannot("write in", parent))?;
            let named = open(&unfinished, OFlags::DIRECTORY).and_then(|made| {
                self.share(&made, 0o2777);
                fs::rename(&unfinished, path)
            });
            if let Err(error) = found(named) {
                let _ = fs::remove_dir(&unfinished);
                if !path.is_dir() {
                    return Err(cannot("create the folder", path)(error));
                }
            }
        }
    }

    /// Creates a new file, and its folder if that is missing.
    pub(crate) fn create(&self, parent: &Path, name: &str) -> Result<File> {
        let path = parent.join(name);
        loop {
            match found(File::create_new(&path)).map_err(cannot("create", &path))? {
                Some(file) => return Ok(file),
                None => self.make(parent)?,
            }
        }
    }

    /// Gives a file the root's owner, group and those of its permissions that are in `mask`, as
    /// far as this user and the file system allow.
    pub(crate) fn share(&self, file: &File, mask: u32) {
        let (uid, gid) = (self.model.uid(), self.model.gid());
        if fchown(file, Some(uid), Some(gid)).is_err() {
            let _ = fchown(file, None, Some(gid));
        }
        let _ = file.set_permissions(Permissions::from_mode(self.model.mode() & mask));
    }
}

fn not_a_folder(path: &Path) -> Error {
    invalid(format!("{} is not a folder", path.display()))
}

/// Opens what is at `path` without following a link, and without waiting if it is a pipe.
pub(crate) fn open(path: &Path, flags: OFlags) -> io::Result<File> {
    let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path, flags, Mode::empty())?.into())
}

/// The names in a folder. A missing folder has none.
pub(crate) fn names(path: &Path) -> io::Result<Vec<String>> {
    let entries = found(fs::read_dir(path))?.into_iter().flatten();
    let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
    entries.map(|entry| entry.map(name)).collect()
}
