//! Reading a lock's queue, and a claim's place in it.

use fencelock_core::Result;
use fencelock_core::store::{Claim, Fit, Share};
use futures_util::future::try_join_all;
use zookeeper_client as zk;

use crate::error::{malformed, translate};
use crate::ledger::Node;
use crate::session::{CLAIMS_PER_REQUEST, Session};
use crate::{entry, keys};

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
    /// The names of its claims, holders first.
    pub(crate) claims: Vec<String>,
    /// The sequence number that the next claim will get.
    pub(crate) next: u32,
    /// The claim that was asked about, if it is there.
    pub(crate) subject: Option<(Vec<u8>, zk::Stat)>,
}

/// Where a claim stands.
pub(crate) enum Standing {
    /// It holds the lock, with this rising number.
    Holds(u64),
    /// It waits, and the claim with this path is in its way.
    Behind(String),
    Gone,
}

impl View {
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
        let (path, subject) = match subject {
            Subject::Lock(path) => (path, None),
            Subject::Claim(path) => (keys::split(path).0, data(replies.next())?),
        };
        let (Some(zk::MultiReadResult::Children { children }), Some((lock, stat))) =
            (found(children)?, data(lock)?)
        else {
            return Ok(Self::default());
        };
        let count = children.len();
        let claims = entry::queue(children, keys::is_mutex(path));
        // The sequence counts the children ever created, and `cversion` also those deleted.
        let next = stat
            .cversion
            .wrapping_add(stat.num_children)
            .cast_unsigned()
            / 2;
        Ok(Self {
            exists: true,
            disposable: lock == keys::OURS && claims.len() == count,
            claims,
            next,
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

    /// Where the claim stands that `view` was read for.
    pub(crate) async fn standing(
        &self,
        claim: &Claim,
        path: &str,
        view: &View,
    ) -> Result<Standing> {
        let (lock, child) = keys::split(path);
        let place = view.claims.iter().position(|claim| claim == child);
        let (Some(place), Some((_, stat))) = (place, &view.subject) else {
            return Ok(Standing::Gone);
        };
        Ok(
            match self.obstacle(claim, lock, &view.claims[..place]).await? {
                Some(other) => Standing::Behind(other),
                None => Standing::Holds(number(stat).ok_or_else(malformed)?),
            },
        )
    }

    /// The path of a claim among `ahead` that keeps this one from holding: for a reader the nearest
    /// writer, and for a claim that takes everything the one just before it.
    pub(crate) async fn obstacle(
        &self,
        claim: &Claim,
        lock: &str,
        ahead: &[String],
    ) -> Result<Option<String>> {
        let (kind, share) = (claim.name.kind(), claim.share);
        if !kind.is_shared() {
            return Ok(ahead.last().map(|child| format!("{lock}/{child}")));
        }
        let Fit::Behind(range) = share.fit(&entry::shares(kind, ahead, share.capacity()))? else {
            return Ok(None);
        };
        let child = &ahead[range.start];
        let path = format!("{lock}/{child}");
        // Only a writer that holds can have been downgraded, which its name does not show.
        if share == Share::READ
            && range == (0..1)
            && entry::share(kind, child) == Some(Share::WRITE)
        {
            let client = self.client().await?;
            return match client.promptly(client.get_data(&path)).await {
                Ok((data, _)) => Ok((!entry::is_downgraded(&data)).then_some(path)),
                Err(zk::Error::NoNode) => Ok(None),
                Err(error) => Err(translate(error)),
            };
        }
        Ok(Some(path))
    }
}
