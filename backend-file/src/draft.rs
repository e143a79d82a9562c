//! Compare-and-swap on a file, with no lock that a frozen process could keep.
//!
//! A writer creates a draft with a name of its own, and goes on only if it then sees no other
//! draft. It reads the table, fills the draft and renames it over the table. Of two drafts that
//! exist at once, the later one's writer sees the earlier, so a rename succeeds only if the table
//! is still what its writer read. A draft that is overdue may be removed by anyone, upon which its
//! writer's rename fails and it starts again. Time decides only who goes first, never what is safe.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use fencelock_core::Result;
use fencelock_core::store::ClaimId;

use crate::error::{cannot, found, unavailable};
use crate::folder::{Folder, names};
use crate::host::micros;

const PREFIX: &str = "draft-";

/// How long others wait for a writer. It doubles each time that the writer was too slow.
const PATIENCE: Duration = Duration::from_millis(20);
const MAX_DOUBLINGS: u32 = 5;

/// The sole right to replace one shard's table, until another writer takes it away.
pub(crate) struct Draft {
    file: File,
    path: PathBuf,
    committed: bool,
}

impl Draft {
    /// Waits for a turn in the folder `shard`, after so many drafts that were voided.
    pub(crate) fn begin(folder: &Folder, shard: &Path, voided: u32, by: Instant) -> Result<Self> {
        let patience = micros(PATIENCE) << voided.min(MAX_DOUBLINGS);
        let mut collisions = 0;
        loop {
            if collisions == 0 || !has_rival(folder, shard, "")? {
                let due = folder.clock.now() + patience;
                let name = format!("{PREFIX}{due}-{}", ClaimId::random());
                let draft = Self {
                    file: folder.create(shard, &name)?,
                    path: shard.join(&name),
                    committed: false,
                };
                if !has_rival(folder, shard, &name)? {
                    folder.share(&draft.file, 0o666);
                    return Ok(draft);
                }
            }
            if Instant::now() > by {
                return Err(too_busy(shard));
            }
            collisions += 1;
            let spread = 50 << collisions.min(7);
            let pause = RandomState::new().hash_one(collisions) % spread;
            std::thread::sleep(Duration::from_micros(pause));
        }
    }

    /// Makes `text` the content of `table`. Returns false if the draft was voided.
    pub(crate) fn commit(mut self, text: &str, table: &Path) -> Result<bool> {
        // Renaming a file that has no blocks yet over another makes ext4 write it to disk.
        #[cfg(target_os = "linux")]
        let _ = rustix::fs::fallocate(
            &self.file,
            rustix::fs::FallocateFlags::empty(),
            0,
            text.len() as u64,
        );
        let written = self.file.write_all(text.as_bytes());
        let renamed = written.and_then(|()| found(fs::rename(&self.path, table)));
        self.committed = renamed.map_err(cannot("write", table))?.is_some();
        Ok(self.committed)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if !self.committed {
            let _ = fs::remove_file(&self.path);
        }
    }
}

pub(crate) fn too_busy(shard: &Path) -> fencelock_core::Error {
    unavailable(format!(
        "got no turn to write in {} within request_timeout",
        shard.display()
    ))
}

/// Voids the drafts that are overdue, and tells whether any but `own` is left.
fn has_rival(folder: &Folder, shard: &Path, own: &str) -> Result<bool> {
    let mut rival = false;
    for name in names(shard).map_err(cannot("read", shard))? {
        let Some(due) = due(&name).filter(|_| name != own) else {
            continue;
        };
        let now = folder.clock.now();
        if (now..=now + (micros(PATIENCE) << MAX_DOUBLINGS)).contains(&due) {
            rival = true;
        } else {
            let path = shard.join(name);
            found(fs::remove_file(&path)).map_err(cannot("remove", &path))?;
        }
    }
    Ok(rival)
}

fn due(name: &str) -> Option<u64> {
    name.strip_prefix(PREFIX)?.split_once('-')?.0.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn writer_that_thaws_after_its_turn_changes_nothing() {
        let root = tempfile::tempdir().unwrap();
        let folder = Folder::open(root.path().to_owned()).unwrap();
        let (shard, table) = (root.path().join("shard"), root.path().join("table"));
        let by = Instant::now() + Duration::from_secs(60);
        let begin = || Draft::begin(&folder, &shard, 0, by).unwrap();
        let (first, second, third) = (begin(), begin(), begin());
        assert!(!first.commit("early", &table).unwrap());
        assert!(third.commit("new", &table).unwrap());
        assert!(!second.commit("late", &table).unwrap());
        assert_eq!(fs::read_to_string(table).unwrap(), "new");
        assert!(names(&shard).unwrap().is_empty());
    }
}
