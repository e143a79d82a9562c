//! Opens connections that are fit to hold locks.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use fencelock_core::{ErrorKind, Result};
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::config::Config;
use crate::connection::Connection;
use crate::error::{Failure, unavailable};
use crate::holdings::Holdings;
use crate::keys::{Key, list};
use crate::leaders::{self, Leaders};
use crate::tokens::Tokens;
use crate::{locked, server};

pub(crate) struct Tables {
    pub(crate) tokens: Tokens,
    pub(crate) leaders: Leaders,
}

/// What all of one client's connections have in common.
pub(crate) struct Endpoint {
    pub(crate) config: Config,
    /// Signalled when a connection is found broken.
    pub(crate) disturbance: Notify,
    /// The server was found unable to look up one connection's state.
    pub(crate) must_list_processes: AtomicBool,
    tables: Arc<Tables>,
    /// The markers of the last connections that prepared the server. While one of them is held,
    /// this is the same server in the same run, and a new connection need not commit anything.
    witnesses: Mutex<Vec<Key>>,
}

impl Endpoint {
    const WITNESSES: usize = 4;

    pub(crate) fn new(config: Config) -> Self {
        Self {
            tables: Arc::new(Tables {
                tokens: Tokens::new(&config.database),
                leaders: Leaders::new(&config.database, config.settings.ttl),
            }),
            config,
            disturbance: Notify::new(),
            must_list_processes: AtomicBool::new(false),
            witnesses: Mutex::default(),
        }
    }

    pub(crate) async fn connect(&self, marker: &Key) -> Result<Holdings> {
        let limit = self.config.settings.request_timeout;
        let connection = timeout(limit, self.open(marker))
            .await
            .map_err(|_| unavailable(format!("the server did not answer within {limit:?}")))?
            .map_err(|failure| failure.error())?;
        Ok(Holdings::new(connection, Arc::clone(&self.tables)))
    }

    async fn open(&self, marker: &Key) -> Result<Connection, Failure> {
        let mut connection = Connection::open(&self.config, marker).await?;
        let witnesses = locked(&self.witnesses).clone();
        if any_is_held(&mut connection, &witnesses).await? {
            return Ok(connection);
        }
        match server::vet(&mut connection).await {
            // The URL led to a primary before, so this is a failover, which may pass.
            Err(Failure::Other(error))
                if error.kind() == ErrorKind::InvalidConfig && !witnesses.is_empty() =>
            {
                return Err(Failure::Other(unavailable(error.cause())));
            }
            verdict => verdict?,
        }
        self.tables.tokens.advance(&mut connection).await?;
        leaders::sweep(&mut connection).await?;
        let mut witnesses = locked(&self.witnesses);
        witnesses.insert(0, marker.clone());
        witnesses.truncate(Self::WITNESSES);
        Ok(connection)
    }
}

async fn any_is_held(connection: &mut Connection, keys: &[Key]) -> Result<bool, Failure> {
    if keys.is_empty() {
        return Ok(false);
    }
    let holders = list(keys.iter().map(|key| format!("IS_USED_LOCK({key})")));
    let select = format!("SELECT COALESCE({holders}) AS holder");
    let rows = connection.query(select).await?;
    Ok(rows.first().is_some_and(|row| row.text(0).is_some()))
}
