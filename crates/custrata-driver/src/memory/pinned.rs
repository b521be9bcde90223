//! Page-locked host memory: the driver's, and the program's own.

use std::ffi::c_void;
use std::ptr::{self, NonNull};

use custrata_sys::{
    CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE, CU_MEMHOSTALLOC_WRITECOMBINED,
    CU_MEMHOSTREGISTER_DEVICEMAP, CU_MEMHOSTREGISTER_PORTABLE, CUdevice_attribute,
};

use super::buffer::bytes_of;
use super::foreign::{Visibility, bytes_at};
use super::pinned_pages::PinnedPages;
use super::refused::Refused;
use crate::base::error::as_input_error;
use crate::base::os::page_size;
use crate::core::device::require_feature;
use crate::core::tracking::Block;
use crate::{Buffer, Context, Error, ErrorKind, PinnedBuffer, Pod, Result};

bitflags::bitflags! {
    /// How pinned memory is allocated. The default is `PORTABLE | MAPPED`.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct PinnedFlags: u32 {
        /// Streams of every context can use it.
        const PORTABLE = CU_MEMHOSTALLOC_PORTABLE;
        /// Kernels can use it, as well as copies.
        const MAPPED = CU_MEMHOSTALLOC_DEVICEMAP;
        /// It bypasses the host's caches. That can speed uploads, and makes host reads very slow.
        const WRITE_COMBINED = CU_MEMHOSTALLOC_WRITECOMBINED;
    }
}

impl Default for PinnedFlags {
    fn default() -> Self {
        Self::PORTABLE | Self::MAPPED
    }
}

/// Describes pinned memory, with the address at which kernels find it.
pub(super) fn pinned_block(context: &Context, start: *mut c_void, bytes: usize) -> Result<Block> {
    let mut block = Block::new(start.expose_provenance() as u64, bytes, 0);
    if bytes > 0 {
        let out = &raw mut block.device_address;
        // SAFETY: `out` is to a live local, and the driver only looks `start` up.
        let found = context.call(|d| unsafe { d.cuMemHostGetDevicePointer(out, start, 0) });
        found
            .map_err(as_input_error("the memory is not pinned and mapped; use `register_host`"))?;
    }
    Ok(block)
}

fn host_pointer(address: u64) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address as usize)
}

/// A box behind a raw pointer, so that moving it does not end a borrow of its value. The value
/// leaks unless it is taken.
struct LeakedBox<M>(NonNull<M>);

// SAFETY: it owns its value, as a `Box` does.
unsafe impl<M: Send> Send for LeakedBox<M> {}

impl<M> LeakedBox<M> {
    /// # Safety
    /// No borrow of the value is in use any more.
    unsafe fn take(self) -> M {
        // SAFETY: the pointer came from a `Box`.
        *unsafe { Box::from_raw(self.0.as_ptr()) }
    }
}

impl Context {
    /// Allocates zeroed pinned memory from the driver, which is slow; a pinned pool is not.
    /// Streams of every context can use it.
    pub fn alloc_pinned<T: Pod>(&self, len: usize) -> Result<PinnedBuffer<T>> {
        self.alloc_pinned_with(len, PinnedFlags::default())
    }

    /// As [`Context::alloc_pinned`], with the given flags.
    pub fn alloc_pinned_with<T: Pod>(
        &self,
        len: usize,
        flags: PinnedFlags,
    ) -> Result<PinnedBuffer<T>> {
        let (bytes, mut start) = (bytes_of::<T>(len)?, ptr::null_mut());
        if bytes == 0 {
            // SAFETY: there are no bytes to reach or free.
            return Ok(unsafe {
                Buffer::adopt(self, Block::default(), len, Visibility::EveryContext, |_| {})
            });
        }
        // SAFETY: the pointer is to a live local.
        self.allocating(bytes, "pinned", |driver| unsafe {
            driver.cuMemHostAlloc(&raw mut start, bytes, (flags & PinnedFlags::all()).bits())
        })?;
        // SAFETY: the allocation has `bytes`, and nothing else refers to it.
        unsafe { start.cast::<u8>().write_bytes(0, bytes) };
        let address = start.expose_provenance() as u64;
        let free = move |context: &Context| {
            // SAFETY: this runs once, when no work uses the allocation.
            context.destroy_now(|driver| unsafe { driver.cuMemFreeHost(host_pointer(address)) });
        };
        // Of the driver's own memory, only mapped write-combined memory can have another address
        // for kernels.
        let block = match flags.contains(PinnedFlags::MAPPED | PinnedFlags::WRITE_COMBINED) {
            true => pinned_block(self, start, bytes).inspect_err(|_| free(self))?,
            false => Block::new(address, bytes, 0),
        };
        let portable = flags.contains(PinnedFlags::PORTABLE);
        let visibility = if portable { Visibility::EveryContext } else { Visibility::OwnContext };
        // SAFETY: the block is new, zeroed and aligned.
        Ok(unsafe { Buffer::adopt(self, block, len, visibility, free) })
    }

