//! What a user can ask of one object, short of acquiring it.

use std::sync::Arc;

use custrata_driver::plumbing::Pending;
use custrata_driver::{Error, ErrorKind, Result};

use super::evict::ANYTHING;
use super::turn::Standing;
use super::{DISK, Detached, HOST, LevelId, Locked, PINNED, Patience, State, tier_of};
use crate::Tier;
use crate::disk::Meta;
use crate::policy::{Id, Priority};
use crate::transfer::{Data, Origin, Target};

impl State {
    pub(crate) fn set_priority(&mut self, id: Id, priority: Priority) {
        let entry = &mut self.entries[id as usize];
        entry.priority = priority;
        entry
            .copies
            .iter()
            .for_each(|copy| self.levels[copy.level].policy.set_priority(id, priority));
    }

    pub(crate) fn pin(&mut self, id: Id, level: LevelId) {
        self[id].pins += 1;
        self.levels[level].holders += 1;
    }

    /// For work that reads the object.
    fn standing_to_read(&self, id: Id, is_met: bool) -> Standing {
        match &self[id] {
            entry if entry.has_writer || entry.has_outdated_holder() => Standing::Held(id),
            entry if entry.is_moving => Standing::InTransit,
            _ if is_met => Standing::Met,
            _ => Standing::NeedsMoves,
        }
    }

    fn refusal(&self, id: Id, kind: ErrorKind, reason: &str) -> Error {
        Error::new(kind, format!("object {} {reason}", self[id].number))
    }
}

impl Locked<'_> {
    pub(crate) fn unpin(&mut self, id: Id, level: LevelId) {
        self[id].pins -= 1;
        self.let_go(id, level);
    }

    pub(crate) fn set_lowest_tier(&mut self, id: Id, tier: Tier) {
        self[id].lowest = Some(tier);
        self.restore(id);
        self.announce_release();
    }

    /// Takes room for a new object. Returns the work that still uses the room.
    pub(crate) fn reserve_for(&mut self, id: Id, level: LevelId) -> Result<Pending> {
        let mut room = Pending::new();
        self.move_now(level, |state| {
            state.reserve(level, state[id].bytes_at(level), ANYTHING).map(|after| room = after)
        })?;
        Ok(room)
    }

    /// Makes `data` the first copy of a new object, in the room taken for it.
    pub(crate) fn adopt(&mut self, id: Id, level: LevelId, data: Data, room: Pending) {
        if let Some(resource) = data.resource() {
            resource.inherit(room);
        }
        self[id].is_written = true;
        self.install(id, level, data);
    }

    fn while_moving(&mut self, id: Id, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self[id].is_moving = true;
        self.drop_outdated(id);
        let outcome = work(self);
        self.settle(&[id]);
        outcome
    }

    /// Takes the object off every device, and out of all tiers above `tier` if one is named.
    pub(crate) fn evict_object(&mut self, id: Id, tier: Option<Tier>) -> Result<()> {
        let highest = tier.unwrap_or(Tier::Pinned);
        let is_above = |level: LevelId| tier_of(level) < highest;
        let target = [PINNED, HOST, DISK].into_iter().find(|&level| Some(tier_of(level)) == tier);
        if tier == Some(Tier::Disk) {
            self.manager.transfers.folder()?;
        }
        let standing = |state: &State| {
            let entry = &state[id];
            let mut above = entry.copies.iter().filter(|copy| is_above(copy.level));
            let is_met = above.clone().next().is_none();
            if entry.lowest.is_some_and(|lowest| lowest < highest) {
                let reason = "may not go that low; change its lowest tier first";
                return Err(state.refusal(id, ErrorKind::InvalidInput, reason));
            }
            if above.any(|c| c.holds > 0 || c.is_in_graph() || (c.level > DISK && entry.pins > 0)) {
                let reason = "is held by a guard, a pin or a graph; drop that first";
                return Err(state.refusal(id, ErrorKind::Busy, reason));
            }
            Ok(state.standing_to_read(id, is_met))
        };
        let work = |state: &mut Self| {
            let is_scratch = matches!(state[id].origin, Origin::Scratch);
            if let Some(target) = target.filter(|&target| !is_scratch && !state.is_on(id, target)) {
                state.copy_to(target, &[id], ANYTHING)?;
            }
            let mut copies = Detached::new();
            let mut outcome = Ok(());
            while outcome.is_ok()
                && let Some(level) = state[id].copies.iter().map(|c| c.level).find(|&l| is_above(l))
            {
                outcome = state.give_up_copy(id, level, &mut copies);
            }
            state.discard(copies);
            outcome
        };
        self.pursue(PINNED, Patience::Blocking, standing, |state| state.while_moving(id, work))?;
        self.announce_release();
        Ok(())
    }

    /// Writes the object under a new key, or under its own if that is out of date.
    pub(crate) fn flush(&mut self, id: Id, new_key: Option<Arc<(String, Meta)>>) -> Result<()> {
        self.manager.transfers.folder()?;
        if matches!(self[id].origin, Origin::Scratch) {
            let reason = "is scratch, which is never saved; use `zeros` instead";
            return Err(self.refusal(id, ErrorKind::InvalidInput, reason));
        }
        if new_key.is_none() && self[id].key.is_none() {
            return Err(self.refusal(id, ErrorKind::InvalidInput, "has no key; call `persist`"));
        }
        let standing = |state: &State| {
            Ok(state.standing_to_read(id, new_key.is_none() && state[id].is_flushed()))
        };
        let work = |state: &mut Self| {
            let key = new_key.clone().or_else(|| state[id].key.clone());
            state.copy_to_target(DISK, &Target::Disk(key.clone()), &[id], ANYTHING)?;
            state[id].key = key;
            Ok(())
        };
        let work = |state: &mut Self| state.while_moving(id, work);
        self.pursue(DISK, Patience::Blocking, standing, work).map(drop)
    }
}
