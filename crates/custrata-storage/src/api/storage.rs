//! The storage's handle. The methods that make and acquire objects are beside their types.

use std::fmt;
use std::sync::Arc;

use custrata_driver::{Error, ErrorKind, Result};
use custrata_pool::DevicePool;

use crate::core::{TierId, TierState};
use crate::engine::{Engine, Link, Observer};
use crate::{Stats, Tier};

/// Keeps objects in device, pinned and pageable memory and on disk, each within its budget, and
/// moves them to where they are acquired. Clones are cheap, and are the same storage.
///
/// Objects keep their storage alive.
#[derive(Clone)]
pub struct Storage {
    pub(crate) engine: Arc<Engine>,
    pub(crate) device: TierId,
}

impl Storage {
    pub(crate) fn on_device(
        engine: Arc<Engine>,
        pool: &DevicePool,
        budget: usize,
        soft_limit: Option<usize>,
    ) -> Result<Self> {
        let (link, memory) = (Link::new(pool)?, pool.context().memory_info()?.total_bytes);
        let tier = TierState::new(Tier::Device, budget, soft_limit, memory)?;
        // A tight budget makes compression likely, and loading its kernels later would hold up
        // other work. Otherwise they load on first need, since with a cold cache that takes a
        // second.
        let least_packed = engine.lock()?.table.least_packed;
        if (least_packed..=memory / 2).contains(&budget) {
            link.prepare_packing();
        }
        let mut state = engine.lock()?;
        if state.tier_of(pool.context()).is_ok() {
            let message = format!("the storage already has {:?}", pool.context().device());
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let device = state.add_device(link, tier);
        let reclaimer = state.reclaimer(device);
        drop(state);
        pool.add_reclaimer(reclaimer);
        Ok(Self { engine, device })
    }

    /// Lets another device share the objects, and the host and disk tiers. An object is acquired
    /// on the device of the stream that is named.
    ///
    /// The handle that it returns is the same storage, but [`stats`](Self::stats) and
    /// [`set_soft_limit`](Self::set_soft_limit) refer to the new device.
    pub fn add_device(&self, pool: &DevicePool, budget: usize) -> Result<Self> {
        if *pool.context().driver() != self.engine.driver {
            let message = "the pool is of another driver than the storage";
            return Err(Error::new(ErrorKind::ContextMismatch, message));
        }
        Self::on_device(self.engine.clone(), pool, budget, None)
    }

    /// Changes a memory tier's soft limit. What is above it is evicted in the background.
    pub fn set_soft_limit(&self, tier: Tier, bytes: usize) -> Result<()> {
        let tier = match tier {
            Tier::Device => self.device,
            Tier::Pinned => TierId::PINNED,
            Tier::Host => TierId::HOST,
            Tier::Disk => {
                let message = "the disk has no soft limit, as there is no tier below it";
                return Err(Error::new(ErrorKind::InvalidInput, message));
            }
        };
        self.engine.lock()?.set_soft_limit(tier, bytes)
    }

    /// The counters. In a forked child they are all 0.
    pub fn stats(&self) -> Stats {
        let Ok(state) = self.engine.lock() else { return Stats::default() };
        let [device, pinned, host, mut disk] =
            [self.device, TierId::PINNED, TierId::HOST, TierId::DISK]
                .map(|it| state.table.tiers[it].stats);
        let objects = state.table.objects();
        drop(state);
        let copier = &self.engine.copier;
        if let Some(folder) = &copier.folder {
            (disk.bytes, disk.peak_bytes) = (folder.used() as usize, folder.peak() as usize);
            disk.budget = copier.disk_budget;
        }
        Stats { device, pinned, host, disk, uploaded_bytes: device.bytes_in, objects }
    }

    /// Whether the disk tier bypasses the page cache. It stops, with a logged warning, once the
    /// file system refuses.
    pub fn uses_direct_io(&self) -> bool {
        self.engine.copier.folder.as_ref().is_some_and(|folder| folder.is_direct())
    }

    /// The keys of the persistent objects in the cache folder, in order.
    pub fn keys(&self) -> Result<Vec<String>> {
        self.engine.copier.folder()?.keys()
    }

    /// Removes a persistent object's key for good, and says whether it was there. Objects that
    /// are open keep their values.
    pub fn remove(&self, key: &str) -> Result<bool> {
        self.engine.copier.folder()?.remove(key)
    }

    /// Frees every object that no guard, pin or transfer holds, and waits until its temporary file
    /// is gone. Changes that were not flushed are lost. Afterwards, making, moving or flushing any
    /// object fails with [`ShutDown`](ErrorKind::ShutDown), and so does acquiring a freed object.
    ///
    /// Dropping the last handle of the storage and of its objects frees as much. This call is for
    /// programs that cannot drop them all, as under a garbage collector.
    pub fn close(&self) {
        if self.engine.lock().map(|mut state| state.table.close()).is_ok() {
            self.engine.copier.folder.iter().for_each(|folder| folder.finish_deletions());
        }
    }

    /// Replaces the function that is told of each transfer, for the profiler.
    #[doc(hidden)]
    pub fn set_observer(&self, observer: Option<Arc<Observer>>) {
        let _previous = std::mem::replace(&mut *self.engine.copier.observer.lock(), observer);
    }
}

impl fmt::Debug for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Storage").field(&self.stats()).finish()
    }
}
