//! Configuring a runtime.

use std::env;
use std::ffi::OsStr;
use std::path::PathBuf;

use custrata_driver::sys::setting::warn_of_unknown_variables;

use super::Runtime;
use super::diagnostics::Diagnostics;
use super::reservations::Reservation;
use super::settings::{DEVICE, HOST, PINNED, Settings};

use crate::{Context, Device, Driver, Result};

/// The settings of a [`Runtime`].
///
/// A setting that the program leaves out is taken from the environment variable of its name,
/// such as `CUSTRATA_DEVICE_BUDGET=8GiB`, and otherwise has a default.
///
/// Each memory tier has three limits, each at most the next:
/// - above the *soft limit*, stored objects are evicted in the background;
/// - stored objects never exceed the *budget*;
/// - the pool, which also serves ordinary buffers, never reserves more than the *pool limit*.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct RuntimeBuilder {
    driver: Option<Driver>,
    device: usize,
    context: Option<Context>,
    settings: Settings,
}

macro_rules! limits {
    ($($(#[$doc:meta])* $name:ident: $tier:ident.$field:ident;)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, bytes: usize) -> Self {
            self.settings.tiers[$tier].$field = Some(bytes);
            self
        }
    )*};
}

impl RuntimeBuilder {
    /// The driver to run on. The default is the installed one; there is never a fallback.
    pub fn driver(self, driver: &Driver) -> Self {
        Self { driver: Some(driver.clone()), ..self }
    }

    /// The device whose primary context to use. The default is 0.
    pub fn device(self, ordinal: usize) -> Self {
        Self { device: ordinal, ..self }
    }

    /// A context to use, in place of a driver and a device.
    pub fn context(self, context: &Context) -> Self {
        Self { context: Some(context.clone()), ..self }
    }

    /// Gives the setting of this name as text, which is read as its environment variable is. A
    /// budget or a limit may then be a [share of its tier](crate::MemoryLimit).
    ///
    /// ```
    /// let builder = custrata::Runtime::builder().set("device_budget", "80%")?.set("streams", "2")?;
    /// # Ok::<(), custrata::Error>(())
    /// ```
    pub fn set(mut self, name: &str, value: impl AsRef<OsStr>) -> Result<Self> {
        self.settings.set(name, value.as_ref())?;
        Ok(self)
    }

    /// The names that [`set`](Self::set) takes, for a program that offers them as its own options.
    pub fn setting_names() -> Vec<String> {
        Settings::names()
    }

    /// The folder of the disk tier, which is made if it is missing and never emptied. Without one
    /// there is no disk tier. A leading `~` is the home folder.
    pub fn cache_dir(mut self, path: impl Into<PathBuf>) -> Self {
        self.settings.cache_dir = Some(path.into());
        self
    }

    /// How many streams [`Runtime::stream`] cycles through, from 1 to 1,024. The default is 4.
    pub fn streams(mut self, count: usize) -> Self {
        self.settings.streams = Some(count);
        self
    }

    /// Whether the device pool maps
    /// [virtual memory](crate::pool::DevicePoolBuilder::virtual_memory). By default it does
    /// wherever that works.
    pub fn virtual_memory(mut self, virtual_memory: impl Into<Option<bool>>) -> Self {
        self.settings.virtual_memory = virtual_memory.into();
        self
    }

    /// Whether stored objects are [compressed](crate::storage::StorageBuilder::compression) where
    /// that pays. By default they are.
    pub fn compression(mut self, compression: impl Into<Option<bool>>) -> Self {
        self.settings.compression = compression.into();
        self
    }

    limits! {
        /// The budget on the device. The default is 80% of the device's free memory.
        device_budget: DEVICE.budget;
        /// The budget in pinned memory. The default is 40% of what the machine and the process's
        /// cgroup have left, and less beside other runtimes.
        pinned_budget: PINNED.budget;
        /// The budget in pageable memory. The default is 30% of what the machine and the process's
        /// cgroup have left, and less beside other runtimes.
        host_budget: HOST.budget;
        /// The soft limit on the device. The default is the budget.
        device_soft_limit: DEVICE.soft_limit;
        /// The soft limit in pinned memory. The default is the budget.
        pinned_soft_limit: PINNED.soft_limit;
        /// The soft limit in pageable memory. The default is the budget.
        host_soft_limit: HOST.soft_limit;
        /// The most that the device pool reserves. By default there is no limit.
        device_pool_limit: DEVICE.pool_limit;
        /// The most that the pinned pool reserves. By default there is no limit.
        pinned_pool_limit: PINNED.pool_limit;
        /// The most that the host pool reserves. By default there is no limit.
        host_pool_limit: HOST.pool_limit;
    }

    /// The quota of the disk tier. By default there is none.
    pub fn disk_budget(mut self, bytes: usize) -> Self {
        self.settings.disk_budget = Some(bytes);
        self
    }

    /// Starts the runtime. It reserves no memory and starts no thread until one is needed.
    pub fn build(self) -> Result<Runtime> {
        let Self { driver, device, context, mut settings } = self;
        warn_of_unknown_variables();
        settings.add_environment(|name| env::var_os(name))?;
        let diagnostics = Diagnostics::from_environment(|name| env::var_os(name))?;
        let primary =
            || Device::new(&driver.map_or_else(Driver::load, Ok)?, device)?.primary_context();
        let context = context.map_or_else(primary, Ok)?;
        settings.resolve_limits(context.device())?;
        settings.check()?;
        let reservation = Reservation::new(&mut settings, context.memory_info()?.free_bytes);
        Runtime::start(context, settings, diagnostics, reservation)
    }
}
