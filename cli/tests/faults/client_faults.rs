//! Faults that hit one worker, or its connections to the store.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fencelock_conformance::history::{Event, FaultKind};

use crate::protocol::{ToWorker, now};
use crate::schedule::Aim;
use crate::workers::{Target, Workers};

const POLL: Duration = Duration::from_millis(5);
/// Forward or back. S3 refuses a request whose date is 15 minutes off.
const LONGEST_STEP: Duration = Duration::from_secs(600);

/// A fault that has yet to heal.
struct ActiveFault {
    fault: usize,
    kind: FaultKind,
    target: Target,
    ends: Instant,
    /// It heals as soon as the rival has had both locks, when a stale guard is likeliest to show.
    ends_on_takeover: bool,
}

impl Workers<'_> {
    pub(crate) fn hit_clients(&mut self, faults: &[(FaultKind, Aim)]) -> Result<()> {
        let aims: Vec<_> = faults.iter().map(|(_, aim)| *aim).collect();
        let mut aimed: Vec<_> = faults
            .iter()
            .map(|(kind, _)| *kind)
            .zip(self.place_holders(&aims)?)
            .collect();
        // This one takes a while to strike, and must not hold up the others.
        aimed.sort_by_key(|(kind, _)| *kind == FaultKind::DropReplies);
        let mut active = Vec::new();
        for (kind, target) in aimed {
            active.extend(self.strike(kind, target)?);
        }
        while !active.is_empty() {
            let is_over = |active_fault: &mut ActiveFault| {
                Instant::now() >= active_fault.ends
                    || active_fault.ends_on_takeover
                        && active_fault.target.is_taken_over(&self.journal.facts())
            };
            for active_fault in active.extract_if(.., is_over) {
                self.heal(&active_fault)?;
            }
            self.journal.wait(POLL, |_| false)?;
        }
        Ok(())
    }

    fn strike(&mut self, kind: FaultKind, target: Target) -> Result<Option<ActiveFault>> {
        let Aim {
            holder, severity, ..
        } = target.aim;
        let ttl = self.ttl;
        let wait_limit = self.plan.wait_limit;
        if kind == FaultKind::DropReplies {
            self.proxy(holder)?.stall_replies();
            sleep(ttl.mul_f64(0.1 + 0.2 * severity));
        }
        let since = now();
        let (length, ends_on_takeover) = match kind {
            FaultKind::KillClient => {
                self.processes[holder].kill();
                (Duration::ZERO, false)
            }
            FaultKind::FreezeClient => {
                self.processes[holder].freeze()?;
                (wait_limit, true)
            }
            FaultKind::Partition => {
                self.proxy(holder)?.stall();
                (wait_limit, true)
            }
            FaultKind::HoldRequests => {
                self.proxy(holder)?.stall_requests();
                (wait_limit, true)
            }
            FaultKind::HoldReplies => {
                self.proxy(holder)?.stall_replies();
                (wait_limit, true)
            }
            FaultKind::StepClock => {
                let seconds = (severity - 0.5) * 2.0 * LONGEST_STEP.as_secs_f64();
                self.processes[holder].tell(&ToWorker::SetClock(seconds as i64));
                (ttl, false)
            }
            FaultKind::Delay => {
                let delay = ttl.mul_f64(0.02 + 0.4 * severity);
                self.proxy(holder)?.delay(delay);
                (ttl, false)
            }
            _ => {
                let proxy = self.proxy(holder)?;
                proxy.refuse();
                let closed = self
                    .journal
                    .wait(wait_limit, |_| proxy.connections() == 0)?;
                ensure!(closed, "a proxy did not close its connections");
                proxy.heal();
                (ttl / 3, false)
            }
        };
        let fault = self.struck(kind, Some(holder), since, &[target]);
        match kind {
            FaultKind::KillClient => {
                self.processes[holder] = self.start_worker(holder)?;
                self.journal.record(Event::Healed { fault });
                return Ok(None);
            }
            // The connections work again, but the holder stays paused for a rival to overlap it.
            FaultKind::DropReplies | FaultKind::Reset => {
                self.journal.record(Event::Healed { fault });
            }
            _ => {}
        }
        Ok(Some(ActiveFault {
            fault,
            kind,
            target,
            ends: Instant::now() + length,
            ends_on_takeover,
        }))
    }

    fn heal(&self, active_fault: &ActiveFault) -> Result<()> {
        let fault = active_fault.fault;
        let holder = active_fault.target.aim.holder;
        if active_fault.ends_on_takeover {
            ensure!(
                active_fault.target.is_taken_over(&self.journal.facts()),
                "nobody took over from worker {holder} during fault {fault} ({})",
                active_fault.kind
            );
        }
        if !matches!(active_fault.kind, FaultKind::DropReplies | FaultKind::Reset) {
            self.journal.record(Event::Healed { fault });
            match active_fault.kind {
                FaultKind::FreezeClient => self.processes[holder].thaw()?,
                FaultKind::StepClock => self.processes[holder].tell(&ToWorker::SetClock(0)),
                _ => self.proxy(holder)?.heal(),
            }
        }
        self.processes[holder].tell(&ToWorker::Resume);
        Ok(())
    }
}
