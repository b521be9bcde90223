//! The runtime, which ties a context, the pools, storage and some streams together.

mod builder;
mod diagnostics;
mod reservations;
mod settings;
mod stats;

use std::fmt;
use std::sync::Arc;

use custrata_driver::plumbing::require_usable;
use custrata_driver::plumbing::sync::{AtomicUsize, Mutex, MutexGuard, Ordering};

pub use self::builder::RuntimeBuilder;
use self::diagnostics::Diagnostics;
use self::reservations::Reservation;
use self::settings::{DEVICE, HOST, PINNED, Settings};
pub use self::stats::RuntimeStats;
use crate::pool::{ArrayPool, DevicePool, HostPool, PinnedPool};
use crate::profile::Session;
use crate::storage::Storage;
use crate::{Context, Device, Driver, Result, Stream};

/// The runtimes that [`Runtime::shared`] has made.
static SHARED: Mutex<Vec<Runtime>> = Mutex::new(Vec::new());

/// All that a program needs above the driver, for one device. Clones are cheap, and share it.
#[derive(Clone)]
pub struct Runtime(Arc<Inner>);

struct Inner {
    settings: Settings,
    _reservation: Reservation,
    profile: Mutex<Option<Arc<Session>>>,
    streams: Vec<Stream>,
    next_stream: AtomicUsize,
    user_lock: Mutex<()>,
    storage: Storage,
    device_pool: DevicePool,
    pinned_pool: PinnedPool,
    host_pool: HostPool,
    array_pool: ArrayPool,
    builtins: crate::instance::LazyModules,
}

/// Holds a runtime's [lock](Runtime::lock).
#[derive(Debug)]
#[must_use = "the lock is held only while the guard lives"]
pub struct RuntimeLock<'a> {
    _guard: MutexGuard<'a, ()>,
}

impl Runtime {
    /// Starts from the defaults.
    pub fn builder() -> RuntimeBuilder {
        RuntimeBuilder::default()
    }

    /// The process's one shared runtime for a device, which is made on first use from the
    /// environment and the defaults. It lives until it is [shut down](Self::shutdown).
    pub fn shared(device: &Device) -> Result<Self> {
        require_usable(device.driver().is_usable())?;
        let mut shared = SHARED.lock();
        if let Some(known) = shared.iter().find(|runtime| runtime.device() == device) {
            return Ok(known.clone());
        }
        let runtime = Self::builder().context(&device.primary_context()?).build()?;
        shared.push(runtime.clone());
        Ok(runtime)
    }

    fn start(
        context: Context,
        settings: Settings,
        diagnostics: Diagnostics,
        reservation: Reservation,
    ) -> Result<Self> {
        let [device, pinned, host] = [DEVICE, PINNED, HOST].map(|tier| settings.tiers[tier]);
        let device_pool = DevicePool::builder(&context).limit(device.pool_limit);
        let device_pool = device_pool.virtual_memory(settings.virtual_memory).build()?;
        let pinned_pool = PinnedPool::builder(&context).limit(pinned.pool_limit).build()?;
        let host_pool = HostPool::builder().limit(host.pool_limit).build();
        let mut storage = Storage::builder(&device_pool, &pinned_pool)
            .host_pool(&host_pool)
            .compression(settings.compression.unwrap_or(true));
        type Setter = fn(crate::storage::StorageBuilder, usize) -> crate::storage::StorageBuilder;
        let limits: [(Setter, _); _] = [
            (|storage, bytes| storage.device_budget(bytes), device.budget),
            (|storage, bytes| storage.pinned_budget(bytes), pinned.budget),
            (|storage, bytes| storage.host_budget(bytes), host.budget),
            (|storage, bytes| storage.device_soft_limit(bytes), device.soft_limit),
            (|storage, bytes| storage.pinned_soft_limit(bytes), pinned.soft_limit),
            (|storage, bytes| storage.host_soft_limit(bytes), host.soft_limit),
            (|storage, bytes| storage.disk_budget(bytes), settings.disk_budget),
        ];
        for (set, bytes) in limits {
            if let Some(bytes) = bytes {
                storage = set(storage, bytes);
            }
        }
        if let Some(folder) = &settings.cache_dir {
            storage = storage.cache_dir(folder);
        }
        let storage = storage.build()?;
        reservation.attach(&storage);
        crate::profile::watch_storage(&context, &storage);
        Ok(Self(Arc::new(Inner {
            streams: (0..settings.stream_count())
                .map(|_| device_pool.new_stream())
                .collect::<Result<_>>()?,
            next_stream: AtomicUsize::new(0),
            user_lock: Mutex::new(()),
            profile: Mutex::new(diagnostics.apply(&context)?),
            storage,
            array_pool: ArrayPool::new(&context),
            builtins: Default::default(),
            device_pool,
            pinned_pool,
            host_pool,
            settings,
            _reservation: reservation,
        })))
    }

