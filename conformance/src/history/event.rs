//! What a history is made of: the things that workers and faults did, each with its time.

use std::fmt;
use std::time::Duration;

use fencelock_core::{Fault, Token};
use serde::{Deserialize, Serialize};

/// A reading of the monotonic clock that all processes of a run share, in nanoseconds.
pub type Nanos = u64;

/// Unique in a history. It is also the item that the guard's holder adds to the sets.
pub type GuardId = u64;

/// One line of a history.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// When it happened.
    pub at: Nanos,
    /// What happened.
    pub event: Event,
}

/// What a worker, the schedule or the final inspection saw.
///
/// A guard is *valid* from its [`Granted`](Self::Granted) to its last [`Held`](Self::Held). For
/// both, read the clock first and call `is_held()` second. Lost is final, so `is_held()` was then
/// true throughout, however long the process was paused in between and whenever it was killed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Event {
    /// A new owner's request returned a guard.
    Granted {
        /// The guard.
        guard: GuardId,
        /// Who asked. A process that replaces a killed one takes over its number.
        worker: usize,
        /// How it asked.
        style: Style,
        /// Each name with its token. In a history, no two kinds of lock have the same name.
        tokens: Vec<(String, Token)>,
        /// What `is_held()` said.
        held: bool,
    },
    /// The owner of a guard with one name took that name again.
    Reentered {
        /// The first guard, which stands for both from now on.
        guard: GuardId,
        /// The second one's token.
        token: Token,
    },
    /// A writer is about to call `downgrade`. From now on its guard counts as a reader's.
    Downgrading {
        /// The guard, which stands for the reader's too.
        guard: GuardId,
    },
    /// `is_held()` was true.
    Held {
        /// The guard.
        guard: GuardId,
    },
    /// The holder is about to write a set back. Unless an answer follows, the outcome is unknown.
    Writing {
        /// The guard.
        guard: GuardId,
        /// The set, which has its lock's name.
        name: String,
    },
    /// The holder heard the resource's answer, to its write or to a stamp that came too late.
    Answered {
        /// The guard.
        guard: GuardId,
        /// The set.
        name: String,
        /// Whether the write was acknowledged, rather than rejected for its token.
        accepted: bool,
    },
    /// The guard is gone.
    Released {
        /// The guard.
        guard: GuardId,
        /// What the holder knows of that.
        outcome: Release,
    },
    /// An election's stream of changes reported a leader.
    Observed {
        /// Who listens.
        worker: usize,
        /// Differs for each stream of the history.
        stream: u64,
        /// The election.
        name: String,
        /// The leader's term.
        term: Token,
        /// The leader's value. A candidate campaigns with the id that its guard is to have.
        value: String,
    },
    /// A request failed, and not because the lock was busy. It may have reached the store.
    Failed {
        /// Who asked.
        worker: usize,
        /// The error's message.
        error: String,
    },
    /// A fault has taken effect.
    Struck {
        /// Its number, unique in the history.
        fault: usize,
        /// What it does.
        kind: FaultKind,
        /// The worker that it hit, or `None` for all.
        worker: Option<usize>,
        /// The last moment at which it surely had not taken effect.
        since: Nanos,
        /// The guards that were kept waiting for it.
        aimed_at: Vec<GuardId>,
    },
    /// Nothing of a fault is left that the store and its clients cannot overcome alone.
    Healed {
        /// Its number.
        fault: usize,
    },
    /// After all work, and with the workers still connected, a new client tried a lock.
    Probed {
        /// The lock.
        name: String,
        /// Whether it got it.
        free: bool,
    },
    /// What a set held after all work.
    Contents {
        /// The set.
        name: String,
        /// Its items.
        items: Vec<GuardId>,
    },
    /// When the request began that returned a guard. It follows [`Granted`](Self::Granted), and may
    /// be left out.
    Asked {
        /// The guard.
        guard: GuardId,
        /// A moment before the request.
        since: Nanos,
    },
    /// The store confirmed that it has recorded the slot of a guard from `once`.
    SlotDone {
        /// The guard.
        guard: GuardId,
    },
}

/// How a lock was asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Style {
    /// One name, in the default order or by a try.
    Single,
    /// One name, in fair order.
    Fair,
    /// One name, twice by one owner.
    Reentrant,
    /// Several names.
    Multi,
    /// A read lock. Its holder adds to no set.
    Read,
    /// A write lock.
    Write,
    /// A write lock that is to be downgraded.
    Downgrade,
    /// A part of a semaphore. Its holder adds to no set.
    Permits {
        /// How many.
        permits: u32,
        /// How many the semaphore has.
        capacity: u32,
    },
    /// The lead in an election.
    Campaign,
    /// A mutex, to run a slot that is not done.
    Once {
        /// The slot.
        slot: u64,
    },
    /// A mutex, by the ticket of a guard that was detached. Its holder adds to no set.
    Resumed {
        /// The guard that was detached.
        from: GuardId,
    },
    /// A term of `lead`, which is valid for as long as its job runs.
    Lead,
    /// A mutex of `fencelock run`, which is valid for as long as its child process runs.
    Command,
    /// A mutex whose set is in the store's own database, under the store's fence and no token.
    Fenced,
}

