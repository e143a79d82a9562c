//! What an administrator does to a running server.

use std::collections::BTreeSet;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use fencelock_testbed::{Kind, ask_redis, curl, psql};
use serde_json::{Value, json};
use sqlx::{AssertSqlSafe, Connection, MySqlConnection};

/// Who the workers log in as.
pub(crate) const USER: &str = "app";

/// It has no password yet.
pub(crate) fn create_user(kind: Kind, port: u16) -> Result<()> {
    match kind {
        Kind::Redis => Ok(()),
        Kind::Etcd => {
            for name in ["root", USER] {
                etcd(
                    port,
                    "",
                    "auth/user/add",
                    json!({"name": name, "password": name}),
                )?;
                etcd(port, "", "auth/role/add", json!({"name": name}))?;
                etcd(
                    port,
                    "",
                    "auth/user/grant",
                    json!({"user": name, "role": name}),
                )?;
            }
            // In base64, from `fencelock/` to `fencelock0`.
            let keys = json!({"permType": "READWRITE", "key": "ZmVuY2Vsb2NrLw==", "range_end": "ZmVuY2Vsb2NrMA=="});
            etcd(
                port,
                "",
                "auth/role/grant",
                json!({"name": USER, "perm": keys}),
            )?;
            etcd(port, "", "auth/enable", json!({})).map(drop)
        }
        Kind::MariaDb | Kind::MySql => mysql(
            port,
            format!("CREATE USER {USER}; GRANT ALL ON fencelock.* TO {USER}"),
        ),
        Kind::Postgres => {
            let sql = format!("CREATE USER {USER}; GRANT ALL ON SCHEMA public TO {USER}");
            psql(port, &sql).map(drop)
        }
        _ => bail!("{kind} has no users here"),
    }
}

pub(crate) fn set_password(kind: Kind, port: u16, password: &str) -> Result<()> {
    match kind {
        Kind::Redis => {
            let rules = format!("on resetpass >{password} ~* resetchannels &* +@all");
            ask_redis::<()>(port, &format!("ACL SETUSER {USER} {rules}"))?;
            ask_redis(port, "CONFIG REWRITE")
        }
        Kind::Etcd => {
            let change = json!({"name": USER, "password": password});
            etcd_as_root(port, "auth/user/changepw", change)
        }
        Kind::MariaDb | Kind::MySql => mysql(
            port,
            format!("ALTER USER {USER} IDENTIFIED BY '{password}'"),
        ),
        Kind::Postgres => psql(port, &format!("ALTER USER {USER} PASSWORD '{password}'")).map(drop),
        _ => bail!("{kind} has no users here"),
    }
}

/// Puts a server into the state that its limit on memory or on its database's size would.
pub(crate) fn set_full(kind: Kind, port: u16, is_full: bool) -> Result<()> {
    match kind {
        Kind::Redis => ask_redis(port, &format!("CONFIG SET maxmemory {}", u8::from(is_full))),
        Kind::Etcd => {
            let action = if is_full { "ACTIVATE" } else { "DEACTIVATE" };
            let alarm = json!({"action": action, "memberID": "1", "alarm": "NOSPACE"});
            etcd_as_root(port, "maintenance/alarm", alarm)
        }
        _ => bail!("{kind} has no such limit"),
    }
}

/// Checks that the leader now refuses a write for lack of room.
pub(crate) fn expect_full(kind: Kind, port: u16) -> Result<()> {
    let (outcome, cause) = match kind {
        // A script with this first line counts as a write, and needs no key of this shard.
        Kind::Redis => (ask_redis(port, "EVAL #!lua\nreturn 0"), "maxmemory"),
        _ => (
            etcd_as_root(port, "kv/put", json!({"key": "Yg=="})),
            "space exceeded",
        ),
    };
    let is_refused = outcome
        .as_ref()
        .is_err_and(|error| format!("{error:#}").contains(cause));
    ensure!(is_refused, "{kind} is not full: {outcome:?}");
    Ok(())
}

/// Moves half of the slots that have keys to the next shard. For `pause`, only one key of each has moved.
pub(crate) fn move_slots(ports: &[u16], rng: &mut Rng, pause: Duration) -> Result<()> {
    let mut primaries = Vec::new();
    for &port in ports {
        if ask_redis::<String>(port, "INFO replication")?.contains("role:master") {
            primaries.push((port, ask_redis::<String>(port, "CLUSTER MYID")?));
        }
    }
    let mut moves = Vec::new();
    for (source, target) in primaries.iter().zip(primaries.iter().cycle().skip(1)) {
        let keys: Vec<String> = ask_redis(source.0, "KEYS *")?;
        let slot_of = |key| ask_redis::<u16>(source.0, &format!("CLUSTER KEYSLOT {key}"));
        let slots: BTreeSet<_> = keys.iter().map(slot_of).collect::<Result<_>>()?;
        moves.extend(
            slots
                .into_iter()
                .filter(|_| rng.bool())
                .map(|slot| (slot, source, target)),
        );
    }
    let carry = |slot, source, target, most: u32| -> Result<bool> {
        let keys: Vec<String> = ask_redis(source, &format!("CLUSTER GETKEYSINSLOT {slot} {most}"))?;
        for key in &keys {
            ask_redis::<()>(source, &format!("MIGRATE 127.0.0.1 {target} {key} 0 10000"))?;
        }
        Ok(!keys.is_empty())
    };
    // A few at a time, since a slot that is split serves no script.
    for moves in moves.chunks(8) {
        for (slot, (source, source_id), (target, target_id)) in moves {
            ask_redis::<()>(
                *target,
                &format!("CLUSTER SETSLOT {slot} IMPORTING {source_id}"),
            )?;
            ask_redis::<()>(
                *source,
                &format!("CLUSTER SETSLOT {slot} MIGRATING {target_id}"),
            )?;
            carry(*slot, *source, *target, 1)?;
        }
        sleep(pause);
        for (slot, (source, _), (target, target_id)) in moves {
            while carry(*slot, *source, *target, 100)? {}
            for port in [target, source] {
                ask_redis::<()>(*port, &format!("CLUSTER SETSLOT {slot} NODE {target_id}"))?;
            }
        }
    }
    Ok(())
}

fn etcd_as_root(port: u16, call: &str, request: Value) -> Result<()> {
    let root = json!({"name": "root", "password": "root"});
    let login = etcd(port, "", "auth/authenticate", root)?;
    let token = login["token"].as_str().context("etcd gave no token")?;
    etcd(port, token, call, request).map(drop)
}

fn etcd(port: u16, token: &str, call: &str, request: Value) -> Result<Value> {
    let url = format!("http://127.0.0.1:{port}/v3/{call}");
    // curl leaves out a header that has no value.
    let header = format!("Authorization:{token}");
    let reply = curl(
        &url,
        &["--header", &header, "--data-raw", &request.to_string()],
    )?;
    Ok(serde_json::from_str(&reply)?)
}

fn mysql(port: u16, sql: String) -> Result<()> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().build()?.block_on(async {
        let url = format!("mysql://root@127.0.0.1:{port}?ssl-mode=DISABLED");
        let mut connection = MySqlConnection::connect(&url).await?;
        sqlx::raw_sql(AssertSqlSafe(sql))
            .execute(&mut connection)
            .await?;
        Ok(connection.close().await?)
    })
}
