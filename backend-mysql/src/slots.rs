//! Locks with several holders, made of the server's exclusive ones. The names are a stored format.
//!
//! A reader holds one *slot*, and a semaphore's holder one for each permit. Slots are taken only
//! under the *gate*, and the server's queue for the gate is the lock's queue: its head keeps the
//! gate until it fits. A writer keeps it for good, once it has seen every slot free.
//!
//! A try has the gate for an instant, and must not look like a waiter to another try. So tries
//! pass one at a time through a *door*, which each takes and releases within one flight. Exclusion
//! does not rest on it.
//!
//! A semaphore's holder also has a *tag*, which is named after its first slot and its capacity.
//! The head of its queue has a *sign* with the capacity, which tells while there is no holder.

use fencelock_core::store::{Inspection, Load, Share};

use crate::connection::Row;
use crate::keys::{Key, list};

/// How many slots a lock has. A writer looks at each, so all clients must agree on this.
pub(crate) const SLOTS: u32 = 64;

/// The lowest slot in use, or -1. It is some holder's first.
const LOWEST_USED: &str = "LOCATE('0', @free) - 1";

#[derive(Clone, Copy, Debug)]
pub(crate) enum Want {
    Read,
    Write,
    Permits(Share),
}

impl Want {
    /// What the head of the queue holds beside the gate.
    pub(crate) fn sign(self, gate: &Key) -> Option<Key> {
        match self {
            Self::Permits(share) => Some(sign(gate, share.capacity())),
            Self::Read | Self::Write => None,
        }
    }
}

/// One attempt to come in, which never waits for a holder.
pub(crate) struct Entry<'a> {
    pub(crate) gate: &'a Key,
    pub(crate) want: Want,
    /// The claim has waited for the gate, and the attempt leaves that as it is.
    pub(crate) is_head: bool,
}

pub(crate) enum Verdict {
    /// It took these, in this order. A writer has the gate as well.
    Admitted(Vec<Key>),
    Busy,
    /// The semaphore is in use and does not show this capacity, or what was free could not be
    /// taken. Another claim may be half-way in or out. The attempt may have taken some of these.
    Unsure(Vec<Key>),
}

impl Entry<'_> {
    /// Statements that give one row, for [`verdict`](Self::verdict).
    pub(crate) fn sql(&self) -> String {
        let (gate, door) = (self.gate, door(self.gate));
        let (scan, decision) = (scan(gate), self.decision());
        if self.is_head {
            let is_ours = is_ours(gate);
            let shows = self.want.sign(gate).map_or_else(String::new, |sign| {
                format!("@sign = IF({is_ours} AND IS_FREE_LOCK({sign}), GET_LOCK({sign}, 0), 0), ")
            });
            return format!(
                "SET @gate = {is_ours}, {shows}{scan}; SELECT @free, {decision} AS verdict"
            );
        }
        let leaves = match self.want {
            Want::Write => format!("@gate AND NOT {}", is_ours(&writer(gate))),
            Want::Read | Want::Permits(_) => "@gate".to_owned(),
        };
        // `GET_LOCK` alone would also succeed if another claim on this connection had the gate.
        format!(
            "SET @door = GET_LOCK({door}, 1), \
             @gate = IF(IS_FREE_LOCK({gate}), GET_LOCK({gate}, 0), 0), {scan}; \
             SELECT @free, CONCAT_WS(',', {decision}, IF({leaves}, RELEASE_LOCK({gate}), 0), \
             RELEASE_LOCK({door})) AS verdict"
        )
    }

    fn decision(&self) -> String {
        let gate = self.gate;
        let slot = |n| gate.side_at(&nth_free(n), "");
        let (disagrees, fits, takes) = match self.want {
            Want::Read => (None, format!("{} < {SLOTS}", nth_free(1)), vec![slot(1)]),
            Want::Write => {
                let takes = vec![writer(gate).to_string()];
                (None, format!("{LOWEST_USED} < 0"), takes)
            }
            Want::Permits(share) => {
                let (weight, capacity) = (share.weight(), share.capacity());
                let tag = |slot: &str| gate.side_at(slot, &format!("/{capacity}"));
                let is_in_use = format!("({LOWEST_USED} >= 0 OR NOT @gate)");
                let disagrees = format!("{is_in_use} AND IS_FREE_LOCK({})", tag(LOWEST_USED));
                let takes = (1..=weight).map(slot).chain([tag(&nth_free(1))]);
                let fits = format!("{} < {}", nth_free(weight), capacity.min(SLOTS));
                (Some(disagrees), fits, takes.collect())
            }
        };
        let disagrees = disagrees.map_or_else(String::new, |it| format!("WHEN {it} THEN 'other' "));
        let takes: String = (takes.iter())
            .map(|key| format!("WHEN GET_LOCK({key}, 0) IS NOT TRUE THEN 'part' "))
            .collect();
        format!(
            "CASE {disagrees}WHEN (@gate AND {fits}) IS NOT TRUE THEN 'busy' {takes}ELSE 'in' END"
        )
    }

    /// `None` if the row is no reply to [`sql`](Self::sql).
    pub(crate) fn verdict(&self, row: &Row) -> Option<Verdict> {
        match row.text(1)?.split(',').next()? {
            "in" => self.chosen(row.text(0)?).map(Verdict::Admitted),
            "part" => self.chosen(row.text(0)?).map(Verdict::Unsure),
            "other" => Some(Verdict::Unsure(Vec::new())),
            "busy" => Some(Verdict::Busy),
            _ => None,
        }
    }

    /// What [`decision`](Self::decision) takes, given the value of `@free`.
    fn chosen(&self, free: &str) -> Option<Vec<Key>> {
        let gate = self.gate;
        let mut free = (0..SLOTS).zip(free.bytes()).filter(|(_, it)| *it == b'1');
        let mut next = || free.next().map(|(index, _)| index);
        match self.want {
            Want::Read => Some(vec![gate.side(next()?)]),
            Want::Write => Some(vec![writer(gate)]),
            Want::Permits(share) => {
                let slots: Vec<_> = (0..share.weight()).map(|_| next()).collect::<Option<_>>()?;
                let tag = gate.side(slots.first()?).side(share.capacity());
                let slots = slots.iter().map(|slot| gate.side(slot));
                Some(slots.chain([tag]).collect())
            }
        }
    }

    /// All that the attempt can have taken, if it failed at an unknown point.
    pub(crate) fn at_stake(&self) -> Vec<Key> {
        let gate = self.gate;
        let slots = (0..SLOTS).map(|slot| gate.side(slot));
        let mut keys = match self.want {
            Want::Read => slots.collect(),
            Want::Write => vec![writer(gate)],
            Want::Permits(share) => {
                let tagged = |slot: Key| [slot.side(share.capacity()), slot];
                slots.flat_map(tagged).collect()
            }
        };
        keys.extend(self.want.sign(gate));
        keys.extend([gate.clone(), door(gate)]);
        keys
    }
}