impl Style {
    /// The styles that take mutexes.
    pub const MUTEX: [Self; 4] = [Self::Single, Self::Fair, Self::Reentrant, Self::Multi];

    /// Whether others may hold the name at the same time, from the grant on.
    pub fn is_shared(self) -> bool {
        matches!(self, Self::Read | Self::Permits { .. })
    }
}

/// How a guard went.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Release {
    /// `unlock` succeeded.
    Confirmed,
    /// It was dropped, which tells nothing.
    Dropped,
    /// `unlock` said that the lock was lost.
    Lost,
    /// The store did not confirm.
    Unknown,
}

/// What a fault does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FaultKind {
    /// A worker gets SIGKILL.
    KillClient,
    /// A worker gets SIGSTOP.
    FreezeClient,
    /// A worker's traffic is held back, silently.
    Partition,
    /// A worker's traffic is slow.
    Delay,
    /// A worker's requests arrive, and its connections break before the replies do.
    DropReplies,
    /// A worker's connections break.
    Reset,
    /// The only server gets SIGSTOP.
    FreezeServer,
    /// Every server gets SIGKILL, and starts again on its data.
    Restart,
    /// A node that does not lead gets SIGKILL.
    KillFollower,
    /// The leader or primary gets SIGKILL.
    KillLeader,
    /// The leader or primary gets SIGSTOP.
    FreezeLeader,
    /// A frozen leader goes on, after another has taken over.
    ThawLeader,
    /// A worker's requests are held back, and what the servers send still arrives.
    HoldRequests,
    /// A worker's requests arrive, and what the servers send is held back.
    HoldReplies,
    /// A worker's wall clock jumps, and later jumps back.
    StepClock,
    /// A node that does not lead is cut off from the other servers, but not from clients.
    IsolateFollower,
    /// The leader or primary is cut off likewise.
    IsolateLeader,
    /// The leader hears nothing from the other servers, which still hear it.
    DeafenLeader,
    /// Slots of a Redis Cluster move to another shard.
    MoveSlots,
    /// The servers' disk or memory is full.
    FillUp,
    /// The workers' password changes.
    RotatePassword,
    /// The namespace is switched to the workers' other store.
    Switch,
}

impl FaultKind {
    /// What a store must declare for this to excuse an overlap. Nothing excuses the others.
    pub fn declared_as(self) -> Option<Fault> {
        match self {
            Self::DropReplies | Self::Reset => Some(Fault::ConnectionReset),
            Self::Restart => Some(Fault::Restart),
            Self::KillLeader
            | Self::FreezeLeader
            | Self::ThawLeader
            | Self::IsolateLeader
            | Self::DeafenLeader => Some(Fault::Failover),
            Self::KillClient
            | Self::FreezeClient
            | Self::Partition
            | Self::Delay
            | Self::FreezeServer
            | Self::KillFollower
            | Self::HoldRequests
            | Self::HoldReplies
            | Self::StepClock
            | Self::IsolateFollower
            | Self::MoveSlots
            | Self::FillUp
            | Self::RotatePassword
            | Self::Switch => None,
        }
    }
}

impl fmt::Display for FaultKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::KillClient => "client killed",
            Self::FreezeClient => "client frozen",
            Self::Partition => "client partitioned",
            Self::Delay => "traffic delayed",
            Self::DropReplies => "replies dropped",
            Self::Reset => "connections reset",
            Self::FreezeServer => "server frozen",
            Self::Restart => "all servers restarted",
            Self::KillFollower => "follower killed",
            Self::KillLeader => "leader killed",
            Self::FreezeLeader => "leader frozen",
            Self::ThawLeader => "old leader thawed",
            Self::HoldRequests => "requests held back",
            Self::HoldReplies => "replies held back",
            Self::StepClock => "wall clock stepped",
            Self::IsolateFollower => "follower cut off",
            Self::IsolateLeader => "leader cut off",
            Self::DeafenLeader => "leader cut off one way",
            Self::MoveSlots => "slots moved",
            Self::FillUp => "disk or memory full",
            Self::RotatePassword => "password rotated",
            Self::Switch => "store switched",
        })
    }
}

pub(super) fn nanos(duration: Duration) -> Nanos {
    Nanos::try_from(duration.as_nanos()).unwrap_or(Nanos::MAX)
}
