//! Thin pinned replicas, which have no ordering record.
//!
//! A record takes more memory than all the rest of an object's bookkeeping, and a pinned replica
//! that no guard lends needs little of one: only the storage's own streams use it. So the table
//! keeps just the block and its last copy. A replica is *inflated* to a [`Resource`] before it
//! leaves the table, to be lent, copied or freed, and *deflated* when the table has the only
//! reference again. Only a bulk upload reads a thin replica as it is.

use std::sync::Arc;

use custrata_driver::plumbing::{Access, Allocator, Block, Pending, Point, Resource, Timeline};

use super::data::{LastCopy, Thin};
use super::{Data, Engine, EngineState, Link, TierResources};
use crate::core::{Garbage, Id, TierId};

impl Thin {
    fn timeline<'a>(&self, tiers: &'a [TierResources]) -> Option<&'a Arc<Timeline>> {
        let link = tiers[self.device.index()].link.as_ref()?;
        match self.last_copy {
            LastCopy::None => None,
            LastCopy::Upload => Some(link.up.timeline()),
            LastCopy::Download => Some(link.down.timeline()),
        }
    }

    /// The stream and the count of the last copy, unless it is known to be done.
    #[inline]
    fn unfinished<'a>(&self, tiers: &'a [TierResources]) -> Option<(&'a Arc<Timeline>, u64)> {
        let timeline = self.timeline(tiers)?;
        // The latest count with these low bits is the copy's or a later one, so waiting for it is
        // safe.
        let submitted = timeline.submitted();
        let count = submitted - u64::from((submitted as u32).wrapping_sub(self.count));
        (timeline.completed() < count).then_some((timeline, count))
    }

    fn point(&self, tiers: &[TierResources]) -> Option<Point> {
        self.unfinished(tiers).map(|(timeline, count)| Point::new(timeline.clone(), count))
    }

    fn inflate(self, tiers: &[TierResources], pinned: &Arc<dyn Allocator>) -> Arc<Resource> {
        let block = Block::new(self.address, self.bytes as usize, self.token.into());
        // SAFETY: `deflate` took the block from a resource of this pool, and the caller replaces
        // the thin replica with the result. The only use that can be pending is recorded below.
        let resource = unsafe { Resource::new(pinned.clone(), block, Pending::new()) };
        if let Some(point) = self.point(tiers) {
            let is_write = self.last_copy == LastCopy::Download;
            resource.add_use(&point, if is_write { Access::Write } else { Access::Read });
        }
        resource
    }

    /// `None`, and no change, unless a thin replica can stand for the resource.
    fn deflate(
        resource: &mut Arc<Resource>,
        tiers: &[TierResources],
        owners: &[&Arc<dyn Allocator>],
    ) -> Option<Self> {
        let Block { address, device_address, bytes, token } = *resource.block();
        let is_alone = owners.iter().any(|owner| resource.is_recyclable(owner));
        if address != device_address || bytes == 0 || !is_alone {
            return None;
        }
        let (token, bytes) = (token.try_into().ok()?, bytes.try_into().ok()?);
        let (last_copy, device, count) = match resource.conflicts(Access::Write).points() {
            [] => (LastCopy::None, TierId::PINNED, 0),
            [point] => {
                let is_written = !resource.conflicts(Access::Read).is_empty();
                let is_on = |link: &Link| {
                    let stream = if is_written { &link.down } else { &link.up };
                    Arc::ptr_eq(stream.timeline(), point.timeline())
                };
                let device = tiers.iter().position(|it| it.link.as_deref().is_some_and(is_on))?;
                let last_copy = if is_written { LastCopy::Download } else { LastCopy::Upload };
                (last_copy, TierId::at(device), point.count() as u32)
            }
            _ => return None,
        };
        resource.take_block().map(|_| Self { address, token, bytes, last_copy, device, count })
    }
}

impl EngineState {
    #[inline]
    pub(super) fn inflated_garbage(&self, mut garbage: Garbage<Data>) -> Garbage<Data> {
        if let Data::Thin(thin) = garbage.memory {
            garbage.memory = Data::Pinned(thin.inflate(&self.tiers, &self.pinned));
        }
        garbage
    }

    #[inline]
    pub(super) fn inflate(&mut self, id: Id) {
        for memory in self.table.memories(id) {
            if let Data::Thin(thin) = *memory {
                *memory = Data::Pinned(thin.inflate(&self.tiers, &self.pinned));
            }
        }
    }

    pub(super) fn deflate(&mut self, id: Id) {
        for memory in self.table.memories(id) {
            if let Data::Pinned(resource) = memory
                && let Some(thin) =
                    Thin::deflate(resource, &self.tiers, &[&self.pinned, &self.relocating])
            {
                *memory = Data::Thin(thin);
            }
        }
    }

    /// Adds the GPU work that a use of the memory has to wait for to `found`, even if it is thin.
    #[inline]
    pub(super) fn add_conflicts(&self, memory: &Data, access: Access, found: &mut Pending) {
        match memory {
            Data::Thin(thin) if access == Access::Read && thin.last_copy != LastCopy::Download => {}
            Data::Thin(thin) => found.extend(thin.point(&self.tiers)),
            _ => memory.resource().into_iter().for_each(|it| it.add_conflicts(access, found)),
        }
    }

    /// Records that the upload to `device` at `point` reads the object's pinned replica.
    #[inline]
    pub(super) fn note_upload(&mut self, id: Id, device: TierId, point: &Point) {
        let is_pinned = |memory: &&mut Data| matches!(memory, Data::Thin(_) | Data::Pinned(_));
        let Some(memory) = self.table.memories(id).find(is_pinned) else { return };
        if let Data::Thin(thin) = memory {
            let follows = (thin.last_copy, thin.device) == (LastCopy::Upload, device);
            match thin.unfinished(&self.tiers) {
                // A batch that was never queued can give an older point.
                Some((_, last)) if follows && last >= point.count() => return,
                Some(_) if !follows => {
                    *memory = Data::Pinned(thin.inflate(&self.tiers, &self.pinned))
                }
                _ => {
                    (thin.last_copy, thin.device) = (LastCopy::Upload, device);
                    return thin.count = point.count() as u32;
                }
            }
        }
        memory.resource().into_iter().for_each(|it| it.add_use(point, Access::Read));
        self.deflate(id);
    }
}

impl Drop for Engine {
    /// Objects can outlive their handles, while a prefetch waits for a worker.
    fn drop(&mut self) {
        let state = self.state.get_mut();
        state.table.ids().for_each(|id| state.inflate(id));
        for garbage in std::mem::take(&mut state.table.deferred.garbage) {
            drop(state.inflated_garbage(garbage));
        }
    }
}
