//! `run`: take the locks, run the job, and release them once it is gone.
//!
//! The job is a process group of its own, so that all of it can be signalled. This process stands
//! in for it towards the shell: it passes signals on, lends it the terminal, and stops when the
//! job is suspended. Two [`helpers`] start the job, and kill it if this process dies.

mod acquire;
mod held;
pub(crate) mod helpers;
mod job;
mod signals;
mod supervise;
mod terminal;

use std::time::Duration;

use fencelock::store::Moment;
use fencelock::{Config, ErrorKind, Locks, Reach};
use rustix::process::Signal;
use serde_json::Value;

use self::held::Held;
use self::job::Job;
use self::signals::Signals;
use self::supervise::{Ending, Limits, Supervisor};
use crate::args::{self, RunOptions};
use crate::failure::{Exit, Failure};
use crate::{output, text};

/// How long to go on talking to a store that has already failed to answer.
const LAST_TRY: Duration = Duration::from_secs(1);

/// How a run ends, once the client is closed.
struct Outcome {
    code: u8,
    /// Ctrl-C ended the run, and the caller has yet to learn of it.
    interrupt: Option<terminal::Interrupt>,
    store_answers: bool,
}

impl Outcome {
    fn of(code: u8) -> Self {
        Self {
            code,
            interrupt: None,
            store_answers: true,
        }
    }

    fn signalled(signal: Signal) -> Self {
        Self {
            interrupt: (signal == Signal::INT).then_some(terminal::Interrupt::SeenByCaller),
            ..Self::of(job::signal_code(signal.as_raw()))
        }
    }

    fn failed(failure: Failure) -> Self {
        Self {
            store_answers: !matches!(failure.exit, Exit::Unavailable | Exit::Lost),
            ..Self::of(failure.report())
        }
    }
}

pub(crate) fn run(config: &Config, options: &RunOptions) -> Result<u8, Failure> {
    let names = options.names.iter().map(|name| args::lock_name(name));
    let names = names.collect::<Result<Vec<_>, _>>()?;
    let mut signals = Signals::start()
        .map_err(|error| Failure::new(Exit::System, format!("cannot handle signals: {error}")))?;
    let outcome = crate::block_on(async {
        let locks = match signals.unless_ended(config.connect()).await {
            Ok(locks) => locks?,
            Err(signal) => return Ok(Outcome::signalled(signal)),
        };
        let outcome = lock_and_run(&locks, &names, options, &mut signals).await;
        let outcome = outcome.unwrap_or_else(Outcome::failed);
        // This is what takes an interrupted wait out of the store's queue.
        let closing = signals.unless_ended(locks.close());
        if outcome.store_answers {
            let _ = closing.await;
        } else {
            let _ = tokio::time::timeout(LAST_TRY, closing).await;
        }
        Ok(outcome)
    })?;
    if let Some(interrupt) = outcome.interrupt {
        output::flush();
        interrupt.pass_to_caller();
    }
    Ok(outcome.code)
}

async fn lock_and_run(
    locks: &Locks,
    names: &[&str],
    options: &RunOptions,
    signals: &mut Signals,
) -> Result<Outcome, Failure> {
    if locks.guarantees().reach == Reach::Process {
        output::say(&format!("warning: {locks} excludes no other process"));
    }
    let request = acquire::acquire(locks, names, options);
    let guard = match signals.unless_ended(request).await {
        Ok(Ok(guard)) => guard,
        Ok(Err(error)) if error.kind() == ErrorKind::Busy => {
            // With `-E 0` it is no failure, and cron would mail whatever is printed.
            if options.conflict_exit_code != 0 {
                output::say(&error.to_string());
            }
            return Ok(Outcome::of(options.conflict_exit_code));
        }
        Ok(Err(error)) => return Err(error.into()),
        Err(signal) => return Ok(Outcome::signalled(signal)),
    };
    let granted = Moment::now();
    let limits = Limits::new(&guard, locks.ttl(), granted, options.lease);
    let job = Job::prepare(&options.job, &environment(&guard, names)).await?;
    let ending = Supervisor::new(job, limits, signals).run().await;

    let (mut outcome, may_linger) = match ending {
        Ending::Finished {
            code,
            interrupt,
            asked_to_end,
        } => {
            let outcome = Outcome {
                interrupt,
                ..Outcome::of(code)
            };
            (outcome, !asked_to_end)
        }
        Ending::Stopped(reason) => {
            let message = format!("the job was stopped because {reason}");
            (Outcome::failed(Failure::new(Exit::Lost, message)), true)
        }
    };
    let end = options.at_least.map(|length| granted + length);
    let linger = end.filter(|&end| may_linger && end > Moment::now());
    if let Some(end) = linger {
        tokio::select! {
            _ = signals.unless_ended(end.reached()) => {}
            () = guard.lost() => {}
        }
    }
    match guard.unlock().await {
        Ok(()) => outcome.store_answers = true,
        Err(_) if !outcome.store_answers => {}
        // It was removed after the last renewal, so the job may have had company.
        Err(error) if error.kind() == ErrorKind::Lost && linger.is_none() => {
            return Err(error.into());
        }
        // The job ran under the lock, and a failure here would invite running it again.
        Err(error) => {
            output::say(&format!(
                "warning: the job is done, but the release failed: {error}"
            ));
            outcome.store_answers = false;
        }
    }
    Ok(outcome)
}

fn environment(guard: &Held, names: &[&str]) -> [(&'static str, String); 2] {
    let tokens = guard.tokens();
    let first = tokens.iter().find(|(name, _)| Some(name) == names.first());
    let first = first
        .map(|(_, token)| token.to_string())
        .unwrap_or_default();
    let all = tokens
        .iter()
        .map(|(name, token)| (*name, token.to_string()));
    [
        ("FENCELOCK_TOKEN", first),
        ("FENCELOCK_TOKENS", text::json(&all.collect::<Value>())),
    ]
}
