//! A context's flags, limits and preferences.

use custrata_sys::{CUctx_flags, CUfunc_cache, CUlimit, CUresult, CUsharedconfig, Version};

use crate::core::context::Activity;
use crate::{Context, Error, ErrorKind, Result};

bitflags::bitflags! {
    /// How a context behaves. It takes at most one `SCHEDULE_` flag; with none, the driver spins
    /// unless the process has more contexts than the machine has cores.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct ContextFlags: u32 {
        /// A thread that waits for the GPU spins, which wakes it soonest.
        const SCHEDULE_SPIN = CUctx_flags::CU_CTX_SCHED_SPIN.0;
        /// A waiting thread spins, but lets other threads run.
        const SCHEDULE_YIELD = CUctx_flags::CU_CTX_SCHED_YIELD.0;
        /// A waiting thread sleeps.
        const SCHEDULE_BLOCKING_SYNC = CUctx_flags::CU_CTX_SCHED_BLOCKING_SYNC.0;
        /// Local memory that grew for one kernel is kept for the next.
        const KEEP_LOCAL_MEMORY = CUctx_flags::CU_CTX_LMEM_RESIZE_TO_MAX.0;
    }
}

impl ContextFlags {
    /// Keeps bits that have no name here, so that they survive a read, a change and a write.
    pub(super) fn from_driver(bits: u32) -> Self {
        // `CU_CTX_MAP_HOST` has no effect, and the driver sets it by itself.
        Self::from_bits_retain(bits & !CUctx_flags::CU_CTX_MAP_HOST.0)
    }

    pub(super) fn checked_bits(self) -> Result<u32> {
        let known = self.bits() & !CUctx_flags::CU_CTX_FLAGS_MASK.0 == 0;
        if known && (self.bits() & CUctx_flags::CU_CTX_SCHED_MASK.0).count_ones() <= 1 {
            return Ok(self.bits());
        }
        let message = format!("{self:?} is invalid; give known flags, and one scheduling policy");
        Err(Error::new(ErrorKind::InvalidInput, message))
    }
}

/// A quantity that a context limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u32)]
pub enum Limit {
    /// Bytes of stack for each GPU thread.
    StackSize = CUlimit::CU_LIMIT_STACK_SIZE.0,
    /// Bytes that buffer kernels' `printf`. It is fixed once such a kernel has run.
    PrintfBufferSize = CUlimit::CU_LIMIT_PRINTF_FIFO_SIZE.0,
    /// Bytes of heap for kernels' `malloc`. It is fixed once such a kernel has run.
    HeapSize = CUlimit::CU_LIMIT_MALLOC_HEAP_SIZE.0,
    /// How deeply nested a kernel may be and still wait for its children. Only below compute
    /// capability 9.0.
    DeviceSyncDepth = CUlimit::CU_LIMIT_DEV_RUNTIME_SYNC_DEPTH.0,
    /// Launches from kernels that may be outstanding.
    PendingLaunchCount = CUlimit::CU_LIMIT_DEV_RUNTIME_PENDING_LAUNCH_COUNT.0,
    /// Bytes that the L2 cache fetches at once, at most 128. A hint.
    L2FetchGranularity = CUlimit::CU_LIMIT_MAX_L2_FETCH_GRANULARITY.0,
    /// Bytes of the L2 cache set aside for persisting accesses. A hint.
    PersistingL2Size = CUlimit::CU_LIMIT_PERSISTING_L2_CACHE_SIZE.0,
}

/// How on-chip memory is divided between the L1 cache and shared memory. A hint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u32)]
pub enum CachePreference {
    /// The driver chooses.
    #[default]
    None = CUfunc_cache::CU_FUNC_CACHE_PREFER_NONE.0,
    /// More shared memory.
    Shared = CUfunc_cache::CU_FUNC_CACHE_PREFER_SHARED.0,
    /// More L1 cache.
    L1 = CUfunc_cache::CU_FUNC_CACHE_PREFER_L1.0,
    /// As much of each.
    Equal = CUfunc_cache::CU_FUNC_CACHE_PREFER_EQUAL.0,
}

