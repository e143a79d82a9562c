//! What about a cluster puts locks at risk.

use crate::connection::Connection;
use crate::error::Reply;

pub(crate) async fn find(connection: &Connection) -> Reply<Vec<String>> {
    let status = connection
        .call(|client| async { client.maintenance_client().status().await })
        .await?;
    let mut warnings: Vec<_> = (status.errors().iter())
        .map(|alarm| alarm.trim().escape_debug())
        .map(|alarm| format!("etcd grants no locks while it reports this: {alarm}."))
        .collect();
    if old_leader_revokes_leases(status.version()) {
        let cluster = connection
            .call(|client| async { client.cluster_client().member_list().await })
            .await?;
        if cluster.members().len() > 1 {
            warnings.push(format!(
                "In etcd {}, a leader that wakes from a stall can revoke live leases, and so free \
                 locks before their holders know; upgrade to 3.4.31, 3.5.13 or later.",
                status.version().escape_debug()
            ));
        }
    }
    Ok(warnings)
}

/// <https://github.com/etcd-io/etcd/issues/15247>
fn old_leader_revokes_leases(version: &str) -> bool {
    let mut numbers = version
        .split(['.', '-'])
        .map(|part| part.parse::<u32>().ok());
    let mut next = || numbers.next().flatten();
    matches!(
        (next(), next(), next()),
        (Some(3), Some(..4), _) | (Some(3), Some(4), Some(..31)) | (Some(3), Some(5), Some(..13))
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_releases_before_the_fix_are_warned_about() {
        for version in ["3.3.27", "3.4.30", "3.5.0-rc.1", "3.5.12"] {
            assert!(old_leader_revokes_leases(version), "{version}");
        }
        for version in ["3.4.31", "3.5.13", "3.6.0", "4.0.0", ""] {
            assert!(!old_leader_revokes_leases(version), "{version}");
        }
    }
}
