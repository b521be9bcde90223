//! Batches of plain copies between pinned memory and a device, which the host does not wait for.
//!
//! A set can have thousands of small objects, so all that can be is done once for the batch.

use std::sync::Arc;

use custrata_driver::plumbing::{Allocator, Pending, Resource};
use custrata_driver::{Slice, SliceMut, Stream};

use super::copy::{Copier, Move, failure_of};
use super::data::Data;
use super::link::{Link, mark};
use crate::Tier;
use crate::core::{Failure, Transfer};
use crate::error::contain_panic;

/// The copies in one direction over one link.
pub(super) struct Batch {
    pub(super) link: Arc<Link>,
    pub(super) is_upload: bool,
    /// The work that still uses the targets' room.
    pub(super) after: Pending,
    /// Nothing writes a source while it is here.
    pub(super) copies: Vec<(Transfer, Arc<Resource>)>,
    /// Evicted blocks, which the first copies overwrite.
    pub(super) recycled: Vec<Arc<Resource>>,
}

impl Batch {
    pub(super) fn new(link: Arc<Link>, is_upload: bool, after: Pending, most: usize) -> Self {
        Self { link, is_upload, after, copies: Vec::with_capacity(most), recycled: Vec::new() }
    }

    fn stream(&self) -> &Stream {
        if self.is_upload { &self.link.up } else { &self.link.down }
    }

    /// Keeps an evicted replica's block for the next upload, if the pool could have given that very
    /// block for it. The block's record then orders the upload after its last uses.
    pub(super) fn recycle(&mut self, evicted: Data) -> Result<(), Data> {
        let bytes = self.copies.get(self.recycled.len()).map(|(transfer, _)| transfer.bytes);
        let fits = |block: &Arc<Resource>| {
            Some(block.block().bytes) == bytes && block.is_recyclable(self.link.up.allocator())
        };
        match evicted {
            Data::Device(block) if fits(&block) => self.recycled.push(block),
            evicted => return Err(evicted),
        }
        Ok(())
    }
}

impl Copier {
    /// Makes the replicas of the first copies. The failure is that of all the rest.
    pub(super) fn queue_batch(&self, batch: &mut Batch) -> (Vec<Data>, Result<(), Failure>) {
        let (from, to, data): (_, _, fn(_) -> _) = match batch.is_upload {
            true => (Tier::Pinned, Tier::Device, Data::Device),
            false => (Tier::Device, Tier::Pinned, Data::Pinned),
        };
        let mut made = Vec::new();
        let outcome = contain_panic(|| {
            let observer = self.observer.lock().clone();
            let _observed = observer.map(|observer| {
                let bytes = batch.copies.iter().map(|(transfer, _)| transfer.bytes).sum();
                let (objects, stream) = (batch.copies.len(), Some(batch.stream()));
                observer(&Move { from: Some(from), to, objects, bytes, stream })
            });
            let mut blocks = Vec::with_capacity(batch.copies.len());
            let allocated = allocate(batch, &self.pinned, &mut blocks);
            if !blocks.is_empty() {
                submit(batch, &blocks)?;
            }
            made.extend(blocks.into_iter().map(data));
            allocated
        });
        (made, outcome.unwrap_or_else(|panic| Err(panic.into())))
    }
}

/// Appends the targets up to the first that finds no memory.
fn allocate(
    batch: &mut Batch,
    pinned: &Arc<dyn Allocator>,
    blocks: &mut Vec<Arc<Resource>>,
) -> Result<(), Failure> {
    let allocator = if batch.is_upload { batch.link.up.allocator() } else { pinned };
    blocks.append(&mut batch.recycled);
    for (Transfer { bytes, to, .. }, _) in &batch.copies[blocks.len()..] {
        blocks.push(Resource::allocate(allocator, *bytes).map_err(failure_of(*to))?);
    }
    Ok(())
}

fn submit(batch: &Batch, blocks: &[Arc<Resource>]) -> Result<(), Failure> {
    let stream = batch.stream();
    stream.follow(&batch.after)?;
    stream.copy_batch(batch.copies.iter().zip(blocks).map(|((transfer, source), block)| {
        // SAFETY: both have the transfer's bytes. Nothing writes the source, and this copy is the
        // only user of the block.
        unsafe {
            let bytes = transfer.bytes;
            (Slice::<u8>::from_resource(source, 0, bytes), SliceMut::from_resource(block, 0, bytes))
        }
    }))?;
    mark(stream);
    Ok(())
}
