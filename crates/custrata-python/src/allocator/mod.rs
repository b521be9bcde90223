//! The device pool as the allocator of PyTorch or CuPy.
//!
//! A framework names a stream with each allocation and says nothing else about its work. So each of
//! its streams gets a cache in the pool, whose freed blocks serve that stream at once. The rest of
//! the pool gets them only behind a *fence*: an event on the framework's stream. Memory allocated
//! during a capture has a cache of its own, which is fenced only once the graph is gone.

mod class;
mod deferred;
mod device;
mod graphs;
mod history;
mod observers;
mod private;
mod snapshot;
mod stats;
mod stream_cache;
mod streams;
mod torch;

use std::sync::{Arc, OnceLock, Weak};

use custrata::plumbing::sync::Mutex;
use custrata::pool::DevicePool;
use custrata::{Device, Driver, Error, ErrorKind, MemoryLimit, Result};

pub(crate) use self::class::register;
use self::device::DeviceAllocator;
use self::observers::Observers;
use self::streams::{ForeignStream, StreamHandle};
use crate::gpu::Gpu;

/// The pools that belong to no runtime. Frameworks in one process share them.
static POOLS: Mutex<Vec<Weak<DevicePool>>> = Mutex::new(Vec::new());

/// One framework's allocator, for all devices. It leaves the driver alone until it is first used,
/// so that a process can still fork, or choose its devices.
struct Allocator {
    /// A runtime, whose pool serves its device.
    gpu: Option<Arc<Gpu>>,
    /// The limit of each pool. The lock is held while a device is opened.
    limit: Mutex<Option<MemoryLimit>>,
    devices: OnceLock<(Driver, Box<[OnceLock<DeviceAllocator>]>)>,
    observers: Observers,
}

impl Allocator {
    fn new(gpu: Option<Arc<Gpu>>) -> Self {
        Self {
            gpu,
            limit: Mutex::new(None),
            devices: OnceLock::new(),
            observers: Observers::default(),
        }
    }

    /// False in a forked child and during exit, where no lock may be taken.
    #[inline]
    fn is_usable(&self) -> bool {
        self.devices.get().is_none_or(|(driver, _)| driver.is_usable())
    }

    fn require_usable(&self) -> Result<()> {
        let message = "the process is exiting or is a forked child, and cannot use the GPU";
        if self.is_usable() { Ok(()) } else { Err(Error::new(ErrorKind::ShutDown, message)) }
    }

    /// A device that has been used, while the driver can be.
    #[inline]
    fn opened(&self, ordinal: usize) -> Option<&DeviceAllocator> {
        self.devices.get().filter(|(driver, _)| driver.is_usable())?.1.get(ordinal)?.get()
    }

    fn all_opened(&self) -> impl Iterator<Item = &DeviceAllocator> {
        let count = self.devices.get().map_or(0, |(_, devices)| devices.len());
        (0..count).filter_map(|ordinal| self.opened(ordinal))
    }

    fn open(&self, ordinal: usize) -> Result<&DeviceAllocator> {
        if let Some(opened) = self.opened(ordinal) {
            return Ok(opened);
        }
        self.require_usable()?;
        let limit = self.limit.lock();
        let driver = match &self.gpu {
            Some(gpu) => gpu.runtime.driver().clone(),
            None => Driver::load()?,
        };
        let (device, count) = (Device::new(&driver, ordinal)?, Device::count(&driver)?);
        let slots = || (driver, (0..count).map(|_| OnceLock::new()).collect());
        let slot = &self.devices.get_or_init(slots).1[ordinal];
        if let Some(opened) = slot.get() {
            return Ok(opened);
        }
        let gpu = self.gpu.clone().filter(|gpu| *gpu.runtime.device() == device);
        let pool = match &gpu {
            Some(gpu) => Arc::new(gpu.runtime.device_pool().clone()),
            None => shared_pool(&device)?,
        };
        let new = DeviceAllocator::new(pool, gpu)?;
        if let Some(limit) = *limit {
            limit_pool(new.pool(), limit)?;
        }
        self.all_opened().try_for_each(|other| connect(new.pool(), other.pool()))?;
        Ok(slot.get_or_init(|| new))
    }

    /// Limits every pool, now or when its device is first used.
    fn set_limit(&self, new: MemoryLimit) -> Result<()> {
        self.require_usable()?;
        let mut limit = self.limit.lock();
        *limit = Some(new);
        self.all_opened().try_for_each(|device| limit_pool(device.pool(), new))?;
        self.gpu.iter().try_for_each(|gpu| limit_pool(gpu.runtime.device_pool(), new))
    }

    /// Notes that a stream also uses the block at `address`, if the block is ours.
    ///
    /// # Safety
    /// The stream lives until the block is freed, and until any capture at that time is over.
    unsafe fn record_stream(&self, address: u64, handle: StreamHandle) -> Option<()> {
        let home = self.all_opened().find(|device| device.block_at(address).is_some())?;
        let on = |device: &DeviceAllocator| ForeignStream::new(device.context(), handle);
        if handle.is_default() {
            // The handle does not say which device's default stream is meant.
            self.all_opened().for_each(|device| home.record_stream(address, on(device)));
        } else {
            let mut others = self.all_opened().filter(|device| device.context() != home.context());
            // SAFETY: by the caller's promise.
            let owner = others.find(|device| unsafe { on(device).is_in_its_context() });
            home.record_stream(address, on(owner.unwrap_or(home)));
        }
        Some(())
    }

    /// Gives all idle memory back to the driver, and returns its size.
    fn trim(&self) -> usize {
        self.all_opened().map(DeviceAllocator::trim).sum()
    }
}

fn limit_pool(pool: &DevicePool, limit: MemoryLimit) -> Result<()> {
    limit.on_device(pool.context().device()).map(|bytes| pool.set_limit(bytes))
}

fn shared_pool(device: &Device) -> Result<Arc<DevicePool>> {
    let mut pools = POOLS.lock();
    pools.retain(|pool| pool.strong_count() > 0);
    let state = pools.iter().filter_map(Weak::upgrade).find(|p| p.context().device() == device);
    if let Some(state) = state {
        return Ok(state);
    }
    let pool = Arc::new(DevicePool::new(&device.primary_context()?)?);
    pools.push(Arc::downgrade(&pool));
    Ok(pool)
}

/// The frameworks turn on the driver's peer access, which does not cover mapped memory.
fn connect(a: &DevicePool, b: &DevicePool) -> Result<()> {
    for (pool, peer) in [(a, b.context()), (b, a.context())] {
        if peer.device().can_access(pool.context().device())? {
            pool.allow_peer(peer)?;
        }
    }
    Ok(())
}
