//! Virtual memory: reserved addresses, physical handles and mappings.

use std::ffi::c_ulonglong;
use std::slice;
use std::sync::Arc;

use custrata_sys::{
    CUdevice_attribute, CUdeviceptr, CUmemAccess_flags, CUmemAccessDesc,
    CUmemAllocationGranularity_flags, CUmemAllocationProp, CUmemAllocationType,
    CUmemGenericAllocationHandle, CUmemLocation, CUmemLocationType, CUresult,
};

use super::interprocess::DESCRIPTOR;
use crate::entry::{In, Out};
use crate::memory::{GRANULE, Physical, RegionKind};
use crate::state::{Call, Status, require};

fn whole_granules(base: u64, len: usize) -> Status {
    require(len > 0 && base.is_multiple_of(GRANULE as u64) && len.is_multiple_of(GRANULE))
}

impl Call<'_> {
    fn device_at(&self, location: CUmemLocation) -> Status<usize> {
        require(location.type_ == CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE)?;
        let ordinal = self.ordinal(location.id)?;
        let supported = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED;
        self.require_feature(ordinal, supported).map(|()| ordinal)
    }

    pub(super) fn physical(
        &mut self,
        handle: CUmemGenericAllocationHandle,
    ) -> Status<Arc<Physical>> {
        self.memory.handles.get(handle as usize).cloned().ok_or_else(|| self.stale("a handle"))
    }

    pub(crate) fn cuMemGetAllocationGranularity(
        &mut self,
        out: Out<usize>,
        properties: In<CUmemAllocationProp>,
        _option: CUmemAllocationGranularity_flags,
    ) -> Status {
        self.device_at(properties.get()?.location)?;
        out.set(GRANULE)
    }

    pub(crate) fn cuMemAddressReserve(
        &mut self,
        out: Out<CUdeviceptr>,
        len: usize,
        alignment: usize,
        hint: CUdeviceptr,
        flags: c_ulonglong,
    ) -> Status {
        whole_granules(hint, len)?;
        require(flags == 0 && (alignment == 0 || alignment.is_power_of_two()))?;
        let base = self.memory.take_addresses(len, alignment.max(GRANULE))?;
        out.set(base)?;
        self.memory.reservations.insert(base, len);
        Ok(())
    }

    pub(crate) fn cuMemAddressFree(&mut self, base: CUdeviceptr, len: usize) -> Status {
        require(self.memory.reservations.get(&base) == Some(&len))?;
        require(self.memory.overlapping(base, len).next().is_none())?;
        self.memory.reservations.remove(&base);
        self.memory.return_addresses(base, len);
        Ok(())
    }

    pub(crate) fn cuMemCreate(
        &mut self,
        out: Out<CUmemGenericAllocationHandle>,
        len: usize,
        properties: In<CUmemAllocationProp>,
        flags: c_ulonglong,
    ) -> Status {
        let properties = properties.get()?;
        whole_granules(0, len)?;
        require(
            flags == 0 && properties.type_ == CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        )?;
        let device = self.device_at(properties.location)?;
        out.set(0)?;
        let is_for_rdma = properties.allocFlags.gpuDirectRDMACapable != 0;
        let rdma = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED;
        require(!is_for_rdma || self.devices[device].attribute(rdma) != 0)?;
        let mut physical = self.device_memory(device, len)?;
        physical.is_for_rdma = is_for_rdma;
        let physical = Arc::new(physical);
        if properties.requestedHandleTypes == DESCRIPTOR {
            use CUdevice_attribute as A;
            let feature = A::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED;
            self.require_feature(device, feature)?;
            physical.share()?;
        }
        out.set(self.memory.handles.insert(physical) as u64)
    }

    pub(crate) fn cuMemRelease(&mut self, handle: CUmemGenericAllocationHandle) -> Status {
        self.memory.handles.remove(handle as usize).map(drop).ok_or_else(|| self.stale("a handle"))
    }

    pub(crate) fn cuMemMap(
        &mut self,
        base: CUdeviceptr,
        len: usize,
        offset: usize,
        handle: CUmemGenericAllocationHandle,
        flags: c_ulonglong,
    ) -> Status {
        let physical = self.physical(handle)?;
        whole_granules(base, len)?;
        if offset != 0 || len != physical.len {
            return Err(CUresult::CUDA_ERROR_NOT_SUPPORTED);
        }
        let reservation = self.memory.reservations.range(..=base).next_back();
        let room = reservation.map_or(0, |(start, len)| (start + *len as u64).saturating_sub(base));
        require(flags == 0 && room >= len as u64)?;
        require(self.memory.overlapping(base, len).next().is_none())?;
        self.add_region(base, RegionKind::Mapped { access: 0 }, physical, None);
        Ok(())
    }

    /// The bases of the whole mappings that make up exactly this range.
    fn whole_mappings(&self, base: u64, len: usize) -> Status<Vec<u64>> {
        whole_granules(base, len)?;
        require(self.memory.is_mapped(base, len))?;
        let mappings = self.memory.overlapping(base, len);
        require(mappings.map(|mapping| mapping.len).sum::<usize>() == len)?;
        Ok(self.memory.overlapping(base, len).map(|mapping| mapping.base).collect())
    }

    /// Waits for nothing, as on the hardware.
    pub(crate) fn cuMemUnmap(&mut self, base: CUdeviceptr, len: usize) -> Status {
        self.whole_mappings(base, len)?.into_iter().for_each(|base| self.remove_region(base));
        Ok(())
    }

    pub(crate) unsafe fn cuMemSetAccess(
        &mut self,
        base: CUdeviceptr,
        len: usize,
        grants: *const CUmemAccessDesc,
        count: usize,
    ) -> Status {
        require(!grants.is_null() && count > 0)?;
        let mappings = self.whole_mappings(base, len)?;
        // SAFETY: the caller gives `count` descriptors.
        for grant in unsafe { slice::from_raw_parts(grants, count) } {
            let device = self.device_at(grant.location)?;
            if self.devices[device].is_wsl
                && self.memory.overlapping(base, len).any(|mapping| mapping.physical.is_for_rdma)
            {
                return Err(CUresult::CUDA_ERROR_UNKNOWN);
            }
            let bit = 1 << device;
            let granted = grant.flags != CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_NONE;
            for base in &mappings {
                let kind = self.memory.regions.get_mut(base).map(|region| &mut region.kind);
                if let Some(RegionKind::Mapped { access }) = kind {
                    *access = if granted { *access | bit } else { *access & !bit };
                }
            }
        }
        Ok(())
    }
}
