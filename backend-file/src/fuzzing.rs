//! This crate's parsers, for the fuzzer and the property tests in `dev/fuzz`. It is no public API.

use fencelock_core::Result;
use fencelock_core::store::StoreUrl;

use crate::format::{decode, election_id, encode, last_line};
use crate::table::assign_numbers;

pub fn read_url(url: StoreUrl) -> Result<()> {
    crate::config::path(&url).map(drop)
}

/// The bytes are a table. They are also tried with a checksum that fits, to get past its check.
pub fn read_stored(bytes: &[u8]) {
    let _ = decode(bytes);
    let body = String::from_utf8_lossy(bytes);
    let Some(before) = decode([&*body, &last_line(&body)].concat().as_bytes()) else {
        return;
    };
    let mut table = before.clone();
    for (key, queue) in &mut table.queues {
        let _ = election_id(key);
        queue.remove(0);
        queue.iter_mut().for_each(|entry| entry.report_grant());
        assign_numbers(queue, table.numbers.start, &mut table.numbers);
    }
    let _ = table.waiters_to_wake(&before);
    let written = decode(encode(&table).as_bytes());
    assert_eq!(
        written.map(|it| it.entries().count()),
        Some(table.entries().count())
    );
}
