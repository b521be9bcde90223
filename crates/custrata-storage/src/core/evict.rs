//! Evicting one replica: dropping it if it is clean, and otherwise saving it to a lower tier.

use super::entry::{BLANK, UNWRITTEN};
use super::planner::Planner;
use super::policy::Id;
use super::{
    ANY_DISTANCE, BackingKind, Cause, Memory, Op, Purpose, Serial, Shortage, Table, TierId,
};
use crate::Tier;

impl<M: Memory> Planner<'_, M> {
    /// Drops the replica if it is clean, or else starts the next step towards that.
    pub(super) fn evict_replica(&mut self, id: Id, serial: Serial) -> Result<(), Shortage> {
        let entry = &self.table[id];
        let Some(replica) = entry.replica(serial).filter(|it| it.is_listed()) else {
            return Ok(());
        };
        let (tier, bytes, is_clean) = (replica.tier, replica.bytes, entry.is_clean(replica));
        let own = entry
            .next_use
            .time()
            .map_or(ANY_DISTANCE, |time| time.saturating_sub(self.table.accesses));
        if self.verify(id) {
            return Ok(());
        }
        if is_clean {
            self.ops.extend(self.table.evict(id, serial).map(Op::Free));
            return Ok(());
        }
        // A blank replica goes only if it must. Its request would make another at once, and so keep
        // the victim busy between this request's plans, without end.
        self.drop_outdated_if(id, |replica| replica.version != BLANK);
        let lowest = self.table.lowest_tier(id);
        let is_lower = |to: &TierId| tier.kind() < to.kind() && to.kind() <= lowest;
        let lower = self.table.targets(id).into_iter().filter(is_lower);
        // At first the object displaces only what is needed later than itself. The disk is the last
        // tier, so it may drop any spare file at once.
        let first =
            lower.clone().map(|to| (to, if to == TierId::DISK { ANY_DISTANCE } else { own }));
        let again = lower.filter(|&to| own != ANY_DISTANCE && to != TierId::DISK);
        let mut attempts = first.chain(again.map(|to| (to, ANY_DISTANCE)));
        match attempts.next() {
            Some(first) => {
                let purpose = Purpose::Evict(serial);
                self.copy_to_first(id, first, attempts.clone(), purpose).or_else(|shortage| {
                    let ops = self.ops.len();
                    self.drop_outdated(id);
                    match self.ops.len() > ops {
                        true => self.copy_to_first(id, first, attempts, purpose),
                        false => Err(shortage),
                    }
                })
            }
            None => {
                let error = self.table[id].error(
                    custrata_driver::ErrorKind::InvalidInput,
                    "has no lower tier to go to; raise a budget, or set a cache folder",
                );
                Err(Shortage::new(tier, &self.table.tiers[tier], bytes, Cause::Failed(error)))
            }
        }
    }
}

impl<M: Memory> Table<M> {
    /// Takes a clean replica out of the table.
    #[inline]
    pub(super) fn evict(&mut self, id: Id, serial: Serial) -> Option<super::Garbage<M>> {
        let garbage = self.detach(id, serial)?;
        if garbage.tier.is_device()
            && self[id].packing.is_allowed
            && self[id].listed_in(garbage.tier).is_some()
        {
            // The device still has it in the other form.
            return Some(garbage);
        }
        self.tiers[garbage.tier].stats.evictions += 1;
        if garbage.tier.is_device() {
            // Its other replicas are no longer spare.
            self.update_hints(id, None);
        }
        let entry = &mut self[id];
        if entry.backing == BackingKind::Scratch && entry.current().next().is_none() {
            if entry.version != UNWRITTEN {
                entry.extras_mut().was_discarded = true;
            }
            // Its versions are not used again while an old one may still be about.
            entry.version = if entry.replicas.is_empty() { UNWRITTEN } else { entry.version };
        }
        Some(garbage)
    }

    /// The lowest tier that the object may go to, among the tiers that have a budget.
    pub(super) fn lowest_tier(&self, id: Id) -> Tier {
        self.tiers.lowest().min(self[id].lowest().unwrap_or(Tier::Disk))
    }
}
