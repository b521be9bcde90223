//! All of a runtime's statistics in one value.

use super::Runtime;
use crate::{pool, storage};

/// The statistics of a [`Runtime`]'s pools and storage, read one after the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct RuntimeStats {
    /// The statistics of [`Runtime::device_pool`].
    pub device_pool: pool::Stats,
    /// The statistics of [`Runtime::pinned_pool`].
    pub pinned_pool: pool::Stats,
    /// The statistics of [`Runtime::host_pool`].
    pub host_pool: pool::Stats,
    /// The statistics of [`Runtime::array_pool`].
    pub array_pool: pool::Stats,
    /// The statistics of [`Runtime::storage`].
    pub storage: storage::Stats,
}

impl Runtime {
    /// The statistics of the pools and the storage.
    pub fn stats(&self) -> RuntimeStats {
        RuntimeStats {
            device_pool: self.device_pool().stats(),
            pinned_pool: self.pinned_pool().stats(),
            host_pool: self.host_pool().stats(),
            array_pool: self.array_pool().stats(),
            storage: self.storage().stats(),
        }
    }
}
