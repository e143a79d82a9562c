//! Rising numbers without a write for each. The table is a stored format.
//!
//! `UUID_SHORT()` counts up in the server's memory, but can go back after a restart. One durable
//! row makes it safe: a number is `shift + UUID_SHORT()`, and is valid up to `ceiling`. Before
//! the first number of a server's run, and whenever the ceiling is passed, a client moves the
//! row on to a block above all that was ever valid.

use crate::connection::{Connection, Row};
use crate::error::{Failure, unavailable};
use crate::server;
use crate::table::Table;

pub(crate) const TABLE: Table = Table {
    name: "fencelock_tokens",
    columns: "(id TINYINT NOT NULL PRIMARY KEY, shift BIGINT NOT NULL, ceiling BIGINT NOT NULL, \
              reserved BIGINT NOT NULL)",
    needs: "SELECT, INSERT and UPDATE on the token table",
};

/// Large enough that its commits are rare, and small enough that numbers stay near the clock.
const BLOCK: u64 = 10_000;
/// The server's counter without its top byte, which is the `server_id`.
const COUNTER: &str = "CAST(UUID_SHORT() & 72057594037927935 AS SIGNED)";
/// No block starts below the clock, so numbers also rise after the row is lost.
const CLOCK: &str = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))";

/// The number for the locks that a connection has just been granted.
pub(crate) struct Tokens {
    /// Must be a statement of its own after `GET_LOCK`, or it would see the row as it was before
    /// the grant.
    pub(crate) read: String,
    database: String,
}

impl Tokens {
    pub(crate) fn new(database: &str) -> Self {
        let read = format!(
            "SELECT shift + {COUNTER} AS n, ceiling, {} FROM {TABLE} WHERE id = 1",
            server::READ_ONLY
        );
        let database = database.to_owned();
        Self { read, database }
    }

    /// The number in the reply to [`read`](Self::read), or failing that one from a new block.
    pub(crate) async fn number(
        &self,
        connection: &mut Connection,
        reply: Option<&Row>,
    ) -> Result<u64, Failure> {
        match valid_number(reply)? {
            Some(number) => Ok(number),
            None => self.advance(connection).await,
        }
    }

    /// Moves on to a new block, creating the table if need be, and returns a number from it.
    pub(crate) async fn advance(&self, connection: &mut Connection) -> Result<u64, Failure> {
        // InnoDB shows a commit to others before it is on disk. So one commit reserves the block,
        // and only when that has returned does a second one put it to use.
        let advance = format!(
            "INSERT INTO {TABLE} (id, shift, ceiling, reserved) \
             VALUES (1, 0, 0, LAST_INSERT_ID({CLOCK} + {BLOCK})) ON DUPLICATE KEY UPDATE \
             reserved = LAST_INSERT_ID(GREATEST(reserved, {CLOCK}) + {BLOCK}); \
             UPDATE {TABLE} SET shift = CAST(LAST_INSERT_ID() AS SIGNED) - {BLOCK} - {COUNTER}, \
             ceiling = LAST_INSERT_ID() WHERE id = 1 AND ceiling < LAST_INSERT_ID(); {}",
            self.read
        );
        let rows = TABLE.write(connection, &self.database, &advance).await?;
        valid_number(rows.first())?
            .ok_or_else(|| Failure::Other(unavailable("a new block of tokens ran out at once")))
    }
}

fn valid_number(reply: Option<&Row>) -> Result<Option<u64>, Failure> {
    let Some(row) = reply else {
        return Ok(None);
    };
    server::still_writable(row.text(2))?;
    let ceiling = row.number(1).unwrap_or(0);
    Ok(row.number(0).filter(|n| (1..=ceiling).contains(n)))
}
