//! Each device's default pool, which allocates and frees in stream order.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use custrata_sys::{
    CUdevice, CUdevice_attribute, CUdeviceptr, CUmemPool_attribute, CUmemoryPool, CUresult,
    CUstream,
};

use super::ALIGNMENT;
use crate::ViolationKind;
use crate::entry::Out;
use crate::handles::opaque;
use crate::memory::{GRANULE, Physical, RegionKind};
use crate::schedule::Work;
use crate::state::{Call, State, Status, require};

const SUPPORTED: CUdevice_attribute =
    CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED;
/// The handle of device 0's pool, which those of the other devices follow.
const FIRST_HANDLE: usize = 1 << 39;

/// A pool's counters, in bytes. Only `reserved` counts against the device.
#[derive(Debug, Default)]
pub(crate) struct Pool {
    used: usize,
    reserved: usize,
    peak_used: usize,
    peak_reserved: usize,
    release_threshold: usize,
}

impl State {
    fn pool(&mut self, device: usize) -> &mut Pool {
        self.memory.pools.entry(device).or_default()
    }

    /// Gives back what the pool has beyond `keep` and does not use.
    fn trim_pool(&mut self, device: usize, keep: usize) {
        let pool = self.pool(device);
        let left = pool.reserved.min(keep).max(pool.used).next_multiple_of(GRANULE);
        let released = std::mem::replace(&mut pool.reserved, left) - left;
        self.devices[device].used_memory.fetch_sub(released, Ordering::Relaxed);
    }

    fn trim_to_threshold(&mut self, device: usize) {
        let keep = self.pool(device).release_threshold;
        self.trim_pool(device, keep);
    }

    /// Takes a live allocation out of its pool's use, and gives its device and length.
    fn return_to_pool(&mut self, base: u64) -> Option<(usize, usize)> {
        let region = self.memory.regions.get_mut(&base)?;
        let device = region.physical.device.filter(|_| region.kind == RegionKind::Pooled)?;
        let len = region.len;
        region.kind = RegionKind::Returned;
        self.pool(device).used -= len;
        Some((device, len))
    }

    /// Marks memory from `cuMemAlloc` as freed in stream order, and gives its device and length.
    fn return_plain(&mut self, base: u64) -> Option<(usize, usize)> {
        let region =
            self.memory.regions.get_mut(&base).filter(|region| region.kind == RegionKind::Plain)?;
        region.kind = RegionKind::Returned;
        Some((region.physical.device?, region.len))
    }
}

