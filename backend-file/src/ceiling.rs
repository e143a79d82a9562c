//! The only data that must survive a power loss: a number above every one that was granted.
//!
//! A ceiling is the name of an empty file, and the greatest counts. So it cannot be half written,
//! and a process that thaws cannot lower it.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::path::Path;
use std::time::SystemTime;

use fencelock_core::store::ClaimId;
use fencelock_core::{Error, ErrorKind, Result};

use crate::error::cannot;
use crate::folder::{Folder, names};
use crate::host::micros;

/// How many grants one write to disk pays for.
const BLOCK: u64 = 1 << 16;
const END: u64 = 1 << 55;

/// Sets aside numbers that are at least `floor`, and above all that were set aside before.
pub(crate) fn reserve(folder: &Folder, floor: u64) -> Result<Range<u64>> {
    let path = folder.ceilings();
    folder.make(&path)?;
    let earlier = list(&path).map_err(cannot("read", &path))?;
    if earlier.is_empty() {
        // The folders that lead here may be new too. This user may not be able to open them all.
        for parent in path.ancestors().skip(1) {
            let _ = sync(parent);
        }
    }
    // The wall clock matters only if the folder was lost. A wild one must not use up the numbers.
    let wall = SystemTime::UNIX_EPOCH.elapsed().map_or(0, micros);
    let ceilings = earlier.iter().map(|(ceiling, _)| *ceiling);
    let start = ceilings.fold(floor.max(wall.min(END / 2)), u64::max);
    let end = start.saturating_add(BLOCK);
    if end > END {
        let cause = format!("the numbers for tokens in {} are used up", path.display());
        return Err(Error::new(ErrorKind::LimitExceeded, cause));
    }
    let file = folder.create(&path, &format!("{end}-{}", ClaimId::random()))?;
    let synced = file.sync_all().and_then(|()| sync(&path));
    synced.map_err(cannot("sync", &path))?;
    for (_, name) in earlier {
        let _ = fs::remove_file(path.join(name));
    }
    Ok(start..end)
}

fn sync(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

/// A listing may miss both a file that is added meanwhile and the one that it replaces, so this
/// lists until two agree.
fn list(path: &Path) -> io::Result<Vec<(u64, String)>> {
    let mut seen = names(path)?;
    loop {
        let before = std::mem::replace(&mut seen, names(path)?);
        if before == seen {
            let parse = |name: String| Some((name.split_once('-')?.0.parse().ok()?, name));
            return Ok(seen.into_iter().filter_map(parse).collect());
        }
    }
}
