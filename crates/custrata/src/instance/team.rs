//! Team scratch: global memory for each thread block.

use std::fmt;

use custrata_driver::plumbing::sync::{AtomicU64, Ordering};
use custrata_driver::plumbing::{fresh_id, require_usable};

use super::Instance;
use super::scratch::{ALIGNMENT, Scratch, ScratchCache};
use crate::{ArgList, Error, ErrorKind, Indirect, Result, Slice, View, kind};

const SLOTS: usize = 8;
const HELD: u64 = u64::MAX;

#[derive(Default)]
pub(super) struct TeamSlots([TeamSlot; SLOTS]);

#[derive(Default)]
struct TeamSlot {
    /// A sequence number of the last release, for finding the oldest slot; `HELD` while in use.
    released: AtomicU64,
    memory: ScratchCache<kind::Device>,
    locks: ScratchCache<kind::Device>,
}

/// Exclusive use of a slot, until this is dropped.
struct SlotGuard<'a> {
    slot: &'a TeamSlot,
    index: usize,
}

impl Drop for SlotGuard<'_> {
    fn drop(&mut self) {
        self.slot.released.store(fresh_id(), Ordering::Release);
    }
}

impl TeamSlots {
    pub(super) fn bytes(&self) -> usize {
        self.0.iter().map(|slot| slot.memory.bytes()).sum()
    }

    /// The first slot whose launches are done, or else the one released longest ago.
    fn acquire(&self) -> Result<SlotGuard<'_>> {
        let try_acquire = |index: usize| {
            let slot = &self.0[index];
            (slot.released.swap(HELD, Ordering::Acquire) != HELD).then(|| SlotGuard { slot, index })
        };
        for (index, slot) in self.0.iter().enumerate() {
            if slot.locks.pending().is_done()?
                && let Some(guard) = try_acquire(index)
            {
                return Ok(guard);
            }
        }
        let mut by_age: [_; SLOTS] =
            std::array::from_fn(|index| (self.0[index].released.load(Ordering::Relaxed), index));
        by_age.sort_unstable();
        by_age.into_iter().find_map(|(_, index)| try_acquire(index)).ok_or_else(|| {
            let message = format!(
                "all {SLOTS} slots of team scratch are held; drop each once its launch is queued"
            );
            Error::new(ErrorKind::Busy, message)
        })
    }
}

/// A slot of team scratch: a region of global memory for each resident block, and the table of
/// locks by which blocks take them.
///
/// Dropping it releases the slot in stream order, so drop it once its launches are queued.
pub struct TeamScratch<'a> {
    memory: Scratch<'a, u8>,
    locks: Scratch<'a, u32>,
    regions: usize,
    region_bytes: usize,
    instance: &'a Instance,
    // Declared last, so that the slot has its memory back before another thread can acquire it.
    guard: SlotGuard<'a>,
}

impl Instance {
    /// Acquires team scratch for launches of up to `blocks` blocks of `block_threads` threads,
    /// with at least `block_bytes` for each block. The slot grows if it has to. It never waits.
    ///
    /// It takes a slot whose launches are done, or else the oldest slot, behind its launches. Each
    /// slot also has a table of locks, of about 1 MiB on an H100. Blocks beyond the number of
    /// regions wait for a region, so a block must not hold a region while it waits for another
    /// block.
    ///
    /// # Errors
    /// [`ErrorKind::Busy`] if all 8 slots are held.
    pub fn team_scratch(
        &self,
        blocks: usize,
        block_threads: u32,
        block_bytes: usize,
    ) -> Result<TeamScratch<'_>> {
        require_usable(self.runtime().driver().is_usable())?;
        let limits = self.limits();
        let regions = limits.resident_blocks(block_threads).min(blocks.max(1));
        if regions == 0 {
            let most = limits.max_threads_per_block;
            let message = format!("a block has 1 to {most} threads, not {block_threads}");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let (guard, region_bytes) = (self.0.teams.acquire()?, region_bytes(block_bytes));
        let memory =
            guard.slot.memory.lend_on(self.stream(), regions.saturating_mul(region_bytes))?;
        let mut locks = guard.slot.locks.lend_zeros(self.stream(), limits.concurrency)?;
        // Only kernels can write the table, and their blocks unlock what they lock.
        locks.zeroed = true;
        Ok(TeamScratch { memory, locks, regions, region_bytes, instance: self, guard })
    }
}

/// Saturates on overflow, so that the allocation refuses the size.
fn region_bytes(block_bytes: usize) -> usize {
    block_bytes.checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX)
}

impl TeamScratch<'_> {
    /// The kernel's `custrata::TeamScratch` parameter. Pass it by reference.
    pub fn argument(&mut self) -> ArgList<'_> {
        let (memory, locks) = (self.memory.address(), self.locks.address());
        let fields = [memory, locks, self.region_bytes as u64, self.regions as u64];
        let mut list = ArgList::new();
        list.push((fields, Indirect((&mut self.memory, &mut self.locks))));
        list
    }

    /// Grows or shrinks the slot to just `block_bytes` for each block. Queued launches keep the
    /// old memory. After an error the regions are as they were.
    pub fn resize(&mut self, block_bytes: usize) -> Result<()> {
        let (slot, region_bytes) = (&self.guard.slot.memory, region_bytes(block_bytes));
        slot.clear();
        self.memory =
            slot.lend_on(self.instance.stream(), self.regions.saturating_mul(region_bytes))?;
        self.region_bytes = region_bytes;
        Ok(())
    }

    /// The slot's index among the instance's 8.
    pub fn slot(&self) -> usize {
        self.guard.index
    }

    /// How many blocks can have a region at once. Further blocks wait for a region.
    pub fn regions(&self) -> usize {
        self.regions
    }

    /// The size of a region, which is a multiple of 128.
    pub fn region_bytes(&self) -> usize {
        self.region_bytes
    }

    /// The table of locks, with an entry for each thread of the instance's concurrency. It is zero
    /// between launches.
    pub fn locks(&self) -> Slice<'_, u32> {
        self.locks.as_slice()
    }
}

impl fmt::Debug for TeamScratch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { regions, region_bytes, .. } = self;
        write!(f, "TeamScratch({regions} regions of {region_bytes} bytes in slot {})", self.slot())
    }
}
