//! Watching over a running job: its lock, its signals and its terminal.

use std::fmt;
use std::io::{self, IsTerminal};
use std::time::Duration;

use fencelock::store::Moment;
use rustix::process::{Signal, WaitStatus};

use super::held::Held;
use super::job::{Job, signal_code};
use super::signals::{Event, Signals};
use super::terminal::{Interrupt, Terminal};
use crate::output;

/// Timers stand still while the machine sleeps, and the lock's time does not.
const LONGEST_NAP: Duration = Duration::from_millis(500);
/// Nothing announces the end of a process that is not our child.
const GROUP_POLL: Duration = Duration::from_millis(50);
/// How long a job may outlive SIGKILL before the user is told.
const KILL_PATIENCE: Duration = Duration::from_secs(5);
/// A suspension that has not happened by now was cancelled by a SIGCONT.
const SUSPEND_PATIENCE: Duration = Duration::from_secs(2);
/// So many suspensions in a row without a SIGCONT were refused, and none will ever work.
const REFUSALS: u32 = 3;

/// Why a job may not go on.
#[derive(Clone, Copy)]
pub(super) enum Reason {
    NotRenewed,
    Lost,
    LeaseOver,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NotRenewed => "its lock was not renewed in time, and counts as lost",
            Self::Lost => "its lock was lost",
            Self::LeaseOver => "its lease ran out",
        })
    }
}

pub(super) enum Ending {
    /// All of the job ran under the lock.
    Finished {
        code: u8,
        interrupt: Option<Interrupt>,
        /// Someone wanted this process to end, not just the job.
        asked_to_end: bool,
    },
    Stopped(Reason),
}

/// How long the job may run.
pub(super) struct Limits<'a> {
    guard: &'a Held,
    /// The time from SIGTERM to SIGKILL when renewals fail.
    notice: Duration,
    /// When a fixed lease calls for SIGTERM, and when for SIGKILL.
    lease: Option<(Moment, Moment)>,
}

impl<'a> Limits<'a> {
    pub(super) fn new(
        guard: &'a Held,
        ttl: Duration,
        granted: Moment,
        lease: Option<Duration>,
    ) -> Self {
        // A tenth of ttl could be all of a short lease.
        let ends = |lease: Duration| (granted + (lease - lease.min(ttl) / 10), granted + lease);
        Self {
            guard,
            notice: ttl / 10,
            lease: lease.map(ends),
        }
    }

    /// The time until SIGTERM is due, if no renewal succeeds.
    fn until_term(&self) -> (Duration, Reason) {
        let renewal = self.guard.valid_for().saturating_sub(self.notice);
        self.or_lease((renewal, Reason::NotRenewed), |(term, _)| term)
    }

    fn until_kill(&self) -> (Duration, Reason) {
        self.or_lease((self.guard.valid_for(), Reason::Lost), |(_, kill)| kill)
    }

    fn or_lease(
        &self,
        renewal: (Duration, Reason),
        end: impl Fn((Moment, Moment)) -> Moment,
    ) -> (Duration, Reason) {
        match self.lease.map(|lease| end(lease).since(Moment::now())) {
            Some(left) if left < renewal.0 => (left, Reason::LeaseOver),
            _ => renewal,
        }
    }
}

pub(super) struct Supervisor<'a> {
    job: Job,
    limits: Limits<'a>,
    signals: &'a mut Signals,
    terminal: Option<Terminal>,
    /// Final: a job that was told to stop has not run its course, even if a renewal then succeeds.
    stopped_for: Option<Reason>,
    killed: bool,
    /// When to say that the job is still there.
    remark_at: Option<Moment>,
    asked_to_end: bool,
    asked_to_suspend: bool,
    /// The signal that stopped the job, until that is acted on.
    stop: Option<Signal>,
    /// Since when the job is stopped, and this process is about to be.
    suspending: Option<Moment>,
    /// Since the last SIGCONT.
    suspensions_for_terminal: u32,
    interrupt: Option<Interrupt>,
}

impl<'a> Supervisor<'a> {
    pub(super) fn new(job: Job, limits: Limits<'a>, signals: &'a mut Signals) -> Self {
        Self {
            terminal: Terminal::open(job.group()),
            job,
            limits,
            signals,
            stopped_for: None,
            killed: false,
            remark_at: None,
            asked_to_end: false,
            asked_to_suspend: false,
            stop: None,
            suspending: None,
            suspensions_for_terminal: 0,
            interrupt: None,
        }
    }

    /// Starts the job, and returns when all of it is gone.
    pub(super) async fn run(mut self) -> Ending {
        self.enforce_limits();
        self.resume();
        let mut first_ended = false;
        loop {
            self.stop = self.job.reap().or(self.stop);
            if let Some(status) = self.job.status().filter(|_| !first_ended) {
                first_ended = true;
                self.first_process_ended(status);
            }
            if self.job.is_gone() {
                return self.ending();
            }
            let mut nap = self.enforce_limits();
            if self
                .suspending
                .is_some_and(|since| since.elapsed() > SUSPEND_PATIENCE)
            {
                self.resume();
            }
            // A signal that has come since may be the SIGCONT that undoes the stop.
            if let Some(signal) = self.stop.take_if(|_| !self.signals.are_pending()) {
                self.job_stopped(signal);
            }
            if first_ended {
                nap = nap.min(GROUP_POLL);
            }
            self.remark();
            tokio::select! {
                event = self.signals.next() => {
                    // After a suspension the job must be killed before it can be continued.
                    self.enforce_limits();
                    self.handle(event);
                }
                () = self.job.changed() => {}
                () = self.limits.guard.lost(), if !self.killed => {}
                () = tokio::time::sleep(nap) => {}
            }
        }
    }

