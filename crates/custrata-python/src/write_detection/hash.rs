//! Hashing device memory with the kernel in `hash.cu`, without waiting for the result.

use std::collections::VecDeque;
use std::sync::Arc;

use custrata::plumbing::sync::Mutex;
use custrata::plumbing::{Access, Pending};
use custrata::{Function, LaunchConfig, PinnedBuffer, Result, Slice, Stream, View};
use pyo3::prelude::*;

use crate::buffer::Buffer;

const KERNEL: &str = "custrata_hash";
const THREADS: u32 = 256;
/// What one block reads in one turn of the kernel's loop.
const BLOCK_BYTES: usize = THREADS as usize * 4 * 16;
/// How many slots are allocated at a time.
const SLOTS_PER_PAGE: usize = 1024;

type Hash = [u64; 2];
/// Pinned memory for one hash. This is not from a pool, whose allocations can evict stored objects.
type Slot = PinnedBuffer<Hash>;

/// When a hash is taken. Each occasion has its own stream, so that none waits behind another.
#[derive(Clone, Copy)]
pub(super) enum Occasion {
    /// Before a consumer's work.
    Lending,
    /// Behind the fence that ends a loan.
    Return,
    /// When the storage asks, and the memory is idle.
    Demand,
}

/// One runtime's hash kernel, and the pinned memory that receives its results.
pub(crate) struct Hasher {
    /// Indexed by [`Occasion`].
    streams: [Stream; 3],
    /// The kernel, and how many of its blocks the device runs at once.
    kernel: Mutex<Option<(Function, u32)>>,
    /// The slot that has been unused longest comes first, since a dropped digest's kernel may still
    /// write its slot.
    free_slots: Mutex<VecDeque<Slot>>,
}

impl Hasher {
    /// `streams` are for the hashes before a loan, after a loan, and on the storage's demand.
    pub(crate) fn new(streams: [Stream; 3]) -> Arc<Self> {
        Arc::new(Self { streams, kernel: Mutex::default(), free_slots: Mutex::default() })
    }

    /// Queues a hash of `bytes`, behind the work that writes them.
    pub(super) fn start(
        self: &Arc<Self>,
        bytes: Slice<'_, u8>,
        occasion: Occasion,
    ) -> Result<Arc<Digest>> {
        let (stream, (kernel, most_blocks)) = (&self.streams[occasion as usize], self.kernel()?);
        let blocks = bytes.len().div_ceil(BLOCK_BYTES).clamp(1, most_blocks as usize) as u32;
        let mut slot = self.take_slot()?;
        let arguments = (&bytes, bytes.len(), &mut slot, occasion as usize);
        // SAFETY: the kernel reads `bytes` and writes one hash. Its running total is for this
        // stream alone, in a module that only this hasher has.
        unsafe { stream.launch(&kernel, LaunchConfig::new(blocks, THREADS), arguments) }?;
        let work = slot.as_slice().as_use().resource.conflicts(Access::Read);
        work.record_events()?;
        Ok(Arc::new(Digest {
            hasher: self.clone(),
            work,
            place: Mutex::new(HashLocation::Slot(slot)),
        }))
    }

    /// Whether [`Self::start`] would have no need to allocate.
    pub(super) fn has_free_slot(&self) -> bool {
        !self.free_slots.lock().is_empty()
    }

    fn take_slot(&self) -> Result<Slot> {
        loop {
            if let Some(slot) = self.free_slots.lock().pop_front() {
                return Ok(slot);
            }
            let page = self.streams[0].context().alloc_pinned(SLOTS_PER_PAGE)?.into_chunks(1)?;
            self.free_slots.lock().extend(page);
        }
    }

    fn kernel(&self) -> Result<(Function, u32)> {
        match &mut *self.kernel.lock() {
            Some(known) => Ok(known.clone()),
            vacant => {
                let context = self.streams[0].context();
                // SAFETY: the PTX is ours.
                let module = unsafe { context.load_module(include_str!("hash.ptx")) }?;
                let kernel = module.function(KERNEL)?;
                let most_blocks = kernel.resident_blocks(LaunchConfig::new(1, THREADS))?;
                Ok(vacant.insert((kernel, most_blocks.max(1))).clone())
            }
        }
    }
}

/// A hash that the device may still be computing.
pub(super) struct Digest {
    hasher: Arc<Hasher>,
    pub(super) work: Pending,
    place: Mutex<HashLocation>,
}

enum HashLocation {
    Slot(Slot),
    Host(Hash),
}

impl Digest {
    /// Whether [`Self::wait`] would return at once.
    pub(super) fn is_ready(&self) -> bool {
        self.work.is_done().unwrap_or(true)
    }

    pub(super) fn wait(&self) -> Result<Hash> {
        self.work.wait()?;
        let mut place = self.place.lock();
        let hash = match &*place {
            HashLocation::Slot(slot) => slot.read()?[0],
            HashLocation::Host(hash) => *hash,
        };
        self.free(std::mem::replace(&mut place, HashLocation::Host(hash)));
        Ok(hash)
    }

    fn free(&self, place: HashLocation) {
        // In a forked child the lock may be held for ever.
        if let HashLocation::Slot(slot) = place
            && slot.context().driver().is_usable()
        {
            self.hasher.free_slots.lock().push_back(slot);
        }
    }
}

impl Drop for Digest {
    fn drop(&mut self) {
        let place = std::mem::replace(self.place.get_mut(), HashLocation::Host(Hash::default()));
        self.free(place);
    }
}

/// For tests: the hash of a buffer's bytes from `start` to `end`.
#[pyfunction]
pub(crate) fn _hash(py: Python<'_>, buffer: &Buffer, start: usize, end: usize) -> PyResult<Hash> {
    let memory = buffer.memory()?;
    buffer.gpu().run(py, || {
        let (hasher, whole) = (&buffer.gpu().hasher, memory.slice());
        hasher.start(whole.slice(start..end)?, Occasion::Lending)?.wait()
    })
}
