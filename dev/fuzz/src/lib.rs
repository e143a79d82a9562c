//! Each parser that fencelock has, and what must hold for any input.
//!
//! `cargo xtask fuzz` runs them under libFuzzer, and this crate's tests with seeded changes to their
//! samples. `samples/NAME.txt` has one on each line, with `\n` and `\r` for those characters.

#![cfg(all(unix, feature = "full"))]

#[cfg(test)]
mod tests;
mod typed;

/// What a parser may allocate in all: this much, and then so much for each byte of its input.
/// The first part is mostly for URLs with TLS, which have the system's authorities read.
const FIXED_BYTES: u64 = 16 << 20;
const BYTES_FOR_EACH: u64 = 1500;

/// Code that reads what a user types or a server sends.
pub struct Parser {
    /// Also that of its file of samples.
    pub name: &'static str,
    read: fn(&[u8]),
}

/// All of them.
pub const PARSERS: &[Parser] = &[
    Parser::new("url", typed::url),
    Parser::new("config", typed::config_file),
    Parser::new("ticket", typed::ticket),
    Parser::new("common", common),
    Parser::new("file", fencelock_file::fuzzing::read_stored),
    Parser::new("record", fencelock_kit::records::fuzzing::read_stored),
    Parser::new("redis", fencelock_redis::fuzzing::read_stored),
    Parser::new("etcd", fencelock_etcd::fuzzing::read_stored),
    Parser::new("zookeeper", fencelock_zk::fuzzing::read_stored),
    Parser::new("sql", sql),
    Parser::new("kubernetes", fencelock_k8s::fuzzing::read_stored),
];

impl Parser {
    const fn new(name: &'static str, read: fn(&[u8])) -> Self {
        Self { name, read }
    }

    /// Has it read `input`.
    ///
    /// # Panics
    /// If it does, shows a secret, or allocates out of proportion.
    pub fn check(&self, input: &[u8]) {
        let bytes = allocation_counter::measure(|| (self.read)(input)).bytes_total;
        let limit = FIXED_BYTES + BYTES_FOR_EACH * input.len() as u64;
        assert!(
            bytes <= limit,
            "{bytes} bytes for an input of {}",
            input.len()
        );
    }
}

/// What every store keeps: names, holders, shares, and the record of a switch.
fn common(bytes: &[u8]) {
    use fencelock_core::store::{Name, Share};

    let text = String::from_utf8_lossy(bytes);
    if let Some(name) = Name::from_escaped(&text) {
        assert_eq!(name.escaped(), text);
    }
    if let Some(holder) = fencelock::Holder::decode(bytes) {
        let shown = holder.to_string();
        assert!(!shown.contains(char::is_control), "{shown:?}");
    }
    let _ = Share::parse(&text);
    let _ = fencelock::read_switch_record(&text);
}

fn sql(bytes: &[u8]) {
    fencelock_mysql::fuzzing::read_stored(bytes);
    fencelock_postgres::fuzzing::read_stored(bytes);
}
