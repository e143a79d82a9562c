use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Result, ensure};
use fencelock_core::Token;

/// Watches critical sections in one process: no two on one name may overlap, and each must have
/// a greater token than the one before. Clones watch together.
#[derive(Clone, Debug, Default)]
pub struct OverlapDetector(Arc<Mutex<HashMap<String, Room>>>);

#[derive(Debug, Default)]
struct Room {
    occupied: bool,
    last_token: Option<Token>,
    visits: usize,
}

impl OverlapDetector {
    fn rooms(&self) -> MutexGuard<'_, HashMap<String, Room>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs `work` as a critical section on each of the names.
    ///
    /// # Errors
    /// If another section is under way on one of them, or a token has not risen.
    pub async fn visit(&self, tokens: &[(&str, Token)], work: impl Future) -> Result<()> {
        for &(name, token) in tokens {
            let mut rooms = self.rooms();
            let room = rooms.entry(name.to_owned()).or_default();
            ensure!(!room.occupied, "overlap: two owners hold {name:?}");
            room.occupied = true;
            room.visits += 1;
            let last = room.last_token.replace(token);
            ensure!(
                last < Some(token),
                "token {token} for {name:?} follows {last:?}"
            );
        }
        work.await;
        let mut rooms = self.rooms();
        for (name, _) in tokens {
            rooms.entry((*name).to_owned()).or_default().occupied = false;
        }
        Ok(())
    }

    /// How many sections there have been on a name.
    pub fn visits(&self, name: &str) -> usize {
        self.rooms().get(name).map_or(0, |room| room.visits)
    }
}
