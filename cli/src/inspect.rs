//! `status`, `list` and `unlock`.

use fencelock::{Locks, Status};
use serde_json::{Value, json};

use crate::failure::Failure;
use crate::{output, text};

pub(crate) async fn status(locks: &Locks, name: &str, json: bool) -> Result<(), Failure> {
    let status = locks.status(name).await?;
    if json {
        return print_json(&json!(status));
    }
    print_table(&[status])
}

pub(crate) async fn list(locks: &Locks, json: bool) -> Result<(), Failure> {
    let held = locks.list().await?;
    if json {
        return print_json(&json!(held));
    }
    print_table(&held)
}

pub(crate) async fn unlock(locks: &Locks, name: &str, json: bool) -> Result<(), Failure> {
    let removed = locks.force_unlock(name).await?;
    if json {
        return print_json(&json!({ "name": name, "removed": removed }));
    }
    let result = if removed { "removed" } else { "not held" };
    let rows = [["NAME", "RESULT"], [name, result]];
    output::print(&text::table(rows.map(|row| row.map(String::from))))
}

fn print_json(value: &Value) -> Result<(), Failure> {
    output::print(&(text::json(value) + "\n"))
}

fn print_table(locks: &[Status]) -> Result<(), Failure> {
    let heading = ["NAME", "STATE", "TOKEN", "HOST", "PID", "LABEL", "WAITERS"].map(String::from);
    let rows = locks.iter().map(|status| {
        let holder = status.holder.as_ref();
        [
            status.name.clone(),
            if status.held { "held" } else { "free" }.to_owned(),
            cell(status.token),
            cell(holder.map(|holder| &holder.host)),
            cell(holder.map(|holder| holder.pid)),
            cell(holder.and_then(|holder| holder.label.as_ref())),
            cell(status.waiters),
        ]
    });
    output::print(&text::table(std::iter::once(heading).chain(rows)))
}

fn cell(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}
