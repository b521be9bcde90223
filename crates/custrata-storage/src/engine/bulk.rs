//! Runs a [`BulkUpload`]: one batch of copies from pinned memory, into the victims' own blocks where
//! the sizes agree.

use std::mem;
use std::sync::Arc;

use custrata_driver::plumbing::{Access, Allocator, Block, Owner, Pending, Resource};
use custrata_driver::{Context, Slice, SliceMut};

use super::State;
use super::copy::{Copier, Move, failure_of};
use super::data::Data;
use super::job::{Done, release};
use super::link::{Link, record_event};
use crate::Tier;
use crate::core::{BulkUpload, Failure, Garbage, Outcome, Upload};
use crate::error::contain_panic;

pub(super) struct BulkJob {
    bulk: Box<BulkUpload<Data>>,
    link: Arc<Link>,
    /// Each upload's source.
    addresses: Vec<u64>,
    /// The work that writes the sources.
    writes: Pending,
    /// The work that still uses the targets' room.
    after: Pending,
}

/// Owns the range of addresses that a batch's sources lie in, and none of the memory.
struct Sources(Arc<dyn Allocator>);

// SAFETY: the table keeps each source valid until the commit, which records the batch's use of it.
unsafe impl Owner for Sources {
    fn context(&self) -> &Context {
        self.0.context()
    }

    unsafe fn release(&self, _: Block, _: Pending) {}

    fn is_accessible_from(&self, from: &Context) -> bool {
        self.0.is_accessible_from(from)
    }
}

impl State {
    pub(super) fn prepare_bulk(&self, bulk: Box<BulkUpload<Data>>, after: Pending) -> BulkJob {
        let Some(link) = self.link(bulk.to).cloned() else { unreachable!("a device has a link") };
        let mut writes = Pending::new();
        let locate = |upload: &Upload<Data>| match self.table[upload.id].replica(upload.source) {
            Some(source) => self.locate(&source.memory, &mut writes),
            None => unreachable!("a busy object keeps its source"),
        };
        let addresses = bulk.uploads.iter().map(locate).collect();
        BulkJob { bulk, link, addresses, writes, after }
    }
}

impl BulkJob {
    pub(super) fn run(mut self, copier: &Copier, done: &mut Done) {
        let (to, mut blocks) = (self.bulk.to, self.recycle(done));
        let (range, mut made) = (self.source_range(&copier.pinned), 0);
        let outcome = contain_panic(|| {
            let _observed = self.observe(copier);
            let allocated = self.bulk.uploads[blocks.len()..].iter().try_for_each(|upload| {
                Resource::allocate(self.link.up.allocator(), upload.bytes).map(|it| blocks.push(it))
            });
            if !blocks.is_empty() {
                self.submit(&range, &blocks)?;
            }
            made = blocks.len();
            allocated.map_err(failure_of(to))
        });
        // Even a batch that failed may be queued in part.
        let mut uses = range.conflicts(Access::Write).into_iter();
        done.bulk_read = uses.find(|it| Arc::ptr_eq(it.timeline(), self.link.up.timeline()));
        let (succeeded, failed) = self.bulk.uploads.split_at_mut(made);
        succeeded.iter_mut().zip(blocks).for_each(|(upload, it)| upload.made = Data::Device(it));
        done.drained.extend(failed.iter().map(|upload| (to, upload.bytes, self.after.clone())));
        let outcome = outcome.unwrap_or_else(|panic| Err(panic.into()));
        done.outcomes.push(Outcome::Uploaded(self.bulk, outcome.map_err(|it| (made, it))));
    }

    /// Frees the victims, but for those whose blocks the first uploads overwrite.
    fn recycle(&mut self, done: &mut Done) -> Vec<Arc<Resource>> {
        let mut blocks = Vec::with_capacity(self.bulk.uploads.len());
        for Garbage { tier, bytes, memory, .. } in mem::take(&mut self.bulk.victims) {
            let wanted = self.bulk.uploads.get(blocks.len()).filter(|_| bytes == 0);
            match self.link.recycle(memory, wanted.map(|upload| upload.bytes)) {
                Ok(block) => blocks.push(block),
                Err(memory) => {
                    let pending = release(memory);
                    done.drained.extend((bytes > 0).then(|| (tier, bytes, pending.clone())));
                    self.after.extend(pending);
                }
            }
        }
        blocks
    }

    /// One resource that spans the sources, and records the batch's use of them.
    fn source_range(&self, pinned: &Arc<dyn Allocator>) -> Arc<Resource> {
        let (mut start, mut end) = (u64::MAX, 0);
        for (&address, upload) in self.addresses.iter().zip(&self.bulk.uploads) {
            (start, end) = (start.min(address), end.max(address + upload.bytes as u64));
        }
        let (owner, range) =
            (Sources(pinned.clone()), Block::new(start, (end - start) as usize, 0));
        // SAFETY: the owner's release does nothing.
        unsafe { Resource::new(Arc::new(owner), range, self.writes.clone()) }
    }

    fn submit(&self, range: &Arc<Resource>, blocks: &[Arc<Resource>]) -> Result<(), Failure> {
        // Asking lets the sources forget the downloads that are done, and so stay thin.
        _ = self.writes.is_done();
        let (sources, start) =
            (self.addresses.iter().zip(&self.bulk.uploads), range.block().address);
        // SAFETY: each source is a block of the upload's length, which nothing can write until the
        // commit. Each target has that length, and no other user.
        let pairs = sources.zip(blocks).map(|((address, upload), block)| unsafe {
            let from = Slice::<u8>::from_resource(range, (address - start) as usize, upload.bytes);
            (from, SliceMut::from_resource(block, 0, upload.bytes))
        });
        let stream = &self.link.up;
        stream.wait_for_pending(&self.after)?;
        stream.copy_batch(pairs)?;
        record_event(stream);
        Ok(())
    }

    fn observe(&self, copier: &Copier) -> Option<Box<dyn Send>> {
        let observer = copier.observer.lock().clone()?;
        let uploads = &self.bulk.uploads;
        Some(observer(&Move {
            from: Some(Tier::Pinned),
            to: Tier::Device,
            objects: uploads.len(),
            bytes: uploads.iter().map(|upload| upload.bytes).sum(),
            stream: Some(&self.link.up),
        }))
    }
}
