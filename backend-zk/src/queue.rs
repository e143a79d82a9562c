//! Reading a lock's queue, and waiting in it.

use fencelock_core::Result;
use fencelock_core::store::{Claim, Waited};
use futures_util::future::try_join_all;
use zookeeper_client as zk;

use crate::error::{malformed, translate};
use crate::keys;
use crate::ledger::Node;
use crate::session::{CLAIMS_PER_REQUEST, Session};

/// What to read: a lock's node, and perhaps one of its claims.
#[derive(Clone, Copy)]
pub(crate) enum Subject<'a> {
    Lock(&'a str),
    Claim(&'a str),
}

/// A lock's node at one moment. The default is a node that does not exist.
#[derive(Default)]
pub(crate) struct View {
    pub(crate) exists: bool,
    /// fencelock made it, and its children are all claims.
    pub(crate) disposable: bool,
    /// The names of its claims, holder first.
    pub(crate) claims: Vec<String>,
    /// The claim that was asked about, if it is there.
    pub(crate) subject: Option<(Vec<u8>, zk::Stat)>,
}

/// Where a claim stands.
pub(crate) enum Standing {
    /// It holds the lock, with this rising number.
    Head(u64),
    /// It waits behind the claim with this path.
    Behind(String),
    Gone,
}

impl View {
    /// Where the claim stands that this view was read for.
    pub(crate) fn standing(&self, path: &str) -> Result<Standing> {
        let (lock, child) = keys::split(path);
        let place = self.claims.iter().position(|claim| claim == child);
        Ok(match (place, &self.subject) {
            (Some(0), Some((_, stat))) => Standing::Head(number(stat).ok_or_else(malformed)?),
            (Some(place), Some(_)) => {
                Standing::Behind(format!("{lock}/{}", self.claims[place - 1]))
            }
            _ => Standing::Gone,
        })
    }

    /// The node of a claim that is in this view.
    pub(crate) fn node(&self, path: String) -> Node {
        let alone = self.disposable && self.claims.len() == 1;
        Node { path, alone }
    }

    fn parse(
        subject: Subject<'_>,
        replies: &mut impl Iterator<Item = zk::MultiReadResult>,
    ) -> Result<Self> {
        let (children, lock) = (replies.next(), replies.next());
        let subject = match subject {
            Subject::Lock(_) => None,
            Subject::Claim(_) => data(replies.next())?,
        };
        let (Some(zk::MultiReadResult::Children { children }), Some((lock, _))) =
            (found(children)?, data(lock)?)
        else {
            return Ok(Self::default());
        };
        let count = children.len();
        let claims = keys::queue(children);
        Ok(Self {
            exists: true,
            disposable: lock == keys::OURS && claims.len() == count,
            claims,
            subject,
        })
    }
}

/// A node's rising number: the zxid that created it. Claims queue in the order of their creation,
/// and unlike the sequence number, the zxid does not start again with each new container.
pub(crate) fn number(stat: &zk::Stat) -> Option<u64> {
    u64::try_from(stat.czxid).ok().filter(|&zxid| zxid > 0)
}

fn found(reply: Option<zk::MultiReadResult>) -> Result<Option<zk::MultiReadResult>> {
    match reply.ok_or_else(malformed)? {
        zk::MultiReadResult::Error {
            err: zk::Error::NoNode,
        } => Ok(None),
        zk::MultiReadResult::Error { err } => Err(translate(err)),
        reply => Ok(Some(reply)),
    }
}

fn data(reply: Option<zk::MultiReadResult>) -> Result<Option<(Vec<u8>, zk::Stat)>> {
    match found(reply)? {
        Some(zk::MultiReadResult::Data { data, stat }) => Ok(Some((data, stat))),
        Some(_) => Err(malformed()),
        None => Ok(None),
    }
}

impl Session {
    /// Reads many locks, with one result for each.
    pub(crate) async fn views(&self, subjects: &[Subject<'_>]) -> Result<Vec<Result<View>>> {
        let chunks = subjects
            .chunks(CLAIMS_PER_REQUEST)
            .map(|chunk| self.read(chunk));
        let views = try_join_all(chunks).await.map_err(translate)?;
        Ok(views.into_iter().flatten().collect())
    }

    pub(crate) async fn view(&self, subject: Subject<'_>) -> Result<View> {
        self.views(&[subject]).await?.pop().ok_or_else(malformed)?
    }

    async fn read(&self, subjects: &[Subject<'_>]) -> Result<Vec<Result<View>>, zk::Error> {
        let client = self.line.connection().await?;
        let mut reader = client.new_multi_reader();
        for subject in subjects {
            let (lock, claim) = match *subject {
                Subject::Lock(lock) => (lock, None),
                Subject::Claim(claim) => (keys::split(claim).0, Some(claim)),
            };
            reader.add_get_children(lock)?;
            reader.add_get_data(lock)?;
            claim.map_or(Ok(()), |claim| reader.add_get_data(claim))?;
        }
        let mut replies = client.promptly(reader.commit()).await?.into_iter();
        let views = subjects
            .iter()
            .map(|&subject| View::parse(subject, &mut replies));
        Ok(views.collect())
    }

    /// Brings our server up to date with the leader, so that the next read is not stale.
    pub(crate) async fn catch_up(&self) -> Result<()> {
        let client = self.client().await?;
        client.promptly(client.sync("/")).await.map_err(translate)
    }

    /// Watches the claim just ahead, until there is none.
    pub(crate) async fn wait(&self, claim: &Claim) -> Result<Waited> {
        let Some(Node { path, .. }) = self.ledger().node(claim.id).cloned() else {
            return Ok(Waited::Gone);
        };
        let mut ahead = self.ledger().take_ahead(claim.id);
        loop {
            if let Some(ahead) = &ahead {
                // `exists` would leave a watch on a node that is gone for good. Dropping the
                // watcher, or the unanswered request, removes the watch from the server.
                let client = self.client().await?;
                match client.get_and_watch_data(ahead).await {
                    Ok((_, _, watcher)) => client.until_fired(watcher).await,
                    Err(zk::Error::NoNode) => {}
                    Err(error) => return Err(translate(error)),
                }
            }
            // The claim ahead may have been a waiter that left, so its end grants nothing.
            let view = self.view(Subject::Claim(&path)).await?;
            let known = self.ledger().contains(claim.id);
            match view.standing(&path)? {
                Standing::Behind(other) => ahead = Some(other),
                Standing::Head(number) if known => {
                    self.ledger().locate(claim.id, view.node(path), None);
                    return Ok(Waited::Granted(number));
                }
                Standing::Head(_) | Standing::Gone => return Ok(Waited::Gone),
            }
        }
    }
}
