//! What can go wrong.

use custrata_sys::{CallError, LoadError};

use crate::{Architecture, ComputeCapability};

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, and what to do about it. `?` turns it into the `Error` of `custrata` and
/// `custrata-driver`, which this crate does not depend on.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No usable driver was found.
    #[error(transparent)]
    NoDriver(#[from] LoadError),
    /// A driver call failed.
    #[error(transparent)]
    Driver(#[from] CallError),
    /// No visible device has that number.
    #[error(
        "there is no device {ordinal}: {count} are visible, counted from 0; check \
         CUDA_VISIBLE_DEVICES"
    )]
    #[non_exhaustive]
    NoSuchDevice {
        /// The number asked for.
        ordinal: usize,
        /// How many devices are visible.
        count: usize,
    },
    /// The driver does not report the attribute of this name.
    #[error("the driver does not report the attribute {0}; update the NVIDIA driver")]
    UnsupportedAttribute(&'static str),
    /// The limits of this compute capability are not known.
    #[error("compute capability {0} is not known; choose one of {known}", known = known())]
    UnknownArchitecture(ComputeCapability),
    /// Some text is not a compute capability. This holds the start of the text.
    #[error("{0:?} is not a compute capability; write it like 9.0 or sm_90")]
    MalformedCapability(String),
    /// Occupancy was asked for blocks without threads.
    #[error("a block has no threads; give it at least one")]
    EmptyBlock,
    /// A bandwidth was asked for a time of zero.
    #[error("no time passed, so there is no bandwidth; time a longer run")]
    NoTime,
}

fn known() -> String {
    let names = Architecture::all().map(|known| known.compute_capability().to_string());
    names.collect::<Vec<_>>().join(", ")
}
