//! Batches of work on one stream: plain copies between pinned memory and a device, and encoding and
//! decoding on a device. The host waits only for encoding, and briefly.
//!
//! A set can have thousands of small objects, so as much as possible is done once for the batch.

use std::sync::Arc;

use custrata_codec::Plan;
use custrata_driver::plumbing::{Allocator, Pending, Resource};
use custrata_driver::{Result, Slice, SliceMut, Stream};

use super::copier::{Copier, Move};
use super::data::Data;
use super::link::{Link, record_event};
use super::refusal::failure_of;
use crate::Tier;
use crate::core::{Failure, Recode, Transfer};
use crate::error::contain_panic;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum BatchKind {
    Upload,
    Download,
    Recode(Recode),
}

impl BatchKind {
    pub(super) fn of(transfer: &Transfer) -> Self {
        let copy = if transfer.to.is_device() { Self::Upload } else { Self::Download };
        transfer.recode.map_or(copy, Self::Recode)
    }
}

/// The transfers of one kind on one device.
pub(super) struct Batch {
    pub(super) link: Arc<Link>,
    pub(super) kind: BatchKind,
    /// The work that still uses the targets' capacity.
    pub(super) after: Pending,
    /// Nothing writes a source while it is here.
    pub(super) copies: Vec<(Transfer, Arc<Resource>)>,
    /// For encoding, one for each copy.
    pub(super) plans: Vec<Plan>,
    /// Evicted blocks, which the first copies overwrite.
    recycled: Vec<Arc<Resource>>,
}

impl Batch {
    pub(super) fn new(link: Arc<Link>, kind: BatchKind, after: Pending, most: usize) -> Self {
        let (copies, plans, recycled) = (Vec::with_capacity(most), Vec::new(), Vec::new());
        Self { link, kind, after, copies, plans, recycled }
    }

    /// Keeps an evicted replica's block for the next target, if it suits that.
    pub(super) fn recycle(&mut self, evicted: Data) -> Result<(), Data> {
        let bytes = self.copies.get(self.recycled.len()).map(|(transfer, _)| transfer.bytes);
        self.link.recycle(evicted, bytes).map(|block| self.recycled.push(block))
    }

    /// Appends the targets up to the first that finds no memory.
    fn allocate(
        &mut self,
        pinned: &Arc<dyn Allocator>,
        blocks: &mut Vec<Arc<Resource>>,
    ) -> Result<(), Failure> {
        let allocator =
            if self.kind == BatchKind::Download { pinned } else { self.link.up.allocator() };
        blocks.append(&mut self.recycled);
        for (Transfer { bytes, to, .. }, _) in &self.copies[blocks.len()..] {
            blocks.push(Resource::allocate(allocator, *bytes).map_err(failure_of(*to))?);
        }
        Ok(())
    }

    /// Each source, as far as `len` says, with its target.
    fn pairs<'a>(
        &'a self,
        blocks: &'a [Arc<Resource>],
        len: impl Fn(usize) -> usize,
    ) -> impl Iterator<Item = (Slice<'a, u8>, SliceMut<'a, u8>)> {
        self.copies.iter().zip(blocks).enumerate().map(move |(i, ((transfer, source), block))| {
            let len = len(i).min(source.block().bytes);
            // SAFETY: both lengths are within their blocks. Nothing writes the source, and this
            // transfer is the only user of the target.
            unsafe {
                let to = SliceMut::from_resource(block, 0, transfer.bytes);
                (Slice::from_resource(source, 0, len), to)
            }
        })
    }

    fn submit(&self, blocks: &[Arc<Resource>]) -> Result<()> {
        let on = |stream: &Stream, work: &dyn Fn(&Stream) -> Result<()>| {
            stream
                .wait_for_pending(&self.after)
                .and_then(|()| work(stream))
                .map(|()| record_event(stream))
        };
        let copy = |it: &Stream| it.copy_batch(self.pairs(blocks, |i| self.copies[i].0.bytes));
        match self.kind {
            BatchKind::Upload => on(&self.link.up, &copy),
            BatchKind::Download => on(&self.link.down, &copy),
            BatchKind::Recode(Recode::Unpack) => {
                let packer = self.link.packer()?;
                let pairs = || self.pairs(blocks, |_| usize::MAX);
                on(&packer.decoding, &|stream| packer.coder.decode_all(stream, pairs()))
            }
            BatchKind::Recode(Recode::Pack) => {
                let packer = self.link.packer()?;
                on(&packer.encoding, &|stream| {
                    let pairs = self.pairs(blocks, |i| self.plans[i].raw_len()).zip(&self.plans);
                    packer
                        .coder
                        .encode_all(stream, pairs.map(|((from, to), &plan)| (plan, from, to)))
                })?;
                // Saving it next would otherwise wait without a limit.
                packer.wait_briefly(packer.encoding.timeline().last_point().into())
            }
        }
    }
}

impl Copier {
    /// Makes the replicas of the first copies. A failure applies to all the remaining copies.
    pub(super) fn queue_batch(&self, batch: &mut Batch) -> (Vec<Data>, Result<(), Failure>) {
        let mut made = Vec::new();
        let outcome = contain_panic(|| {
            let sizes = batch.copies.iter().map(|(transfer, _)| transfer.bytes);
            let _observed = self.observe(&batch.link, batch.kind, sizes);
            let mut blocks = Vec::with_capacity(batch.copies.len());
            let allocated = batch.allocate(&self.pinned, &mut blocks);
            if !blocks.is_empty() {
                batch.submit(&blocks)?;
            }
            let data = if batch.kind == BatchKind::Download { Data::Pinned } else { Data::Device };
            made.extend(blocks.into_iter().map(data));
            allocated
        });
        (made, outcome.unwrap_or_else(|panic| Err(panic.into())))
    }

    /// Tells the observer of a batch of objects with these sizes.
    pub(super) fn observe(
        &self,
        link: &Link,
        kind: BatchKind,
        sizes: impl ExactSizeIterator<Item = usize>,
    ) -> Option<Box<dyn Send>> {
        let (from, to, stream) = match kind {
            BatchKind::Upload => (Tier::Pinned, Tier::Device, &link.up),
            BatchKind::Download => (Tier::Device, Tier::Pinned, &link.down),
            BatchKind::Recode(_) => return None,
        };
        let observer = self.observer.lock().clone()?;
        let (objects, bytes) = (sizes.len(), sizes.sum());
        Some(observer(&Move { from: Some(from), to, objects, bytes, stream: Some(stream) }))
    }
}
