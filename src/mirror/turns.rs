//! A store may count on one `acquire` at a time for each name. Core sees to that in the first
//! store. But claims enter the second as the first grants them, and it grants readers together.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use fencelock_core::store::Name;
use tokio::sync::OwnedMutexGuard;

type Gate = Arc<tokio::sync::Mutex<()>>;

/// A gate for each name that a claim is entering, or waits to enter.
#[derive(Clone, Default)]
pub(super) struct Turns(Arc<Mutex<HashMap<Name, Gate>>>);

/// Keeps the other claims on a name out until it is dropped.
pub(super) struct Turn {
    turns: Turns,
    name: Name,
    inside: Option<OwnedMutexGuard<()>>,
}

impl Turns {
    fn gates(&self) -> MutexGuard<'_, HashMap<Name, Gate>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn is_taken(&self, name: &Name) -> bool {
        self.gates().contains_key(name)
    }

    pub(super) async fn take(&self, name: &Name) -> Turn {
        // Made before the wait, so that a cancelled one tidies up too.
        let mut turn = Turn {
            turns: self.clone(),
            name: name.clone(),
            inside: None,
        };
        let gate = Arc::clone(self.gates().entry(name.clone()).or_default());
        turn.inside = Some(gate.lock_owned().await);
        turn
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.inside = None;
        let mut gates = self.turns.gates();
        if (gates.get(&self.name)).is_some_and(|gate| Arc::strong_count(gate) == 1) {
            gates.remove(&self.name);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn name_has_one_turn_at_a_time_and_leaves_no_gate() {
        let (turns, [x, y]) = (Turns::default(), ["x", "y"].map(|n| Name::new(n).unwrap()));
        let first = turns.take(&x).now_or_never().unwrap();
        assert!(turns.take(&y).now_or_never().is_some());
        let mut cancelled = Box::pin(turns.take(&x));
        assert!(cancelled.as_mut().now_or_never().is_none());
        drop(first);
        drop(cancelled);
        assert!(turns.gates().is_empty());
    }
}
