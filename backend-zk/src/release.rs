//! Removing claims, and lowering their share.

use fencelock_core::Result;
use fencelock_core::store::{Claim, Released};
use futures_util::future::join_all;
use zookeeper_client as zk;

use crate::error::translate;
use crate::ledger::Node;
use crate::queue::Subject;
use crate::session::{CLAIMS_PER_REQUEST, Session};
use crate::{entry, keys};

/// Takes claims out of the ledger however their release ends, and leaves the rest to the sweep.
struct Releasing<'a> {
    session: &'a Session,
    claims: &'a [Claim],
    done: bool,
}

impl Drop for Releasing<'_> {
    fn drop(&mut self) {
        let mut ledger = self.session.ledger();
        self.claims.iter().for_each(|claim| ledger.forget(claim.id));
        if !self.done {
            self.session.sweep_soon();
        }
    }
}

impl Session {
    pub(crate) async fn release(&self, claims: &[Claim]) -> Vec<Result<Released>> {
        let mut releasing = Releasing {
            session: self,
            claims,
            done: false,
        };
        let mut nodes: Vec<Result<Option<Node>>> = {
            let mut ledger = self.ledger();
            claims
                .iter()
                .map(|c| Ok(ledger.begin_release(c.id)))
                .collect()
        };
        self.search(claims, &mut nodes).await;

        let found = claims.iter().zip(&nodes);
        let found: Vec<_> = found
            .filter_map(|(claim, node)| Some((claim, node.as_ref().ok()?.as_ref()?)))
            .collect();
        let chunks = found
            .chunks(CLAIMS_PER_REQUEST)
            .map(|chunk| self.remove_all(chunk));
        let mut removed = join_all(chunks).await.into_iter().flatten();
        let results: Vec<_> = (nodes.into_iter())
            .map(|node| {
                node?
                    .and_then(|_| removed.next())
                    .unwrap_or(Ok(Released::Absent))
            })
            .collect();
        releasing.done = results.iter().all(Result::is_ok);
        results
    }

    /// Changing the node's data wakes the readers that watch it. Its path has the claim's id, so
    /// a late request finds no other claim there.
    pub(crate) async fn downgrade(&self, claim: &Claim) -> Result<()> {
        let Some(Node { path, .. }) = self.ledger().node(claim.id).cloned() else {
            return Ok(());
        };
        let (client, data) = (self.client().await?, entry::downgraded(&self.config.holder));
        match client.promptly(client.set_data(&path, &data, None)).await {
            Ok(_) | Err(zk::Error::NoNode) => Ok(()),
            Err(error) => Err(translate(error)),
        }
    }

    /// Looks for the claims whose node is not known, by the id in its name. The reply to their
    /// create was lost, or an earlier release failed, or their session has ended.
    async fn search(&self, claims: &[Claim], nodes: &mut [Result<Option<Node>>]) {
        let unknown: Vec<_> = (claims.iter().zip(nodes))
            .filter(|(_, node)| matches!(node, Ok(None)))
            .collect();
        if unknown.is_empty() {
            return;
        }
        let keys = &self.config.keys;
        let locks: Vec<_> = unknown
            .iter()
            .map(|(claim, _)| keys.lock(&claim.name))
            .collect();
        let subjects: Vec<_> = locks.iter().map(|lock| Subject::Lock(lock)).collect();
        let views = match self.catch_up().await {
            Ok(()) => self.views(&subjects).await,
            Err(error) => Err(error),
        };
        let views =
            views.unwrap_or_else(|error| locks.iter().map(|_| Err(error.clone())).collect());
        for (((claim, node), lock), view) in unknown.into_iter().zip(&locks).zip(views) {
            *node = view.map(|view| {
                let is_it = |child: &&String| entry::id(child) == Some(claim.id);
                let child = view.claims.iter().find(is_it)?;
                Some(view.node(format!("{lock}/{child}")))
            });
        }
    }

    /// Removes nodes in one transaction, or each by itself if that is refused.
    async fn remove_all(&self, nodes: &[(&Claim, &Node)]) -> Vec<Result<Released>> {
        if nodes.len() > 1 {
            match self.delete(nodes, true).await {
                Ok(()) => return vec![Ok(Released::Removed); nodes.len()],
                Err(zk::MultiWriteError::OperationFailed { .. }) => {}
                Err(error) => return vec![failed(error.into()); nodes.len()],
            }
        }
        join_all(nodes.iter().map(|&node| self.remove(node))).await
    }

    async fn remove(&self, node: (&Claim, &Node)) -> Result<Released> {
        let outcome = match self.delete(&[node], true).await {
            // The container must stay: someone has queued up since we last looked.
            Err(zk::MultiWriteError::OperationFailed { index: 1, .. }) => {
                self.delete(&[node], false).await
            }
            outcome => outcome,
        };
        outcome.map_or_else(|error| failed(error.into()), |()| Ok(Released::Removed))
    }

    /// With `tidy`, a container goes with its only claim, so that the next lock is one request.
    async fn delete(
        &self,
        nodes: &[(&Claim, &Node)],
        tidy: bool,
    ) -> Result<(), zk::MultiWriteError> {
        let client = self.line.connection().await?;
        let mut writer = client.new_multi_writer();
        for (claim, node) in nodes {
            writer.add_delete(&node.path, None)?;
            if tidy && node.alone {
                writer.add_delete(keys::split(&node.path).0, None)?;
                self.ledger().forget_crowd(&claim.name);
            } else {
                self.ledger().note_crowd(&claim.name);
            }
        }
        self.commit(&client, writer).await.map(drop)
    }
}

fn failed(error: zk::Error) -> Result<Released> {
    match error {
        zk::Error::NoNode => Ok(Released::Absent),
        error => Err(translate(error)),
    }
}
