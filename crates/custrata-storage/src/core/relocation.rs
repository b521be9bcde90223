//! The table's part in keeping a host tier's memory from fragmenting.

use super::{Encoding, Id, Memory, Table, TierId};

/// Whether the pinned pool would have to unpin memory for this many bytes.
pub(super) type Declines = Box<dyn Fn(usize) -> bool + Send>;

impl<M: Memory> Table<M> {
    /// The order in which an evicted object tries the tiers. Uneven parts that replace each other
    /// in a full pinned tier would make the pool unpin all the time, which waits for running
    /// kernels. So an object that fits no free block prefers free pageable memory.
    pub(super) fn targets(&self, id: Id) -> [TierId; 3] {
        let (entry, [pinned, host, disk]) = (&self[id], TierId::SHARED);
        let has_choice = entry.encoding == Encoding::Bytes
            && [pinned, host].iter().all(|&tier| self.tiers[tier].free() >= entry.bytes);
        match has_choice && (self.pinned_declines)(entry.bytes) {
            true => [host, pinned, disk],
            false => TierId::SHARED,
        }
    }

    pub(crate) fn objects_in(&self, tier: TierId) -> Vec<Id> {
        self.tiers[tier].policy.ids().collect()
    }

    /// The memory of the object's replica in the tier, to be replaced with an equal copy, and its
    /// size. `None` if a guard lends it, or a transfer may be reading it.
    pub(crate) fn unlent(&mut self, id: Id, tier: TierId) -> Option<(&mut M, usize)> {
        let entry = &mut self[id];
        let serial = entry
            .listed_in(tier)
            .filter(|replica| replica.holds.is_none() && !entry.is_busy())?
            .serial;
        entry.replica_mut(serial).map(|replica| (&mut replica.memory, replica.bytes))
    }
}
