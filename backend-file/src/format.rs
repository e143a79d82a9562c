//! The stored format of keys and tables. Releases must agree on it to exclude each other.

use std::fmt::{self, Write};
use std::sync::Arc;

use fencelock_core::Kind;
use fencelock_core::store::{ClaimId, Name, Namespace, Share};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use crate::table::{Entry, Grant, Table, holders};

const HEADER: &str = "fencelock 1 ";

/// Starts the holder's JSON while a claim's grant is [`Grant::Unreported`]. Version 0.1.0 does not
/// know this key, and keeps the JSON as it is when it rewrites a table.
const WAITING: &str = "{\"waiting\":true,";

/// What is escaped in an election's value, beside all that is not ASCII.
const NOT_IN_FIELD: &AsciiSet = &CONTROLS.add(b' ').add(b'%');

/// One of the fixed set of tables that locks are spread over. No name ever becomes a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Shard(u64);

impl Shard {
    const COUNT: u64 = 64;

    /// Its position in [`all`](Self::all).
    pub(crate) fn index(self) -> usize {
        self.0 as usize
    }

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

    /// No escaped name has `%s`.
    pub(crate) fn switch_record(&self) -> String {
        format!("{}%switch", self.0)
    }

    pub(crate) fn name(&self, key: &str) -> Option<Name> {
        Name::from_escaped(key.strip_prefix(&self.0)?)
    }
}

/// What is written to the wake pipes when the election with this key changes its leader.
/// Other kinds have none.
pub(crate) fn election_id(key: &str) -> Option<ClaimId> {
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

pub(crate) fn last_line(body: &str) -> String {
    format!("end {:016x}\n", fnv1a(body))
}

pub(crate) fn encode(table: &Table) -> String {
    let mut text = format!("{HEADER}{} {}\n", table.numbers.start, table.numbers.end);
    for (key, queue) in &table.queues {
        for entry in queue {
            let Entry {
                id,
                expires,
                number,
                share,
                client,
                holder,
                ..
            } = entry;
            let _ = write!(text, "{key} {id} {expires} {number} {share} ");
            let _ = match &entry.value {
                Some(value) => write!(text, "={}", utf8_percent_encode(value, NOT_IN_FIELD)),
                None => write!(text, "-"),
            };
            let _ = match holder.strip_prefix('{') {
                Some(keys) if entry.grant == Grant::Unreported => {
                    writeln!(text, " {client} {WAITING}{keys}")
                }
                _ => writeln!(text, " {client} {holder}"),
            };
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
    let (start, end) = lines.next()?.strip_prefix(HEADER)?.split_once(' ')?;
    let mut table = Table {
        numbers: start.parse().ok()?..end.parse().ok()?,
        ..Table::default()
    };
    for line in lines {
        let (key, entry) = decode_entry(line)?;
        table.push(key, entry);
    }
    for queue in table.queues.values_mut() {
        let holders = holders(queue);
        for waiter in &mut queue[holders..] {
            if waiter.grant == Grant::MaybeReported {
                waiter.grant = Grant::UnreportedUntilStored;
            }
        }
    }
    Some(table)
}

fn decode_entry(line: &str) -> Option<(&str, Entry)> {
    let mut fields = line.splitn(8, ' ');
    let [key, id, expires, number, share, value, client, holder] = [(); 8].map(|()| fields.next());
    let (grant, holder) = match holder?.strip_prefix(WAITING) {
        Some(keys) => (Grant::Unreported, format!("{{{keys}").into()),
        None => (Grant::MaybeReported, holder?.into()),
    };
    let entry = Entry {
        id: ClaimId::parse(id?)?,
        expires: expires?.parse().ok()?,
        number: number?.parse().ok()?,
        share: Share::parse(share?)?,
        value: match value? {
            "-" => None,
            field => Some(decode_value(field)?),
        },
        client: ClaimId::parse(client?)?,
        holder,
        grant,
    };
    Some((key?, entry))
}

/// No less than the bytes of a claim's line.
pub(crate) fn line_bytes(key: &str, entry: &Entry) -> usize {
    const IDS_AND_NUMBERS: usize = 160;
    let value = entry.value.as_deref().map_or(0, str::len);
    IDS_AND_NUMBERS + key.len() + 3 * value + entry.holder.len()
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
    fn unreported_grant_is_a_key_that_readers_of_the_holder_ignore() {
        let mut table = decode(STORED.as_bytes()).unwrap();
        let queue = table.queue_mut("shop=order:42");
        let grants: Vec<_> = queue.iter().map(|entry| entry.grant).collect();
        assert_eq!(grants, [Grant::MaybeReported, Grant::UnreportedUntilStored]);

        queue[0].grant = Grant::Unreported;
        let stored = r#"{"waiting":true,"host":"web-1","pid":42,"label":"a b"}"#;
        assert!(encode(&table).contains(stored));
        assert_eq!(decode(encode(&table).as_bytes()), Some(table));
        assert!(fencelock_core::Holder::decode(stored.as_bytes()).is_some());
    }

    #[test]
    fn election_ids_match_the_stored_format() {
        let election_id = |key| election_id(key).map(|id| id.to_string());
        let stored = "000000000000000045afe54a04132a26";
        assert_eq!(election_id("shop=boss~election").as_deref(), Some(stored));
        assert!(election_id("boss~election").is_some());
        assert_eq!(
            (election_id("shop=boss"), election_id("shop=boss~rw")),
            (None, None)
        );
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
