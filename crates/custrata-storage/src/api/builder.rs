//! Setting a storage up.

use std::path::PathBuf;

use custrata_driver::plumbing::total_memory;
use custrata_driver::sys::setting;
use custrata_driver::{Error, ErrorKind, Result};
use custrata_pool::{DevicePool, HostPool, PinnedPool};

use crate::core::{TierId, TierState, Tiers};
use crate::disk::{self, Folder};
use crate::engine::{Copier, Engine, FileReader, PIECE, Staging};
use crate::{Storage, Tier};

/// For a smaller object, the launch that decodes it takes longer than the upload that it saves.
const LEAST_PACKED: usize = 256 << 10;

/// A tier's hard limit, and its soft one.
type Limits = (usize, Option<usize>);

/// The settings of a [`Storage`]. All sizes are in bytes.
///
/// A *budget* is a hard limit on the stored objects in a tier, and is never exceeded. By default a
/// tier has none, and gives way only when its pool has no room. Above a *soft limit*, objects are
/// evicted in the background; by default it is the budget.
#[derive(Clone, Debug)]
#[must_use]
pub struct StorageBuilder {
    device_pool: DevicePool,
    pinned_pool: PinnedPool,
    host_pool: Option<HostPool>,
    device: Limits,
    pinned: Limits,
    host: Limits,
    disk_budget: Option<usize>,
    cache_dir: Option<PathBuf>,
    disk_options: disk::Options,
    staging_piece: usize,
    compression: bool,
    least_packed: usize,
}

impl Storage {
    /// Starts a storage whose memory comes from these pools. When one of them has no room for an
    /// ordinary allocation, stored objects are spilled to make some.
    pub fn builder(device: &DevicePool, pinned: &PinnedPool) -> StorageBuilder {
        let unlimited = (usize::MAX, None);
        StorageBuilder {
            device_pool: device.clone(),
            pinned_pool: pinned.clone(),
            host_pool: None,
            device: unlimited,
            pinned: unlimited,
            host: unlimited,
            disk_budget: None,
            cache_dir: None,
            disk_options: disk::Options::default(),
            staging_piece: PIECE,
            compression: true,
            least_packed: LEAST_PACKED,
        }
    }
}

impl StorageBuilder {
    /// The budget on the device.
    pub fn device_budget(mut self, bytes: usize) -> Self {
        self.device.0 = bytes;
        self
    }

    /// The budget in pinned memory; 0 leaves the tier out.
    pub fn pinned_budget(mut self, bytes: usize) -> Self {
        self.pinned.0 = bytes;
        self
    }

    /// The budget in pageable memory; 0 leaves the tier out.
    pub fn host_budget(mut self, bytes: usize) -> Self {
        self.host.0 = bytes;
        self
    }

    /// The quota in the [cache folder](Self::cache_dir).
    pub fn disk_budget(mut self, bytes: usize) -> Self {
        self.disk_budget = Some(bytes);
        self
    }

    /// The soft limit on the device.
    pub fn device_soft_limit(mut self, bytes: usize) -> Self {
        self.device.1 = Some(bytes);
        self
    }

    /// The soft limit in pinned memory.
    pub fn pinned_soft_limit(mut self, bytes: usize) -> Self {
        self.pinned.1 = Some(bytes);
        self
    }

    /// The soft limit in pageable memory.
    pub fn host_soft_limit(mut self, bytes: usize) -> Self {
        self.host.1 = Some(bytes);
        self
    }

    /// The folder for spilled and persistent objects, which is made if it is missing. Processes
    /// may share it. Without one there is no disk tier. A leading `~` is the home folder.
    pub fn cache_dir(mut self, path: impl Into<PathBuf>) -> Self {
        self.cache_dir = Some(path.into());
        self
    }

    /// Takes pageable memory from this pool, instead of one of the storage's own.
    pub fn host_pool(mut self, pool: &HostPool) -> Self {
        self.host_pool = Some(pool.clone());
        self
    }

    /// Whether objects that keep being uploaded unchanged are compressed, without loss, so that
    /// they take less room and cross the link sooner. It is on by default.
    pub fn compression(mut self, is_on: bool) -> Self {
        self.compression = is_on;
        self
    }

    /// The size of the smallest object that is compressed.
    #[doc(hidden)]
    pub fn least_packed(mut self, bytes: usize) -> Self {
        self.least_packed = bytes;
        self
    }

    /// All but the quota.
    #[doc(hidden)]
    pub fn disk_options(mut self, options: disk::Options) -> Self {
        self.disk_options = options;
        self
    }

    /// The size of a staging buffer.
    #[doc(hidden)]
    pub fn staging_piece(mut self, bytes: usize) -> Self {
        self.staging_piece = bytes;
        self
    }

    /// Makes the storage. Settings that contradict each other are refused by name.
    pub fn build(self) -> Result<Storage> {
        let driver = self.device_pool.context().driver();
        if self.pinned_pool.context().driver() != driver {
            let message = "the device pool and the pinned pool are of different drivers";
            return Err(Error::new(ErrorKind::ContextMismatch, message));
        }
        if self.cache_dir.is_none() && self.disk_budget.is_some_and(|bytes| bytes > 0) {
            let message = "`disk_budget` needs a `cache_dir`; set one";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let quota = self.disk_budget.unwrap_or(usize::MAX);
        // The folder keeps the quota, as it alone knows the sizes of the files.
        let has_disk = self.cache_dir.is_some() && quota > 0;
        let memory = total_memory().unwrap_or(usize::MAX);
        let tiers = Tiers::new(
            TierState::new(Tier::Pinned, self.pinned.0, self.pinned.1, memory)?,
            TierState::new(Tier::Host, self.host.0, self.host.1, memory)?,
            TierState::new(Tier::Disk, if has_disk { usize::MAX } else { 0 }, None, usize::MAX)?,
        );
        let options = disk::Options { quota: quota as u64, ..self.disk_options };
        let host_pool = self.host_pool.unwrap_or_default();
        let (pinned, host) =
            (self.pinned_pool.budgeted(self.pinned.0), host_pool.budgeted(self.host.0));
        let copier = Copier {
            pinned: pinned.reuse_first_allocator(),
            pinned_pool: pinned.clone(),
            host: host.clone(),
            folder: self
                .cache_dir
                .map(|path| Folder::open(&setting::path(path)?, options))
                .transpose()?,
            disk_budget: if has_disk { quota } else { 0 },
            staging: Staging::new(self.staging_piece),
            pageable_staging: Staging::for_pageable(),
            files: FileReader::default(),
            observer: Default::default(),
        };
        let engine = Engine::new(driver, copier, tiers);
        if self.compression {
            engine.lock()?.table.least_packed = self.least_packed;
        }
        engine.allow_compaction(&pinned, &host);
        let (pinned, host) = engine
            .lock()
            .map(|mut it| (it.reclaimer(TierId::PINNED), it.reclaimer(TierId::HOST)))?;
        self.pinned_pool.add_reclaimer(pinned);
        host_pool.add_reclaimer(host);
        Storage::on_device(engine, &self.device_pool, self.device.0, self.device.1)
    }
}
