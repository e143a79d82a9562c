//! The stored format of keys and tables. Releases must agree on it to exclude each other.

use std::fmt::{self, Write};
use std::sync::Arc;

use fencelock_core::Kind;
use fencelock_core::store::{ClaimId, Name, Namespace, Share};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use crate::table::{Entry, Table};

const MARK: &str = "fencelock 1 ";

/// What is escaped in an election's value, beside all that is not ASCII.
const NOT_IN_FIELD: &AsciiSet = &CONTROLS.add(b' ').add(b'%');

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

/// What is rung when the election with this key changes its leader. Other kinds have none.
pub(crate) fn topic(key: &str) -> Option<ClaimId> {
    let name = Name::from_escaped(key.rsplit('=').next()?)?;
    let hash = (name.kind() == Kind::Election).then(|| fnv1a(key))?;
    ClaimId::parse(&format!("{hash:032x}"))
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
            let (id, expires, number, share) = (entry.id, entry.expires, entry.number, entry.share);
            let _ = write!(text, "{key} {id} {expires} {number} {share} ");
            let _ = match &entry.value {
                Some(value) => write!(text, "={}", utf8_percent_encode(value, NOT_IN_FIELD)),
                None => write!(text, "-"),
            };
            let _ = writeln!(text, " {} {}", entry.client, entry.holder);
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
        let mut fields = line.splitn(8, ' ');
        let key = fields.next()?;
        let entry = Entry {
            id: ClaimId::parse(fields.next()?)?,
            expires: fields.next()?.parse().ok()?,
            number: fields.next()?.parse().ok()?,
            share: Share::parse(fields.next()?)?,
            value: match fields.next()? {
                "-" => None,
                field => Some(decode_value(field)?),
            },
            client: ClaimId::parse(fields.next()?)?,
            holder: fields.next()?.to_owned(),
        };
        table.push(key, entry);
    }
    Some(table)
}

fn decode_value(field: &str) -> Option<Arc<str>> {
    let value = percent_decode_str(field.strip_prefix('=')?).decode_utf8();
    value.ok().map(Arc::from)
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
        assert_eq!(queue, [(90_000_000, 995), (95_000_000, 996)]);
        let permits = table.queue("shop=exports~semaphore");
        assert_eq!(Some(permits[0].share), Share::new(2, 5));
        let values = table.queue("shop=boss~election").iter();
        let values: Vec<_> = values.map(|entry| entry.value.as_deref()).collect();
        assert_eq!(
            values,
            [Some("10.0.0.7:80 \"é\"\n\0%"), Some(""), Some("-")]
        );
        assert_eq!(encode(&table), STORED);
    }

    #[test]
    fn topics_match_the_stored_format() {
        let topic = |key| topic(key).map(|id| id.to_string());
        let stored = "000000000000000045afe54a04132a26";
        assert_eq!(topic("shop=boss~election").as_deref(), Some(stored));
        assert!(topic("boss~election").is_some());
        assert_eq!((topic("shop=boss"), topic("shop=boss~rw")), (None, None));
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
