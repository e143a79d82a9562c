//! From a seed to the faults, in rounds. A round begins when work has resumed after the last.

use std::fmt;

use fastrand::Rng;
use fencelock_conformance::history::{FaultKind, Style};

use crate::plan::Plan;
use crate::plan::{NAMES, WHOLE, WORKERS, draw_style};

/// Half of the workers are hit at once, and each of the others is a rival to one of them.
const AT_ONCE: usize = WORKERS / 2;

/// For each fault of every kind on the servers, which take far longer.
const CLIENT_FAULTS: usize = 36;

pub(crate) enum Round {
    /// Faults on different workers, together.
    Clients(Vec<(FaultKind, Aim)>),
    /// One fault on the servers, with its length from 0 to 1.
    Servers(FaultKind, f64, Vec<Aim>),
}

/// When the fault strikes, `holder` is paused under a mutex and a lock of another kind, and `rival`
/// wants both.
#[derive(Clone, Copy)]
pub(crate) struct Aim {
    pub(crate) holder: usize,
    pub(crate) rival: usize,
    /// A multi-lock takes the next name too.
    pub(crate) name: usize,
    pub(crate) style: Style,
    /// How the holder has the other lock, and how the rival asks for it.
    pub(crate) other: (Style, Style),
    /// From 0 to 1.
    pub(crate) severity: f64,
}

impl Round {
    pub(crate) fn faults(&self) -> usize {
        match self {
            Self::Clients(faults) => faults.len(),
            Self::Servers(..) => 1,
        }
    }
}

impl fmt::Display for Round {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Clients(faults) => {
                let kinds: Vec<_> = faults.iter().map(|(kind, _)| kind.to_string()).collect();
                f.write_str(&kinds.join(", "))
            }
            Self::Servers(kind, ..) => kind.fmt(f),
        }
    }
}

/// Endless, unless the plan has no kind of fault.
pub(crate) fn rounds(plan: &Plan) -> impl Iterator<Item = Round> + use<> {
    use FaultKind::*;
    let on_client = [
        KillClient,
        FreezeClient,
        Partition,
        Delay,
        DropReplies,
        Reset,
        HoldRequests,
        HoldReplies,
        StepClock,
    ];
    let kinds = plan.kinds.iter().copied();
    let (clients, servers): (Vec<_>, Vec<_>) = kinds.partition(|kind| on_client.contains(kind));

    let mut rng = Rng::with_seed(plan.seed);
    let mut share = clients.len();
    let batches = std::iter::from_fn(move || {
        let mut kinds: Vec<_> = clients.iter().copied().cycle().take(share).collect();
        rng.shuffle(&mut kinds);
        let mut batch = Vec::new();
        for kinds in kinds.chunks(AT_ONCE) {
            let aimed = kinds.iter().copied().zip(aims(&mut rng));
            batch.push(Round::Clients(aimed.collect()));
        }
        for &kind in &servers {
            batch.push(Round::Servers(kind, rng.f64(), aims(&mut rng)));
        }
        rng.shuffle(&mut batch);
        share = CLIENT_FAULTS;
        (!batch.is_empty()).then_some(batch)
    });
    batches.flatten()
}

/// No two share a worker or a name.
fn aims(rng: &mut Rng) -> Vec<Aim> {
    let mut workers: Vec<_> = (0..WORKERS).collect();
    let mut names: Vec<_> = (0..NAMES).step_by(2).collect();
    rng.shuffle(&mut workers);
    let mut others = WHOLE;
    rng.shuffle(&mut names);
    rng.shuffle(&mut others);
    let aim = |place: usize| Aim {
        holder: workers[place],
        rival: workers[AT_ONCE + place],
        name: names[place],
        style: Style::MUTEX[rng.usize(..Style::MUTEX.len())],
        other: (draw_style(others[place], rng), others[place]),
        severity: rng.f64(),
    };
    (0..AT_ONCE).map(aim).collect()
}
