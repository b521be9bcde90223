//! Making one block of free chunks that lie apart.
//!
//! The chunks are mapped a second time, side by side. Their primary mappings stay, and the block's
//! pieces count as live there. Nothing is unmapped, so nothing has to wait on the host, and the
//! primary range gets no holes.

mod cache;
pub(super) mod plan;

use std::ops::Range;
use std::sync::Arc;

use custrata_driver::Result;
use custrata_driver::plumbing::Pending;
use custrata_driver::plumbing::sync::Mutex;

pub(super) use self::cache::StitchCache;
use super::memory::{Chunk, Memory};

/// Chunks mapped side by side, none of them twice.
///
/// Dropping a stitch unmaps it at once, so the owner must first see its uses done.
pub(super) struct Stitch {
    addresses: Arc<Addresses>,
    /// Each chunk after the address of its second mapping, by that address. A trim leaves holes.
    mappings: Mutex<Vec<(u64, Arc<Chunk>)>>,
    uses: Mutex<Pending>,
}

/// A reservation, shared by a stitch and the parts split off from it.
struct Addresses {
    memory: Arc<Memory>,
    range: Range<u64>,
}

impl Stitch {
    pub(super) fn new(memory: &Arc<Memory>, chunks: Vec<Arc<Chunk>>) -> Result<Self> {
        let range = memory.reserve_addresses(chunks.iter().map(|chunk| chunk.len()).sum())?;
        let addresses = Arc::new(Addresses { memory: memory.clone(), range: range.clone() });
        let mut stitch = Self { addresses, mappings: Mutex::default(), uses: Mutex::default() };
        let (mut address, count) = (range.start, chunks.len());
        for chunk in chunks {
            // SAFETY: the addresses were reserved for these chunks, and are mapped in order.
            unsafe { chunk.map_again(address) }?;
            let next = address + chunk.len();
            stitch.mappings.get_mut().push((address, chunk));
            address = next;
        }
        memory.open(&range, None)?;
        tracing::debug!(chunks = count, "the device pool remapped idle chunks");
        Ok(stitch)
    }

    pub(super) fn start(&self) -> u64 {
        self.addresses.range.start
    }

    /// The stretches of its addresses that have memory.
    pub(super) fn mapped(&self) -> Vec<Range<u64>> {
        let mappings = self.mappings.lock();
        let end = |(start, chunk): &(u64, Arc<Chunk>)| start + chunk.len();
        let stretches = mappings.chunk_by(|below, above| end(below) == above.0);
        stretches.map(|stretch| stretch[0].0..end(&stretch[stretch.len() - 1])).collect()
    }

    /// Moves the mappings of some chunks to a stitch of their own, if there are any. No block may
    /// live in those chunks, and the new stitch has to outlast their work.
    fn split_off(&self, is_chosen: impl Fn(&Chunk) -> bool) -> Option<Self> {
        let mut mappings = self.mappings.lock();
        let chosen: Vec<_> = mappings.extract_if(.., |(_, chunk)| is_chosen(chunk)).collect();
        (!chosen.is_empty()).then(|| Self {
            addresses: self.addresses.clone(),
            mappings: Mutex::new(chosen),
            uses: Mutex::default(),
        })
    }

    /// The primary addresses of its chunks.
    pub(super) fn chunks(&self) -> Vec<Range<u64>> {
        self.mappings.lock().iter().map(|(_, chunk)| chunk.primary.clone()).collect()
    }

    /// Notes the work of a block that is being freed.
    pub(super) fn note_use(&self, pending: &Pending) {
        let mut uses = self.uses.lock();
        uses.prune();
        uses.extend(pending.points().iter().cloned());
    }

    /// The work of all its freed blocks.
    pub(super) fn uses(&self) -> Pending {
        self.uses.lock().clone()
    }
}

impl Drop for Stitch {
    fn drop(&mut self) {
        if self.addresses.memory.context.driver().is_usable() {
            for range in self.mapped() {
                // SAFETY: these are the stitch's mappings, and its uses are done.
                unsafe { self.addresses.memory.unmap(&range) };
            }
        }
    }
}

impl Drop for Addresses {
    fn drop(&mut self) {
        // SAFETY: this is one reservation, and each stitch that shared it has been unmapped.
        unsafe { self.memory.free_addresses(&self.range) };
    }
}
