//! The common jobs: slots, tickets and `lead`.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use fencelock::{ErrorKind, Ticket, Token};
use fencelock_conformance::history::{Entry, Event, GuardId, Nanos, Style};
use tokio::task::yield_now;
use tokio::time::{Instant, sleep};

use super::runner::{give_up, record_grant, say};
use super::turn::{CHECK_INTERVAL, Request};
use super::{Holding, RETRY, Worker};
use crate::plan::{AT_LEAST_ONCE, AT_MOST_ONCE, LEAD, TICKET};
use crate::protocol::{FromWorker, now};

impl Worker {
    /// A slot lasts as long as a task's rest, so several workers ask for each.
    pub(super) fn draw_slot(&self, rng: &mut Rng, doublings: u32) -> (Request, Option<Request>) {
        let slot = now() / self.setup.rest.as_nanos() as Nanos;
        let name = if rng.bool() {
            AT_LEAST_ONCE
        } else {
            AT_MOST_ONCE
        };
        let pause = rng.u64(..80);
        let names = vec![name.to_owned()];
        (
            self.request(rng, Style::Once { slot }, names, pause, doublings),
            None,
        )
    }

    pub(super) fn job_request(&self, style: Style, name: &str) -> Request {
        Request {
            style,
            names: vec![name.to_owned()],
            wait: Some(self.setup.ttl),
            pause: Duration::ZERO,
            unlocks: true,
            assignment: None,
        }
    }

    /// Offers most tickets to all workers. The others are left to run out, and hold until then.
    pub(super) async fn detach_locks(self: Arc<Self>, mut rng: Rng) {
        let duration = self.setup.ttl / 2;
        while !self.runner.is_finishing() {
            sleep(self.setup.rest.mul_f64(8.0 * rng.f64())).await;
            let request = self.job_request(Style::Single, TICKET);
            let Ok((guard, Holding::One(held))) = self.begin(&request).await else {
                continue;
            };
            let called = now();
            match held.detach(duration).await {
                Ok(_) if rng.u8(..8) == 0 => {
                    // Clocks may differ in rate by 5%.
                    let at = called + duration.mul_f64(0.95).as_nanos() as Nanos;
                    let event = Event::Held { guard };
                    say(&FromWorker::Record(Entry { at, event }));
                }
                Ok(ticket) => fs::write(&self.setup.ticket_file, format!("{guard} {ticket}"))
                    .unwrap_or_else(|error| give_up(error)),
                Err(error) => self.note(&error),
            }
        }
    }

    pub(super) async fn resume_tickets(self: Arc<Self>, mut rng: Rng) {
        let mut last_tried = None;
        while !self.runner.is_finishing() {
            sleep(RETRY).await;
            let offer = self.ticket_on_offer();
            let Some((from, ticket)) = offer.filter(|(from, _)| last_tried != Some(*from)) else {
                continue;
            };
            last_tried = Some(from);
            let asked = now();
            match self.locks.resume(&ticket).await.map(Holding::One) {
                Ok(holding) => {
                    let guard = self.new_guard_id();
                    self.record_holding(guard, Style::Resumed { from }, asked, &holding);
                    let pause = Duration::from_millis(rng.u64(..80));
                    self.stay(pause, guard, &holding).await;
                    self.release(guard, holding, true).await;
                }
                Err(error) if error.kind() == ErrorKind::Lost => {}
                Err(error) => self.note(&error),
            }
        }
    }

    /// `None` also while the file is half written.
    fn ticket_on_offer(&self) -> Option<(GuardId, Ticket)> {
        let offer = fs::read_to_string(&self.setup.ticket_file).ok()?;
        let (guard, ticket) = offer.split_once(' ')?;
        Some((guard.parse().ok()?, ticket.parse().ok()?))
    }

    pub(super) async fn lead(self: Arc<Self>, mut rng: Rng) {
        let election = self.locks.election(LEAD);
        while !self.runner.is_finishing() {
            let asked = now();
            let length = self.setup.rest.mul_f64(2.0 * rng.f64());
            let job = |term| self.serve_term(term, asked, length);
            if let Err(error) = election.lead("", job).await {
                self.note(&error);
                sleep(RETRY).await;
            }
        }
    }

    /// The job has no guard. It was the leader at some moment if it is polled again after that.
    async fn serve_term(&self, term: Token, asked: Nanos, length: Duration) {
        let guard = self.new_guard_id();
        let tokens = vec![(LEAD.to_owned(), term)];
        let at = now();
        yield_now().await;
        let event = Event::Granted {
            guard,
            worker: self.setup.worker,
            style: Style::Lead,
            tokens: tokens.clone(),
            held: true,
        };
        record_grant(guard, asked, at, event);
        let sets = self.runner.read(guard, tokens).await;
        let end = Instant::now() + length;
        while Instant::now() < end || self.is_aimed_at() {
            let at = now();
            yield_now().await;
            let event = Event::Held { guard };
            say(&FromWorker::Record(Entry { at, event }));
            sleep(CHECK_INTERVAL * 4).await;
        }
        self.runner.write(guard, sets).await;
    }
}
