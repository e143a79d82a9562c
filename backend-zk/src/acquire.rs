//! Making claims.
//!
//! A free name normally has no node, so one transaction that creates the lock's container and the
//! claim in it both takes the lock and proves that nobody is ahead. A whole batch shares that
//! transaction. Only where the container exists does a claim join it and read its place.

use std::hash::{BuildHasher, RandomState};

use fencelock_core::store::{Answer, Claim, Request};
use fencelock_core::{Error, ErrorKind, Result};
use futures_util::future::join_all;
use zookeeper_client::{self as zk, CreateMode};

use crate::access::Login;
use crate::error::{malformed, translate, unavailable};
use crate::job::{Job, Plan, Step};
use crate::ledger::Node;
use crate::queue::{self, Standing, Subject, View};
use crate::session::Session;
use crate::{entry, keys};

/// The server drops the connection on a request above `jute.maxbuffer`, by default 1 MB.
const MAX_REQUEST_BYTES: usize = 960 * 1024;
/// The most that a claim adds to a transaction beside its paths and its data: headers, and
/// ACLs that name no user.
const CLAIM_OVERHEAD: usize = 192;

/// How often a batch is sent as one, and how often each request that is left is then sent alone.
const ROUNDS_TOGETHER: usize = 3;
const ROUNDS_ALONE: usize = 32;

/// A claim's node, just created. It has a number if it is known to hold the lock.
struct Created<'a> {
    claim: &'a Claim,
    path: String,
    number: Option<u64>,
}

impl Session {
    pub(crate) async fn acquire(&self, requests: &[Request]) -> Vec<Result<Answer>> {
        let mut jobs: Vec<_> = requests.iter().map(|r| self.admit(r)).collect();
        let (mut batches, mut room) = (Vec::<Vec<_>>::new(), 0);
        for job in jobs.iter_mut().filter(|job| job.outcome.is_none()) {
            match batches.last_mut() {
                Some(batch) if job.bytes <= room => {
                    room -= job.bytes;
                    batch.push(job);
                }
                _ => {
                    room = MAX_REQUEST_BYTES - job.bytes;
                    batches.push(vec![job]);
                }
            }
        }
        join_all(
            batches
                .into_iter()
                .map(|batch| self.settle(batch, ROUNDS_TOGETHER)),
        )
        .await;
        let left = jobs.iter_mut().filter(|job| job.outcome.is_none());
        join_all(left.map(|job| self.settle(vec![job], ROUNDS_ALONE))).await;

        let answers = jobs.into_iter().map(|job| {
            if let Some(Ok(Answer::Busy)) = job.outcome {
                let mut ledger = self.ledger();
                job.steps
                    .iter()
                    .for_each(|step| ledger.forget(step.claim.id));
            }
            let churn = || Err(unavailable("the lock's node kept coming and going"));
            job.outcome.unwrap_or_else(churn)
        });
        answers.collect()
    }

