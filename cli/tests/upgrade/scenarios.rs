//! What must hold while a fleet has both versions. The released one always comes first, and so sets
//! the store up.

use std::fs;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::fleet::Lock::{Election, Run};
use crate::fleet::Version::{Released, Today};
use crate::fleet::{Fleet, Lock};

/// Each lock of a row excludes the next, and the versions take turns.
const RELAYS: [&[Lock]; 7] = [
    &[Run("a"); 3],
    &[Run("--fair b"); 3],
    &[Run("c d"), Run("c"), Run("c d"), Run("c d"), Run("c")],
    &[Run("--exclusive e"); 3],
    &[
        Run("--shared f"),
        Run("--exclusive f"),
        Run("--exclusive f"),
        Run("--shared f"),
        Run("--exclusive f"),
    ],
    &[Run("--permits 1 g"); 3],
    &[Election("h"); 3],
];

pub(crate) fn each_keeps_the_other_out_and_wakes_it_with_a_greater_token(
    fleet: &mut Fleet,
) -> Result<()> {
    for relay in RELAYS {
        let mut holder = fleet.ask(Released, relay[0])?;
        let mut last = holder.token()?;
        for (&lock, version) in relay[1..].iter().zip([Today, Released].into_iter().cycle()) {
            if let Run(lock) = lock {
                fleet.expect_busy(version, lock)?;
            }
            let next = fleet.ask(version, lock)?;
            next.expect_waiting()?;
            std::mem::replace(&mut holder, next).release()?;
            let token = holder.token()?;
            ensure!(
                token > last,
                "{version:?} {lock:?} got {token} after {last}"
            );
            last = token;
        }
        holder.release()?;
    }
    Ok(())
}

pub(crate) fn readers_and_permits_are_shared_and_counted_together(fleet: &mut Fleet) -> Result<()> {
    for (share, excluded) in [
        ("--shared a", "--exclusive a"),
        ("--permits 2 b", "--permits 2 b"),
    ] {
        let mut holders = Vec::new();
        for version in [Released, Today] {
            let holder = fleet.ask(version, Run(share))?;
            holder.token()?;
            holders.push(holder);
        }
        fleet.expect_busy(Released, excluded)?;
        fleet.expect_busy(Today, excluded)?;
        holders
            .into_iter()
            .try_for_each(|holder| holder.release())?;
    }
    Ok(())
}

pub(crate) fn jobs_of_a_mixed_crowd_never_overlap(fleet: &mut Fleet) -> Result<()> {
    const TURNS: usize = 5;
    const JOB: &str = r#"echo $FENCELOCK_TOKEN >>"$0"; sleep 0.01; echo $FENCELOCK_TOKEN >>"$0""#;
    let crowd = [Released, Today, Released, Today];
    fleet.output(Released, "run a -- true")?;
    for lock in ["a", "--fair a", "--exclusive a", "--permits 1 a"] {
        let log = fleet.folder.path().join(lock);
        let take_turns = |version| -> Result<()> {
            for _ in 0..TURNS {
                let mut run = fleet.fencelock(version, &format!("run -w 40s {lock} -- sh -c"));
                let output = run.arg(JOB).arg(&log).output()?;
                ensure!(output.status.success(), "{version:?} {lock}: {output:?}");
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            let threads = crowd.map(|version| scope.spawn(move || take_turns(version)));
            (threads.into_iter())
                .try_for_each(|thread| thread.join().ok().context("it panicked")?)
        })?;
        let log = fs::read_to_string(log)?;
        let tokens = log
            .lines()
            .map(str::parse)
            .collect::<Result<Vec<u64>, _>>()?;
        ensure!(tokens.is_sorted(), "{lock}: {tokens:?}");
        let turns = tokens
            .chunk_by(|a, b| a == b)
            .filter(|lines| lines.len() == 2);
        ensure!(turns.count() == crowd.len() * TURNS, "{lock}: {tokens:?}");
    }
    Ok(())
}

pub(crate) fn today_opens_what_a_killed_release_left(fleet: &mut Fleet) -> Result<()> {
    fleet.ttl = "6s";
    let locks = [
        ("mutex", Run("a")),
        ("read-write", Run("--exclusive a")),
        ("semaphore", Run("--permits 1 a")),
        ("election", Election("a")),
    ];
    let mut tokens = Vec::new();
    let mut holders = Vec::new();
    for (_, lock) in locks {
        let holder = fleet.ask(Released, lock)?;
        tokens.push(holder.token()?);
        holders.push(holder);
    }
    let tells_tokens = fleet.guarantees()?.detailed_status;
    for ((kind, _), token) in locks.into_iter().zip(&tokens) {
        let status = fleet.output(Today, &format!("status a --json --kind {kind}"))?;
        let status: Value = serde_json::from_str(&status)?;
        ensure!(status["held"] == true, "{status}");
        ensure!(
            !tells_tokens || status["token"].as_str() == Some(&token.to_string()),
            "{status}"
        );
    }
    drop(holders);
    if let Some(server) = &mut fleet.server {
        server.restart()?;
    }
    for ((_, lock), last) in locks.into_iter().zip(tokens) {
        let holder = fleet.ask(Today, lock)?;
        let token = holder.token()?;
        ensure!(token > last, "{lock:?} got {token} after {last}");
        holder.release()?;
    }
    Ok(())
}

pub(crate) fn release_works_beside_marks_and_detached_locks(fleet: &mut Fleet) -> Result<()> {
    let token = |version, lock: &str| -> Result<u64> {
        Ok(fleet
            .output(version, &format!("run {lock} -- printenv FENCELOCK_TOKEN"))?
            .parse()?)
    };
    let mut tokens = vec![
        token(Released, "a")?,
        token(Today, "--once 7 a")?,
        token(Released, "a")?,
    ];
    let again = fleet.output(Today, "run --once 7 a -- echo again")?;
    ensure!(again.is_empty(), "the mark was lost");

    let acquired = fleet.fencelock(Today, "acquire --for 10m a").output()?;
    let detaches = fleet.guarantees()?.detaches;
    ensure!(acquired.status.success() == detaches, "{acquired:?}");
    if detaches {
        fleet.expect_busy(Released, "a")?;
        let waiter = fleet.ask(Released, Run("a"))?;
        waiter.expect_waiting()?;
        let ticket = String::from_utf8(acquired.stdout)?;
        fleet.output(Today, &format!("release {}", ticket.trim()))?;
        tokens.push(waiter.token()?);
        waiter.release()?;
    }
    ensure!(tokens.is_sorted_by(|a, b| a < b), "{tokens:?}");
    Ok(())
}
