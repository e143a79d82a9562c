//! A live move to another store and back, as the manual describes it, while the workers go on.

use std::time::Instant;

use anyhow::Result;
use fencelock::Config;
use fencelock_conformance::history::FaultKind;

use crate::deployment::Deployment;
use crate::plan::WORKERS;
use crate::run::{RETRY, may_pass, new_runtime};
use crate::schedule::Aim;
use crate::workers::Workers;

impl Workers<'_> {
    pub(crate) fn switch_there_and_back(
        &mut self,
        deployment: &Deployment,
        aims: &[Aim],
    ) -> Result<()> {
        let config = |url| Config::from_url(url).map(|config| config.with_ttl(self.plan.ttl));
        let here = config(deployment.url())?;
        let there = config(deployment.other_url())?;
        let runtime = new_runtime()?;
        let wait_limit = self.plan.wait_limit;
        self.redeploy(Some(deployment.other_url()))?;
        for (from, to) in [(&here, &there), (&there, &here)] {
            let (fault, targets) = self.strike_while_held(FaultKind::Switch, aims, || {
                let start = Instant::now();
                loop {
                    match runtime.block_on(fencelock::switch(from, to)) {
                        Err(error) if may_pass(&error) && start.elapsed() < wait_limit => {}
                        outcome => return Ok(outcome.map(drop)?),
                    }
                    std::thread::sleep(RETRY);
                }
            })?;
            self.watch(fault, &targets, self.ttl / 8)?;
            self.await_work()?;
        }
        self.redeploy(None)
    }

    /// Replaces half of the workers at a time, so that for a while some have a mirror and some do not.
    fn redeploy(&mut self, mirror: Option<String>) -> Result<()> {
        self.mirror = mirror;
        for first in [0, 1] {
            for worker in (first..WORKERS).step_by(2) {
                self.processes[worker].kill();
                self.processes[worker] = self.start_worker(worker)?;
            }
            self.await_work()?;
        }
        Ok(())
    }
}
