//! Writing objects under their keys.

use std::collections::BTreeMap;
use std::time::Duration;

use custrata_driver::{ErrorKind, Result};

use super::executor::Requester;
use super::lease::this_thread;
use super::reentrancy::check_may_wait;
use super::{Attributes, Data, EngineState, Key, LockedState};
use crate::core::{BackingKind, Goal, Id, Member, Wait, WaitPolicy};

/// How long a flush waits for a unique guard that its own thread acquired, and may have sent away.
const FLUSH_BEHIND_OWN_GUARD: Duration = Duration::from_millis(500);
/// How long it waits for one that another thread acquired, and may have sent to it.
const FLUSH_BEHIND_OTHER_GUARD: Duration = Duration::from_secs(30);

/// The thread that asked for a flush, which another may carry out.
#[derive(Clone, Copy)]
pub(crate) struct Caller(u32);

impl Caller {
    pub(crate) fn current() -> Self {
        Self(this_thread())
    }
}

impl LockedState<'_> {
    /// Writes each object under its new key.
    pub(crate) fn persist(&mut self, keys: BTreeMap<Id, Key>, caller: Caller) -> Result<()> {
        self.engine.copier.folder()?;
        keys.keys().try_for_each(|&id| self.check_saved(id))?;
        self.reach_flush(Vec::from_iter(keys.keys().copied()), keys, true, caller)
    }

    /// Writes the object under its own key, unless that holds it already.
    pub(crate) fn flush(&mut self, id: Id) -> Result<()> {
        self.engine.copier.folder()?;
        self.check_saved(id)?;
        if Attributes::of(&self.table[id]).key.is_none() {
            return Err(self.table[id].error(ErrorKind::InvalidInput, "has no key; call `persist`"));
        }
        let write = |state: &mut Self, is_forced| {
            state.reach_flush([id], BTreeMap::new(), is_forced, Caller::current())
        };
        write(self, false)?;
        // Anybody may have replaced or removed the key since the file was written.
        let Some(Data::Disk(blob)) = self.table[id].flushed().cloned() else { return Ok(()) };
        if self.unlocked(move || blob.is_under_its_key())? { Ok(()) } else { write(self, true) }
    }

    fn check_saved(&self, id: Id) -> Result<()> {
        if self.table[id].backing == BackingKind::Scratch {
            let reason = "is scratch, which is never saved; use `zeros` instead";
            return Err(self.table[id].error(ErrorKind::InvalidInput, reason));
        }
        Ok(())
    }

    /// `ids` are sorted. An object without a new key goes under its own.
    fn reach_flush(
        &mut self,
        ids: impl IntoIterator<Item = Id>,
        new_keys: BTreeMap<Id, Key>,
        is_forced: bool,
        caller: Caller,
    ) -> Result<()> {
        check_may_wait()?;
        // The guard may be the caller's own, and guards move between threads.
        let limit = |state: &EngineState, wait: &Wait| match wait {
            Wait::Held(member) if state.table[member.id].writer_thread == caller.0 => {
                Some(FLUSH_BEHIND_OWN_GUARD)
            }
            Wait::Held(_) => Some(FLUSH_BEHIND_OTHER_GUARD),
            _ => None,
        };
        let members = ids.into_iter().map(|id| Member::new(id, false)).collect();
        let ticket =
            self.submit(Goal::Flush { is_forced }, members, WaitPolicy::Locks, Requester::Thread);
        self.tasks.entry(ticket).and_modify(|task| task.keys = new_keys);
        self.block(ticket, Some(&limit)).map_err(|refusal| self.explain(refusal, false))?;
        self.end(ticket);
        Ok(())
    }
}
