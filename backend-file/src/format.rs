//! The stored format of keys and tables. Releases must agree on it to exclude each other.

use std::fmt::{self, Write};

use fencelock_core::store::{ClaimId, Name, Namespace};

use crate::table::{Entry, Table};

const MARK: &str = "fencelock 1 ";

/// One of the fixed set of tables that locks are spread over. No name ever becomes a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Shard(u64);

impl Shard {
    const COUNT: u64 = 64;

    pub(crate) fn of(key: &str) -> Self {
        let hash = fnv1a(key);
        Self((hash ^ (hash >> 32)) % Self::COUNT)
    }

    pub(crate) fn all() -> impl Iterator<Item = Self> {
        (0..Self::COUNT).map(Self)
    }
}

impl fmt::Display for Shard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:02}", self.0)
    }
}

/// The keys of one namespace.
#[derive(Debug)]
pub(crate) struct Keys(String);

impl Keys {
    /// Escaping leaves no `=`, so not even the empty namespace meets another.
    pub(crate) fn new(namespace: &Namespace) -> Self {
        Self(namespace.prefix('='))
    }

    pub(crate) fn key(&self, name: &Name) -> String {
        format!("{}{}", self.0, name.escaped())
    }

    pub(crate) fn name(&self, key: &str) -> Option<Name> {
        Name::from_escaped(key.strip_prefix(&self.0)?)
    }
}

fn fnv1a(text: &str) -> u64 {
    let mut hash = 0xcbf2_9ce4_8422_2325_u64;
    for &byte in text.as_bytes() {
        hash = (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
    }
    hash
}

fn last_line(body: &str) -> String {
    format!("end {:016x}\n", fnv1a(body))
}

pub(crate) fn encode(table: &Table) -> String {
    let mut text = format!("{MARK}{} {}\n", table.numbers.start, table.numbers.end);
    for (key, queue) in &table.queues {
        for entry in queue {
            let (id, expires, number) = (entry.id, entry.expires, entry.number.unwrap_or(0));
            let (client, holder) = (entry.client, &entry.holder);
            let _ = writeln!(text, "{key} {id} {expires} {number} {client} {holder}");
        }
    }
    let end = last_line(&text);
    text + &end
}

/// Anything but a whole, unchanged table gives `None`.
pub(crate) fn decode(bytes: &[u8]) -> Option<Table> {
    let text = std::str::from_utf8(bytes).ok()?;
    let (body, end) = text.split_at(text.strip_suffix('\n')?.rfind('\n')? + 1);
    if end != last_line(body) {
        return None;
    }
    let mut lines = body.lines();
    let (start, end) = lines.next()?.strip_prefix(MARK)?.split_once(' ')?;
    let mut table = Table {
        numbers: start.parse().ok()?..end.parse().ok()?,
        ..Table::default()
    };
    for line in lines {
        let mut fields = line.splitn(6, ' ');
        let key = fields.next()?;
        let entry = Entry {
            id: ClaimId::parse(fields.next()?)?,
            expires: fields.next()?.parse().ok()?,
            number: Some(fields.next()?.parse().ok()?).filter(|&number| number != 0),
            client: ClaimId::parse(fields.next()?)?,
            holder: fields.next()?.to_owned(),
        };
        if entry.number.is_some() != table.queue(key).is_empty() {
            return None;
        }
        table.push(key, entry);
    }
    Some(table)
}

#[cfg(test)]
mod tests {
    use super::*;

    const STORED: &str = include_str!("../tests/table.txt");

    #[test]
    fn keys_and_shards_match_the_stored_format() {
        for (namespace, name, key, shard) in [
            ("shop", "order:42", "shop=order:42", "52"),
            ("shop", "Order:42", "shop=Order:42", "34"),
            ("", "a=b", "a%3Db", "29"),
            ("a/b c", "../é", "a/b%20c=..%2F%C3%A9", "34"),
        ] {
            let keys = Keys::new(&Namespace::new(namespace).unwrap());
            let name = Name::new(name).unwrap();
            assert_eq!(keys.key(&name), key);
            assert_eq!(Shard::of(key).to_string(), shard);
            assert_eq!(keys.name(key), Some(name));
        }
    }

    #[test]
    fn table_matches_the_stored_format() {
        let table = decode(STORED.as_bytes()).unwrap();
        assert_eq!(table.numbers, 1001..66536);
        let queue = table.queue("shop=order:42").iter();
        let queue: Vec<_> = queue.map(|entry| (entry.expires, entry.number)).collect();
        assert_eq!(queue, [(90_000_000, Some(1000)), (95_000_000, None)]);
        assert_eq!(encode(&table), STORED);
    }

    #[test]
    fn table_that_is_cut_or_changed_anywhere_is_refused() {
        for index in 0..STORED.len() {
            let mut bytes = STORED.as_bytes().to_vec();
            assert_eq!(decode(&bytes[..index]), None);
            bytes[index] ^= 1;
            assert_eq!(decode(&bytes), None);
        }
    }
}