/// Shows that the gate's holder writes, and does not merely wait.
pub(crate) fn writer(gate: &Key) -> Key {
    gate.side("writer")
}

/// It is named like the tag of a slot `-1`, which is what [`LOWEST_USED`] is with no holder.
fn sign(gate: &Key, capacity: u32) -> Key {
    gate.side(-1).side(capacity)
}

fn door(gate: &Key) -> Key {
    gate.side("door")
}

fn is_ours(key: &Key) -> String {
    format!("(IS_USED_LOCK({key}) <=> CONNECTION_ID())")
}

/// Sets `@free` to a digit for each slot, which is 1 if it is free.
fn scan(gate: &Key) -> String {
    let slots = (0..SLOTS).map(|slot| format!("IS_FREE_LOCK({})", gate.side(slot)));
    format!("@free = CONCAT({})", list(slots))
}

/// The `n`th free slot, counting from 1. It is [`SLOTS`] if there are fewer.
fn nth_free(n: u32) -> String {
    format!("LENGTH(SUBSTRING_INDEX(@free, '1', {n}))")
}

/// Statements that give one row, for [`rw_status`].
pub(crate) fn rw_survey(gate: &Key) -> String {
    format!(
        "SET {}; SELECT @free, IS_FREE_LOCK({gate}) AS gate, IS_FREE_LOCK({}) AS writer",
        scan(gate),
        writer(gate)
    )
}

pub(crate) fn rw_status(row: &Row) -> Option<Inspection> {
    status(row, |readers| match row.text(2)? {
        "0" => Some((1, Share::WRITE)),
        _ => Some((readers, Share::new(readers, Share::READ.capacity())?)),
    })
}

/// Statements that give one row, for [`semaphore_status`].
pub(crate) fn semaphore_survey(gate: &Key) -> String {
    let tag = |capacity| gate.side_at("@lowest", &format!("/{capacity}"));
    let capacities = (1..=SLOTS).map(|capacity| format!("IS_FREE_LOCK({})", tag(capacity)));
    let tag = |slot| gate.side(slot).side_at("@capacity", "");
    let tags = (0..SLOTS).map(|slot| format!("IS_FREE_LOCK({})", tag(slot)));
    format!(
        "SET {}; SET @lowest = {LOWEST_USED}; SET @capacity = LOCATE('0', CONCAT({})); \
         SELECT @free, IS_FREE_LOCK({gate}) AS gate, @capacity, CONCAT({}) AS tags",
        scan(gate),
        list(capacities),
        list(tags)
    )
}

/// The capacity in use, from the same row as [`semaphore_status`].
pub(crate) fn capacity(row: &Row) -> Option<u32> {
    row.number(2).filter(|capacity| *capacity > 0)
}

pub(crate) fn semaphore_status(row: &Row) -> Option<Inspection> {
    status(row, |permits| {
        let holders = used(row.text(3)?).clamp(1, permits.max(1));
        Some((holders, Share::new(permits, capacity(row)?)?))
    })
}

/// `load` is given the number of slots in use. It has no answer while a claim is half-way in or out.
fn status(row: &Row, load: impl FnOnce(u32) -> Option<(u32, Share)>) -> Option<Inspection> {
    let slots = used(row.text(0)?);
    let mut inspection = Inspection::default();
    inspection.load = load(slots).map(|(holders, share)| Load {
        holders: holders as usize,
        share,
    });
    inspection.held = slots > 0 || row.text(1)? == "0" || inspection.load.is_some();
    Some(inspection)
}

fn used(free: &str) -> u32 {
    let slots = free.bytes().take(SLOTS as usize);
    slots.map(|digit| u32::from(digit != b'1')).sum()
}
