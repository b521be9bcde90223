//! CUDA device facts, occupancy and bandwidth arithmetic.
//!
//! Queries create no context. [`Architecture`] and [`Bandwidth`] need no driver at all.
//!
//! ```
//! use custrata_info::{Architecture, KernelUsage, Limiter};
//!
//! if custrata_info::is_available() {
//!     for device in custrata_info::devices(&custrata_info::Driver::load()?)? {
//!         println!("{}: {}", device.name, device.theoretical_bandwidth);
//!     }
//! }
//!
//! let hopper = Architecture::of("9.0".parse()?)?;
//! let occupancy = hopper.occupancy(KernelUsage::new().registers(64), 256)?;
//! assert_eq!((occupancy.blocks_per_sm, occupancy.limiter), (4, Limiter::Registers));
//! # Ok::<(), custrata_info::Error>(())
//! ```
//!
//! The `serde` feature implements `Serialize` for the information types.

mod architecture;
pub mod attribute;
mod bandwidth;
mod capability;
mod device;
mod error;
#[cfg(feature = "serde")]
mod interop;
mod occupancy;

pub use custrata_sys::{Driver, Version};

pub use crate::architecture::Architecture;
pub use crate::bandwidth::Bandwidth;
pub use crate::capability::ComputeCapability;
#[doc(hidden)]
pub use crate::device::device_handle;
pub use crate::device::{DeviceInfo, Uuid, device_count, devices, is_available, peer_matrix};
pub use crate::error::{Error, Result};
pub use crate::occupancy::{Bounds, KernelUsage, Limiter, Occupancy};
