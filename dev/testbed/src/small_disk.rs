//! A file system of its own, which a test can fill.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};

use crate::folder::Folder;

/// A file system of 1 GiB in memory.
pub struct SmallDisk(Folder);

impl SmallDisk {
    /// Mounts one.
    ///
    /// # Errors
    /// If this user may not, as only root on Linux may.
    pub fn mount() -> Result<Self> {
        let folder = Folder::new()?;
        let mut mount = Command::new("mount");
        mount.args(["-t", "tmpfs", "-o", "size=1g", "fencelock"]);
        let output = mount.arg(folder.path()).output()?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{complaint}");
        Ok(Self(folder))
    }

    /// Where it is mounted.
    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Takes all the room that is left, or gives that back.
    ///
    /// # Errors
    /// If nothing uses the disk, or the file that takes the room cannot be made or removed.
    pub fn set_full(&self, is_full: bool) -> Result<()> {
        let filler = self.path().join("filler");
        if !is_full {
            return Ok(fs::remove_file(filler)?);
        }
        ensure!(fs::read_dir(self.path())?.count() > 0, "the disk is unused");
        match io::copy(&mut io::repeat(0), &mut File::create(filler)?) {
            Err(error) if error.kind() != io::ErrorKind::StorageFull => Err(error.into()),
            _ => Ok(()),
        }
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let mut unmount = Command::new("umount");
        let _ = unmount
            .arg("-l")
            .arg(self.path())
            .stderr(Stdio::null())
            .status();
    }
}
