//! Copies from and to ordinary Rust slices.

use crate::context::persist;
use crate::tracking::Use;
use crate::{DeviceBuffer, Error, ErrorKind, LengthMismatch, Pod, Result, Stream, View, ViewMut};

impl Stream {
    /// Copies a slice into a new device buffer.
    pub fn upload<T: Pod>(&self, from: &[T]) -> Result<DeviceBuffer<T>> {
        let mut buffer = self.alloc(from.len())?;
        self.copy_from_host(from, &mut buffer)?;
        Ok(buffer)
    }

    /// Copies a buffer into a new vector, blocking until it is there.
    pub fn download<T: Pod>(&self, from: &impl View<Element = T>) -> Result<Vec<T>> {
        let from = from.as_slice();
        let mut values = Vec::new();
        values.try_reserve_exact(from.len()).map_err(|_| {
            let message =
                format!("the host has no room for {} bytes; download in parts", from.bytes());
            Error::new(ErrorKind::OutOfMemory, message)
        })?;
        values.resize(from.len(), T::zeroed());
        self.copy_to_host(&from, &mut values)?;
        Ok(values)
    }

    /// Copies a slice into a buffer of the same length. It returns once the slice is no longer
    /// needed.
    pub fn copy_from_host<T: Pod>(
        &self,
        from: &[T],
        to: &mut impl ViewMut<Element = T>,
    ) -> Result<()> {
        let to = to.as_slice_mut();
        LengthMismatch::check(from.len(), to.len())?;
        let source = from.as_ptr().expose_provenance() as u64;
        // SAFETY: both sides have that many bytes.
        unsafe { self.copy_borrowed(source, to.unified_address(), to.bytes(), to.as_use()) }
    }

    /// Copies a buffer into a slice of the same length, blocking until it is there.
    pub fn copy_to_host<T: Pod>(&self, from: &impl View<Element = T>, to: &mut [T]) -> Result<()> {
        let from = from.as_slice();
        LengthMismatch::check(from.len(), to.len())?;
        let target = to.as_mut_ptr().expose_provenance() as u64;
        // SAFETY: both sides have that many bytes.
        unsafe { self.copy_borrowed(from.unified_address(), target, from.bytes(), from.as_use()) }
    }

    /// A borrowed slice may happen to be pinned, and then the driver returns before it has copied.
    ///
    /// # Safety
    /// One range is that of `used`, and the other is valid during the call.
    unsafe fn copy_borrowed(&self, from: u64, to: u64, bytes: usize, used: Use<'_>) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: by the caller's promise, and the wait below.
        self.submit(&[used], |driver, stream| unsafe {
            driver.cuMemcpyAsync(to, from, bytes, stream)
        })?;
        self.synchronize().inspect_err(|_| _ = persist(|| self.synchronize()))
    }
}