/// The width of a bank of shared memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u32)]
pub enum SharedBankSize {
    /// Four bytes.
    #[default]
    FourBytes = CUsharedconfig::CU_SHARED_MEM_CONFIG_FOUR_BYTE_BANK_SIZE.0,
    /// Eight bytes.
    EightBytes = CUsharedconfig::CU_SHARED_MEM_CONFIG_EIGHT_BYTE_BANK_SIZE.0,
}

#[derive(Debug, thiserror::Error)]
#[error("the driver refused {value} for {limit:?}; {remedy}")]
struct LimitRefused {
    limit: Limit,
    value: usize,
    remedy: &'static str,
    source: Error,
}

impl Context {
    /// The context's flags.
    pub fn flags(&self) -> Result<ContextFlags> {
        let mut flags = 0;
        // SAFETY: the pointer is to a live local.
        self.call(|driver| unsafe { driver.cuCtxGetFlags(&raw mut flags) })?;
        Ok(ContextFlags::from_driver(flags))
    }

    /// The version of the driver API that the context was made with, not that of the driver.
    pub fn api_version(&self) -> Result<Version> {
        let mut version = 0;
        // SAFETY: the context is alive, and the pointer is to a live local.
        self.call(|driver| unsafe { driver.cuCtxGetApiVersion(self.as_raw(), &raw mut version) })?;
        Ok(Version::from_raw(version))
    }

    /// The present value of a limit.
    pub fn limit(&self, limit: Limit) -> Result<usize> {
        let mut value = 0;
        // SAFETY: the pointer is to a live local.
        self.call(|driver| unsafe { driver.cuCtxGetLimit(&raw mut value, CUlimit(limit as u32)) })?;
        Ok(value)
    }

    /// Changes a limit. The driver may round the value, and may wait as
    /// [`Context::synchronize`] does.
    pub fn set_limit(&self, limit: Limit, value: usize) -> Result<()> {
        let _no_capture = Activity::synchronize(self)?;
        // SAFETY: it takes no pointers.
        let set = self.call_relaxed(|d| unsafe { d.cuCtxSetLimit(CUlimit(limit as u32), value) });
        set.map_err(|source| {
            let (kind, remedy) = match source.status() {
                Some(CUresult::CUDA_ERROR_INVALID_VALUE) => {
                    (ErrorKind::InvalidInput, "ask for less, before any kernel that uses it runs")
                }
                Some(CUresult::CUDA_ERROR_OUT_OF_MEMORY) => {
                    (source.kind(), "ask for less, or free device memory")
                }
                Some(CUresult::CUDA_ERROR_UNSUPPORTED_LIMIT) => {
                    (source.kind(), "this device has no such limit")
                }
                _ => return source,
            };
            Error::new(kind, LimitRefused { limit, value, remedy, source })
        })
    }

    /// The preference of kernels that have none of their own.
    pub fn cache_preference(&self) -> Result<CachePreference> {
        use CachePreference::{Equal, L1, Shared};
        let mut raw = CUfunc_cache(0);
        // SAFETY: the pointer is to a live local.
        self.call(|driver| unsafe { driver.cuCtxGetCacheConfig(&raw mut raw) })?;
        Ok([Shared, L1, Equal].into_iter().find(|&known| known as u32 == raw.0).unwrap_or_default())
    }

    /// Sets the preference of kernels that have none of their own.
    pub fn set_cache_preference(&self, preference: CachePreference) -> Result<()> {
        // SAFETY: it takes no pointers.
        self.call(|driver| unsafe { driver.cuCtxSetCacheConfig(CUfunc_cache(preference as u32)) })
    }

    /// The width of shared memory's banks.
    pub fn shared_bank_size(&self) -> Result<SharedBankSize> {
        let mut raw = CUsharedconfig(0);
        // SAFETY: the pointer is to a live local.
        self.call(|driver| unsafe { driver.cuCtxGetSharedMemConfig(&raw mut raw) })?;
        let wide = raw.0 == SharedBankSize::EightBytes as u32;
        Ok(if wide { SharedBankSize::EightBytes } else { SharedBankSize::FourBytes })
    }

    /// Asks for a width of banks. A device whose banks are fixed accepts either, and keeps its own.
    pub fn set_shared_bank_size(&self, size: SharedBankSize) -> Result<()> {
        // SAFETY: it takes no pointers.
        self.call(|driver| unsafe { driver.cuCtxSetSharedMemConfig(CUsharedconfig(size as u32)) })
    }
}
