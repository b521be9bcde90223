//! The driver's side of the pool: addresses, chunks of physical memory, and who may reach them.

use std::ops::Range;
use std::sync::Arc;

use custrata_driver::plumbing::sync::{AtomicU64, Mutex, Ordering};
use custrata_driver::plumbing::{Pending, PhysicalKind, grant_access, reserve_addresses};
use custrata_driver::sys::CallError;
use custrata_driver::{Context, Driver, ErrorKind, PeerAccess, PhysicalFlags, Result};

use super::paging::{PLAIN_PAGE, Paging};
use crate::placement::Placement;

/// A range of addresses is this many times the device's memory. Addresses cost nothing, and
/// trimming leaves gaps.
const ADDRESSES_PER_BYTE: u64 = 4;

/// Lives until the last chunk has gone back to the driver.
pub(super) struct Memory {
    pub(super) context: Context,
    /// Whether chunks are mapped pages. Otherwise each chunk is a plain allocation.
    pub(super) is_virtual: bool,
    /// What mapped chunks are made of.
    kind: PhysicalKind,
    pub(super) page: u64,
    /// The size of the device's memory.
    pub(super) capacity: u64,
    pub(super) reserved: AtomicU64,
    pub(super) peak_reserved: AtomicU64,
    pub(super) driver_calls: AtomicU64,
    /// Plain allocations need the driver's peer access, which the guard keeps on.
    pub(super) peers: Mutex<Vec<(Context, Option<PeerAccess>)>>,
    /// Reserved addresses with no chunk.
    vacant: Mutex<Placement>,
    reservations: Mutex<Vec<Range<u64>>>,
}

/// Whether whole pages would leave much of this limit unused. The pool then takes the whole limit
/// as one plain allocation.
pub(super) fn is_too_small_for_pages(limit: u64) -> bool {
    limit < 4 * PLAIN_PAGE && !limit.is_multiple_of(PLAIN_PAGE)
}

impl Memory {
    pub(super) fn reserved(&self) -> u64 {
        self.reserved.load(Ordering::SeqCst)
    }

    pub(super) fn new(
        context: &Context,
        virtual_memory: Option<bool>,
        limit: Option<usize>,
    ) -> Result<Self> {
        let is_too_small = limit.is_some_and(|limit| is_too_small_for_pages(limit as u64));
        let paging = Paging::choose(context, virtual_memory)?.filter(|_| !is_too_small);
        Ok(Self {
            context: context.clone(),
            is_virtual: paging.is_some(),
            kind: paging
                .map_or(PhysicalKind::new(context.device(), PhysicalFlags::empty()), |p| p.kind),
            page: paging.map_or(PLAIN_PAGE, |paging| paging.page),
            capacity: context.memory_info()?.total_bytes as u64,
            reserved: AtomicU64::new(0),
            peak_reserved: AtomicU64::new(0),
            driver_calls: AtomicU64::new(0),
            peers: Mutex::default(),
            vacant: Mutex::default(),
            reservations: Mutex::default(),
        })
    }

    fn count_call(&self) {
        self.driver_calls.fetch_add(1, Ordering::Relaxed);
    }

    fn call<R>(&self, call: impl FnOnce(&Driver) -> Result<R, CallError>) -> Result<R> {
        self.count_call();
        self.context.call_relaxed(call)
    }

    fn undo(&self, call: impl Fn(&Driver) -> Result<(), CallError>) {
        self.count_call();
        self.context.destroy_now(call);
    }

