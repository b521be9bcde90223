//! Copies from and to ordinary Rust slices.

use std::mem::MaybeUninit;
use std::ops::Range;

use custrata_sys::{CUdevice_attribute, CUmemorytype, CUpointer_attribute};

use super::route::Route;
use super::staged::Staged;
use crate::base::threads::copy_pool::copy_threads;
use crate::base::{interrupt, os};
use crate::core::context::retry;
use crate::core::observe::Work;
use crate::core::tracking::Use;
use crate::{
    Context, DeviceBuffer, Error, ErrorKind, LengthMismatch, Pod, Result, Slice, Stream, View,
    ViewMut,
};

/// What the driver answers for memory that it does not know.
const PAGEABLE: CUmemorytype = CUmemorytype(0);
/// The driver waits for the stream before a longer upload of pageable memory.
const LONGEST_QUEUED_UPLOAD: usize = 64 << 10;

/// A new vector of `len` elements.
///
/// # Safety
/// If `fill` succeeds, it has written every byte.
pub(crate) unsafe fn filled_by<T: Pod>(
    len: usize,
    fill: impl FnOnce(&mut [MaybeUninit<T>]) -> Result<()>,
) -> Result<Vec<T>> {
    let (mut values, bytes) = (Vec::<T>::new(), len.saturating_mul(size_of::<T>()));
    values.try_reserve_exact(len).map_err(|_| {
        let message = format!("the host has no room for {bytes} bytes; download in parts");
        Error::new(ErrorKind::OutOfMemory, message)
    })?;
    os::prefer_huge_pages(values.as_ptr().addr(), bytes);
    fill(&mut values.spare_capacity_mut()[..len])?;
    // SAFETY: by the caller's promise, and any bytes are a valid `T`.
    unsafe { values.set_len(len) };
    Ok(values)
}

impl Stream {
    /// Waits for work that uses a borrowed slice. Even after a failure it must not go on.
    pub(crate) fn end_borrow(&self) -> Result<()> {
        self.synchronize().inspect_err(|_| _ = retry(|| self.synchronize()))
    }

    /// Copies a slice into a new device buffer, as [`Stream::copy_from_host`] does.
    pub fn upload<T: Pod>(&self, from: &[T]) -> Result<DeviceBuffer<T>> {
        let mut buffer = self.alloc(from.len())?;
        self.copy_from_host(from, &mut buffer)?;
        Ok(buffer)
    }

    /// Copies a buffer into a new vector, blocking until it is there.
    pub fn download<T: Pod>(&self, from: &impl View<Element = T>) -> Result<Vec<T>> {
        let from = from.as_slice();
        let route = Route::down(from.bytes(), copy_threads());
        // SAFETY: the copy writes as many elements as `from` has.
        unsafe { filled_by(from.len(), |room| SliceCopy::down(self, from, room)?.run(route)) }
    }

    /// Copies a slice into a buffer of the same length.
    ///
    /// It returns once the slice is no longer needed. That is usually before the copy has run,
    /// but it waits for the stream if the slice is pinned or does not fit the staging buffers.
    pub fn copy_from_host<T: Pod>(
        &self,
        from: &[T],
        to: &mut impl ViewMut<Element = T>,
    ) -> Result<()> {
        self.copy_from_host_by(Route::up(size_of_val(from), copy_threads()), from, to)
    }

    /// Copies a buffer into a slice of the same length, blocking until it is there. After an
    /// error the slice may hold part of the copy.
    pub fn copy_to_host<T: Pod>(&self, from: &impl View<Element = T>, to: &mut [T]) -> Result<()> {
        self.copy_to_host_by(Route::down(size_of_val(to), copy_threads()), from, to)
    }

