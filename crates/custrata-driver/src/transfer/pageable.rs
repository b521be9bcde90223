//! Copies from and to ordinary Rust slices.

use std::mem::MaybeUninit;

use custrata_sys::CUmemorytype;

use super::route::Route;
use super::slice_copy::{Direction, SliceCopy};
use super::staged::StagedCopy;
use crate::base::os;
use crate::base::threads::copy_pool::copy_threads;
use crate::core::context::PAGEABLE;
use crate::{DeviceBuffer, Error, ErrorKind, LengthMismatch, Pod, Result, Stream, View, ViewMut};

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

impl SliceCopy<'_> {
    fn run(&self, route: Route) -> Result<()> {
        self.stream.forbid_in_capture("a copy of a borrowed slice", "use a pinned buffer")?;
        if self.bytes == 0 {
            return Ok(());
        }
        // Enter the context once, or each call below would push and pop it.
        let _entered = self.stream.context().enter()?;
        if self.direction == Direction::Down {
            self.wait_if_interruptible()?;
        }
        match route {
            // Staging helps only between pageable and device memory.
            Route::Staged { piece, threads }
                if self.stream.context().lies_in(self.slice, PAGEABLE)
                    && self
                        .stream
                        .context()
                        .lies_in(self.buffer, CUmemorytype::CU_MEMORYTYPE_DEVICE) =>
            {
                StagedCopy::new(self, piece).run(threads)
            }
            _ => self.direct(0..self.bytes),
        }
    }
}
