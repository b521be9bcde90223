//! Keeps each tier's eviction policies in step with its replicas.
//!
//! A tier's policy knows each object in the tier once. A device can have an object both packed and
//! decoded: the packed replica is then in that policy, and the decoded replica in a second policy.

use super::entry::Replica;
use super::policy::{Hint, Id, Policy, Priority};
use super::{Encoding, Memory, Reuse, Serial, Table, TierId, TierState};

/// Uploading a byte costs about this many times as much as decoding it.
const UPLOAD_COST: u64 = 16;

impl TierState {
    #[inline]
    pub(super) fn policy_for(&mut self, is_decoded: bool) -> &mut Policy {
        if is_decoded { &mut self.decoded } else { &mut self.policy }
    }

    /// Takes the next victim of either policy; see [`Policy::peek`]. True for a decoded replica.
    #[inline]
    pub(super) fn next_victim(
        &mut self,
        now: u64,
        distance: u64,
        period: u64,
    ) -> Option<(Id, bool)> {
        let stored = self.policy.peek(now, distance, period);
        let decoded = self.decoded.peek(now, distance, 0);
        // If neither is worth keeping, the decoded replica stays, for its block to be used again.
        let is_decoded =
            decoded.is_some_and(|it| stored.is_none_or(|other| it.goes_before(other, UPLOAD_COST)));
        let id = if is_decoded { decoded } else { stored }?.id;
        self.policy_for(is_decoded).take(id);
        Some((id, is_decoded))
    }
}

impl<M: Memory> Table<M> {
    /// Tells its tier of a replica that has become ready.
    #[inline]
    pub(super) fn list(&mut self, id: Id, serial: Serial) {
        let entry = &mut self.entries[id as usize];
        let Some(&Replica { tier, bytes, encoding, .. }) = entry.replica(serial) else { return };
        let (state, priority, hint) = (&mut self.tiers[tier], entry.priority, entry.next_use);
        let raw_bytes = entry.bytes_in(tier);
        let is_other = |it: &&Replica<M>| it.tier == tier && it.serial != serial && it.is_listed();
        let Some(other) = entry.replicas.iter().find(is_other).map(|it| it.serial) else {
            state.stats.logical_bytes += raw_bytes;
            return state.policy.admit(id, bytes, priority, hint, self.accesses);
        };
        let decoded = if encoding == Encoding::Packed { other } else { serial };
        if encoding == Encoding::Packed {
            state.policy.resize(id, bytes);
        }
        entry.replica_mut(decoded).into_iter().for_each(|replica| replica.is_decoded = true);
        // The decoded replica gets the object's hint, unless it is about to be lent.
        let hint = if decoded == other { state.policy.hint(id) } else { hint };
        state.decoded.admit(id, raw_bytes, priority, hint, self.accesses);
    }

    /// Call it once a listed replica has been removed or retired.
    #[inline]
    pub(super) fn unlist(&mut self, id: Id, tier: TierId, was_decoded: bool) {
        let (entry, state) = (&mut self.entries[id as usize], &mut self.tiers[tier]);
        if was_decoded {
            return state.decoded.remove(id);
        }
        let raw_bytes = entry.bytes_in(tier);
        let is_decoded = |it: &&mut Replica<M>| it.tier == tier && it.is_decoded && it.is_listed();
        let decoded = entry.replicas.iter_mut().find(is_decoded);
        match decoded {
            Some(decoded) => {
                decoded.is_decoded = false;
                state.decoded.remove(id);
                state.policy.resize(id, raw_bytes);
            }
            None => {
                state.stats.logical_bytes -= raw_bytes;
                state.policy.remove(id);
            }
        }
    }

    /// Offers the object's replicas for eviction again.
    #[inline]
    pub(super) fn restore(&mut self, id: Id) {
        for replica in self.entries[id as usize].replicas.iter().filter(|it| it.is_listed()) {
            self.tiers[replica.tier].policy_for(replica.is_decoded).restore(id);
        }
    }

    /// Tells each tier of the object's next use, which a scan knows more of.
    #[inline]
    pub(super) fn update_hints(&mut self, id: Id, reuse: Option<Reuse>) {
        let entry = &self.entries[id as usize];
        for replica in entry.replicas.iter().filter(|replica| replica.is_listed()) {
            let Replica { tier, is_decoded, .. } = *replica;
            let hint = reuse.map_or(entry.next_use, |it| it.hint(tier, is_decoded, entry.next_use));
            self.tiers[tier].policy_for(is_decoded).set_hint(id, hint);
        }
    }

    /// The object will be used after this many other accesses.
    pub(crate) fn set_next_use(&mut self, id: Id, in_accesses: u64) {
        self[id].next_use = Hint::at(self.accesses.saturating_add(in_accesses));
        self.update_hints(id, None);
    }

    /// As [`Self::set_next_use`], for one tier, if the object is there and nothing else is known.
    pub(crate) fn suggest_next_use(&mut self, id: Id, tier: TierId, in_accesses: u64) {
        if self[id].listed_in(tier).is_some() && self.tiers[tier].policy.hint(id) == Hint::UNKNOWN {
            self.tiers[tier].policy.set_hint(id, Hint::at(self.accesses + in_accesses));
        }
    }

    pub(crate) fn set_priority(&mut self, id: Id, priority: Priority) {
        let entry = &mut self.entries[id as usize];
        entry.priority = priority;
        for replica in entry.replicas.iter().filter(|replica| replica.is_listed()) {
            self.tiers[replica.tier].policy_for(replica.is_decoded).set_priority(id, priority);
        }
    }
}
