//! Packs independent steps into as few transactions as etcd allows.

use etcd_client::{
    Compare, CompareOp, GetOptions, KeyValue, PutOptions, SortOrder, SortTarget, Txn, TxnOp,
    TxnOpResponse,
};
use futures_util::{StreamExt, stream};

use crate::connection::{Connection, header};
use crate::error::{Failure, Reply};

/// The default `--max-txn-ops`. A transaction's longest list and that of one nested in it may
/// have this many entries between them.
const MAX_OPS: usize = 128;
/// Two thirds of the default `--max-request-bytes`, which leaves room for the framing.
const MAX_BYTES: usize = 1 << 20;
/// Keeps a huge batch from filling the server's queue of proposals.
const MAX_UNDER_WAY: usize = 16;
/// The most keys in one [`Step::Take`]. With the longest names and label, they fit `MAX_BYTES`.
pub(crate) const MAX_TAKEN: usize = MAX_OPS - 1;

/// A key to be written, and the prefix of its queue.
pub(crate) struct Entry<'a> {
    pub(crate) queue: String,
    pub(crate) key: String,
    pub(crate) value: &'a str,
    pub(crate) lease: i64,
}

/// One thing to do. The steps of a batch must concern different queues if any of them adds a key.
pub(crate) enum Step<'a> {
    /// Writes all keys if all their queues are empty.
    Take(Vec<Entry<'a>>),
    /// Writes the key, and finds the one ahead of it.
    Join(Entry<'a>),
    /// Puts an existing key on the entry's lease, which keeps its place in the queue. It must
    /// still have this create revision, and live by the lease `from`.
    Move {
        entry: Entry<'a>,
        revision: i64,
        from: i64,
    },
    /// Finds the key and tells nothing of its value.
    Find(String),
    /// Finds the first key in a queue, and counts them all.
    Head(String),
    /// Deletes the key. With a create revision, a proxy that repeats the request cannot make it
    /// delete a later claim on the same key.
    Delete(String, Option<i64>),
}

/// What came of a step.
#[derive(Default)]
pub(crate) struct Outcome {
    /// The create revision of any key that it wrote.
    pub(crate) revision: i64,
    /// Whether its queues were empty.
    pub(crate) was_free: bool,
    pub(crate) found: Option<KeyValue>,
    /// How many keys it counted, moved or deleted.
    pub(crate) count: i64,
}

/// Asks for the key that was created last under a prefix.
pub(crate) fn last_in_queue() -> GetOptions {
    end_of_queue(SortOrder::Descend).with_keys_only()
}

fn end_of_queue(order: SortOrder) -> GetOptions {
    let all = GetOptions::new().with_prefix();
    all.with_sort(SortTarget::Create, order).with_limit(1)
}

impl Entry<'_> {
    fn is_free(&self) -> Compare {
        Compare::create_revision(&*self.queue, CompareOp::Equal, 0).with_prefix()
    }

    fn put(&self) -> TxnOp {
        let options = PutOptions::new().with_lease(self.lease);
        TxnOp::put(&*self.key, self.value, Some(options))
    }

    /// The size of one range and one put.
    fn bytes(&self) -> usize {
        2 * self.queue.len() + self.key.len() + self.value.len()
    }
}

impl Step<'_> {
    fn op(&self) -> TxnOp {
        match self {
            Self::Take(entries) => TxnOp::txn(
                Txn::new()
                    .when(entries.iter().map(Entry::is_free).collect::<Vec<_>>())
                    .and_then(entries.iter().map(Entry::put).collect::<Vec<_>>()),
            ),
            Self::Join(entry) => TxnOp::txn(
                Txn::new()
                    .when([entry.is_free()])
                    .and_then([entry.put()])
                    .or_else([
                        TxnOp::get(&*entry.queue, Some(last_in_queue())),
                        entry.put(),
                    ]),
            ),
            Self::Move {
                entry,
                revision,
                from,
            } => TxnOp::txn(
                Txn::new()
                    .when([
                        Compare::create_revision(&*entry.key, CompareOp::Equal, *revision),
                        Compare::lease(&*entry.key, CompareOp::Equal, *from),
                    ])
                    .and_then([entry.put()]),
            ),
            // Not keys-only: from etcd 3.7 on, such a read leaves out the lease.
            Self::Find(key) => TxnOp::get(&**key, None),
            Self::Head(queue) => TxnOp::get(&**queue, Some(end_of_queue(SortOrder::Ascend))),
            Self::Delete(key, None) => TxnOp::delete(&**key, None),
            Self::Delete(key, Some(revision)) => TxnOp::txn(
                Txn::new()
                    .when([Compare::create_revision(
                        &**key,
                        CompareOp::Equal,
                        *revision,
                    )])
                    .and_then([TxnOp::delete(&**key, None)]),
            ),
        }
    }

    fn first_entry(&self) -> Option<&Entry<'_>> {
        match self {
            Self::Take(entries) => entries.first(),
            Self::Join(entry) | Self::Move { entry, .. } => Some(entry),
            Self::Find(_) | Self::Head(_) | Self::Delete(..) => None,
        }
    }

    /// The length of its longest nested list, and its size in bytes.
    fn size(&self) -> (usize, usize) {
        match self {
            Self::Take(entries) => (entries.len(), entries.iter().map(Entry::bytes).sum()),
            Self::Join(entry) => (2, 2 * entry.bytes()),
            Self::Move { entry, .. } => (2, entry.bytes() + 2 * entry.key.len()),
            Self::Head(queue) => (0, 2 * queue.len()),
            Self::Find(key) | Self::Delete(key, None) => (0, key.len()),
            Self::Delete(key, Some(_)) => (1, 2 * key.len()),
        }
    }

    fn outcome(&self, revision: i64, response: TxnOpResponse) -> Reply<Outcome> {
        let mut outcome = Outcome {
            revision,
            ..Outcome::default()
        };
        match (self, response) {
            (Self::Take(_) | Self::Join(_), TxnOpResponse::Txn(nested)) => {
                outcome.was_free = nested.succeeded();
                if let Some(TxnOpResponse::Get(mut ahead)) =
                    nested.op_responses().into_iter().next()
                {
                    outcome.found = ahead.take_kvs().pop();
                }
            }
            (Self::Find(_) | Self::Head(_), TxnOpResponse::Get(mut range)) => {
                outcome.count = range.count();
                outcome.found = range.take_kvs().pop();
            }
            (Self::Delete(..), TxnOpResponse::Delete(range)) => outcome.count = range.deleted(),
            (Self::Delete(..) | Self::Move { .. }, TxnOpResponse::Txn(nested)) => {
                outcome.count = nested.succeeded().into();
            }
            _ => return Err(Failure::malformed()),
        }
        Ok(outcome)
    }
}

