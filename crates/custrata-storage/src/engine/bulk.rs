//! Runs a [`BulkUpload`]: one batch of copies from pinned memory, into the victims' own blocks
//! where the sizes agree.

use std::mem;
use std::sync::Arc;

use custrata_driver::plumbing::{Access, Allocator, Block, Owner, Pending, Resource};
use custrata_driver::{Context, Slice, SliceMut};

use super::EngineState;
use super::copier::Copier;
use super::data::Data;
use super::job_result::{JobResult, release_for_upload};
use super::link::{Link, record_event};
use super::queued::BatchKind;
use super::refusal::failure_of;
use crate::core::{BulkUpload, Failure, Outcome, TierId, Upload};
use crate::error::contain_panic;

pub(super) struct BulkJob {
    bulk: Box<BulkUpload<Data>>,
    link: Arc<Link>,
    /// Each upload's source.
    addresses: Vec<u64>,
    /// The work that writes the sources.
    writes: Pending,
    /// The work that still uses the targets' capacity.
    after: Pending,
}

/// Owns a range of addresses that a batch's blocks lie in, and none of the memory.
struct Range(Arc<dyn Allocator>);

// SAFETY: the batch's blocks stay allocated until its use of them is in their own records.
unsafe impl Owner for Range {
    fn context(&self) -> &Context {
        self.0.context()
    }

    unsafe fn release(&self, _: Block, _: Pending) {}

    fn is_accessible_from(&self, from: &Context) -> bool {
        self.0.is_accessible_from(from)
    }
}

/// One resource that stands in for these blocks of `pool`, so that the batch is ordered once and
/// not for each of them. Its first use waits for `pending`.
fn spanning(
    pool: &Arc<dyn Allocator>,
    blocks: impl Iterator<Item = (u64, usize)>,
    pending: Pending,
) -> Arc<Resource> {
    let (start, end) = blocks.fold((u64::MAX, 0), |(start, end), (address, bytes)| {
        (start.min(address), end.max(address + bytes as u64))
    });
    let range = Block::new(start, (end - start) as usize, 0);
    // SAFETY: the owner's release does nothing.
    unsafe { Resource::new(Arc::new(Range(pool.clone())), range, pending) }
}

impl EngineState {
    pub(super) fn prepare_bulk(&self, bulk: Box<BulkUpload<Data>>, after: Pending) -> BulkJob {
        let Some(link) = self.link(bulk.to).cloned() else { unreachable!("a device has a link") };
        let mut writes = Pending::new();
        let locate = |upload: &Upload<Data>| match self.table[upload.id].listed_in(TierId::PINNED) {
            Some(source) => {
                self.add_conflicts(&source.memory, Access::Read, &mut writes);
                source.memory.on_host::<u8>(upload.bytes).addr() as u64
            }
            None => unreachable!("a busy object keeps its source"),
        };
        let addresses = bulk.uploads.iter().map(locate).collect();
        BulkJob { bulk, link, addresses, writes, after }
    }
}

impl BulkJob {
    pub(super) fn run(mut self, copier: &Copier, done: &mut JobResult) {
        let (to, mut blocks) = (self.bulk.to, self.recycle(done));
        let (mut targets, mut made) = (None, 0);
        let outcome = contain_panic(|| {
            let sizes = self.bulk.uploads.iter().map(|upload| upload.bytes);
            let _observed = copier.observe(&self.link, BatchKind::Upload, sizes);
            let allocated = self.bulk.uploads[blocks.len()..].iter().try_for_each(|upload| {
                Resource::allocate(self.link.up.allocator(), upload.bytes).map(|it| blocks.push(it))
            });
            if !blocks.is_empty() {
                self.submit(&copier.pinned, targets.insert(self.targets(&blocks)), &blocks)?;
            }
            made = blocks.len();
            allocated.map_err(failure_of(to))
        });
        // Even a batch that failed may be queued in part.
        let mut uses = targets.into_iter().flat_map(|it| it.conflicts(Access::Write));
        done.bulk_upload = uses.find(|it| Arc::ptr_eq(it.timeline(), self.link.up.timeline()));
        if let Some(point) = &done.bulk_upload {
            blocks.iter().for_each(|block| block.add_use(point, Access::Write));
        }
        let (succeeded, failed) = self.bulk.uploads.split_at_mut(made);
        succeeded.iter_mut().zip(blocks).for_each(|(upload, it)| upload.made = Data::Device(it));
        done.drained.extend(failed.iter().map(|upload| (to, upload.bytes, self.after.clone())));
        let outcome = outcome.unwrap_or_else(|panic| Err(panic.into()));
        done.outcomes.push(Outcome::Uploaded(self.bulk, outcome.map_err(|it| (made, it))));
    }

    /// Frees the victims, but for those whose blocks the first uploads overwrite.
    fn recycle(&mut self, done: &mut JobResult) -> Vec<Arc<Resource>> {
        let mut blocks = Vec::with_capacity(self.bulk.uploads.len());
        let (tier, count) = (self.bulk.to, self.bulk.victims.len());
        for (i, memory) in mem::take(&mut self.bulk.victims).into_iter().enumerate() {
            let bytes = self.bulk.surplus.filter(|_| i + 1 == count).unwrap_or(0);
            let wanted = self.bulk.uploads.get(blocks.len()).filter(|_| bytes == 0);
            match self.link.recycle(memory, wanted.map(|upload| upload.bytes)) {
                Ok(block) => blocks.push(block),
                Err(memory) => {
                    self.after.extend(release_for_upload(memory, (tier, bytes), &mut done.drained))
                }
            }
        }
        blocks
    }

    fn targets(&self, blocks: &[Arc<Resource>]) -> Arc<Resource> {
        let mut uses = Pending::new();
        blocks.iter().for_each(|block| block.add_conflicts(Access::Write, &mut uses));
        let extents = blocks.iter().map(|it| (it.block().address, it.block().bytes));
        spanning(self.link.up.allocator(), extents, uses)
    }

    fn submit(
        &self,
        pinned: &Arc<dyn Allocator>,
        targets: &Arc<Resource>,
        blocks: &[Arc<Resource>],
    ) -> Result<(), Failure> {
        // Asking lets the sources forget the downloads that are done, and so stay thin.
        _ = self.writes.is_done();
        let extents = self.addresses.iter().zip(&self.bulk.uploads).map(|(&at, it)| (at, it.bytes));
        let sources = spanning(pinned, extents.clone(), self.writes.clone());
        let offset = |address: u64, range: &Resource| (address - range.block().address) as usize;
        // SAFETY: each source is a block of the upload's length, which nothing can write until the
        // commit. Each target has that length, and no other user.
        let pairs = extents.zip(blocks).map(|((address, bytes), block)| unsafe {
            let from = Slice::<u8>::from_resource(&sources, offset(address, &sources), bytes);
            (from, SliceMut::from_resource(targets, offset(block.block().address, targets), bytes))
        });
        let stream = &self.link.up;
        stream.wait_for_pending(&self.after)?;
        stream.copy_batch(pairs)?;
        record_event(stream);
        Ok(())
    }
}
