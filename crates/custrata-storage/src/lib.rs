//! Runs data larger than the GPU, through device, pinned, pageable and disk tiers.
//!
//! A [`Storage`] owns objects, and keeps each tier within its budget. A program acquires an object
//! to use it, or [scans](Storage::scan) a list of them; uploads, kernels and write-backs overlap by
//! themselves.
//!
//! ```
//! use custrata_pool::{DevicePool, PinnedPool};
//! use custrata_storage::Storage;
//!
//! # let driver = custrata_sim::Simulator::new().driver();
//! # let context = custrata_driver::Device::new(&driver, 0)?.primary_context()?;
//! let (device, pinned) = (DevicePool::new(&context)?, PinnedPool::new(&context)?);
//! let storage = Storage::builder(&device, &pinned).device_budget(16 << 10).build()?;
//! let stream = context.new_stream()?;
//!
//! // Four times the budget.
//! let parts = (0..16).map(|i| storage.insert(&[i; 1024])).collect::<Result<Vec<_>, _>>()?;
//! for part in storage.scan_mut(&parts, &stream) {
//!     stream.fill(&mut part?.slice_mut(..1)?, -1)?;
//! }
//! assert_eq!(parts[7].read_host()?[..2], [-1, 7]);
//! # Ok::<(), custrata_driver::Error>(())
//! ```

mod api;
mod backing;
mod codec;
mod core;
#[doc(hidden)]
pub mod disk;
mod element;
mod engine;
mod error;
mod limits;
mod stats;
mod type_tag;
mod write_check;

pub use crate::api::acquire::{Acquire, Acquiring, Scan, WorkingSet};
pub use crate::api::builder::StorageBuilder;
pub use crate::api::objects::{
    ArrayGuard, ArrayGuardMut, DataFile, DeviceGuard, DeviceGuardMut, HostGuard, HostGuardMut,
    Lend, Object, OnDevice, OnHost, PinGuard, Shared, Storable, Stored, StoredArray, StoredValue,
    Unique, ValueGuard, ValueGuardMut,
};
pub use crate::api::storage::Storage;
#[cfg(any(feature = "npy", feature = "safetensors"))]
pub use crate::api::tensors::StoredTensor;
pub use crate::core::policy::Priority;
pub use crate::disk::{DiskFull, inspect};
pub use crate::element::ElementType;
#[doc(hidden)]
pub use crate::engine::{Move, Observer};
pub use crate::error::NoRoom;
pub use crate::stats::{Stats, Tier, TierStats};
pub use crate::type_tag::TypeTag;
pub use crate::write_check::WriteCheck;
