//! Our memory as cudarc's own `CudaSlice`, for code that takes no other type.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaSlice, DevicePtrMut, DeviceSlice};

use super::{Lent, LentMut};

/// A loan as a real [`CudaSlice`], to which it derefs. Dropping it frees nothing.
#[derive(Debug)]
pub struct LentSlice<'s, T> {
    slice: ManuallyDrop<CudaSlice<T>>,
    address: CUdeviceptr,
    _loan: PhantomData<&'s ()>,
}

impl<'s, T> Lent<'s, T> {
    /// The elements as a `CudaSlice` of the loan's stream.
    ///
    /// # Panics
    /// If cudarc tracks its slices, and cannot create their events.
    ///
    /// # Safety
    /// - The elements are only read, and only by work on the loan's stream.
    /// - A `CudaSlice` frees its memory when it is dropped. If this one is moved out, as by
    ///   `mem::replace` or `mem::swap`, it is put back or leaked before its new owner is dropped or
    ///   the loan ends, even in a panic. It is not overwritten by assignment, which drops it.
    pub unsafe fn into_cuda_slice(self) -> LentSlice<'s, T> {
        let stream = self.stream();
        // SAFETY: the elements are initialised and lent, and the slice never frees them.
        let mut slice =
            ManuallyDrop::new(unsafe { stream.upgrade_device_ptr(self.address, self.len()) });
        // Record a write, so that cudarc's own tracking knows of the work that the stream has
        // waited for.
        drop(slice.device_ptr_mut(stream));
        LentSlice { slice, address: self.address, _loan: PhantomData }
    }
}

impl<'s, T> LentMut<'s, T> {
    /// As [`Lent::into_cuda_slice`].
    ///
    /// # Safety
    /// As for that function, but the elements may be written.
    pub unsafe fn into_cuda_slice(self) -> LentSlice<'s, T> {
        // SAFETY: by the caller's promise, and as this loan is unique.
        unsafe { self.0.into_cuda_slice() }
    }
}

impl<T> Deref for LentSlice<'_, T> {
    type Target = CudaSlice<T>;

    fn deref(&self) -> &CudaSlice<T> {
        &self.slice
    }
}

impl<T> DerefMut for LentSlice<'_, T> {
    fn deref_mut(&mut self) -> &mut CudaSlice<T> {
        &mut self.slice
    }
}

impl<T> Drop for LentSlice<'_, T> {
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        let slice = unsafe { ManuallyDrop::take(&mut self.slice) };
        let (stream, len) = (slice.stream().clone(), slice.len());
        let address = slice.leak();
        if address != self.address {
            // SAFETY: this is the slice that was left in place of ours, and it owned its memory.
            drop(unsafe { stream.upgrade_device_ptr::<T>(address, len) });
        }
    }
}
