//! What the server must be, and which of its settings put locks at risk.

use std::collections::HashMap;

use fencelock_core::{Error, ErrorKind, Result};

use crate::connection::{Connection, Row};
use crate::error::Failure;
use crate::session::Session;
use crate::tokens::TABLE;

/// Selected with every token and renewal, to notice a primary that was demoted under us.
pub(crate) const READ_ONLY: &str = "@@global.read_only";

/// `SHOW` leaves out what a server does not have, where a `SELECT` would fail.
const SHOW_FACTS: &str = "SHOW GLOBAL VARIABLES WHERE Variable_name IN ('read_only', \
    'innodb_read_only', 'wsrep_on', 'group_replication_group_name', \
    'group_replication_single_primary_mode', 'innodb_flush_log_at_trx_commit'); \
    SHOW GLOBAL STATUS LIKE 'Slaves_running'";

/// Checks the value of [`READ_ONLY`], which is a word from MariaDB 12 on.
pub(crate) fn still_writable(read_only: Option<&str>) -> Result<(), Failure> {
    match read_only {
        Some("0" | "OFF") => Ok(()),
        Some(_) => Err(Failure::Demoted),
        None => Err(Failure::unexpected_reply()),
    }
}

/// Refuses a server whose locks would not exclude those of clients elsewhere in its cluster.
pub(crate) async fn vet(connection: &mut Connection) -> Result<(), Failure> {
    let facts = connection.query(SHOW_FACTS).await?;
    let replicating = match connection.query("SHOW REPLICA STATUS").await {
        Ok(channels) => channels.iter().any(is_running),
        // It takes a privilege that locking does not need.
        Err(Failure::Refused(..)) => false,
        Err(failure) => return Err(failure),
    };
    match Facts::new(&facts).objection(replicating) {
        Some(cause) => Err(Failure::Other(Error::new(ErrorKind::InvalidConfig, cause))),
        None => Ok(()),
    }
}

fn is_running(channel: &Row) -> bool {
    ["Replica_SQL_Running", "Slave_SQL_Running"]
        .into_iter()
        .any(|column| channel.text(column) == Some("Yes"))
}

pub(crate) async fn warnings(session: &Session) -> Result<Vec<String>> {
    let mut warnings = Vec::new();
    let facts = session.ask(SHOW_FACTS.to_owned()).await?;
    if let Some(flush @ ("0" | "2")) = Facts::new(&facts).get("innodb_flush_log_at_trx_commit") {
        warnings.push(format!(
            "innodb_flush_log_at_trx_commit is {flush}, so after a crash tokens rest on the \
             server's clock; set it to 1"
        ));
    }
    let others = format!(
        "SELECT TABLE_SCHEMA FROM information_schema.TABLES \
         WHERE TABLE_NAME = '{TABLE}' AND TABLE_SCHEMA <> DATABASE()"
    );
    let others = session.ask(others).await?;
    for database in others.iter().filter_map(|row| row.text(0)) {
        warnings.push(format!(
            "the database {database:?} has a token table too, and clients that share a namespace \
             must all name the same database, or their tokens will not rise"
        ));
    }
    Ok(warnings)
}

struct Facts<'a>(HashMap<&'a str, &'a str>);

impl<'a> Facts<'a> {
    fn new(rows: &'a [Row]) -> Self {
        let pairs = rows.iter().filter_map(|row| row.text(0).zip(row.text(1)));
        Self(pairs.collect())
    }

    fn get(&self, name: &str) -> Option<&'a str> {
        self.0.get(name).copied()
    }

    fn is_on(&self, name: &str) -> bool {
        !matches!(self.get(name), None | Some("" | "0" | "OFF"))
    }

    fn objection(&self, replicating: bool) -> Option<&'static str> {
        if self.is_on("wsrep_on") {
            Some("the server is a Galera node, and Galera does not share GET_LOCK between nodes")
        } else if self.is_on("group_replication_group_name")
            && !self.is_on("group_replication_single_primary_mode")
        {
            Some("the server is one of several primaries in a group, each with locks of its own")
        } else if self.is_on("read_only") || self.is_on("innodb_read_only") {
            Some(
                "the server is read-only, as a replica is, and a replica's locks do not exclude \
                 the primary's; connect to the primary",
            )
        } else if replicating || self.is_on("Slaves_running") {
            Some(
                "the server is a replica, whose locks do not exclude the primary's; connect to \
                 the primary",
            )
        } else {
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn objection(facts: &[(&str, &str)]) -> Option<&'static str> {
        Facts(facts.iter().copied().collect()).objection(false)
    }

    #[test]
    fn galera_node_is_refused() {
        assert!(objection(&[("wsrep_on", "ON")]).unwrap().contains("Galera"));
        assert_eq!(objection(&[("wsrep_on", "OFF")]), None);
    }

    #[test]
    fn group_is_refused_only_with_several_primaries() {
        let group = ("group_replication_group_name", "8a94f357");
        let single = |mode| ("group_replication_single_primary_mode", mode);
        assert!(objection(&[group, single("OFF")]).is_some());
        assert_eq!(objection(&[group, single("ON")]), None);
    }
}
