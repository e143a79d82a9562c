//! Reading and changing tables. Everything here blocks.

use std::io::Read;
use std::ops::Range;
use std::path::Path;
use std::time::{Duration, Instant};

use fencelock_core::Result;
use rustix::fs::OFlags;

use crate::draft::{Draft, too_busy};
use crate::error::{cannot, found, unavailable};
use crate::folder::{Folder, open};
use crate::format::{self, Shard};
use crate::table::Table;
use crate::{bell, ceiling};

const TABLE: &str = "table";

/// More than the most claims with the longest names, values and labels come to.
const MAX_BYTES: u64 = 128 << 20;

/// One store call's access to the tables.
pub(crate) struct Shards<'a> {
    folder: &'a Folder,
    deadline: Instant,
    /// Serves every shard that runs out in this call, so that the call waits for the disk once.
    reserved: Option<Range<u64>>,
}

impl<'a> Shards<'a> {
    pub(crate) fn new(folder: &'a Folder, timeout: Duration) -> Self {
        Self {
            folder,
            deadline: Instant::now() + timeout.min(Duration::from_secs(3600)),
            reserved: None,
        }
    }

    /// The living claims of a shard. Expired ones are removed first rather than overlooked, since
    /// a renewal that is under way could otherwise bring back one that was reported gone.
    pub(crate) fn read(&mut self, shard: Shard) -> Result<Table> {
        let path = self.folder.shard(shard).join(TABLE);
        let table = load(&path)?;
        if !table.has_expired(self.folder.clock.now()) {
            return Ok(table);
        }
        self.change(shard, |_, _| ())?;
        load(&path)
    }

    /// Applies `edit` to a shard's living claims in one atomic step, and wakes whom that concerns.
    /// It is given the time, and may be called more than once.
    pub(crate) fn change<T>(
        &mut self,
        shard: Shard,
        mut edit: impl FnMut(&mut Table, u64) -> T,
    ) -> Result<T> {
        let home = self.folder.shard(shard);
        let path = home.join(TABLE);
        let mut voided = 0;
        loop {
            let draft = Draft::begin(self.folder, &home, voided, self.deadline)?;
            let before = load(&path)?;
            let mut table = before.clone();
            let floor = before.next_number();
            if table.numbers.is_empty()
                && let Some(numbers) = self.reserved.clone().filter(|n| n.start >= floor)
            {
                table.numbers = numbers;
            }
            let now = self.folder.clock.now();
            table.expire(now);
            let outcome = edit(&mut table, now);
            table.settle();
            // Only a change that adds a claim needs a number, so no renewal waits for the disk.
            if table.numbers.start > table.numbers.end {
                // The disk may take longer than others wait for a draft.
                drop(draft);
                self.reserved = Some(ceiling::reserve(self.folder, floor.max(1))?);
                continue;
            }
            if table == before {
                return Ok(outcome);
            }
            if draft.commit(&format::encode(&table), &path)? {
                for entry in table.stirred(&before) {
                    bell::ring(self.folder, entry.client, entry.id);
                }
                for topic in table.with_new_head(&before).filter_map(format::topic) {
                    bell::ring_all(self.folder, topic);
                }
                return Ok(outcome);
            }
            if Instant::now() > self.deadline {
                return Err(too_busy(&home));
            }
            voided += 1;
        }
    }
}

/// A damaged table is not taken for an empty one: it may have named holders that still run.
fn load(path: &Path) -> Result<Table> {
    let Some(file) = found(open(path, OFlags::RDONLY)).map_err(cannot("read", path))? else {
        return Ok(Table::default());
    };
    let mut bytes = Vec::with_capacity(4096);
    let read = file.take(MAX_BYTES).read_to_end(&mut bytes);
    read.map_err(cannot("read", path))?;
    format::decode(&bytes).ok_or_else(|| {
        unavailable(format!(
            "{} is damaged; remove it once the longest ttl in use has passed",
            path.display()
        ))
    })
}
