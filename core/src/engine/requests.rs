//! A request's steps, from its first poll until its caller collects the guard or the error.

use std::sync::Arc;
use std::task::Waker;

use super::closing::closed;
use super::ids::RequestId;
use super::pending::{Outcome, Pending, Progress, RequestSpec, Step};
use super::state::State;
use super::timing::Timing;
use crate::clock::Moment;
use crate::error::{Error, ErrorKind, Result};
use crate::hold::HoldEntry;

impl State {
    /// Takes a request in, and starts it.
    pub(crate) fn submit(&mut self, spec: Arc<RequestSpec>, start: Moment) -> Result<RequestId> {
        self.check_open()?;
        self.check_renewable(&spec)?;
        let id = self.last_request.advance();
        let pending = Pending::new(spec, start);
        self.requests.insert(id, Box::new(pending));
        self.start_attempt(id);
        Ok(id)
    }

    /// Moves a request on as far as it can go now, and forgets it if it is done.
    pub(crate) fn poll_request(&mut self, id: RequestId, waker: &Waker) -> Progress {
        while let Some(request) = self.requests.get_mut(&id) {
            match &request.step {
                Step::Idle => self.start_attempt(id),
                Step::Granted if request.entries.iter().all(|e| e.hold.left().is_ok()) => {
                    return Progress::Done(Ok(self.collect(id)));
                }
                // A name was lost during the wait for a later one, or for the caller.
                Step::Granted => self.reset_request(id),
                Step::Failed(error) => {
                    let error = error.clone();
                    self.requests.remove(&id);
                    return Progress::Done(Err(error));
                }
                Step::Trying { .. } | Step::Pausing { .. } | Step::Waiting(_) => {
                    let now = Moment::now();
                    if let Some(due) = request.due.filter(|due| now < *due) {
                        request.waker = Some(waker.clone());
                        return Progress::PollAgainBy(due);
                    }
                    self.check_time_limits(id, now);
                }
            }
            self.deliver_outcomes();
        }
        Progress::Done(Err(closed()))
    }

    /// Forgets a request whose future was dropped.
    pub(crate) fn cancel_request(&mut self, id: RequestId) {
        self.reset_request(id);
        self.requests.remove(&id);
    }

    /// Hands a granted request's entries to its caller. Fixed leases count from here.
    fn collect(&mut self, id: RequestId) -> Vec<HoldEntry> {
        self.set_due(id, None);
        let Some(request) = self.requests.remove(&id) else {
            return Vec::new();
        };
        for entry in &request.entries {
            self.start_lease(entry, request.spec.lease);
        }
        request.entries
    }

    fn start_attempt(&mut self, id: RequestId) {
        let backlog = self.backlog();
        let Some(request) = self.requests.get_mut(&id) else {
            return;
        };
        request.attempt_start = Moment::now();
        request.seen_busy = false;
        request.backlog = backlog;
        if request.spec.is_try() || request.spec.names.len() > 1 {
            self.try_all_names(id, 0);
        } else {
            self.wait_for_next_name(id);
        }
    }

    /// Re-enters the names that the owner holds, and tries the others in one call.
    pub(super) fn try_all_names(&mut self, id: RequestId, failures: u32) {
        let Some(spec) = self.requests.get(&id).map(|r| Arc::clone(&r.spec)) else {
            return;
        };
        let mut needed = Vec::with_capacity(spec.names.len());
        for name in &spec.names {
            match self.reenter(name, &spec) {
                Ok(Some(entry)) => self.add_entry(id, entry),
                Ok(None) => needed.push(name.clone()),
                Err(error) => return self.fail_request(id, error),
            }
        }
        if needed.is_empty() {
            return self.grant_request(id);
        }
        let try_id = self.begin_try(id, needed, &spec);
        let step = Step::Trying {
            id: try_id,
            failures,
        };
        self.set_step(id, step);
    }

    /// Takes names one at a time. Queueing on all at once would deadlock with an owner that holds
    /// the first and then asks for the second.
    fn wait_for_next_name(&mut self, id: RequestId) {
        let Some(request) = self.requests.get(&id) else {
            return;
        };
        let spec = Arc::clone(&request.spec);
        for name in &spec.names[request.entries.len()..] {
            match self.reenter(name, &spec) {
                Ok(Some(entry)) => self.add_entry(id, entry),
                Ok(None) => {
                    let waiter = self.add_waiter(id, name, &spec);
                    return self.set_step(id, Step::Waiting(waiter));
                }
                Err(error) => return self.fail_request(id, error.on_lock(name)),
            }
        }
        self.grant_request(id);
    }

