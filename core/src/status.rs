use std::fmt;

use serde::{Deserialize, Serialize};

use crate::kind::Kind;
use crate::store::{Load, Share};
use crate::token::Token;

/// What a store knew about one name when it was asked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// The lock's name.
    pub name: String,
    /// The kind of lock.
    pub kind: Kind,
    /// Whether anyone holds it.
    pub held: bool,
    /// The token that the store granted; of several holders, to the first. After hand-overs inside
    /// another process, the present holder's is up to 255 greater.
    pub token: Option<Token>,
    /// Who holds it, or the first who does. `None` if it is free, if another lock library holds
    /// it, or if the store cannot tell.
    pub holder: Option<Holder>,
    /// The places in the store's queue. A client's tasks that wait in the default order share one.
    pub waiters: Option<usize>,
    /// How a lock of another kind than the mutex is held. `None` if it is free, or if the store
    /// cannot tell.
    pub usage: Option<Usage>,
}

/// How a read-write lock, a semaphore or an election is held.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "mode", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Usage {
    /// Readers hold it.
    Read {
        /// How many.
        readers: usize,
    },
    /// A writer holds it.
    Write,
    /// Some of its permits are out.
    Permits {
        /// How many.
        taken: u32,
        /// How many it has.
        capacity: u32,
        /// Among how many guards they are divided.
        holders: usize,
    },
    /// It has a leader.
    Leader {
        /// What the leader campaigned with. Another process chose the text.
        value: String,
    },
}

impl Usage {
    pub(crate) fn of(kind: Kind, load: Option<Load>, value: Option<String>) -> Option<Self> {
        match kind {
            Kind::Mutex => None,
            Kind::ReadWrite => load.map(|load| match load.share {
                Share::WRITE => Self::Write,
                _ => Self::Read {
                    readers: load.holders,
                },
            }),
            Kind::Semaphore => load.map(|Load { holders, share }| Self::Permits {
                taken: share.weight(),
                capacity: share.capacity(),
                holders,
            }),
            Kind::Election => value.map(|value| Self::Leader { value }),
        }
    }
}

/// The process behind a claim.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Holder {
    /// Its host name.
    pub host: String,
    /// Its process id.
    pub pid: u32,
    /// The `label` in its configuration.
    pub label: Option<String>,
}

impl Holder {
    pub(crate) fn this_process(label: Option<String>) -> Self {
        Self {
            host: gethostname::gethostname().to_string_lossy().into_owned(),
            pid: std::process::id(),
            label,
        }
    }

    /// The text that a store keeps with a claim: one line of JSON. This is a stored format.
    pub fn encode(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    /// Reads what [`encode`](Self::encode) wrote. Anything else gives `None`.
    pub fn decode(stored: &[u8]) -> Option<Self> {
        serde_json::from_slice(stored).ok()
    }
}

/// Escapes control characters, since another process chose the text.
impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "pid {} on {}", self.pid, self.host.escape_debug())?;
        match &self.label {
            Some(label) => write!(f, " ({})", label.escape_debug()),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holder_matches_the_stored_format() {
        let stored = r#"{"host":"web-1","pid":42,"label":"a\nb"}"#;
        let holder = Holder::decode(stored.as_bytes()).unwrap();
        assert_eq!(holder.encode(), stored);
        assert_eq!(holder.to_string(), r"pid 42 on web-1 (a\nb)");
        assert_eq!(Holder::decode(b"10.0.0.1"), None);
    }
}