    #[doc(hidden)]
    pub fn copy_from_host_by<T: Pod>(
        &self,
        route: Route,
        from: &[T],
        to: &mut impl ViewMut<Element = T>,
    ) -> Result<()> {
        let to = to.as_slice_mut();
        LengthMismatch::check(from.len(), to.len())?;
        let copy = SliceCopy {
            stream: self,
            direction: Direction::Up,
            slice: from.as_ptr().expose_provenance() as u64,
            buffer: to.unified_address(),
            bytes: to.bytes(),
            used: to.as_use(),
        };
        copy.run(route)
    }

    #[doc(hidden)]
    pub fn copy_to_host_by<T: Pod>(
        &self,
        route: Route,
        from: &impl View<Element = T>,
        to: &mut [T],
    ) -> Result<()> {
        // SAFETY: the layout is the same, and a copy writes only initialised bytes.
        let to = unsafe { &mut *(std::ptr::from_mut(to) as *mut [MaybeUninit<T>]) };
        SliceCopy::down(self, from.as_slice(), to)?.run(route)
    }
}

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
    buffer: u64,
    pub(super) bytes: usize,
    pub(super) used: Use<'a>,
}

impl<'a> SliceCopy<'a> {
    fn down<T: Pod>(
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

    fn run(&self, route: Route) -> Result<()> {
        self.stream.forbid_in_capture("a copy of a borrowed slice", "use a pinned buffer")?;
        if self.bytes == 0 {
            return Ok(());
        }
        // Once for all the calls below, which would each push and pop it.
        let _entered = self.stream.context().enter()?;
        if self.direction == Direction::Down {
            self.catch_up_if_interruptible()?;
        }
        match route {
            // Staging anything else would only add a copy.
            Route::Staged { piece, threads }
                if self.stream.context().lies_in(self.slice, PAGEABLE)
                    && self
                        .stream
                        .context()
                        .lies_in(self.buffer, CUmemorytype::CU_MEMORYTYPE_DEVICE) =>
            {
                Staged::new(self, piece).run(threads)
            }
            _ => self.direct(0..self.bytes),
        }
    }

    /// Waits here for the work that the copy follows, as a wait during the copy could not be ended.
    fn catch_up_if_interruptible(&self) -> Result<()> {
        if !interrupt::is_possible() {
            return Ok(());
        }
        self.stream.submit(&[self.used], |_, _| Ok(()))?;
        let earlier = self.stream.timeline().last_point();
        interrupt::poll(|| earlier.is_done())
    }

    /// Has the driver copy part of the slice, and returns once that is no longer needed.
    pub(super) fn direct(&self, part: Range<usize>) -> Result<()> {
        let stream = self.stream;
        if self.direction == Direction::Up
            && interrupt::is_possible()
            && (part.len() > LONGEST_QUEUED_UPLOAD || stream.context().reads_in_place(self.slice))
        {
            self.catch_up_if_interruptible()?;
        }
        let before = stream.timeline().submitted();
        // SAFETY: the part is within the slice, and we wait below if the GPU may still use it.
        let queued = unsafe { self.queue(self.slice + part.start as u64, part) };
        // Asked only now, so that the question does not delay the copy.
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
    /// Whether the GPU can reach this host memory. If not, the driver has no way to upload it but
    /// to copy it during the call.
    pub(super) fn reads_in_place(&self, address: u64) -> bool {
        let shares_page_tables =
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES;
        !self.lies_in(address, PAGEABLE)
            || !matches!(self.device().raw_attribute(shares_page_tables), Ok(0))
    }

    /// False if the driver does not say, which is always the safe course.
    pub(crate) fn lies_in(&self, address: u64, kind: CUmemorytype) -> bool {
        let mut attribute = CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
        let mut found = PAGEABLE;
        let mut output = (&raw mut found).cast();
        // SAFETY: there is one attribute and one output, of its type.
        let asked = self.call(|driver| unsafe {
            driver.cuPointerGetAttributes(1, &raw mut attribute, &raw mut output, address)
        });
        asked.is_ok() && found == kind
    }
}
