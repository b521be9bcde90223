//! The driver's own stream-ordered pool.

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;

use custrata_sys::{CUdevice_attribute, CUmemPool_attribute, CUmemPoolHandle_st, CUmemoryPool};

use crate::base::handle::{Raw, fresh_id};
use crate::base::retry::retry;
use crate::base::sync::Mutex;
use crate::core::device::require_feature;
use crate::core::tracking::{Allocator, Block, Owner, Pending};
use crate::{Context, Error, ErrorKind, Result, Stream};

/// A device's default pool, which `cuMemAllocAsync` draws on. The whole process shares it and
/// its settings, other libraries included.
#[derive(Clone, Debug)]
pub struct DriverPool {
    context: Context,
    raw: Raw<CUmemPoolHandle_st>,
}

/// What a [`DriverPool`] holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct DriverPoolStats {
    /// Allocated and not yet freed.
    pub used_bytes: usize,
    /// Taken from the device.
    pub reserved_bytes: usize,
    /// The most that `used_bytes` has been.
    pub peak_used_bytes: usize,
    /// The most that `reserved_bytes` has been.
    pub peak_reserved_bytes: usize,
}

impl Context {
    /// The driver's pool for this context's device.
    pub fn driver_pool(&self) -> Result<DriverPool> {
        let (device, mut raw) = (self.device(), std::ptr::null_mut());
        let feature = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED;
        require_feature(device, feature, "driver pools; use custrata's device pool")?;
        // SAFETY: the pointer is to a live local.
        self.call(|d| unsafe { d.cuDeviceGetDefaultMemPool(&raw mut raw, device.as_raw()) })?;
        Ok(DriverPool { context: self.clone(), raw: Raw::new(raw) })
    }
}

impl DriverPool {
    /// The same stream, with its device buffers coming from this pool.
    ///
    /// A dropped buffer that only this stream still uses can serve the stream's next allocation.
    /// Any other is freed when its work is done.
    pub fn attach(&self, stream: &Stream) -> Result<Stream> {
        stream.forbid_in_capture("the driver's pool", "attach it before the capture")?;
        if stream.context().device() != self.context.device() {
            let message = format!(
                "the pool of {:?} cannot serve {stream:?}; use the pool of the stream's context",
                self.context.device()
            );
            return Err(Error::new(ErrorKind::ContextMismatch, message));
        }
        let idle = stream.context().new_stream()?;
        let allocator =
            StreamOrderedAllocator { stream: stream.clone(), idle, dropped: Arc::default() };
        Ok(stream.with_allocator(Arc::new(allocator)))
    }

    /// The driver's handle, which is valid as long as the process.
    pub fn as_raw(&self) -> CUmemoryPool {
        self.raw.get()
    }

    /// How much the pool may keep when the host waits for the GPU. It starts at 0, with which
    /// every wait, including the one that frees a dropped buffer, gives all unused memory back.
    pub fn set_release_threshold(&self, bytes: usize) -> Result<()> {
        let (attribute, mut value) =
            (CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, bytes as u64);
        // SAFETY: the attribute has 64 bits, and the pointer is to a live local.
        self.context.call_relaxed(|driver| unsafe {
            driver.cuMemPoolSetAttribute(self.as_raw(), attribute, (&raw mut value).cast())
        })
    }

    /// Gives unused memory back to the device, until about `bytes` are reserved.
    pub fn trim_to(&self, bytes: usize) -> Result<()> {
        // SAFETY: a default pool is never destroyed.
        self.context.call_relaxed(|driver| unsafe { driver.cuMemPoolTrimTo(self.as_raw(), bytes) })
    }

    /// What the pool holds now, and has held.
    pub fn stats(&self) -> Result<DriverPoolStats> {
        use CUmemPool_attribute as A;
        let get = |attribute| {
            let mut value = 0_u64;
            // SAFETY: each attribute below has 64 bits, and the pointer is to a live local.
            self.context.call_relaxed(|driver| unsafe {
                driver.cuMemPoolGetAttribute(self.as_raw(), attribute, (&raw mut value).cast())
            })?;
            Ok::<_, Error>(value as usize)
        };
        Ok(DriverPoolStats {
            used_bytes: get(A::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?,
            reserved_bytes: get(A::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?,
            peak_used_bytes: get(A::CU_MEMPOOL_ATTR_USED_MEM_HIGH)?,
            peak_reserved_bytes: get(A::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)?,
        })
    }
}

/// Allocates with `cuMemAllocAsync`.
///
/// `cuMemFreeAsync` can block on a full queue, so `Drop` leaves it to the next allocation, which
/// can then reuse the memory. If no allocation comes, the block is freed once its work is done.
struct StreamOrderedAllocator {
    stream: Stream,
    /// An idle stream for freeing blocks whose work is done. The pool would still count them as
    /// used after `cuMemFree`.
    idle: Stream,
    /// Addresses of dropped blocks that only `stream` still uses, by token.
    dropped: Arc<Mutex<HashMap<u64, u64>>>,
}

// SAFETY: a block is freed after its work: by a wait for it, or behind it on its stream.
unsafe impl Owner for StreamOrderedAllocator {
    fn context(&self) -> &Context {
        self.stream.context()
    }

    unsafe fn release(&self, block: Block, pending: Pending) {
        let in_order = pending.points().iter().all(|p| p.timeline().id() == self.stream.id());
        if in_order {
            self.dropped.lock().insert(block.token, block.address);
        }
        let (idle, dropped) = (self.idle.clone(), self.dropped.clone());
        self.context().device().cleanup().defer(pending, move || {
            if !in_order || dropped.lock().remove(&block.token).is_some() {
                let (context, raw) = (idle.context(), idle.timeline().raw());
                // SAFETY: the block's work is done, and no allocation has taken it from the list.
                context.destroy_now(|driver| unsafe { driver.cuMemFreeAsync(block.address, raw) });
                retry(|| idle.synchronize());
            }
        });
    }
}

// SAFETY: the driver's blocks are aligned, and are ours from the point returned with them.
unsafe impl Allocator for StreamOrderedAllocator {
    fn allocate(&self, bytes: usize) -> Result<(Block, Pending)> {
        let (context, stream) = (self.context(), self.stream.timeline().raw());
        // Entering fails wherever freeing would be forbidden, and the list is then kept.
        let _entered = context.enter()?;
        let dropped = mem::take(&mut *self.dropped.lock());
        for address in dropped.into_values() {
            // SAFETY: all work on the block is earlier on this stream.
            context.destroy_now(|driver| unsafe { driver.cuMemFreeAsync(address, stream) });
        }
        let mut address = 0;
        // SAFETY: the stream is alive, and the pointer is to a live local.
        context.allocating(bytes, "pooled device", |driver| unsafe {
            driver.cuMemAllocAsync(&raw mut address, bytes, stream)
        })?;
        Ok((Block::new(address, bytes, fresh_id()), self.stream.now().into()))
    }
}
