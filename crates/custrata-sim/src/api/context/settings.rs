//! A context's flags, limits and preferences.

use std::ffi::c_uint;

use custrata_sys::{
    CUcontext, CUctx_flags, CUdevice_attribute, CUfunc_cache, CUlimit, CUresult, CUsharedconfig,
};

use crate::entry::Out;
use crate::state::{Call, Status, require};

/// What every context since CUDA 3.2 reports.
const API_VERSION: c_uint = 3020;
const LARGEST_STACK: usize = 512 << 10;
const LARGEST_L2_FETCH: usize = 128;

#[derive(Debug)]
pub(super) struct Settings {
    /// Indexed by `CUlimit`.
    limits: [usize; 7],
    cache: CUfunc_cache,
}

impl Default for Settings {
    fn default() -> Self {
        let limits = [1024, 1 << 20, 8 << 20, 2, 2048, 64, 0];
        Self { limits, cache: CUfunc_cache::CU_FUNC_CACHE_PREFER_NONE }
    }
}

pub(super) fn checked_flags(flags: c_uint) -> Status<c_uint> {
    require(flags & !CUctx_flags::CU_CTX_FLAGS_MASK.0 == 0)?;
    require((flags & CUctx_flags::CU_CTX_SCHED_MASK.0).count_ones() <= 1)?;
    Ok(flags)
}

impl Call<'_> {
    fn limit(&mut self, limit: CUlimit) -> Status<&mut usize> {
        require(limit.0 < CUlimit::CU_LIMIT_MAX.0)?;
        let device = self.current()?.device;
        let major = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
        let dropped = limit == CUlimit::CU_LIMIT_DEV_RUNTIME_SYNC_DEPTH
            && self.devices[device].attribute(major) >= 9;
        let value = self.current()?.settings.limits.get_mut(limit.0 as usize);
        value.filter(|_| !dropped).ok_or(CUresult::CUDA_ERROR_UNSUPPORTED_LIMIT)
    }

    pub(crate) fn cuCtxGetLimit(&mut self, value: Out<usize>, limit: CUlimit) -> Status {
        value.set(*self.limit(limit)?)
    }

    pub(crate) fn cuCtxSetLimit(&mut self, limit: CUlimit, value: usize) -> Status {
        let device = self.current()?.device;
        let device = &self.devices[device];
        let most = match limit {
            CUlimit::CU_LIMIT_STACK_SIZE => LARGEST_STACK,
            CUlimit::CU_LIMIT_MAX_L2_FETCH_GRANULARITY => LARGEST_L2_FETCH,
            CUlimit::CU_LIMIT_PERSISTING_L2_CACHE_SIZE => device
                .attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_PERSISTING_L2_CACHE_SIZE),
            _ => device.total_memory,
        };
        require(value <= most)?;
        *self.limit(limit)? = value;
        Ok(())
    }

    pub(crate) fn cuCtxGetFlags(&mut self, flags: Out<c_uint>) -> Status {
        flags.set(self.current()?.flags)
    }

    pub(crate) fn cuCtxSetFlags(&mut self, flags: c_uint) -> Status {
        self.current()?.flags = checked_flags(flags)?;
        Ok(())
    }

    pub(crate) fn cuCtxGetApiVersion(&mut self, context: CUcontext, out: Out<c_uint>) -> Status {
        if context.is_null() {
            self.current()?;
        } else {
            self.known_context(context)?;
        }
        out.set(API_VERSION)
    }

    pub(crate) fn cuCtxGetCacheConfig(&mut self, config: Out<CUfunc_cache>) -> Status {
        config.set(self.current()?.settings.cache)
    }

    pub(crate) fn cuCtxSetCacheConfig(&mut self, config: CUfunc_cache) -> Status {
        require(config.0 <= CUfunc_cache::CU_FUNC_CACHE_PREFER_EQUAL.0)?;
        self.current()?.settings.cache = config;
        Ok(())
    }

    pub(crate) fn cuCtxGetSharedMemConfig(&mut self, config: Out<CUsharedconfig>) -> Status {
        self.current()?;
        config.set(CUsharedconfig::CU_SHARED_MEM_CONFIG_FOUR_BYTE_BANK_SIZE)
    }

    /// The banks are fixed, so a valid request changes nothing.
    pub(crate) fn cuCtxSetSharedMemConfig(&mut self, config: CUsharedconfig) -> Status {
        self.current()?;
        require(config.0 <= CUsharedconfig::CU_SHARED_MEM_CONFIG_EIGHT_BYTE_BANK_SIZE.0)
    }
}
