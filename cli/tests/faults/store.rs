//! The stores that can be run, and which faults and work each can have.

use std::fmt;
use std::sync::LazyLock;
use std::time::Duration;

use clap::ValueEnum;
use clap::builder::PossibleValue;
use fencelock_conformance::history::FaultKind::{self, *};
use fencelock_testbed::{Cut, Kind, Shape, SmallDisk, Topology, Trait};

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

    pub(crate) fn has(self, wanted: Trait) -> bool {
        match self {
            Self::Served(_, topology) => topology.traits.contains(&wanted),
            Self::File => wanted == Trait::OneDisk,
        }
    }

    /// About how long a worker's task rests between turns.
    pub(crate) fn rest(self) -> Duration {
        Duration::from_millis(if self.has(Trait::Slow) { 750 } else { 250 })
    }

    pub(crate) fn server_kind(self) -> Option<Kind> {
        match self {
            Self::Served(kind, _) => Some(kind),
            Self::File => None,
        }
    }

    /// Whether its data is on a disk that the run can fill.
    pub(crate) fn has_small_disk(self) -> bool {
        static MAY_MOUNT: LazyLock<bool> = LazyLock::new(|| SmallDisk::mount().is_ok());
        self.has(Trait::OneDisk) && *MAY_MOUNT
    }

    /// What can be scheduled. A frozen leader's thaw follows by itself.
    pub(crate) fn kinds(self) -> Vec<FaultKind> {
        let mut kinds = vec![KillClient, FreezeClient, Switch];
        let can_fill = self.has(Trait::SizeLimit) || self.has_small_disk();
        kinds.extend(cfg!(target_os = "linux").then_some(StepClock));
        kinds.extend(can_fill.then_some(FillUp));
        kinds.extend(self.has(Trait::Passwords).then_some(RotatePassword));
        kinds.extend(self.has(Trait::Slots).then_some(MoveSlots));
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
