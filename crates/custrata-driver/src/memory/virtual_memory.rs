//! The virtual memory calls that take more than plain numbers. Growable buffers and the device pool
//! both map memory through these, and each orders and undoes the calls in its own way.

use std::ops::Range;

use custrata_sys::{
    CUdevice, CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationGranularity_flags,
    CUmemAllocationHandleType, CUmemAllocationProp, CUmemAllocationType,
    CUmemGenericAllocationHandle, CUmemLocation, CUmemLocationType, CallError, Driver,
};

use crate::Device;

pub(super) const DESCRIPTOR: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

bitflags::bitflags! {
    /// How [`PhysicalMemory`](crate::PhysicalMemory) is allocated.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct PhysicalFlags: u32 {
        /// It can be exported to another process.
        const SHAREABLE = DESCRIPTOR.0;
    }
}

/// A kind of physical memory on one device.
#[derive(Clone, Copy, Debug)]
pub struct PhysicalKind {
    device: CUdevice,
    flags: PhysicalFlags,
    is_rdma_capable: bool,
}

fn location(device: CUdevice) -> CUmemLocation {
    CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: device }
}

impl PhysicalKind {
    /// Memory that network cards cannot register.
    pub fn new(device: &Device, flags: PhysicalFlags) -> Self {
        Self { device: device.as_raw(), flags, is_rdma_capable: false }
    }

    /// UCX and NCCL can register only memory that was created with this flag.
    #[must_use]
    pub fn rdma_capable(self, is_rdma_capable: bool) -> Self {
        Self { is_rdma_capable, ..self }
    }

    fn properties(self) -> CUmemAllocationProp {
        let mut properties = CUmemAllocationProp {
            type_: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: CUmemAllocationHandleType(
                (self.flags & PhysicalFlags::all()).bits(),
            ),
            location: location(self.device),
            ..Default::default()
        };
        properties.allocFlags.gpuDirectRDMACapable = self.is_rdma_capable.into();
        properties
    }

    /// The number that sizes and addresses of such memory must be multiples of.
    pub fn granularity(self, driver: &Driver) -> Result<usize, CallError> {
        let (mut granule, properties) = (0, self.properties());
        let least = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        // SAFETY: both pointers are to live locals.
        unsafe {
            driver.cuMemGetAllocationGranularity(&raw mut granule, &raw const properties, least)
        }?;
        Ok(granule.max(1))
    }

    /// Allocates memory, whose handle is the caller's to release.
    pub fn create(
        self,
        driver: &Driver,
        bytes: usize,
    ) -> Result<CUmemGenericAllocationHandle, CallError> {
        let (mut handle, properties) = (0, self.properties());
        // SAFETY: both pointers are to live locals.
        unsafe { driver.cuMemCreate(&raw mut handle, bytes, &raw const properties, 0) }?;
        Ok(handle)
    }
}

/// Reserves addresses, which are the caller's to free. An alignment of 0 is the driver's default.
pub fn reserve_addresses(
    driver: &Driver,
    bytes: usize,
    alignment: usize,
) -> Result<u64, CallError> {
    let mut start = 0;
    // SAFETY: the pointer is to a live local.
    unsafe { driver.cuMemAddressReserve(&raw mut start, bytes, alignment, 0, 0) }?;
    Ok(start)
}

/// Lets devices read and write mapped addresses. A device may be named more than once.
pub fn grant_access<'a>(
    driver: &Driver,
    range: &Range<u64>,
    devices: impl IntoIterator<Item = &'a Device>,
) -> Result<(), CallError> {
    let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    let grant = |device: &Device| CUmemAccessDesc { location: location(device.as_raw()), flags };
    let mut grants: Vec<_> = devices.into_iter().map(grant).collect();
    grants.sort_by_key(|grant| grant.location.id);
    grants.dedup_by_key(|grant| grant.location.id);
    let bytes = (range.end - range.start) as usize;
    // SAFETY: the pointer and the count are those of a live list, and the call only adds access.
    unsafe { driver.cuMemSetAccess(range.start, bytes, grants.as_ptr(), grants.len()) }
}
