//! Writing objects under their keys.

use std::time::Duration;

use custrata_driver::{ErrorKind, Result};

use super::lease::this_thread;
use super::{Data, Key, Locked, State};
use crate::core::{BackingKind, Goal, Id, Wait};

/// How long a flush waits for a unique guard that its own thread acquired, and may have sent away.
const FLUSH_BEHIND_OWN_GUARD: Duration = Duration::from_millis(500);
/// How long it waits for one that another thread acquired, and may have sent to it.
const FLUSH_BEHIND_OTHER_GUARD: Duration = Duration::from_secs(30);

impl Locked<'_> {
    /// Writes the object under a new key, or under its own unless that holds it already.
    pub(crate) fn flush(&mut self, id: Id, new_key: Option<Key>) -> Result<()> {
        self.engine.copier.folder()?;
        let entry = &self.table[id];
        if entry.backing == BackingKind::Scratch {
            let reason = "is scratch, which is never saved; use `zeros` instead";
            return Err(entry.error(ErrorKind::InvalidInput, reason));
        }
        if new_key.is_none() && entry.recipe.key.is_none() {
            return Err(entry.error(ErrorKind::InvalidInput, "has no key; call `persist`"));
        }
        // The guard may be the caller's own, and guards move between threads.
        let limit = |state: &State, wait: &Wait| match (wait, state.table[id].recipe.writer) {
            (Wait::Held(_), writer) if writer == this_thread() => Some(FLUSH_BEHIND_OWN_GUARD),
            (Wait::Held(_), _) => Some(FLUSH_BEHIND_OTHER_GUARD),
            _ => None,
        };
        if new_key.is_none() {
            self.reach(Goal::Flush { is_forced: false }, id, None, Some(&limit))?;
            // Anybody may have replaced or removed the key since the file was written.
            let Some(Data::Disk(blob)) = self.table[id].flushed().cloned() else { return Ok(()) };
            if self.unlocked(move || blob.is_under_its_key())? {
                return Ok(());
            }
        }
        self.reach(Goal::Flush { is_forced: true }, id, new_key, Some(&limit))
    }
}
