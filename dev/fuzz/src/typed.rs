//! What people type: URLs, files of configuration and tickets.

use std::fmt::Debug;

use fencelock::{Config, Result, Ticket};

/// It is put in after the input was made, so the input never has it in another place.
const SECRET: &str = "s3cr3tpassw0rd";

fn assert_no_secret(outcome: &Result<impl Debug>, given: &str) {
    let message = outcome.as_ref().err().map(ToString::to_string);
    let shown = format!("{outcome:?} {message:?}").to_lowercase();
    assert!(!shown.contains(SECRET), "{given:?} gave {shown}");
}

/// The input as it is, and with a password wherever a URL can have one.
pub(crate) fn url(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes).replace(SECRET, "");
    let passes = read_url(&text);
    let Some((scheme, rest)) = text.split_once("://") else {
        return;
    };
    if scheme
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || "+-:".contains(c))
    {
        // What stands before the input's own `@` is then the password's end.
        let at = if rest.contains('@') { "" } else { "@" };
        read_url(&format!("{scheme}://app:{SECRET}{at}{rest}"));
    }
    if passes {
        let separator = if rest.contains('?') { '&' } else { '?' };
        read_url(&format!("{text}{separator}password={SECRET}"));
    }
}

/// Does all that `connect` does before it dials. Returns whether the URL passes.
fn read_url(text: &str) -> bool {
    let config = Config::from_url(text);
    assert_no_secret(&config, text);
    let Ok(config) = config else {
        return false;
    };
    let (store, url) = config.store_and_url();
    let read = match store {
        "file" => fencelock_file::fuzzing::read_url,
        "redis" => fencelock_redis::fuzzing::read_url,
        "etcd" => fencelock_etcd::fuzzing::read_url,
        "zookeeper" => fencelock_zk::fuzzing::read_url,
        "mysql" => fencelock_mysql::fuzzing::read_url,
        "postgres" => fencelock_postgres::fuzzing::read_url,
        "kubernetes" => fencelock_k8s::fuzzing::read_url,
        "s3" | "gcs" | "azure" => fencelock_object::fuzzing::read_url,
        _ => return false,
    };
    let outcome = read(url);
    assert_no_secret(&outcome, text);
    outcome.is_ok()
}

/// The input as it is, after a line with a password, and as the rest of that line.
pub(crate) fn config_file(bytes: &[u8]) {
    let line = format!("store = \"redis://app:{SECRET}@db");
    let has_secret = String::from_utf8_lossy(bytes).contains(SECRET);
    let starts = ["", &format!("{line}\"\n"), &line];
    let file = tempfile::NamedTempFile::new().expect("a temporary file");
    for start in starts.into_iter().filter(|_| !has_secret) {
        let content = [start.as_bytes(), bytes].concat();
        std::fs::write(file.path(), &content).expect("a temporary file");
        for table in ["", "#lock"] {
            let config = Config::from_file(format!("{}{table}", file.path().display()));
            assert_no_secret(&config, &String::from_utf8_lossy(&content));
        }
    }
}

/// The input as it is, and with a checksum that fits, to get past its check.
pub(crate) fn ticket(bytes: &[u8]) {
    let body = String::from_utf8_lossy(bytes);
    let fnv1a = |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    let signed = format!("{body}.{:08x}", body.bytes().fold(0x811c_9dc5, fnv1a));
    for text in [&*body, &signed] {
        match text.parse::<Ticket>() {
            Ok(ticket) => assert_eq!(ticket.to_string().parse().ok(), Some(ticket)),
            Err(error) => assert!(text.len() < 64 || !error.to_string().contains(text)),
        }
    }
}
