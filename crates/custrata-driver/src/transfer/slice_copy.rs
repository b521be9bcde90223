//! One copy between a Rust slice and a buffer, and the driver calls that carry it out.

use std::mem::MaybeUninit;
use std::ops::Range;

use custrata_sys::CUdevice_attribute;

use crate::base::interrupt;
use crate::base::retry::retry_wait;
use crate::core::context::PAGEABLE;
use crate::core::observe::Work;
use crate::core::tracking::Use;
use crate::{Context, LengthMismatch, Pod, Result, Slice, Stream};

/// The driver waits for the stream before a longer upload of pageable memory.
const LONGEST_QUEUED_UPLOAD: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Direction {
    Up,
    Down,
}

/// A copy between a slice and a buffer, which both have `bytes` and are borrowed for `'a`.
pub(super) struct SliceCopy<'a> {
    pub(super) stream: &'a Stream,
    pub(super) direction: Direction,
    pub(super) slice: u64,
    pub(super) buffer: u64,
    pub(super) bytes: usize,
    pub(super) used: Use<'a>,
}

impl<'a> SliceCopy<'a> {
    pub(super) fn down<T: Pod>(
        stream: &'a Stream,
        from: Slice<'a, T>,
        to: &'a mut [MaybeUninit<T>],
    ) -> Result<Self> {
        LengthMismatch::check(from.len(), to.len())?;
        Ok(Self {
            stream,
            direction: Direction::Down,
            slice: to.as_mut_ptr().expose_provenance() as u64,
            buffer: from.unified_address(),
            bytes: from.bytes(),
            used: from.as_use(),
        })
    }

    /// On an interruptible thread, first waits for the work before the copy, since the driver's
    /// wait during the copy could not be interrupted.
    pub(super) fn wait_if_interruptible(&self) -> Result<()> {
        if !interrupt::is_possible() {
            return Ok(());
        }
        self.stream.submit(&[self.used], |_, _| Ok(()))?;
        let earlier = self.stream.timeline().last_point();
        interrupt::poll(|| earlier.is_done())
    }

    /// Has the driver copy part of the slice, and returns once that part is no longer needed.
    pub(super) fn direct(&self, part: Range<usize>) -> Result<()> {
        let stream = self.stream;
        if self.direction == Direction::Up
            && interrupt::is_possible()
            && (part.len() > LONGEST_QUEUED_UPLOAD || stream.context().reads_in_place(self.slice))
        {
            self.wait_if_interruptible()?;
        }
        let before = stream.timeline().submitted();
        // SAFETY: the part is within the slice, and we wait below if the GPU may still use it.
        let queued = unsafe { self.queue(self.slice + part.start as u64, part) };
        // Query only after queueing, so that the query does not delay the copy.
        let must_wait =
            self.direction == Direction::Down || stream.context().reads_in_place(self.slice);
        // A failed call may have queued its copy all the same.
        if must_wait && stream.timeline().submitted() != before {
            return queued.and(stream.end_borrow());
        }
        queued
    }

    /// Queues the copy between part of the buffer and the host memory at `host`.
    ///
    /// # Safety
    /// `part` is within the buffer, and `host` has as many bytes for as long as the copy needs.
    pub(super) unsafe fn queue(&self, host: u64, part: Range<usize>) -> Result<()> {
        let buffer = self.buffer + part.start as u64;
        let (from, to) = match self.direction {
            Direction::Up => (host, buffer),
            Direction::Down => (buffer, host),
        };
        let copy = || Work::copy(self.stream.context(), from, to, part.len());
        // SAFETY: by the caller's promise; the use keeps the buffer alive.
        self.stream.submit_as(copy, &[self.used], |driver, stream| unsafe {
            driver.cuMemcpyAsync(to, from, part.len(), stream)
        })
    }
}

impl Context {
    /// Whether the GPU can access this host memory. If not, the driver has no way to upload it but
    /// to copy it during the call.
    pub(super) fn reads_in_place(&self, address: u64) -> bool {
        let shares_page_tables =
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES;
        !self.lies_in(address, PAGEABLE)
            || !matches!(self.device().raw_attribute(shares_page_tables), Ok(0))
    }
}

impl Stream {
    /// Waits for work that uses a borrowed slice. It returns only once that work cannot run any
    /// more, even if the driver fails the wait.
    pub(crate) fn end_borrow(&self) -> Result<()> {
        self.synchronize().inspect_err(|_| _ = retry_wait(|| self.synchronize()))
    }
}