    /// The device memory that no process has allocated.
    pub(super) fn unallocated(&self) -> Result<u64> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: both pointers are to live locals.
        self.call(|driver| unsafe { driver.cuMemGetInfo(&raw mut free, &raw mut total) })?;
        Ok(free as u64)
    }

    /// Reserves addresses, which are the caller's to [free](Memory::free_addresses).
    pub(super) fn reserve_addresses(&self, len: u64) -> Result<Range<u64>> {
        let start = self.call(|d| reserve_addresses(d, len as usize, self.page as usize))?;
        Ok(start..start + len)
    }

    /// # Safety
    /// The range is one whole reservation, with nothing mapped.
    pub(super) unsafe fn free_addresses(&self, range: &Range<u64>) {
        let len = (range.end - range.start) as usize;
        // SAFETY: by the caller's promise.
        self.undo(|driver| unsafe { driver.cuMemAddressFree(range.start, len) });
    }

    /// # Safety
    /// The range is whole mappings of the caller's, which no work uses any more.
    pub(super) unsafe fn unmap(&self, range: &Range<u64>) {
        let len = (range.end - range.start) as usize;
        // SAFETY: by the caller's promise.
        self.undo(|driver| unsafe { driver.cuMemUnmap(range.start, len) });
    }

    /// Lets the device, its peers, and `newcomer` use mapped addresses.
    pub(super) fn open(&self, range: &Range<u64>, newcomer: Option<&Context>) -> Result<()> {
        let peers: Vec<_> = self.peers.lock().iter().map(|(peer, _)| peer.clone()).collect();
        let users = peers.iter().chain(newcomer).chain([&self.context]);
        self.call(|driver| grant_access(driver, range, users.map(Context::device)))
    }

    pub(super) fn is_peer(&self, context: &Context) -> bool {
        self.peers.lock().iter().any(|(peer, _)| peer == context)
    }

    /// Takes vacant addresses for new chunks: those that `choose` picks within one gap, at the
    /// lowest cost. If `choose` picks none, it is offered a new range of at least `least` bytes.
    pub(super) fn take_addresses<Cost: Ord + Copy>(
        &self,
        least: u64,
        choose: impl Fn(Range<u64>) -> Option<(Cost, Range<u64>)>,
    ) -> Result<Range<u64>> {
        loop {
            let mut vacant = self.vacant.lock();
            let choices = vacant.free_runs().filter_map(|gap| Some((choose(gap.range())?, gap)));
            if let Some(((_, range), gap)) =
                choices.min_by_key(|((cost, _), gap)| (*cost, gap.offset))
            {
                let taken = vacant.cut(gap.slot, range.clone());
                vacant.remove(taken.slot);
                return Ok(range);
            }
            drop(vacant);
            let needed = least.next_multiple_of(self.page) + 2 * self.page;
            let ample = (self.capacity * ADDRESSES_PER_BYTE).next_multiple_of(self.page);
            let range = self.reserve_addresses(ample.max(needed)).or_else(|error| {
                let is_shortage = error.kind() == ErrorKind::OutOfMemory;
                if is_shortage { self.reserve_addresses(needed) } else { Err(error) }
            })?;
            // The unused page keeps runs from merging into a neighbouring reservation.
            self.return_addresses(range.start..range.end - self.page);
            self.reservations.lock().push(range);
        }
    }

    pub(super) fn return_addresses(&self, range: Range<u64>) {
        if !range.is_empty() {
            let mut vacant = self.vacant.lock();
            let gap = vacant.add_block(range, |_| true);
            vacant.free(gap, 0);
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        for range in std::mem::take(self.reservations.get_mut()) {
            let len = (range.end - range.start) as usize;
            // SAFETY: each chunk holds the memory, so all are unmapped.
            self.context.destroy_after(Pending::new(), move |driver| unsafe {
                driver.cuMemAddressFree(range.start, len)
            });
        }
    }
}

/// One physical allocation: the unit of growing, trimming and stitching.
///
/// Dropping a chunk frees it at once, so the owner must first see its work done.
pub(super) struct Chunk {
    memory: Arc<Memory>,
    /// The chunk's first mapping. The heaps know the chunk by these addresses.
    pub(super) primary: Range<u64>,
    /// The handle of the physical memory. A plain allocation has none.
    handle: Option<u64>,
}

impl Chunk {
    pub(super) fn plain(memory: &Arc<Memory>, len: u64) -> Result<Self> {
        let mut start = 0;
        // SAFETY: the pointer is to a live local.
        memory.call(|driver| unsafe { driver.cuMemAlloc(&raw mut start, len as usize) })?;
        Ok(Self::counted(memory, start..start + len, None))
    }

    /// Maps new memory at addresses that the caller has taken. If that works, they are the chunk's.
    pub(super) fn mapped(memory: &Arc<Memory>, primary: Range<u64>) -> Result<Self> {
        let len = (primary.end - primary.start) as usize;
        let handle = memory.call(|driver| memory.kind.create(driver, len))?;
        // SAFETY: the handle is alive, and the addresses are reserved and vacant.
        let mapped = memory.call(|d| unsafe { d.cuMemMap(primary.start, len, 0, handle, 0) });
        if let Err(error) = mapped {
            // SAFETY: the handle is ours, and is not used again.
            memory.undo(|driver| unsafe { driver.cuMemRelease(handle) });
            return Err(error);
        }
        Ok(Self::counted(memory, primary, Some(handle)))
    }

    fn counted(memory: &Arc<Memory>, primary: Range<u64>, handle: Option<u64>) -> Self {
        memory.reserved.fetch_add(primary.end - primary.start, Ordering::SeqCst);
        Self { memory: memory.clone(), primary, handle }
    }

    pub(super) fn len(&self) -> u64 {
        self.primary.end - self.primary.start
    }

    /// Maps the chunk a second time.
    ///
    /// # Safety
    /// The addresses from `start` on are the caller's, reserved and vacant.
    pub(super) unsafe fn map_again(&self, start: u64) -> Result<()> {
        let handle = self.handle.expect("only virtual memory is stitched");
        // SAFETY: the handle is alive, and the caller answers for the addresses.
        self.memory.call(|d| unsafe { d.cuMemMap(start, self.len() as usize, 0, handle, 0) })
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        let memory = &self.memory;
        if !memory.context.driver().is_usable() {
            return;
        }
        if let Some(handle) = self.handle {
            // SAFETY: the mapping is this chunk's, and its work is done.
            unsafe { memory.unmap(&self.primary) };
            // SAFETY: the handle is this chunk's.
            memory.undo(|driver| unsafe { driver.cuMemRelease(handle) });
            memory.return_addresses(self.primary.clone());
        } else {
            // SAFETY: the allocation is this chunk's, and its work is done.
            memory.undo(|driver| unsafe { driver.cuMemFree(self.primary.start) });
        }
        memory.reserved.fetch_sub(self.len(), Ordering::SeqCst);
    }
}
