//! What the driver knows of an address.

use std::ffi::{c_uint, c_void};
use std::ptr;

use custrata_sys::{CUdeviceptr, CUmemorytype, CUpointer_attribute, CUresult};

use crate::entry::Out;
use crate::memory::{Region, RegionKind};
use crate::state::{Call, Status, require};

impl Call<'_> {
    pub(crate) fn cuMemGetAddressRange(
        &mut self,
        base: Out<CUdeviceptr>,
        len: Out<usize>,
        address: CUdeviceptr,
    ) -> Status {
        self.current()?;
        let region = self.memory.region_at(address).ok_or(CUresult::CUDA_ERROR_NOT_FOUND)?;
        base.set_if_wanted(region.base);
        len.set_if_wanted(region.len);
        Ok(())
    }

    /// The base and length that the driver reports for a region: for a mapping, its whole
    /// reservation.
    fn range_of(&self, region: &Region) -> (u64, usize) {
        let reserved = self.memory.reservations.range(..=region.base).next_back();
        let reserved = reserved.filter(|_| matches!(region.kind, RegionKind::Mapped { .. }));
        reserved.map_or((region.base, region.len), |(base, len)| (*base, *len))
    }

    /// The attribute's bytes, which are zeros for an unknown address.
    fn pointer_attribute(&self, attribute: CUpointer_attribute, address: u64) -> Status<Vec<u8>> {
        use CUpointer_attribute as A;
        let region = self.memory.region_at(address);
        let wide = |get: &dyn Fn(&Region) -> u64| region.map_or(0, get).to_ne_bytes().to_vec();
        let narrow = |get: &dyn Fn(&Region) -> u32| region.map_or(0, get).to_ne_bytes().to_vec();
        let owner = |r: &Region| self.contexts.iter().find(|(_, c)| Some(c.id) == r.context);
        Ok(match attribute {
            A::CU_POINTER_ATTRIBUTE_CONTEXT => wide(&|r| owner(r).map_or(0, |(h, _)| h as u64)),
            A::CU_POINTER_ATTRIBUTE_MEMORY_TYPE => narrow(&|r| match r.is_pinned() {
                true => CUmemorytype::CU_MEMORYTYPE_HOST.0,
                false => CUmemorytype::CU_MEMORYTYPE_DEVICE.0,
            }),
            A::CU_POINTER_ATTRIBUTE_DEVICE_POINTER => {
                wide(&|r| self.memory.device_address(r, address))
            }
            A::CU_POINTER_ATTRIBUTE_HOST_POINTER => wide(&|r| match r.physical.device {
                None => r.physical.host_address as u64 + (address - r.base),
                Some(_) => 0,
            }),
            A::CU_POINTER_ATTRIBUTE_BUFFER_ID => wide(&|r| r.created_at),
            A::CU_POINTER_ATTRIBUTE_IS_MANAGED => {
                narrow(&|r| matches!(r.kind, RegionKind::Managed { .. }).into())
            }
            A::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL => narrow(&|r| {
                r.physical.device.or(owner(r).map(|(_, context)| context.device)).unwrap_or(0)
                    as u32
            }),
            A::CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE => {
                narrow(&|r| (r.kind == RegionKind::Plain).into())
            }
            A::CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE => {
                narrow(&|r| (r.kind == RegionKind::Plain || r.physical.is_for_rdma).into())
            }
            A::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR => wide(&|r| self.range_of(r).0),
            A::CU_POINTER_ATTRIBUTE_RANGE_SIZE => wide(&|r| self.range_of(r).1 as u64),
            A::CU_POINTER_ATTRIBUTE_MAPPED => narrow(&|_| 1),
            _ => {
                require(
                    (1..=A::CU_POINTER_ATTRIBUTE_IS_HW_DECOMPRESS_CAPABLE.0).contains(&attribute.0),
                )?;
                return Err(CUresult::CUDA_ERROR_NOT_SUPPORTED);
            }
        })
    }

    /// # Safety
    /// `out` is null, or has room for the attribute.
    unsafe fn write_attribute(
        &self,
        out: *mut c_void,
        attribute: CUpointer_attribute,
        address: u64,
    ) -> Status {
        require(!out.is_null())?;
        let bytes = self.pointer_attribute(attribute, address)?;
        // SAFETY: by the caller's promise.
        unsafe { ptr::copy(bytes.as_ptr(), out.cast(), bytes.len()) };
        Ok(())
    }

    pub(crate) unsafe fn cuPointerGetAttribute(
        &mut self,
        out: *mut c_void,
        attribute: CUpointer_attribute,
        address: CUdeviceptr,
    ) -> Status {
        let region = self.memory.region_at(address).ok_or(CUresult::CUDA_ERROR_INVALID_VALUE)?;
        let needs_host = attribute == CUpointer_attribute::CU_POINTER_ATTRIBUTE_HOST_POINTER;
        require(!needs_host || region.physical.device.is_none())?;
        // SAFETY: the caller gives room for the attribute.
        unsafe { self.write_attribute(out, attribute, address) }
    }

    pub(crate) unsafe fn cuPointerGetAttributes(
        &mut self,
        count: c_uint,
        attributes: *mut CUpointer_attribute,
        outs: *mut *mut c_void,
        address: CUdeviceptr,
    ) -> Status {
        require(count > 0 && !attributes.is_null() && !outs.is_null())?;
        // SAFETY: the caller gives `count` attributes, and room for each.
        (0..count as usize).try_for_each(|index| unsafe {
            self.write_attribute(*outs.add(index), *attributes.add(index), address)
        })
    }
}
