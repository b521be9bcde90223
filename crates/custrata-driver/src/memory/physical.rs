//! Device memory that has no address until it is mapped.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr;

use custrata_sys::{CUdevice_attribute as Attribute, CUmemGenericAllocationHandle};

use super::buffer::bytes_of;
use super::virtual_memory::{DESCRIPTOR, PhysicalFlags, PhysicalKind};
use crate::base::error::as_input_error;
use crate::core::device::require_feature;
use crate::{Context, Error, ErrorKind, Result};

/// A virtual-memory handle: device memory with no address. A
/// [`GrowableBuffer`](crate::GrowableBuffer) maps it, and it keeps its contents between mappings.
#[derive(Debug)]
pub struct PhysicalMemory {
    context: Context,
    raw: CUmemGenericAllocationHandle,
    bytes: usize,
}

impl Context {
    /// The unit of [`PhysicalMemory`], in bytes: usually 2 MiB.
    pub fn physical_granularity(&self) -> Result<usize> {
        let feature = Attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED;
        require_feature(self.device(), feature, "virtual memory; use plain buffers")?;
        let kind = PhysicalKind::new(self.device(), PhysicalFlags::empty());
        self.call(|driver| kind.granularity(driver))
    }

    /// The size of the granules, at least one, that hold `bytes`.
    pub(super) fn whole_granules(&self, bytes: usize) -> Result<usize> {
        Ok(bytes_of::<u8>(bytes)?.max(1).next_multiple_of(self.physical_granularity()?))
    }

    /// Allocates memory with unspecified values: `bytes`, rounded up to one or more granules.
    pub fn alloc_physical(&self, bytes: usize, flags: PhysicalFlags) -> Result<PhysicalMemory> {
        let (bytes, kind) = (self.whole_granules(bytes)?, PhysicalKind::new(self.device(), flags));
        if flags.contains(PhysicalFlags::SHAREABLE) {
            let feature =
                Attribute::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED;
            require_feature(
                self.device(),
                feature,
                "sharing by descriptor; export a plain buffer",
            )?;
        }
        let raw = self.allocating(bytes, "device", |driver| kind.create(driver, bytes))?;
        Ok(PhysicalMemory { context: self.clone(), raw, bytes })
    }

    /// Opens memory from [`PhysicalMemory::export`], which has `bytes`. It lives until every
    /// process has released it, and the descriptor can be closed at once.
    ///
    /// # Safety
    /// The descriptor is such an export. Uses of the memory through its other handles are ordered
    /// against those through this one.
    pub unsafe fn import_physical(
        &self,
        descriptor: BorrowedFd<'_>,
        bytes: usize,
    ) -> Result<PhysicalMemory> {
        if self.whole_granules(bytes)? != bytes {
            let message =
                format!("{bytes} bytes is not whole granules; pass the exporter's `bytes()`");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let (mut raw, handle) = (0, ptr::without_provenance_mut(descriptor.as_raw_fd() as usize));
        // SAFETY: the pointer is to a live local, and the caller vouches for the descriptor.
        self.call_relaxed(|driver| unsafe {
            driver.cuMemImportFromShareableHandle(&raw mut raw, handle, DESCRIPTOR)
        })
        .map_err(as_input_error(
            "the descriptor is not exported GPU memory; send it, not its number",
        ))?;
        Ok(PhysicalMemory { context: self.clone(), raw, bytes })
    }
}

impl PhysicalMemory {
    /// The size of the memory.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The context that allocated or imported it.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// The driver's handle, which is valid while `self` lives.
    pub fn as_raw(&self) -> CUmemGenericAllocationHandle {
        self.raw
    }

    /// A descriptor for another process to inherit or receive over a Unix socket, with which it
    /// can read and write all of the memory. The memory must be [`PhysicalFlags::SHAREABLE`].
    pub fn export(&self) -> Result<OwnedFd> {
        let mut descriptor = -1;
        let out = (&raw mut descriptor).cast();
        // SAFETY: the handle is alive, and a descriptor is written to a live integer.
        let exported = self.context.call_relaxed(|d| unsafe {
            d.cuMemExportToShareableHandle(out, self.raw, DESCRIPTOR, 0)
        });
        exported
            .map_err(as_input_error("the memory cannot be exported; allocate it as `SHAREABLE`"))?;
        // SAFETY: the driver made the descriptor for us to close.
        Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
    }
}

impl Drop for PhysicalMemory {
    fn drop(&mut self) {
        let raw = self.raw;
        // SAFETY: the handle is ours; any mapping keeps the memory by itself.
        self.context.destroy_later(move |d| unsafe { d.cuMemRelease(raw) });
    }
}
