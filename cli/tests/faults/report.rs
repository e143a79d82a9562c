//! What a run found, as text.

use std::collections::BTreeSet;
use std::fmt::{self, Write as _};
use std::fs::{self, File};
use std::io::{BufWriter, Write as _};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use fencelock_conformance::history::{self, Entry, Event, Expectations, Rule, Verdict, Violation};

use crate::job_counts::JobCounts;
use crate::plan::Plan;
use crate::porcupine::{self, Opinion};
use crate::protocol::send;

pub(crate) const TABLE_HEAD: &str = "\
| Store | Fault | Struck | Exclusion | Writes rejected | Median recovery | Worst recovery |
|---|---|--:|---|--:|--:|--:|";

/// How many events are shown on each side of a violation.
const AROUND: usize = 8;

/// The result of a run. It displays as a summary, and then whatever went wrong.
pub(crate) struct Report {
    /// What the checker found.
    pub(crate) verdict: Verdict,
    /// What Porcupine found, if it is installed.
    pub(crate) second_opinion: Option<Opinion>,
    /// Why the run stopped early, if it did.
    pub(crate) stopped: Option<anyhow::Error>,
    /// Where the history is, if the run failed.
    pub(crate) file: Option<PathBuf>,
    plan: Plan,
    expectations: Expectations,
    jobs: JobCounts,
    took: Duration,
    excerpts: String,
}

impl Report {
    pub(crate) fn new(
        plan: &Plan,
        expectations: Expectations,
        jobs: JobCounts,
        stopped: Option<anyhow::Error>,
        mut history: Vec<Entry>,
        took: Duration,
    ) -> Result<Self> {
        let mut report = Self {
            verdict: history::check(&history, &expectations),
            second_opinion: porcupine::judge(&history, &expectations)?,
            jobs,
            stopped,
            file: None,
            plan: plan.clone(),
            expectations,
            took,
            excerpts: String::new(),
        };
        if report.passed() {
            return Ok(report);
        }
        history.sort_by_key(|entry| entry.at);
        let mut shown = BTreeSet::new();
        let mut places = BTreeSet::new();
        for violation in &report.verdict.violations {
            if shown.insert(violation.rule) {
                let same = |other: &&Violation| other.rule == violation.rule;
                let count = report.verdict.violations.iter().filter(same).count();
                writeln!(report.excerpts, "{violation} (the first of {count})")?;
                if places.insert((violation.at, &violation.guards)) {
                    excerpt(&mut report.excerpts, violation, &history)?;
                }
            }
        }
        let kept = keep(plan, &history);
        let folder = plan.folder.display();
        report.file = Some(kept.with_context(|| format!("{report}\ncannot write to {folder}"))?);
        Ok(report)
    }

    /// Whether the run came to its end without a violation.
    pub(crate) fn passed(&self) -> bool {
        self.verdict.violations.is_empty()
            && self.stopped.is_none()
            && self.second_opinion.as_ref().is_none_or(Opinion::accepts)
    }

    /// One row of a Markdown table for each kind of fault.
    pub(crate) fn rows(&self) -> String {
        let seconds = |time: Option<&Duration>| {
            time.map_or("none".into(), |time| format!("{:.2} s", time.as_secs_f64()))
        };
        let mut rows = String::new();
        for (kind, outcome) in &self.verdict.outcomes {
            let declared = &self.expectations.token_only_under;
            let is_declared = kind.declared_as().is_some_and(|it| declared.contains(&it));
            let exclusion = match outcome.overlaps {
                _ if self.verdict.breaks(Rule::Exclusion) => "see the violations".into(),
                0 if is_declared => "held, but not promised".into(),
                0 => "held".into(),
                overlaps => format!("token only; overlaps: {overlaps}"),
            };
            let times = &outcome.recoveries;
            let median = seconds(times.get(times.len() / 2));
            let worst = seconds(times.last());
            let store = self.plan.store;
            let struck = outcome.struck;
            let rejected = outcome.rejected;
            rows += &format!(
                "| {store} | {kind} | {struck} | {exclusion} | {rejected} | {median} | {worst} |\n"
            );
        }
        rows
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { plan, verdict, .. } = self;
        let faults: usize = verdict.outcomes.values().map(|it| it.struck).sum();
        write!(
            f,
            "{}: {} with seed {} and ttl {:?}, in {} s: {faults} faults, {} acquisitions ({} contended), \
             {} writes acknowledged, {} rejected, {} unknown outcomes, {} violations",
            plan.store,
            if self.passed() { "passed" } else { "FAILED" },
            plan.seed,
            self.expectations.ttl,
            self.took.as_secs(),
            verdict.acquisitions,
            verdict.contended,
            verdict.acknowledged,
            verdict.rejected,
            verdict.unknown,
            verdict.violations.len(),
        )?;
        write!(f, "\n  {}", self.jobs)?;
        match &self.second_opinion {
            Some(opinion) => write!(f, "\n  {opinion}")?,
            None => write!(f, "\n  Porcupine was not asked, since it is not installed")?,
        }
        if let Some(cause) = &self.stopped {
            write!(f, "\nIt stopped early: {cause:#}")?;
        }
        if !self.excerpts.is_empty() {
            write!(f, "\n{}", self.excerpts.trim_end())?;
        }
        match &self.file {
            Some(file) => write!(f, "\nThe history is in {}", file.display()),
            None => Ok(()),
        }
    }
}

fn keep(plan: &Plan, history: &[Entry]) -> Result<PathBuf> {
    fs::create_dir_all(&plan.folder)?;
    let bug = plan.bug.map(|bug| format!("-{bug:?}")).unwrap_or_default();
    let name = format!("{}-{}{bug}.jsonl", plan.store, plan.seed);
    let path = plan.folder.join(name);
    let mut file = BufWriter::new(File::create(&path)?);
    for entry in history {
        send(&mut file, entry)?;
    }
    file.flush()?;
    Ok(path)
}

/// Writes the nearest faults, healings and events of the guards concerned, or errors if none is.
fn excerpt(text: &mut String, violation: &Violation, history: &[Entry]) -> fmt::Result {
    let mut glimpsed = BTreeSet::new();
    let mut matters = |entry: &&Entry| match &entry.event {
        Event::Struck { .. } | Event::Healed { .. } => true,
        Event::Failed { .. } => violation.guards.is_empty(),
        // Only the last, which ends the guard's validity.
        Event::Held { guard } => violation.guards.contains(guard) && glimpsed.insert(*guard),
        Event::Granted { guard, .. }
        | Event::Reentered { guard, .. }
        | Event::Downgrading { guard }
        | Event::Answered { guard, .. }
        | Event::Released { guard, .. } => violation.guards.contains(guard),
        _ => false,
    };
    let mut entries: Vec<_> = history.iter().rev().filter(&mut matters).collect();
    entries.reverse();
    let middle = entries.partition_point(|entry| entry.at < violation.at);
    let first = middle.saturating_sub(AROUND);
    writeln!(text, "  at {}:", violation.at)?;
    for entry in entries.iter().take(middle + AROUND).skip(first) {
        let offset = (entry.at as f64 - violation.at as f64) / 1e9;
        writeln!(text, "  {offset:+10.4} s  {:?}", entry.event)?;
    }
    Ok(())
}
