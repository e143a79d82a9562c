//! The statement that reads a grant's token, which a busy connection prepares.
//!
//! It is prepared in SQL and not by the protocol, so that it still travels in the grant's own query.

use super::HeldLocks;

/// Preparing costs a round trip, which a connection that takes one lock would never win back.
const READS_BEFORE_PREPARING: u32 = 16;

pub(super) enum TokenRead {
    /// It has been sent in full so many times.
    Unprepared(u32),
    Prepared,
    /// The server refused to prepare it, as at `max_prepared_stmt_count`.
    Refused,
}

impl HeldLocks {
    /// A statement that selects `count` rising numbers.
    pub(super) fn token_read_sql(&mut self, count: usize) -> String {
        match &mut self.token_read {
            TokenRead::Prepared if count == 1 => return "EXECUTE fencelock_token".to_owned(),
            TokenRead::Unprepared(reads) => *reads = reads.saturating_add(1),
            _ => {}
        }
        self.dialer.tokens.read_sql(count)
    }

    /// A failure is no concern of the caller's. If it broke the connection, the next query says so.
    pub(super) async fn prepare_token_read_if_due(&mut self) {
        if let TokenRead::Unprepared(READS_BEFORE_PREPARING..) = self.token_read {
            let quoted = self.dialer.tokens.read_sql(1).replace('\'', "''");
            let prepare = format!("PREPARE fencelock_token FROM '{quoted}'");
            self.token_read = match self.run(&prepare).await {
                Ok(_) => TokenRead::Prepared,
                Err(_) => TokenRead::Refused,
            };
        }
    }
}
