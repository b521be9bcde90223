//! cudarc's memory in our copies and launches.

use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice,
};

use super::{DropInContext, SharedStream, require_context};
use crate::base::retry::retry_wait;
use crate::base::sync::Ordering;
use crate::core::tracking::Access;
use crate::{DeviceBuffer, Error, ErrorKind, Pod, Refused, Result, Slice, SliceMut, View, ViewMut};

/// A buffer over cudarc's memory. Dropping it orders cudarc's streams after all its uses.
struct Borrowed<'a, T: Pod> {
    buffer: DeviceBuffer<T>,
    shared: &'a SharedStream,
    /// The stream on which cudarc frees the memory.
    owning_stream: &'a Arc<CudaStream>,
}

impl<T: Pod> Drop for Borrowed<'_, T> {
    fn drop(&mut self) {
        let resource = self.buffer.resource();
        if !resource.context().driver().is_usable() {
            return;
        }
        // A host view that never ends keeps any graph from being replayed.
        resource.host_views().fetch_add(1, Ordering::SeqCst);
        // This fails only in a host function, where nothing can be borrowed.
        _ = resource.wait_for_replay_submissions();
        let uses = resource.conflicts(Access::Write);
        let waited = self.shared.stream().wait_for_pending(&uses);
        if waited.and_then(|()| join(self.owning_stream, self.shared.cudarc())).is_err() {
            _ = retry_wait(|| uses.wait());
        }
    }
}

/// cudarc's events order a slice only in some of its modes, so its own stream is joined too.
fn join(later: &CudaStream, earlier: &CudaStream) -> Result<()> {
    if later == earlier { Ok(()) } else { Ok(later.join(earlier)?) }
}

impl SharedStream {
    /// Lends a view of cudarc's to our copies and launches, on any of our streams. They run after
    /// cudarc's earlier writes, and before its later ones. Nothing blocks.
    ///
    /// # Errors
    /// [`ErrorKind::NotAllowed`] if a graph still uses the view when `work` ends. That graph can
    /// never be replayed again; [adopt](Self::adopt) the slice instead.
    pub fn borrow<T: Pod, R>(
        &self,
        view: CudaView<'_, T>,
        work: impl FnOnce(Slice<'_, T>) -> Result<R>,
    ) -> Result<R> {
        require_context(self.stream().context(), view.stream().context())?;
        let (address, _record) = view.device_ptr(self.cudarc());
        // SAFETY: the view is borrowed throughout, and is only read.
        unsafe { self.with_buffer(view.stream(), address, view.len(), |it| work(it.as_slice())) }
    }

    /// As [`borrow`](Self::borrow), for writing.
    pub fn borrow_mut<T: Pod, R>(
        &self,
        mut view: CudaViewMut<'_, T>,
        work: impl FnOnce(SliceMut<'_, T>) -> Result<R>,
    ) -> Result<R> {
        let (owning_stream, len) = (view.stream().clone(), view.len());
        require_context(self.stream().context(), owning_stream.context())?;
        let (address, _record) = view.device_ptr_mut(self.cudarc());
        // SAFETY: the view is borrowed uniquely throughout.
        unsafe { self.with_buffer(&owning_stream, address, len, |it| work(it.as_slice_mut())) }
    }

    /// Makes a buffer of ours of a slice of cudarc's, with no copy. The buffer's uses run after
    /// cudarc's.
    pub fn adopt<T: Pod>(
        &self,
        mut slice: CudaSlice<T>,
    ) -> Result<DeviceBuffer<T>, Refused<CudaSlice<T>>> {
        let (context, owning_stream, len) =
            (self.stream().context(), slice.stream().clone(), slice.len());
        if let Err(error) = require_context(context, owning_stream.context()) {
            return Err(Refused::new(error, slice));
        }
        let address = slice.device_ptr_mut(self.cudarc()).0;
        // The slice goes in last, so that a failure can give it back.
        let owner = Arc::new(OnceLock::new());
        // SAFETY: `owner` keeps the memory of a buffer that is returned, and nothing else has it.
        match unsafe { self.buffer(&owning_stream, address, len, owner.clone()) } {
            Ok(buffer) => {
                owner.get_or_init(|| DropInContext(context.clone(), Some(slice)));
                Ok(buffer)
            }
            Err(error) => Err(Refused::new(error, slice)),
        }
    }

    /// # Safety
    /// As for [`Self::buffer`], until this returns.
    unsafe fn with_buffer<T: Pod, R>(
        &self,
        owning_stream: &Arc<CudaStream>,
        address: CUdeviceptr,
        len: usize,
        work: impl FnOnce(&mut DeviceBuffer<T>) -> Result<R>,
    ) -> Result<R> {
        // SAFETY: by the caller's promise; `Borrowed` orders what follows, and stops graphs.
        let buffer = unsafe { self.buffer(owning_stream, address, len, ()) }?;
        let mut borrowed = Borrowed { buffer, shared: self, owning_stream };
        let result = work(&mut borrowed.buffer)?;
        if borrowed.buffer.resource().is_in_graph() {
            let message = "a graph cannot keep a view that is borrowed from cudarc; `adopt` it";
            return Err(Error::new(ErrorKind::NotAllowed, message));
        }
        Ok(result)
    }

    /// A buffer whose uses run after the work on this stream and on `owning_stream`.
    ///
    /// # Safety
    /// The elements are in this context and live as long as `owner`. cudarc has given their
    /// address for this stream, and starts no use that conflicts with the buffer's.
    unsafe fn buffer<T: Pod>(
        &self,
        owning_stream: &CudaStream,
        address: CUdeviceptr,
        len: usize,
        owner: impl Send + 'static,
    ) -> Result<DeviceBuffer<T>> {
        // cudarc records a failed wait in its context.
        self.cudarc().context().check_err()?;
        join(self.cudarc(), owning_stream)?;
        // SAFETY: by the caller's promise.
        let mut buffer =
            unsafe { DeviceBuffer::from_raw(self.stream().context(), address, len, owner) }?;
        self.stream().with_raw(&mut buffer, |_| ())?;
        Ok(buffer)
    }
}