    /// The context that everything runs in.
    pub fn context(&self) -> &Context {
        self.0.device_pool.context()
    }

    /// The device.
    pub fn device(&self) -> &Device {
        self.context().device()
    }

    /// The driver.
    pub fn driver(&self) -> &Driver {
        self.context().driver()
    }

    /// The next of the runtime's streams, in turn. They allocate from the device pool, and do not
    /// wait for the default stream.
    pub fn stream(&self) -> Stream {
        let turn = self.0.next_stream.fetch_add(1, Ordering::Relaxed);
        self.0.streams[turn % self.0.streams.len()].clone()
    }

    pub(crate) fn builtins(&self) -> &crate::instance::LazyModules {
        &self.0.builtins
    }

    /// The storage manager.
    pub fn storage(&self) -> &Storage {
        &self.0.storage
    }

    /// The pool of device memory.
    pub fn device_pool(&self) -> &DevicePool {
        &self.0.device_pool
    }

    /// The pool of pinned host memory.
    pub fn pinned_pool(&self) -> &PinnedPool {
        &self.0.pinned_pool
    }

    /// The pool of pageable host memory.
    pub fn host_pool(&self) -> &HostPool {
        &self.0.host_pool
    }

    /// The cache of CUDA arrays.
    pub fn array_pool(&self) -> &ArrayPool {
        &self.0.array_pool
    }

    /// A lock for callers that must keep a sequence of calls together. The runtime itself never
    /// takes it, and needs it for nothing. It is not reentrant.
    pub fn lock(&self) -> RuntimeLock<'_> {
        RuntimeLock { _guard: self.0.user_lock.lock() }
    }

    /// The configuration, one setting on each line.
    pub fn describe(&self) -> String {
        let (driver, device) = (self.driver(), self.device().ordinal());
        let (origin, version, settings) =
            (driver.origin(), driver.version(), self.0.settings.describe());
        format!("{:18} {origin}, CUDA {version}\n{:18} {device}\n{settings}", "driver", "device")
    }

    /// Ends this runtime's part in the profile that `CUSTRATA_PROFILE` or `CUSTRATA_TIMELINE` asks
    /// for. If no other runtime of the context is left in it, the profile is written now.
    ///
    /// Dropping the last clone of the runtime does the same. Call this where clones may live on,
    /// or where the process may be killed before it exits. It does not wait for running work.
    pub fn end_profile(&self) {
        let _session = self.0.profile.lock().take();
    }

    /// Waits for all work in the context, and frees all that the runtime holds. Buffers, stored
    /// objects and clones that still live stay valid, and are freed when they are dropped.
    ///
    /// Dropping a runtime frees the same, but in the background and without reporting a fault.
    pub fn shutdown(self) -> Result<()> {
        require_usable(self.driver().is_usable())?;
        let finished = self.context().synchronize();
        SHARED.lock().retain(|shared| !Arc::ptr_eq(&shared.0, &self.0));
        let device = self.device().clone();
        drop(self);
        device.wait_for_cleanup();
        finished
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Runtime({:?})", self.device())
    }
}
