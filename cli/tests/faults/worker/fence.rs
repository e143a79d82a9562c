//! Transactions that only PostgreSQL's own fence protects. They check no token, and lock no row
//! before they have read it.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use fencelock_conformance::history::{Event, GuardId, Style};
use sqlx::postgres::{PgConnectOptions, PgRow};
use sqlx::{AssertSqlSafe, Connection, PgConnection, Row};
use tokio::time::{sleep, timeout};

use super::runner::{answered, record};
use super::{Holding, RETRY, Worker};
use crate::plan::{Bug, FENCED};

/// The set is a chain of items, and one row names the newest.
pub(crate) const FENCED_TABLES_SQL: &str = "\
    CREATE TABLE items (item bigint PRIMARY KEY, previous bigint); \
    CREATE TABLE newest AS SELECT 0::bigint AS item";
pub(crate) const FENCED_ITEMS_SQL: &str = "\
    WITH RECURSIVE chain AS (SELECT item FROM newest \
        UNION ALL SELECT previous FROM items JOIN chain USING (item)) \
    SELECT item FROM chain WHERE item > 0";

/// A connection that goes past the worker's proxy, as to an application's database.
struct Database {
    connection: PgConnection,
    time_limit: Duration,
}

impl Database {
    async fn primary(ports: &[u16], time_limit: Duration) -> Option<Self> {
        for port in ports {
            let url = format!("postgres://postgres@127.0.0.1:{port}/postgres?sslmode=disable");
            // PgBouncer refuses this parameter, which sqlx sends by default.
            let options = url
                .parse::<PgConnectOptions>()
                .ok()?
                .extra_float_digits(None);
            let connecting = PgConnection::connect_with(&options);
            let Ok(Ok(connection)) = timeout(time_limit, connecting).await else {
                continue;
            };
            let mut database = Self {
                connection,
                time_limit,
            };
            let rows = database
                .run("SELECT WHERE NOT pg_is_in_recovery()".into())
                .await;
            if rows.is_ok_and(|rows| !rows.is_empty()) {
                return Some(database);
            }
        }
        None
    }

    /// One transaction, which awaits `pause` between its read and its write.
    async fn add_item(
        &mut self,
        guard: GuardId,
        fence: &str,
        pause: impl Future,
    ) -> sqlx::Result<()> {
        self.run(format!("BEGIN; {fence}")).await?;
        let rows = self.run("SELECT item FROM newest".into()).await?;
        let newest: i64 = rows.first().ok_or(sqlx::Error::RowNotFound)?.try_get(0)?;
        pause.await;
        let name = FENCED.to_owned();
        record(Event::Writing { guard, name });
        let write = format!(
            "INSERT INTO items VALUES ({guard}, {newest}); UPDATE newest SET item = {guard}; COMMIT"
        );
        self.run(write).await?;
        answered(guard, FENCED.to_owned(), true);
        Ok(())
    }

    async fn run(&mut self, sql: String) -> sqlx::Result<Vec<PgRow>> {
        let rows = sqlx::raw_sql(AssertSqlSafe(sql)).fetch_all(&mut self.connection);
        let rows = timeout(self.time_limit, rows).await;
        rows.map_err(|elapsed| sqlx::Error::Io(elapsed.into()))?
    }
}

impl Worker {
    pub(super) async fn fence_transactions(self: Arc<Self>, mut rng: Rng) {
        let mut kept = None;
        while !self.runner.is_finishing() {
            sleep(RETRY).await;
            if kept.is_none() {
                kept = Database::primary(&self.setup.database_ports, self.setup.ttl).await;
            }
            let Some(database) = &mut kept else { continue };
            let request = self.job_request(Style::Fenced, FENCED);
            let Ok((guard, holding)) = self.begin(&request).await else {
                continue;
            };
            if self.setup.bug == Some(Bug::NoFence) {
                self.release(guard, holding, true).await;
                if database.add_item(guard, "", sleep(RETRY)).await.is_err() {
                    kept = None;
                }
                continue;
            }
            if let Err(error) = self.transact(database, guard, &holding, &mut rng).await {
                let code = error.as_database_error().and_then(|error| error.code());
                if code.is_some_and(|code| code == "FL001") {
                    answered(guard, FENCED.to_owned(), false);
                }
                // Closing the connection rolls back.
                kept = None;
            }
            self.release(guard, holding, true).await;
        }
    }

    /// It stays either before the fence or after its read, and goes on whatever has become of the lock.
    async fn transact(
        &self,
        database: &mut Database,
        guard: GuardId,
        holding: &Holding,
        rng: &mut Rng,
    ) -> sqlx::Result<()> {
        let Holding::One(held) = holding else {
            return Ok(());
        };
        let fence = match held.fence_sql() {
            Ok(fence) => fence,
            Err(error) => {
                self.note(&error);
                return Ok(());
            }
        };
        let pause = Duration::from_millis(rng.u64(..100));
        let stay = self.stay(pause, guard, holding);
        if rng.bool() {
            return database.add_item(guard, &fence, stay).await;
        }
        stay.await;
        database.add_item(guard, &fence, async {}).await
    }
}
