//! One connection to the server, set up so that none of the server's defaults matter.

use std::str::FromStr;

use sqlx::mysql::{MySqlConnection, MySqlRow};
use sqlx::{AssertSqlSafe, ConnectOptions, Connection as _, Executor, Row as _};

use crate::config::{Config, whole_seconds};
use crate::error::Failure;
use crate::keys::Key;

/// A row of a reply. Everything is read as text, since the two servers differ in column types.
pub(crate) struct Row(MySqlRow);

impl Row {
    /// `None` for NULL, and for a column that is not there.
    pub(crate) fn text(&self, column: impl sqlx::ColumnIndex<MySqlRow>) -> Option<&str> {
        self.0.try_get_unchecked(column).ok().flatten()
    }

    pub(crate) fn number<T: FromStr>(&self, column: usize) -> Option<T> {
        self.text(column)?.parse().ok()
    }
}

/// Dropping a query's future cancels nothing on the server, so whoever does that must drop the
/// connection too.
pub(crate) struct Connection(MySqlConnection);

impl Connection {
    /// Connects, and takes `marker`.
    pub(crate) async fn open(config: &Config, marker: &Key) -> Result<Self, Failure> {
        let mut connection = Self(config.options.connect().await?);
        let ttl = config.settings.ttl.as_secs();
        let blocked = whole_seconds(config.settings.request_timeout).min(ttl);
        // The three `ttl`s free the locks of a client that falls silent between, or in the middle
        // of, packets. Autocommit gives each read of the token row a new snapshot. A limit on
        // statement time would end waits; each server reads only its own versioned comment.
        let setup = format!(
            "SET NAMES utf8mb4, sql_mode = 'NO_ENGINE_SUBSTITUTION', autocommit = 1, \
             wait_timeout = {ttl}, net_read_timeout = {ttl}, net_write_timeout = {ttl}, \
             lock_wait_timeout = {blocked}, innodb_lock_wait_timeout = {blocked}, \
             sql_select_limit = 1000000 \
             /*M!100101 , max_statement_time = 0 */ /*!50708 , max_execution_time = 0 */; \
             SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ WRITE; \
             DO GET_LOCK({marker}, 0)"
        );
        match connection.query(setup).await {
            // Galera refuses `GET_LOCK`. The checks that follow say so in better words.
            Ok(_) | Err(Failure::Refused(1235, _)) => Ok(connection),
            Err(failure) => Err(failure),
        }
    }

    /// Sends statements in one flight, and returns the rows of them all.
    pub(crate) async fn query(&mut self, sql: impl Into<String>) -> Result<Vec<Row>, Failure> {
        let statements = sqlx::raw_sql(AssertSqlSafe(sql.into()));
        let rows = self.0.fetch_all(statements).await?;
        Ok(rows.into_iter().map(Row).collect())
    }

    /// Says goodbye, which spares the server's log an "aborted connection".
    pub(crate) async fn close(self) {
        if let Err(error) = self.0.close().await {
            tracing::debug!(%error, "a MySQL connection did not close cleanly");
        }
    }
}
