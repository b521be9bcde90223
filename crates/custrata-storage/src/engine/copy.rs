//! One copy between tiers, as a job runs it.

use std::sync::Arc;

use custrata_driver::plumbing::{Access, Allocator, Pending, Resource};
use custrata_driver::{Result, Slice, SliceMut, Stream};

use super::data::{Data, Key};
use super::link::Link;
use super::refusal::failure_of;
use crate::backing::Backing;
use crate::codec::Codec;
use crate::core::{Failure, Memory, Source, TierId, Transfer};
use crate::disk::SMALL;

/// The most that a thread reads of a user's file at a time.
pub(super) const LARGEST_PIECE: usize = 2 << 20;

pub(super) type Copied = Result<Data, Failure>;

/// A transfer, with all that it needs from the table. Nothing writes `source` while it exists.
pub(super) struct CopyTask {
    pub(super) transfer: Transfer,
    /// For errors.
    pub(super) number: u64,
    /// The length of the bytes that it writes.
    pub(super) bytes: usize,
    pub(super) source: Data,
    /// Less than `bytes` for a packed source that is decoded.
    pub(super) source_bytes: usize,
    /// The source's link, if the source is on a device.
    pub(super) down: Option<Arc<Link>>,
    /// The target's link, if the target is on a device.
    pub(super) up: Option<Arc<Link>>,
    pub(super) backing: Backing,
    pub(super) codec: Option<Arc<dyn Codec>>,
    pub(super) is_immutable: bool,
    /// The key of a file that is written. Without a key, the file is temporary.
    pub(super) key: Option<Key>,
    /// The work that still uses the target's capacity.
    pub(super) after: Pending,
}

impl CopyTask {
    pub(super) fn stream(&self) -> Option<&Stream> {
        self.up.as_ref().map(|link| &link.up).or(self.down.as_ref().map(|link| &link.down))
    }

    /// Whether it goes from a user's file straight into a tier in memory.
    pub(super) fn reads_file(&self) -> bool {
        matches!(self.backing, Backing::File(_)) && self.transfer.route.through.is_none()
    }

    /// Whether it is small, and goes to or from a file or between a device and pageable memory.
    pub(super) fn is_small(&self) -> bool {
        let Transfer { from, to, route, .. } = self.transfer;
        let is_direct = match from {
            Source::Tier(_) if route.through.is_some() => false,
            Source::Tier(TierId::DISK) => true,
            Source::Tier(TierId::HOST) => to.is_device(),
            Source::Tier(from) => from.is_device() && to == TierId::HOST,
            Source::Backing(_) => self.reads_file(),
        };
        let most = if self.reads_file() { LARGEST_PIECE } else { SMALL };
        self.bytes <= most && self.transfer.recode.is_none() && (is_direct || to == TierId::DISK)
    }

    /// What the small copies of one batch have in common.
    pub(super) fn small_route(&self) -> Option<impl Ord + Copy + use<>> {
        let Transfer { from, to, route, .. } = self.transfer;
        let from = if let Source::Tier(tier) = from { Some(tier) } else { None };
        self.is_small().then_some((from, to, route.through, self.key.is_some()))
    }

    /// Small copies with one route go in one batch. A graph's object goes alone.
    pub(super) fn joins(&self, other: &Self) -> bool {
        let is_alike = self.is_small() && self.small_route() == other.small_route();
        is_alike && !self.source.is_in_graph() && !other.source.is_in_graph()
    }

    pub(super) fn read<'a>(&self, source: &'a Arc<Resource>) -> Slice<'a, u8> {
        // SAFETY: the replica has the bytes that are copied, and nothing writes a copy's source.
        unsafe { Slice::from_resource(source, 0, self.bytes) }
    }

    /// The `&mut` stands for a block that nothing else has seen yet.
    pub(super) fn write<'a>(&self, fresh: &'a mut Arc<Resource>) -> SliceMut<'a, u8> {
        // SAFETY: the block was allocated for this copy, which is its only user.
        unsafe { SliceMut::from_resource(fresh, 0, self.bytes) }
    }

    pub(super) fn read_on_host<'a>(&self, source: &'a Data) -> Result<&'a [u8]> {
        source.wait(Access::Read)?;
        // SAFETY: the bytes are initialised, earlier writes are done, and none can start.
        Ok(unsafe { &*source.on_host(self.bytes) })
    }

    pub(super) fn allocate(
        &self,
        from: &Arc<dyn Allocator>,
        tier: TierId,
    ) -> Result<Arc<Resource>, Failure> {
        let block = Resource::allocate(from, self.bytes).map_err(failure_of(tier))?;
        if tier == self.transfer.to {
            block.inherit(self.after.clone());
        }
        Ok(block)
    }
}
