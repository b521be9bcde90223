//! Which replicas may be moved within their tier.

use super::{Id, Memory, Table, TierId};

impl<M: Memory> Table<M> {
    pub(crate) fn is_in(&self, id: Id, tier: TierId) -> bool {
        self[id].listed_in(tier).is_some()
    }

    /// The memory of the object's replica in the tier, to be replaced with an equal copy. `None` if
    /// a guard lends it.
    pub(crate) fn unlent(&mut self, id: Id, tier: TierId) -> Option<&mut M> {
        let entry = &mut self[id];
        let serial = entry.listed_in(tier).filter(|replica| replica.holds == 0)?.serial;
        entry.replica_mut(serial).map(|replica| &mut replica.memory)
    }
}
