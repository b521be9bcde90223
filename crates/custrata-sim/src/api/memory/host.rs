//! Pinned and registered host memory.

use std::ffi::{c_uint, c_void};
use std::ptr;
use std::sync::Arc;

use custrata_sys::{
    CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_WRITECOMBINED, CUdevice_attribute as Attribute,
    CUdeviceptr, CUresult,
};

use crate::entry::Out;
use crate::memory::{Physical, RegionKind};
use crate::state::{Call, Status, require};

impl Call<'_> {
    /// If `aliased`, kernels reach the memory only at a separate device address.
    fn add_host_region(&mut self, kind: RegionKind, physical: Physical, aliased: bool) -> Status {
        let context = Some(self.current()?.id);
        let (base, physical) = (physical.host_address as u64, Arc::new(physical));
        if aliased {
            let alias = self.memory.take_addresses(physical.len, 4096)?;
            self.memory.aliases.insert(base, alias);
            self.add_region(alias, RegionKind::Alias, physical.clone(), context);
        }
        self.add_region(base, kind, physical, context);
        Ok(())
    }

    pub(crate) fn cuMemHostAlloc(
        &mut self,
        out: Out<*mut c_void>,
        len: usize,
        flags: c_uint,
    ) -> Status {
        self.current()?;
        require(flags < 8)?;
        if len == 0 {
            return out.set(ptr::null_mut());
        }
        let physical = Physical::dirty_on_host(len)?;
        out.set(ptr::with_exposed_provenance_mut(physical.host_address))?;
        let aliased = flags & CU_MEMHOSTALLOC_WRITECOMBINED != 0;
        self.add_host_region(RegionKind::Pinned { flags }, physical, aliased)
    }

    pub(crate) fn cuMemFreeHost(&mut self, start: *mut c_void) -> Status {
        self.free_or_refuse(start.addr() as u64, |kind| matches!(kind, RegionKind::Pinned { .. }))
    }

    pub(crate) unsafe fn cuMemHostRegister(
        &mut self,
        start: *mut c_void,
        len: usize,
        flags: c_uint,
    ) -> Status {
        let device = self.current()?.device;
        self.require_feature(device, Attribute::CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED)?;
        require(!start.is_null() && len > 0 && flags < 16)?;
        let base = start.expose_provenance();
        if let Some(known) = self.memory.overlapping(base as u64, len).next() {
            require(matches!(known.kind, RegionKind::Registered { .. }))?;
            return Err(CUresult::CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
        }
        let same = Attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM;
        let aliased = self.devices[device].attribute(same) == 0;
        self.add_host_region(
            RegionKind::Registered { flags },
            Physical::borrowed(base, len),
            aliased,
        )
    }

    pub(crate) fn cuMemHostUnregister(&mut self, start: *mut c_void) -> Status {
        let is_registered = |kind| matches!(kind, RegionKind::Registered { .. });
        let found = self.free_region(start.addr() as u64, is_registered)?;
        require(found || self.memory.region_at(start.addr() as u64).is_none())?;
        if found { Ok(()) } else { Err(CUresult::CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED) }
    }

    pub(crate) fn cuMemHostGetDevicePointer(
        &mut self,
        out: Out<CUdeviceptr>,
        pointer: *mut c_void,
        flags: c_uint,
    ) -> Status {
        self.current()?;
        let address = pointer.addr() as u64;
        let region = self.memory.region_at(address).filter(|r| flags == 0 && r.is_pinned());
        let region = region.ok_or(CUresult::CUDA_ERROR_INVALID_VALUE)?;
        out.set(self.memory.device_address(region, address))
    }

    pub(crate) fn cuMemHostGetFlags(&mut self, out: Out<c_uint>, pointer: *mut c_void) -> Status {
        self.current()?;
        match self.memory.region_at(pointer.addr() as u64).map(|region| region.kind) {
            // With unified addressing, all of it is mapped.
            Some(RegionKind::Pinned { flags }) => out.set(flags | CU_MEMHOSTALLOC_DEVICEMAP),
            Some(RegionKind::Registered { .. }) => out.set(CU_MEMHOSTALLOC_DEVICEMAP),
            _ => Err(CUresult::CUDA_ERROR_INVALID_VALUE),
        }
    }
}
