//! The stores that can be run, and which faults and work each can have.

use std::fmt;
use std::sync::LazyLock;
use std::time::Duration;

use clap::ValueEnum;
use clap::builder::PossibleValue;
use fencelock_conformance::history::FaultKind::{self, *};
use fencelock_testbed::{Cut, Kind, Shape, SmallDisk, Topology};

/// A store and the shape of its servers.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Store {
    Served(Kind, &'static Topology),
    File,
}

impl Store {
    /// Every topology of every server, and the embedded store.
    pub(crate) fn all() -> &'static [Self] {
        static ALL: LazyLock<Vec<Store>> = LazyLock::new(|| {
            let topologies = |kind: Kind| {
                kind.topologies()
                    .iter()
                    .map(move |it| Store::Served(kind, it))
            };
            let served = Kind::ALL.into_iter().flat_map(topologies);
            served.chain([Store::File]).collect()
        });
        &ALL
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Served(_, topology) => topology.name,
            Self::File => "file",
        }
    }

    /// Whether each lock costs HTTP requests of its own. Such a store serves a few hundred a second
    /// with both cores, where the others serve thousands.
    pub(crate) fn is_slow(self) -> bool {
        matches!(self.name(), "kubernetes" | "s3")
    }

    /// About how long a worker's task rests between turns.
    pub(crate) fn rest(self) -> Duration {
        Duration::from_millis(if self.is_slow() { 750 } else { 250 })
    }

    pub(crate) fn server_kind(self) -> Option<Kind> {
        match self {
            Self::Served(kind, _) => Some(kind),
            Self::File => None,
        }
    }

    /// Whether the workers log in with a password that the run can change.
    pub(crate) fn has_password(self) -> bool {
        use Kind::{Etcd, MariaDb, MySql, Postgres, Redis};
        matches!(self, Self::Served(Redis | Etcd | MariaDb | MySql | Postgres, topology)
            if !matches!(topology.shape, Shape::Pooled))
    }

    /// Whether its data is on a disk that the run can fill.
    pub(crate) fn has_small_disk(self) -> bool {
        static MAY_MOUNT: LazyLock<bool> = LazyLock::new(|| SmallDisk::mount().is_ok());
        matches!(
            self.name(),
            "mariadb" | "mysql" | "postgres" | "s3" | "file"
        ) && *MAY_MOUNT
    }

    /// What can be scheduled. A frozen leader's thaw follows by itself.
    pub(crate) fn kinds(self) -> Vec<FaultKind> {
        let mut kinds = vec![KillClient, FreezeClient, Switch];
        let can_fill = matches!(self.server_kind(), Some(Kind::Redis | Kind::Etcd));
        kinds.extend(cfg!(target_os = "linux").then_some(StepClock));
        kinds.extend((can_fill || self.has_small_disk()).then_some(FillUp));
        kinds.extend(self.has_password().then_some(RotatePassword));
        kinds.extend((self.name() == "redis-cluster").then_some(MoveSlots));
        let Self::Served(_, topology) = self else {
            return kinds;
        };
        kinds.extend([
            Partition,
            HoldRequests,
            HoldReplies,
            Delay,
            DropReplies,
            Reset,
            Restart,
        ]);
        match topology.shape {
            Shape::Single | Shape::Pooled => kinds.push(FreezeServer),
            Shape::Replicated(_, cuts) => {
                kinds.extend([KillFollower, KillLeader, FreezeLeader, IsolateLeader]);
                if cuts.contains(&Cut::Incoming) {
                    kinds.extend([IsolateFollower, DeafenLeader]);
                }
            }
        }
        kinds
    }
}

impl ValueEnum for Store {
    fn value_variants<'a>() -> &'a [Self] {
        Self::all()
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        let about = match self {
            Self::Served(_, topology) => topology.about,
            Self::File => "A folder",
        };
        Some(PossibleValue::new(self.name()).help(about))
    }
}

impl fmt::Display for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