impl Call<'_> {
    fn pool_device(&mut self, pool: CUmemoryPool) -> Status<usize> {
        let device = pool.addr().checked_sub(FIRST_HANDLE);
        device.filter(|&device| device < self.devices.len()).ok_or_else(|| self.stale("a pool"))
    }

    pub(crate) fn cuDeviceGetDefaultMemPool(
        &mut self,
        out: Out<CUmemoryPool>,
        device: CUdevice,
    ) -> Status {
        let device = self.ordinal(device)?;
        self.require_feature(device, SUPPORTED)?;
        out.set(opaque(FIRST_HANDLE + device))
    }

    pub(crate) fn cuMemAllocAsync(
        &mut self,
        out: Out<CUdeviceptr>,
        len: usize,
        stream: CUstream,
    ) -> Status {
        let stream = self.current_stream(stream)?;
        self.refuse_memory_node(stream)?;
        let device = self.current()?.device;
        self.require_feature(device, SUPPORTED)?;
        out.set(0)?;
        if len == 0 {
            return Ok(());
        }
        let (free, pool) = (self.devices[device].free_memory(), self.pool(device));
        let needed = pool.used.saturating_add(len).checked_next_multiple_of(GRANULE);
        let growth = needed.map(|needed| needed.saturating_sub(pool.reserved));
        let growth = growth.filter(|&growth| growth <= free);
        let growth = growth.ok_or(CUresult::CUDA_ERROR_OUT_OF_MEMORY)?;
        let mut physical = Physical::on_host(len)?;
        physical.device = Some(device);
        let base = self.memory.take_addresses(len, ALIGNMENT)?;

        self.devices[device].used_memory.fetch_add(growth, Ordering::Relaxed);
        let pool = self.pool(device);
        (pool.used, pool.reserved) = (pool.used + len, pool.reserved + growth);
        pool.peak_used = pool.peak_used.max(pool.used);
        pool.peak_reserved = pool.peak_reserved.max(pool.reserved);
        self.add_region(base, RegionKind::Pooled, Arc::new(physical), None);
        out.set(base)?;
        self.submit(stream, Work::device(move |e| e.discard(base, len))).map(drop)
    }

    pub(crate) fn cuMemFreeAsync(&mut self, base: CUdeviceptr, stream: CUstream) -> Status {
        let stream = self.current_stream(stream)?;
        self.refuse_memory_node(stream)?;
        if base == 0 {
            return Ok(());
        }
        let Some((device, len)) = self.return_to_pool(base).or_else(|| self.return_plain(base))
        else {
            let why = format!("was given {base:#x}, which is not device memory to free");
            let status = CUresult::CUDA_ERROR_INVALID_VALUE;
            return Err(self.refuse(ViolationKind::StaleHandle, &why, status));
        };
        let work = Work::device(move |execution| {
            execution.discard(base, len)?;
            execution.state.memory.remove(base);
            execution.state.trim_to_threshold(device);
            Ok(())
        });
        self.submit(stream, work).map(drop)
    }

    /// Frees a pool's allocation at once and without waiting, if `base` is one.
    pub(super) fn free_pooled(&mut self, base: u64) -> bool {
        let Some((device, _)) = self.return_to_pool(base) else { return false };
        self.remove_region(base);
        self.trim_to_threshold(device);
        true
    }

    pub(crate) fn cuMemPoolTrimTo(&mut self, pool: CUmemoryPool, keep: usize) -> Status {
        self.pool_device(pool).map(|device| self.trim_pool(device, keep))
    }

    fn pool_attribute(
        &mut self,
        pool: CUmemoryPool,
        attribute: CUmemPool_attribute,
    ) -> Status<&mut usize> {
        use CUmemPool_attribute as A;
        let device = self.pool_device(pool)?;
        let pool = self.pool(device);
        match attribute {
            A::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD => Ok(&mut pool.release_threshold),
            A::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT => Ok(&mut pool.reserved),
            A::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH => Ok(&mut pool.peak_reserved),
            A::CU_MEMPOOL_ATTR_USED_MEM_CURRENT => Ok(&mut pool.used),
            A::CU_MEMPOOL_ATTR_USED_MEM_HIGH => Ok(&mut pool.peak_used),
            _ => Err(CUresult::CUDA_ERROR_NOT_SUPPORTED),
        }
    }

    pub(crate) unsafe fn cuMemPoolGetAttribute(
        &mut self,
        pool: CUmemoryPool,
        attribute: CUmemPool_attribute,
        out: *mut c_void,
    ) -> Status {
        require(!out.is_null())?;
        let value = *self.pool_attribute(pool, attribute)? as u64;
        // SAFETY: the caller gives room for the attribute, and all of ours have 64 bits.
        unsafe { out.cast::<u64>().write_unaligned(value) };
        Ok(())
    }

    pub(crate) unsafe fn cuMemPoolSetAttribute(
        &mut self,
        pool: CUmemoryPool,
        attribute: CUmemPool_attribute,
        value: *mut c_void,
    ) -> Status {
        use CUmemPool_attribute as A;
        require(!value.is_null())?;
        let figure = self.pool_attribute(pool, attribute)?;
        // SAFETY: the caller gives a value of the attribute, and all of ours have 64 bits.
        let value = unsafe { value.cast::<u64>().read_unaligned() } as usize;
        // A peak can only be reset.
        require(match attribute {
            A::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH | A::CU_MEMPOOL_ATTR_USED_MEM_HIGH => value == 0,
            _ => attribute == A::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
        })?;
        *figure = value;
        Ok(())
    }
}
