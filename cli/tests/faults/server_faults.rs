//! Faults that hit the servers.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use fastrand::Rng;
use fencelock_conformance::history::{Event, FaultKind};
use fencelock_testbed::{Cut, Kind, Replicated};

use crate::admin::move_slots;
use crate::deployment::{Deployment, Servers};
use crate::protocol::{ToWorker, now};
use crate::schedule::Aim;
use crate::workers::{Target, Workers};

impl Workers<'_> {
    pub(crate) fn hit_servers(
        &mut self,
        deployment: &mut Deployment,
        kind: FaultKind,
        length: f64,
        aims: &[Aim],
    ) -> Result<()> {
        use FaultKind::*;
        let outage = self.ttl.mul_f64(0.25 + 1.25 * length);
        let (fault, targets) = match (kind, &mut deployment.servers) {
            (Switch, _) => return self.switch_there_and_back(deployment, aims),
            (FillUp, _) => return self.fill_up(deployment, outage, aims),
            (RotatePassword, _) => self.despite_refusals(|workers| {
                workers.strike_while_held(kind, aims, || deployment.rotate_password())
            })?,
            (MoveSlots, _) => {
                let mut rng = Rng::with_seed(length.to_bits());
                let strike = || move_slots(&deployment.ports(), &mut rng, outage / 20);
                self.strike_while_held(kind, aims, strike)?
            }
            (Restart, Servers::Nodes(nodes)) => {
                let (fault, targets) = self.strike_while_held(kind, aims, || {
                    (0..nodes.nodes()).for_each(|node| nodes.kill(node));
                    Ok(())
                })?;
                nodes.restart_all()?;
                self.watch(fault, &targets, self.ttl / 3)?;
                return nodes.wait_until_whole();
            }
            (IsolateFollower | IsolateLeader | DeafenLeader, Servers::Nodes(nodes)) => {
                let length = self.ttl.mul_f64(1.0 + 3.0 * length);
                self.cut_off(&mut **nodes, kind, length, aims)?
            }
            (_, Servers::Nodes(nodes)) => return self.hit_node(&mut **nodes, kind, aims),
            (FreezeServer, _) => {
                let server = deployment.only_server().context("there is no server")?;
                let struck = self.strike_while_held(kind, aims, || {
                    server.freeze();
                    Ok(())
                })?;
                sleep(outage);
                server.thaw();
                struck
            }
            (Restart, _) => {
                let server = deployment.only_server().context("there is no server")?;
                let struck = self.strike_while_held(kind, aims, || {
                    server.kill();
                    Ok(())
                })?;
                server.restart()?;
                struck
            }
            _ => bail!("{} cannot meet the fault \"{kind}\"", self.plan.store),
        };
        self.watch(fault, &targets, self.ttl / 3)
    }

    /// A server that ends for lack of room is started again, and that counts as a restart. So is
    /// MySQL, which would try its binary log again only after a minute.
    fn fill_up(
        &mut self,
        deployment: &mut Deployment,
        length: Duration,
        aims: &[Aim],
    ) -> Result<()> {
        self.despite_refusals(|workers| {
            let since = now();
            let (fault, targets) =
                workers.strike_while_held(FaultKind::FillUp, aims, || deployment.set_full(true))?;
            sleep(length);
            deployment.set_full(false)?;
            let is_mysql = deployment.store.server_kind() == Some(Kind::MySql);
            if let Some(server) = deployment.only_server()
                && let has_ended = server.has_ended()
                && (has_ended || is_mysql)
            {
                let since = if has_ended { since } else { now() };
                server.kill();
                let fault = workers.struck(FaultKind::Restart, None, since, &[]);
                server.restart()?;
                workers.journal.record(Event::Healed { fault });
            }
            workers.watch(fault, &targets, workers.ttl / 3)
        })
    }

    /// A failover can come at any time until the servers agree again, so the strike lasts until then.
    fn cut_off(
        &mut self,
        nodes: &mut dyn Replicated,
        kind: FaultKind,
        length: Duration,
        aims: &[Aim],
    ) -> Result<(usize, Vec<Target>)> {
        let node = victim(nodes, kind)?;
        let cut = match kind {
            FaultKind::DeafenLeader => Cut::Incoming,
            _ => Cut::BothWays,
        };
        let must_be_noticed = self.plan.cuts_last_until_noticed;
        self.strike_while_held(kind, aims, || {
            nodes.cut_off(node, cut)?;
            sleep(length);
            if must_be_noticed {
                nodes.wait_until_split()?;
            }
            nodes.reconnect(node)?;
            nodes.wait_until_whole()
        })
    }

    /// The others must carry on alone, so the fault counts as healed at once, and the node comes
    /// back only after work has resumed.
    fn hit_node(
        &mut self,
        nodes: &mut dyn Replicated,
        kind: FaultKind,
        aims: &[Aim],
    ) -> Result<()> {
        let node = victim(nodes, kind)?;
        let (fault, targets) = self.strike_while_held(kind, aims, || {
            match kind {
                FaultKind::FreezeLeader => nodes.freeze(node),
                _ => nodes.kill(node),
            }
            Ok(())
        })?;
        self.watch(fault, &targets, self.ttl)?;
        self.await_work()?;
        if kind == FaultKind::FreezeLeader {
            let (fault, targets) = self.strike_while_held(FaultKind::ThawLeader, aims, || {
                nodes.thaw(node);
                Ok(())
            })?;
            self.watch(fault, &targets, self.ttl / 2)?;
        } else {
            nodes.restart(node)?;
        }
        nodes.wait_until_whole()
    }

    pub(crate) fn strike_while_held(
        &mut self,
        kind: FaultKind,
        aims: &[Aim],
        strike: impl FnOnce() -> Result<()>,
    ) -> Result<(usize, Vec<Target>)> {
        let targets = self.place_holders(aims)?;
        let since = now();
        strike()?;
        Ok((self.struck(kind, None, since, &targets), targets))
    }

    /// Records the healing, and keeps the holders paused a while for their rivals to overlap them.
    pub(crate) fn watch(&self, fault: usize, targets: &[Target], limit: Duration) -> Result<()> {
        self.journal.record(Event::Healed { fault });
        self.journal.wait(limit, |facts| {
            targets.iter().all(|target| target.is_taken_over(facts))
        })?;
        for target in targets {
            self.processes[target.aim.holder].tell(&ToWorker::Resume);
        }
        Ok(())
    }
}

fn victim(nodes: &dyn Replicated, kind: FaultKind) -> Result<usize> {
    let leader = nodes.leader()?;
    let count = nodes.nodes();
    Ok(match kind {
        // Half way round is a follower, and in a Redis Cluster the leader's own replica.
        FaultKind::KillFollower | FaultKind::IsolateFollower => (leader + count / 2) % count,
        _ => leader,
    })
}