    /// Sends the signal that is due, and returns the time until the next look.
    fn enforce_limits(&mut self) -> Duration {
        let (until_kill, reason) = self.limits.until_kill();
        if until_kill.is_zero() {
            // With no time left there is no notice: someone else may hold the lock already.
            self.job.signal(Signal::KILL);
            self.stopped_for.get_or_insert(reason);
            if !std::mem::replace(&mut self.killed, true) {
                self.remark_at = Some(Moment::now() + KILL_PATIENCE);
            }
            return GROUP_POLL;
        }
        let (until_term, reason) = self.limits.until_term();
        if self.stopped_for.is_none() && until_term.is_zero() {
            self.stopped_for = Some(reason);
            self.ask_to_end(Signal::TERM);
        }
        match self.stopped_for {
            Some(_) => until_kill.min(LONGEST_NAP),
            None => until_term.min(LONGEST_NAP),
        }
    }

    fn ask_to_end(&mut self, signal: Signal) {
        self.job.signal(signal);
        // A stopped process acts on a signal only once it runs.
        if self.suspending.is_none() {
            self.continue_job();
        }
    }

    fn continue_job(&mut self) {
        self.stop = None;
        self.job.signal(Signal::CONT);
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Resumed => self.resume(),
            Event::Received(Signal::CONT) => {
                self.suspensions_for_terminal = 0;
                if self.suspending.is_none() {
                    self.resume();
                }
            }
            Event::Received(Signal::TSTP) => {
                self.asked_to_suspend = true;
                self.job.signal(Signal::TSTP);
            }
            Event::Received(Signal::TTIN | Signal::TTOU) => {
                if let Some(terminal) = &mut self.terminal {
                    terminal.yield_to_neighbour();
                }
            }
            Event::Received(signal @ (Signal::INT | Signal::QUIT | Signal::TERM)) => {
                self.asked_to_end = true;
                self.ask_to_end(signal);
            }
            Event::Received(Signal::HUP) => self.ask_to_end(Signal::HUP),
            Event::Received(signal) => self.job.signal(signal),
        }
    }

    fn resume(&mut self) {
        self.signals.report_stops(true);
        self.suspending = None;
        self.asked_to_suspend = false;
        if self.killed {
            return;
        }
        if let Some(terminal) = &mut self.terminal
            && self.job.status().is_none()
        {
            terminal.offer();
        }
        self.continue_job();
    }

    fn job_stopped(&mut self, signal: Signal) {
        if self.suspending.is_some() || self.killed {
            return;
        }
        let asked = std::mem::take(&mut self.asked_to_suspend);
        match &mut self.terminal {
            Some(terminal) if matches!(signal, Signal::TTIN | Signal::TTOU) => {
                if terminal.lend() {
                    return self.continue_job();
                }
                self.suspensions_for_terminal += 1;
                match self.suspensions_for_terminal {
                    ..=REFUSALS => self.suspend(true),
                    // No shell is left to bring the job to the foreground. The kernel hangs up
                    // on such a job too.
                    count if count == REFUSALS + 1 => self.ask_to_end(Signal::HUP),
                    _ => self.job.signal(Signal::KILL),
                }
            }
            // Ctrl-Z reached only the job, and the shell waits for all that it started.
            Some(terminal) if terminal.is_with_job() => self.suspend(true),
            _ if asked => self.suspend(false),
            // Someone paused the job alone, and will continue it. It keeps its lock.
            _ => {}
        }
    }

    fn suspend(&mut self, with_group: bool) {
        // Nothing renews the lock meanwhile, so no part of the job may run on.
        self.job.signal(Signal::STOP);
        if let Some(terminal) = &self.terminal {
            terminal.take_back();
        }
        self.suspending = Some(Moment::now());
        if !self.signals.suspend(with_group) {
            self.resume();
        }
    }

    fn first_process_ended(&mut self, status: WaitStatus) {
        let had_terminal = self.take_terminal_back(status.signaled());
        if status.terminating_signal() == Some(Signal::INT.as_raw()) {
            self.asked_to_end |= had_terminal;
            self.interrupt = match had_terminal {
                true => Some(Interrupt::SeenByJob),
                false => self.asked_to_end.then_some(Interrupt::SeenByCaller),
            };
        }
        if io::stderr().is_terminal() {
            self.remark_at.get_or_insert(Moment::now() + LONGEST_NAP);
        }
    }

    fn take_terminal_back(&self, was_killed: bool) -> bool {
        let taken = self
            .terminal
            .as_ref()
            .filter(|terminal| terminal.take_back());
        if let Some(terminal) = taken.filter(|_| was_killed) {
            terminal.restore_modes();
        }
        taken.is_some()
    }

    fn remark(&mut self) {
        if self.remark_at.take_if(|at| *at <= Moment::now()).is_some() {
            let which = match self.killed {
                true => "SIGKILL has not ended",
                false => "the job left running",
            };
            let group = self.job.group();
            output::say(&format!(
                "waiting for processes that {which}, in group {group}"
            ));
        }
    }

    fn ending(self) -> Ending {
        self.signals.report_stops(false);
        self.take_terminal_back(self.killed);
        // Only a lock that is good now was good for all of the job.
        let lost = (!self.limits.guard.is_held()).then_some(Reason::Lost);
        if let Some(reason) = self.stopped_for.or(lost) {
            return Ending::Stopped(reason);
        }
        let code = self.job.status().and_then(|status| {
            let exited = status.exit_status().and_then(|code| code.try_into().ok());
            exited.or(status.terminating_signal().map(signal_code))
        });
        Ending::Finished {
            code: code.unwrap_or(u8::MAX),
            interrupt: self.interrupt,
            asked_to_end: self.asked_to_end,
        }
    }
}