    /// Checks a request against the limits, and enters its claims in the ledger.
    fn admit<'a>(&self, request: &'a Request) -> Job<'a> {
        let crowded = matches!(request, Request::Queue(c) if self.ledger().is_crowded(&c.name));
        let step = |claim: &'a Claim| Step {
            claim,
            path: self.config.keys.claim(claim),
            plan: if crowded { Plan::Join } else { Plan::Create },
        };
        let steps: Vec<_> = request.claims().iter().map(step).collect();
        let acls = 2 * self.config.login.as_ref().map_or(0, Login::acl_len);
        let fixed = self.config.holder.len() + acls + CLAIM_OVERHEAD;
        let size = |step: &Step| {
            let value = step.claim.value.as_ref().map_or(0, |value| 1 + value.len());
            2 * step.lock().len() + step.path_len() + value + fixed
        };
        let bytes = steps.iter().map(size).sum();
        let admitted = if bytes > MAX_REQUEST_BYTES {
            let cause = "these names do not fit the 1 MB that ZooKeeper takes in one request; \
                         use fewer or shorter ones";
            Err(Error::new(ErrorKind::LimitExceeded, cause))
        } else {
            let size = |step: &Step| (step.claim.id, step.path_len());
            self.ledger()
                .reserve(&steps.iter().map(size).collect::<Vec<_>>())
        };
        Job {
            request,
            steps,
            bytes,
            surveys: 0,
            outcome: admitted.err().map(Err),
        }
    }

    /// Sends the jobs in one transaction, and again with better plans while it is refused.
    async fn settle(&self, mut jobs: Vec<&mut Job<'_>>, rounds: usize) {
        for round in 0..rounds {
            if let Err(error) = self.attempt(&mut jobs, round >= ROUNDS_TOGETHER).await {
                for job in &mut jobs {
                    job.outcome.get_or_insert_with(|| Err(error.clone()));
                }
            }
            jobs.retain(|job| job.outcome.is_none());
            if jobs.is_empty() {
                return;
            }
        }
    }

    async fn attempt(&self, jobs: &mut [&mut Job<'_>], racing: bool) -> Result<()> {
        let client = self.client().await?;
        let (writer, authors) = self.transaction(&client, jobs).map_err(translate)?;
        let (index, refusal) = match self.commit(&client, writer).await {
            Ok(results) => return self.conclude(jobs, results).await,
            Err(zk::MultiWriteError::OperationFailed { index, source }) => (index, source),
            Err(error) => return Err(translate(error)),
        };
        let &(author, plan) = authors.get(index).ok_or_else(malformed)?;
        match (refusal, &mut *jobs) {
            (zk::Error::NoNode, _) if plan == Plan::Create => self.make_root().await?,
            (zk::Error::NoNode | zk::Error::NodeExists | zk::Error::NotEmpty, [job])
                if job.is_blind() =>
            {
                // A client that locks and unlocks in a tight loop can keep any fixed order of
                // guesses wrong for ever. A coin is right half of the time.
                let heads = || RandomState::new().hash_one(()).is_multiple_of(2);
                let join = if racing { heads() } else { plan.creates() };
                job.steps[0].plan = if join { Plan::Join } else { Plan::Create };
            }
            // The name was free a moment ago, so someone has just claimed it.
            (zk::Error::NodeExists | zk::Error::NotEmpty, jobs)
                if jobs[author].needs_empty_queues() =>
            {
                jobs[author].outcome = Some(Ok(Answer::Busy));
            }
            (zk::Error::NoNode | zk::Error::NodeExists | zk::Error::NotEmpty, jobs) => {
                self.survey(jobs).await?;
            }
            (refusal, jobs) => jobs[author].outcome = Some(Err(translate(refusal))),
        }
        Ok(())
    }

    /// The transaction, and for each of its operations the job and the plan that it serves.
    fn transaction<'c>(
        &self,
        client: &'c zk::Client,
        jobs: &[&mut Job<'_>],
    ) -> Result<(zk::MultiWriter<'c>, Vec<(usize, Plan)>), zk::Error> {
        let config = &self.config;
        let container = config.node(CreateMode::Container);
        let (mut writer, mut authors) = (client.new_multi_writer(), Vec::new());
        for (index, job) in jobs.iter().enumerate() {
            for step @ Step { claim, path, plan } in &job.steps {
                let lock = step.lock();
                if *plan == Plan::Replace {
                    writer.add_delete(lock, None)?;
                    authors.push((index, *plan));
                }
                if plan.creates() {
                    writer.add_create(lock, keys::OURS, &container)?;
                    authors.push((index, *plan));
                }
                let data = entry::data(&config.holder, claim);
                writer.add_create(path, &data, &config.claim_node(claim))?;
                authors.push((index, *plan));
                if let Plan::Follow(sequence) = plan {
                    writer.add_check_version(&format!("{path}{sequence:010}"), -1)?;
                    authors.push((index, *plan));
                }
            }
        }
        Ok((writer, authors))
    }

    /// Plans by what is in the tree now. A try that does not fit ends here, having written nothing
    /// that could make another try fail.
    async fn survey(&self, jobs: &mut [&mut Job<'_>]) -> Result<()> {
        let steps = (jobs.iter()).flat_map(|job| job.steps.iter().map(|step| (step, job.is_try())));
        let steps: Vec<_> = steps.collect();
        let locks: Vec<_> = steps
            .iter()
            .map(|(step, _)| Subject::Lock(step.lock()))
            .collect();
        let views = steps.iter().zip(self.views(&locks).await?);
        let plans: Vec<_> = views
            .map(|(&(step, is_try), view)| self.plan(step, is_try, view))
            .collect();
        let mut plans = join_all(plans).await.into_iter();
        for job in jobs {
            job.surveys += 1;
            for (step, plan) in job.steps.iter_mut().zip(&mut plans) {
                match plan {
                    Ok(Some(plan)) => step.plan = plan,
                    Ok(None) => job.outcome = Some(Ok(Answer::Busy)),
                    Err(error) => job.outcome = Some(Err(error)),
                }
            }
        }
        Ok(())
    }

    /// `None` for a try that does not fit.
    async fn plan(
        &self,
        step: &Step<'_>,
        is_try: bool,
        view: Result<View>,
    ) -> Result<Option<Plan>> {
        let (view, claim) = (view?, step.claim);
        Ok(if !view.exists {
            Some(Plan::Create)
        } else if view.claims.is_empty() && view.disposable {
            Some(Plan::Replace)
        } else if !is_try {
            Some(Plan::Join)
        } else if self
            .obstacle(claim, step.lock(), &view.claims)
            .await?
            .is_some()
        {
            None
        } else if claim.share.weight() == 1 {
            // If it is overtaken and does not fit, then nothing behind it would have.
            Some(Plan::Join)
        } else {
            Some(Plan::Follow(view.next))
        })
    }

    /// Creates the chroot and the namespace, as containers that last as long as this session.
    async fn make_root(&self) -> Result<()> {
        let (config, client) = (&self.config, self.client().await?);
        let (ancestry, pin) = (
            config.keys.ancestry(),
            config.keys.pin(client.session_id().0),
        );
        // From the bottom up, as we may have no right to create what exists already. Each attempt
        // is one transaction, because the server never reaps a container that never had a child.
        for first in (0..ancestry.len()).rev() {
            let mut writer = client.new_multi_writer();
            let containers = ancestry[first..]
                .iter()
                .map(|path| (*path, CreateMode::Container));
            for (path, mode) in containers.chain([(pin.as_str(), CreateMode::Ephemeral)]) {
                (writer.add_create(path, &[], &config.node(mode))).map_err(translate)?;
            }
            match self.commit(&client, writer).await.map_err(zk::Error::from) {
                Ok(_) | Err(zk::Error::NodeExists) => break,
                Err(zk::Error::NoNode) => {}
                Err(error) => return Err(translate(error)),
            }
        }
        Ok(())
    }

    /// Answers the jobs of a committed transaction.
    async fn conclude(
        &self,
        jobs: &mut [&mut Job<'_>],
        results: Vec<zk::MultiWriteResult>,
    ) -> Result<()> {
        let mut creates = results.into_iter().filter_map(|result| match result {
            zk::MultiWriteResult::Create { path, stat } => Some((path, stat)),
            _ => None,
        });
        let mut created = Vec::new();
        for step in jobs.iter().flat_map(|job| &job.steps) {
            // In a transaction, ZooKeeper 3.8.0 gives no stat for an ephemeral node. It gives
            // one for a container, which has the same zxid.
            let container = step.plan.creates().then(|| creates.next()).flatten();
            let number = container.and_then(|(_, stat)| queue::number(&stat));
            let (path, _) = creates.next().ok_or_else(malformed)?;
            let (alone, id) = (step.plan.creates(), step.claim.id);
            let node = Node {
                path: path.clone(),
                alone,
            };
            self.ledger().locate(id, node, None);
            created.push(Created {
                claim: step.claim,
                path,
                number,
            });
        }

        let unsure: Vec<_> = created.iter().filter(|n| n.number.is_none()).collect();
        let subjects: Vec<_> = unsure.iter().map(|n| Subject::Claim(&n.path)).collect();
        let views = unsure.into_iter().zip(self.views(&subjects).await?);
        let places: Vec<_> = views.map(|(node, view)| self.place(node, view)).collect();
        let mut places = join_all(places).await.into_iter();
        let mut created = created.into_iter();
        let mut losers = Vec::new();
        for job in jobs {
            let standings: Vec<_> = (created.by_ref().take(job.steps.len()))
                .map(|node| match node.number {
                    Some(number) => Ok(Some(number)),
                    None => places.next().ok_or_else(malformed)?,
                })
                .collect();
            let numbers = standings.into_iter().collect::<Result<Option<Vec<u64>>>>();
            if job.is_try() && matches!(numbers, Ok(None)) {
                losers.push(job);
                continue;
            }
            job.outcome = Some(numbers.and_then(|numbers| {
                let life = self.vouch(job.request.claims());
                let life = life.ok_or_else(|| unavailable("the answer took longer than ttl"))?;
                Ok(numbers.map_or(Answer::Queued(life), |numbers| {
                    Answer::Granted(numbers, life)
                }))
            }));
        }

        // One transaction made all of a try's claims, so two tries stand in the same order in
        // every queue, and do not make each other lose.
        let withdrawals = losers.into_iter().map(|job| async {
            let released = self.release(job.request.claims()).await;
            let failure = released.into_iter().find_map(Result::err);
            job.outcome = Some(failure.map_or(Ok(Answer::Busy), Err));
        });
        join_all(withdrawals).await;
        Ok(())
    }

    /// Notes where a new claim stands, and returns its number if it holds the lock.
    async fn place(&self, node: &Created<'_>, view: Result<View>) -> Result<Option<u64>> {
        let (claim, path, view) = (node.claim, node.path.clone(), view?);
        let (lock, child) = keys::split(&path);
        if !entry::is_ordered(child) {
            let error = unavailable(format!(
                "{lock} has used up its 2^31 sequence numbers; they start again once its queue is \
                 empty, unless it is a persistent node, which must then be deleted"
            ));
            self.ledger().locate(claim.id, view.node(path), None);
            return Err(error);
        }
        let (number, ahead) = match self.standing(claim, &path, &view).await? {
            Standing::Holds(number) => (Some(number), None),
            Standing::Behind(ahead) => (None, Some(ahead)),
            Standing::Gone => return Err(unavailable("the new claim was removed at once")),
        };
        let mut ledger = self.ledger();
        ledger.locate(claim.id, view.node(path), ahead);
        ledger.note_crowd(&claim.name);
        Ok(number)
    }
}
