//! What a client has heard of its waiting claims and of elections.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use fencelock_core::store::ClaimId;
use fencelock_kit::locked;
use tokio::sync::{broadcast, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

/// About one claim.
#[derive(Default)]
pub(crate) struct News {
    pub(crate) granted: Option<u64>,
    /// When it should next ask the server.
    pub(crate) due: Option<Instant>,
    /// It is among the first hundred of its queue, as far as the server has told.
    pub(crate) is_near_front: bool,
    /// The end of the connection that queued it. Its first wait takes this, and need not ask.
    pub(crate) listening_until: Option<CancellationToken>,
}

impl News {
    pub(crate) fn ask_within(&mut self, delay: Duration) {
        self.due = self
            .due
            .into_iter()
            .chain(Instant::now().checked_add(delay))
            .min();
    }
}

pub(crate) struct NewsBoard {
    /// From before a claim is sent, so that no notification is missed, until it is released or
    /// granted at once.
    claims: Mutex<HashMap<ClaimId, watch::Sender<News>>>,
    /// The keys of elections whose leader may have changed.
    pub(crate) elections: broadcast::Sender<String>,
}

impl NewsBoard {
    pub(crate) fn new() -> Self {
        Self {
            claims: Mutex::default(),
            elections: broadcast::Sender::new(64),
        }
    }

    pub(crate) fn len(&self) -> usize {
        locked(&self.claims).len()
    }

    pub(crate) fn about(&self, claim: ClaimId) -> watch::Sender<News> {
        locked(&self.claims).entry(claim).or_default().clone()
    }

    pub(crate) fn update(&self, claim: ClaimId, change: impl FnOnce(&mut News)) {
        if let Some(news) = locked(&self.claims).get(&claim) {
            news.send_modify(change);
        }
    }

    pub(crate) fn forget(&self, claim: ClaimId) {
        locked(&self.claims).remove(&claim);
    }

    /// Takes a notification: `granted CLAIM NUMBER`, `ask CLAIM MILLISECONDS` or `leader KEY`.
    pub(crate) fn post(&self, payload: &str) -> Option<()> {
        let (verb, rest) = payload.split_once(' ')?;
        if verb == "leader" {
            return self.elections.send(rest.to_owned()).ok().map(drop);
        }
        let (claim, figure) = rest.split_once(' ')?;
        let (claim, figure) = (crate::format::parse_id(claim)?, figure.parse().ok()?);
        self.update(claim, |news| match verb {
            "granted" => news.granted = Some(figure),
            _ => {
                news.is_near_front = true;
                news.ask_within(Duration::from_millis(figure));
            }
        });
        Some(())
    }
}