    /// As [`Context::alloc_pinned`], from huge pages, which are several times quicker to pin.
    #[doc(hidden)]
    pub fn alloc_pinned_pages(&self, bytes: usize) -> Result<PinnedBuffer<u8>> {
        let pages = PinnedPages::new(self, bytes)?;
        let mut block = Block::new(pages.address(), bytes, 0);
        block.device_address = pages.device_address();
        // SAFETY: this runs once, when no work uses the pages.
        let free = move |context: &Context| _ = context.destroy_now(|it| unsafe { pages.free(it) });
        // SAFETY: the pages are new, zeroed, and pinned for all contexts.
        Ok(unsafe { Buffer::adopt(self, block, bytes, Visibility::EveryContext, free) })
    }

    /// Pins memory in place, such as a memory map, for streams and kernels of every context.
    ///
    /// Pinning is by the page, so the elements must start and end on page boundaries. `memory`
    /// is dropped on a background thread, once the buffer is dropped and its work is done.
    pub fn register_host<T: Pod, M: AsMut<[T]> + Send + 'static>(
        &self,
        memory: M,
    ) -> Result<PinnedBuffer<T>, Refused<M>> {
        let leaked = LeakedBox(NonNull::from(Box::leak(Box::new(memory))));
        // SAFETY: nothing touches the value again until `take`, so this borrow lasts till then.
        let elements = unsafe { &mut *leaked.0.as_ptr() }.as_mut();
        let (len, bytes) = (elements.len(), size_of_val(elements));
        let block = match self.register_pages(elements.as_mut_ptr().cast(), bytes) {
            Ok(block) => block,
            // SAFETY: no work was given the memory.
            Err(error) => return Err(Refused::new(error, unsafe { leaked.take() })),
        };
        let release = move |context: &Context| {
            // After a fault the memory stays pinned, but no work will touch it.
            if context.unregister(block) || context.fault().is_some() {
                // SAFETY: the buffer and its work are gone.
                drop(unsafe { leaked.take() });
            }
        };
        // SAFETY: the elements are initialised, pinned for all contexts, and ours until `release`.
        Ok(unsafe { Buffer::adopt(self, block, len, Visibility::EveryContext, release) })
    }

    fn register_pages(&self, start: *mut c_void, bytes: usize) -> Result<Block> {
        let page = page_size();
        if bytes == 0 {
            return Ok(Block::default());
        }
        if !(start.addr() | bytes).is_multiple_of(page) {
            let message = format!(
                "{bytes} bytes at {start:p} are not whole pages of {page} bytes; register a memory \
                 map or another page-aligned allocation, or copy into `alloc_pinned` memory"
            );
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let feature = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED;
        require_feature(self.device(), feature, "host registration; use `alloc_pinned`")?;
        let flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the caller owns the pages.
        self.allocating(bytes, "pinned", |d| unsafe { d.cuMemHostRegister(start, bytes, flags) })
            .map_err(as_input_error(
            "the driver cannot pin these pages: they are pinned already, or mapped from a file \
                 system that forbids it; copy into `alloc_pinned` memory",
        ))?;
        let registered = Block::new(start.expose_provenance() as u64, bytes, 0);
        pinned_block(self, start, bytes).inspect_err(|_| _ = self.unregister(registered))
    }

    /// Unpins a block from [`Context::register_pages`] that no work uses, and says if that worked.
    fn unregister(&self, block: Block) -> bool {
        let start = host_pointer(block.address);
        // SAFETY: the driver only looks the address up.
        block.bytes == 0 || self.destroy_now(|driver| unsafe { driver.cuMemHostUnregister(start) })
    }
}

impl<T: Pod> PinnedBuffer<T> {
    /// As [`DeviceBuffer::from_raw`](crate::DeviceBuffer::from_raw), for host memory that another
    /// library pinned.
    ///
    /// # Safety
    /// As for that function. The elements are also initialised and pinned in `context`, and nothing
    /// else conflicts with a host view of them.
    pub unsafe fn from_raw(
        context: &Context,
        start: *mut T,
        len: usize,
        owner: impl Send + 'static,
    ) -> Result<Self> {
        let bytes = bytes_at::<T>(start.addr() as u64, len)?;
        let block = pinned_block(context, start.cast(), bytes)?;
        // SAFETY: by the caller's promise.
        Ok(unsafe { Self::adopt(context, block, len, Visibility::OwnContext, |_| drop(owner)) })
    }
}
