//! The line in which a store keeps its part in the last switch.

use std::fmt;

use fencelock_core::store::ClaimId;
use fencelock_core::{Error, ErrorKind, Result, Store};

const FORMAT: &str = "1";
/// Leaves room for the other fields in the 1,024 bytes that a store keeps.
const MAX_NAME_LEN: usize = 768;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// A switch to this store has begun.
    Arriving,
    /// Tokens come from this store.
    InForce,
    /// A switch away from this store has begun, and tokens still come from it.
    Leaving,
    /// Tokens come from the other store.
    Left,
}

impl State {
    const ALL: [Self; 4] = [Self::Arriving, Self::InForce, Self::Leaving, Self::Left];

    fn word(self) -> &'static str {
        match self {
            Self::Arriving => "arriving",
            Self::InForce => "in-force",
            Self::Leaving => "leaving",
            Self::Left => "left",
        }
    }
}

/// It is stored as `1 STATE EPOCH ID OFFSET NEXT_OFFSET OTHER`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Record {
    pub(super) state: State,
    /// Higher for each later switch.
    pub(super) epoch: u64,
    /// The same in both stores of one switch.
    pub(super) id: ClaimId,
    /// What is added to this store's numbers.
    pub(super) offset: u64,
    /// In a store that was left: what is added to the other's.
    pub(super) next_offset: u64,
    /// Names the other store, as [`name_of`] does.
    pub(super) other: String,
}

impl Record {
    pub(super) async fn read(store: &dyn Store) -> Result<Option<Self>> {
        let line = store.switch_record().await?;
        line.as_deref().map(Self::parse).transpose()
    }

    pub(crate) fn parse(line: &str) -> Result<Self> {
        let record = Self::from_fields(line).filter(|record| record.to_string() == line);
        record.ok_or_else(|| {
            let cause = "its record of a switch of stores is damaged, or from a later version";
            Error::new(ErrorKind::Unsupported, cause)
        })
    }

    fn from_fields(line: &str) -> Option<Self> {
        let fields: Vec<_> = line.splitn(7, ' ').collect();
        let [FORMAT, state, epoch, id, offset, next_offset, other] = fields[..] else {
            return None;
        };
        Some(Self {
            state: State::ALL.into_iter().find(|s| s.word() == state)?,
            epoch: epoch.parse().ok()?,
            id: ClaimId::parse(id)?,
            offset: offset.parse().ok()?,
            next_offset: next_offset.parse().ok()?,
            other: other.to_owned(),
        })
    }

    /// Puts one store's records in the order in which they were written.
    pub(super) fn age(&self) -> impl Ord + use<> {
        (
            self.epoch,
            matches!(self.state, State::InForce | State::Left),
        )
    }
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{FORMAT} {} {} {} {} {} {}",
            self.state.word(),
            self.epoch,
            self.id,
            self.offset,
            self.next_offset,
            self.other
        )
    }
}

/// A store's address and namespace, in printable ASCII.
pub(super) fn name_of(store: &dyn Store) -> String {
    let namespace = store.settings().namespace.as_str();
    let name = format!("{}?namespace={namespace}", store.describe());
    let name: String = name.escape_default().take(MAX_NAME_LEN).collect();
    name.trim_end().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_line_is_read_whole_and_written_back_the_same() {
        let line = "1 left 17 000102030405060708090a0b0c0d0e0f 5 9 file:///a b?namespace=x";
        let record = Record::parse(line).unwrap();
        assert_eq!((record.state, record.epoch), (State::Left, 17));
        assert_eq!((record.offset, record.next_offset), (5, 9));
        assert_eq!(record.other, "file:///a b?namespace=x");
        assert_eq!(record.to_string(), line);
    }

    #[test]
    fn other_lines_are_refused() {
        let good = "1 left 17 000102030405060708090a0b0c0d0e0f 5 9 x";
        for (from, to) in [
            ("1 l", "2 l"),
            ("left", "gone"),
            ("17", "+17"),
            (" 9 x", ""),
        ] {
            let error = Record::parse(&good.replace(from, to)).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Unsupported);
        }
    }
}