/// Cuts steps into runs that each fit one transaction.
fn pack<'s, 'a>(mut steps: &'s [Step<'a>]) -> Vec<&'s [Step<'a>]> {
    let mut packs = Vec::new();
    while !steps.is_empty() {
        let (mut count, mut nested, mut bytes) = (0, 0, 0);
        let fitting = steps.iter().map(Step::size).take_while(|size| {
            (count, nested, bytes) = (count + 1, size.0.max(nested), bytes + size.1);
            count + nested <= MAX_OPS && bytes <= MAX_BYTES
        });
        let (pack, rest) = steps.split_at(fitting.count().max(1));
        packs.push(pack);
        steps = rest;
    }
    packs
}

impl Connection {
    /// Takes the steps, in no particular order, and gives an outcome for each.
    pub(crate) async fn run(&self, steps: &[Step<'_>]) -> Vec<Reply<Outcome>> {
        let packs = pack(steps).into_iter();
        let runs: Vec<_> = packs.map(|pack| self.run_pack(pack)).collect();
        stream::iter(runs).buffered(MAX_UNDER_WAY).concat().await
    }

    pub(crate) async fn run_one(&self, step: &Step<'_>) -> Reply<Outcome> {
        match (step, self.commit(std::slice::from_ref(step)).await) {
            // A full database refuses every transaction, but still takes a plain delete.
            (Step::Delete(key, _), Err(Failure::Full)) => {
                let range = self
                    .call(|client| async { client.kv_client().delete(&**key, None).await })
                    .await?;
                step.outcome(0, TxnOpResponse::Delete(range))
            }
            (_, outcomes) => outcomes?.pop().ok_or_else(Failure::malformed),
        }
    }

    async fn run_pack(&self, pack: &[Step<'_>]) -> Vec<Reply<Outcome>> {
        if pack.len() > 1 {
            match self.commit(pack).await {
                Ok(outcomes) => return outcomes.into_iter().map(Ok).collect(),
                // The refusal may concern only some of the steps, or only their number.
                Err(Failure::Denied(_) | Failure::RequestTooBig(_)) => {}
                Err(Failure::Full) if matches!(pack, [Step::Delete(..), ..]) => {}
                Err(failure) => return pack.iter().map(|_| Err(failure.clone())).collect(),
            }
        }
        let runs: Vec<_> = pack.iter().map(|step| self.run_one(step)).collect();
        futures_util::future::join_all(runs).await
    }

    async fn commit(&self, steps: &[Step<'_>]) -> Reply<Vec<Outcome>> {
        let ops: Vec<_> = steps.iter().map(Step::op).collect();
        // etcd's quota overlooks nested puts, so ours could grow a database that is already full.
        // This put makes the quota apply, and is never made: with no condition, nothing can fail.
        let counted = steps.iter().find_map(Step::first_entry).map(Entry::put);
        let txn = Txn::new().and_then(ops).or_else(Vec::from_iter(counted));
        let reply = self.txn(txn).await?;
        let revision = header(reply.header())?.revision();
        let responses = reply.op_responses();
        if responses.len() != steps.len() {
            return Err(Failure::malformed());
        }
        (steps.iter().zip(responses))
            .map(|(step, response)| step.outcome(revision, response))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(len: usize) -> Entry<'static> {
        Entry {
            queue: "q".repeat(len),
            key: "k".repeat(len),
            value: "",
            lease: 1,
        }
    }

    fn take(count: usize, len: usize) -> Step<'static> {
        Step::Take((0..count).map(|_| entry(len)).collect())
    }

    fn lengths(steps: impl IntoIterator<Item = Step<'static>>) -> Vec<usize> {
        let steps: Vec<_> = steps.into_iter().collect();
        pack(&steps).iter().map(|pack| pack.len()).collect()
    }

    #[test]
    fn nested_lists_share_the_budget_of_operations() {
        assert_eq!(lengths((0..129).map(|_| Step::Find("k".into()))), [128, 1]);
        assert_eq!(lengths((0..127).map(|_| Step::Join(entry(1)))), [126, 1]);
        assert_eq!(lengths((0..65).map(|_| take(64, 1))), [64, 1]);
        assert_eq!(lengths([take(1, 1), take(MAX_TAKEN, 1)]), [1, 1]);
    }

    #[test]
    fn long_names_are_cut_by_size() {
        assert_eq!(lengths((0..5).map(|_| take(100, 1500))), [2, 2, 1]);
    }
}
