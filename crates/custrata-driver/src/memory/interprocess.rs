//! Device buffers shared with another process.

use custrata_sys::{CUipcMem_flags, CUipcMemHandle};

use super::foreign::{Visibility, bytes_at};
use crate::base::error::as_input_error;
use crate::core::tracking::Block;
use crate::{Buffer, Context, DeviceBuffer, Error, ErrorKind, Pod, Result, View};

/// Names a device buffer to other processes on this machine. Send its bytes any way you like.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MemoryHandle {
    /// The driver's handle, which is for a whole allocation.
    allocation: [u64; 8],
    offset: u64,
    bytes: u64,
}

impl MemoryHandle {
    /// The handle, for sending.
    pub fn to_bytes(self) -> [u8; 80] {
        let ([a, b, c, d, e, f, g, h], mut bytes) = (self.allocation, [0; 80]);
        let words = [a, b, c, d, e, f, g, h, self.offset, self.bytes];
        bytes.copy_from_slice(bytemuck::bytes_of(&words));
        bytes
    }

    /// A handle that was received.
    pub fn from_bytes(bytes: [u8; 80]) -> Self {
        let [allocation @ .., offset, bytes]: [u64; 10] = bytemuck::pod_read_unaligned(&bytes);
        Self { allocation, offset, bytes }
    }
}

impl<T: Pod> DeviceBuffer<T> {
    /// A handle with which another process can read and write the buffer, and whatever else is
    /// in the driver's allocation around it. Keep the buffer until that process has closed it.
    ///
    /// The buffer must come from [`Context::alloc`] or a stream with no pool, or be part of one.
    pub fn export(&self) -> Result<MemoryHandle> {
        let (context, start, bytes) = (self.context(), self.address(), self.as_slice().bytes());
        let info = context.pointer_info(start)?.filter(|info| info.exportable && bytes > 0);
        let base = info.map(|info| info.allocation.start).ok_or_else(|| {
            let message = "a buffer that is empty, pooled or virtual cannot be exported; allocate \
                           one with `Context::alloc`, or export `PhysicalMemory`";
            Error::new(ErrorKind::Unsupported, message)
        })?;
        let mut raw = CUipcMemHandle::default();
        // SAFETY: the pointer is to a live local, and the allocation is alive.
        context.call_relaxed(|driver| unsafe { driver.cuIpcGetMemHandle(&raw mut raw, base) })?;
        let allocation = bytemuck::cast(raw.reserved);
        Ok(MemoryHandle { allocation, offset: start - base, bytes: bytes as u64 })
    }
}

impl Context {
    /// Opens a buffer that another process exported. Dropping it closes it in the background;
    /// [`Device::wait_for_cleanup`](crate::Device::wait_for_cleanup) waits for that.
    ///
    /// A process cannot import its own handles.
    ///
    /// # Safety
    /// The handle came from [`Buffer::export`], and the exporter keeps its buffer until this one
    /// is closed. All other uses of the memory are ordered against this buffer's, as by an
    /// interprocess [`Event`](crate::Event).
    pub unsafe fn import_buffer<T: Pod>(&self, handle: &MemoryHandle) -> Result<DeviceBuffer<T>> {
        let raw = CUipcMemHandle { reserved: bytemuck::cast(handle.allocation) };
        let (mut base, flags) = (0, CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS.0);
        // SAFETY: the pointer is to a live local, and the caller vouches for the handle.
        self.call_relaxed(|d| unsafe { d.cuIpcOpenMemHandle(&raw mut base, raw, flags) }).map_err(
            as_input_error(
                "the buffer cannot be opened; the handle must be another process's, whose buffer \
                 still lives, and only one context of a device may open it",
            ),
        )?;
        let close = move |context: &Context| {
            // SAFETY: this undoes the one opening above, whose work is done.
            context.destroy_later(move |d| unsafe { d.cuIpcCloseMemHandle(base) });
        };
        let (block, len) = self.locate::<T>(base, handle).inspect_err(|_| close(self))?;
        // SAFETY: the elements lie within the opened allocation; the caller promises the rest.
        Ok(unsafe { Buffer::adopt(self, block, len, Visibility::OwnContext, close) })
    }

    /// The handle's elements within the allocation opened at `base`, and their number.
    fn locate<T>(&self, base: u64, handle: &MemoryHandle) -> Result<(Block, usize)> {
        let (start, bytes) = (base.saturating_add(handle.offset), handle.bytes as usize);
        let (mut first, mut size) = (0, 0);
        // SAFETY: both pointers are to live locals.
        self.call_relaxed(|d| unsafe {
            d.cuMemGetAddressRange(&raw mut first, &raw mut size, base)
        })?;
        if start.saturating_add(handle.bytes) > first + size as u64 {
            let message = "the handle reaches past its allocation; it was damaged on the way";
            return Err(Error::new(ErrorKind::OutOfBounds, message));
        }
        let len = bytes.checked_div(size_of::<T>()).unwrap_or(0);
        if bytes_at::<T>(start, len)? != bytes {
            let message = format!(
                "the buffer's {bytes} bytes are not whole elements of {}; use the exporter's type",
                size_of::<T>()
            );
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        Ok((Block::new(start, bytes, 0), len))
    }
}