    fn add_entry(&mut self, id: RequestId, entry: HoldEntry) {
        let Some(request) = self.requests.get_mut(&id) else {
            return self.leave(&entry);
        };
        if entry.outermost
            && let Some(lease) = request.spec.lease
        {
            entry.hold.plan_lease(lease);
        }
        request.entries.push(entry);
    }

    fn set_step(&mut self, id: RequestId, step: Step) {
        if let Some(request) = self.requests.get_mut(&id) {
            request.step = step;
            self.schedule_first_check(id);
        }
    }

    /// Passes on the outcomes of waits and tries.
    ///
    /// They are queued rather than passed on where they arise, because one can set off the next
    /// without end: a request that fails gives back a lock, which is handed over, and so on. The
    /// queue is empty whenever the engine's mutex is free.
    pub(super) fn deliver_outcomes(&mut self) {
        while let Some((id, outcome)) = self.outcomes.pop_front() {
            match outcome {
                Outcome::Entered(entry) => {
                    self.add_entry(id, entry);
                    self.wait_for_next_name(id);
                }
                Outcome::Taken(entries) => {
                    for entry in entries {
                        self.add_entry(id, entry);
                    }
                    self.grant_request(id);
                }
                Outcome::Busy => self.try_refused(id),
                Outcome::TryAgain => {
                    self.reset_request(id);
                    self.try_all_names(id, 0);
                }
                Outcome::Failed(error) => self.step_failed(id, error),
            }
        }
    }

    fn try_refused(&mut self, id: RequestId) {
        let Some(request) = self.requests.get_mut(&id) else {
            return;
        };
        if request.spec.is_try() {
            let cause = match request.spec.names.len() {
                1 => "it is held or waited for".to_owned(),
                n => format!("it, or another of these {n} names, is held or waited for"),
            };
            return self.fail_request(id, Error::new(ErrorKind::Busy, cause));
        }
        request.seen_busy = true;
        self.reset_request(id);
        self.wait_for_next_name(id);
    }

    /// A try that met an outage is repeated, and then becomes a wait if the request has time left.
    /// Any other failure is the request's.
    pub(super) fn step_failed(&mut self, id: RequestId, error: Error) {
        let Some(request) = self.requests.get(&id) else {
            return;
        };
        let failures = match request.step {
            Step::Trying { failures, .. } if error.is_outage() => failures + 1,
            _ => return self.fail_request(id, error),
        };
        let now = Moment::now();
        let next_try = now + self.timing.pause(failures);
        if failures < Timing::PROMPT_ATTEMPTS && next_try < self.try_deadline(request) {
            self.reset_request(id);
            self.set_step(id, Step::Pausing { failures });
        } else if self.has_time_to_wait(request, now) {
            self.reset_request(id);
            self.wait_for_next_name(id);
        } else {
            self.fail_request(id, error);
        }
    }

    fn grant_request(&mut self, id: RequestId) {
        if let Some(request) = self.requests.get_mut(&id) {
            request.finish(Step::Granted);
            self.schedule_first_check(id);
        }
    }

    pub(super) fn fail_request(&mut self, id: RequestId, mut error: Error) {
        let Some(request) = self.requests.get(&id) else {
            return;
        };
        match (&request.step, request.next_name()) {
            (Step::Failed(_), _) => return,
            (Step::Waiting(_), Some(name)) => error = error.on_lock(name),
            _ => {}
        }
        self.reset_request(id);
        if let Some(request) = self.requests.get_mut(&id) {
            request.finish(Step::Failed(error));
        }
    }

    /// Ends a request's wait or try, and gives back all that it has been granted.
    pub(super) fn reset_request(&mut self, id: RequestId) {
        self.set_due(id, None);
        let Some(request) = self.requests.get_mut(&id) else {
            return;
        };
        let step = std::mem::replace(&mut request.step, Step::Idle);
        let name = request.next_name().cloned();
        let entries = std::mem::take(&mut request.entries);
        match (step, name) {
            (Step::Trying { id, .. }, _) => drop(self.remove_try(id)),
            (Step::Waiting(waiter), Some(name)) => drop(self.remove_waiter(&name, waiter)),
            _ => {}
        }
        for entry in &entries {
            self.leave(entry);
        }
    }
}
