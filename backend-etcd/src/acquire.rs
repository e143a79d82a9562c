//! Writes the keys of new claims.

use fencelock_core::store::{Answer, Claim, Request};
use futures_util::future::join_all;

use crate::batch::{Entry, MAX_TAKEN, Outcome, Step};
use crate::connection::Connection;
use crate::error::{Failure, Reply};
use crate::keys::Slot;
use crate::lease::Lease;
use crate::ledger::Place;
use crate::{EtcdStore, number};

impl EtcdStore {
    /// Makes the requests on the current lease.
    pub(crate) async fn place(&self, requests: &[&Request]) -> Vec<Reply<Answer>> {
        let connection = self.members.connection();
        // Keys are chosen before the lease, so that none is used again on an older lease than
        // it last had. A listing of the newer one that lags would vouch for it.
        for claim in requests.iter().flat_map(|request| request.claims()) {
            self.ledger.enter(claim);
        }
        let lease = match self.lease.get_or_grant(&connection, &self.keys).await {
            Ok(lease) => lease,
            Err(failure) => return vec![Err(failure); requests.len()],
        };
        let steps: Vec<_> = (requests.iter())
            .map(|request| self.first_step(request, &lease))
            .collect();
        let outcomes = connection.run(&steps).await;
        let answers: Vec<_> = (requests.iter().zip(outcomes))
            .map(|(request, outcome)| self.answer(request, outcome, &connection, &lease))
            .collect();
        let answers = join_all(answers).await;
        if answers.contains(&Err(Failure::LeaseGone)) {
            self.lease.discard(&lease);
            self.lease_lost.notify_one();
        }
        answers
    }

    fn first_step(&self, request: &Request, lease: &Lease) -> Step<'_> {
        match request {
            Request::Queue(claim) => Step::Join(self.entry(&self.ledger.enter(claim), lease)),
            Request::Try(claims) => self.take(&claims[..claims.len().min(MAX_TAKEN)], lease),
        }
    }

    fn take(&self, claims: &[Claim], lease: &Lease) -> Step<'_> {
        let entries = claims
            .iter()
            .map(|claim| self.entry(&self.ledger.enter(claim), lease));
        Step::Take(entries.collect())
    }

    pub(crate) fn entry(&self, slot: &Slot, lease: &Lease) -> Entry<'_> {
        Entry {
            queue: self.keys.queue(&slot.name),
            key: self.keys.key(slot),
            value: &self.holder,
            lease: lease.id,
        }
    }

    async fn answer(
        &self,
        request: &Request,
        first: Reply<Outcome>,
        connection: &Connection,
        lease: &Lease,
    ) -> Reply<Answer> {
        if let Err(Failure::Denied(_)) = first {
            // Their deletion would be denied too.
            self.ledger.declined(request.claims());
        }
        let first = first?;
        match request {
            Request::Try(claims) => self.finish_try(claims, first, connection, lease).await,
            Request::Queue(claim) => {
                let place = Place {
                    revision: first.revision,
                    ahead: first.found.map(|ahead| ahead.into_key_value().0),
                };
                self.ledger.set_place(claim, place);
                Ok(match first.was_free {
                    true => Answer::Granted(vec![number(first.revision)?], lease.life()),
                    false => Answer::Queued(lease.life()),
                })
            }
        }
    }

    /// A try of more names than one transaction holds takes them in parts, in their sorted order,
    /// and gives the earlier parts back if one is busy.
    async fn finish_try(
        &self,
        claims: &[Claim],
        first: Outcome,
        connection: &Connection,
        lease: &Lease,
    ) -> Reply<Answer> {
        let mut first = Some(first);
        let mut revisions = Vec::with_capacity(claims.len());
        for part in claims.chunks(MAX_TAKEN) {
            let outcome = match first.take() {
                Some(outcome) => outcome,
                None => connection.run_one(&self.take(part, lease)).await?,
            };
            if !outcome.was_free {
                let (taken, untaken) = claims.split_at(revisions.len());
                self.ledger.declined(untaken);
                let taken = Vec::from_iter(taken.iter().map(|claim| claim.id));
                let given_back = self.delete(connection, &taken).await;
                given_back.into_iter().collect::<Reply<Vec<_>>>()?;
                return Ok(Answer::Busy);
            }
            revisions.resize(revisions.len() + part.len(), outcome.revision);
        }
        for (claim, &revision) in claims.iter().zip(&revisions) {
            let ahead = None;
            self.ledger.set_place(claim, Place { revision, ahead });
        }
        let numbers = revisions.into_iter().map(number).collect::<Reply<_>>()?;
        Ok(Answer::Granted(numbers, lease.life()))
    }
}
