//! CUDA arrays, pitched memory, copies of rectangles, textures and surfaces.

mod allocation;
mod area;
mod copy;
mod fill;
mod format;
mod objects;
mod pitched;
mod raw;
mod region;
mod sampling;
mod shape;
mod view;

pub(crate) mod exports {
    pub use super::format::{HalfBits, Texel};
    pub use super::objects::{Surface, Texture};
    pub use super::pitched::PitchedBuffer;
    pub use super::region::{Region, RegionMut, RegionView, RegionViewMut};
    pub use super::sampling::{AddressMode, Filter, TextureDescriptor, TextureFlags};
    pub use super::shape::ArrayShape;
    pub use super::view::{Array, ArrayMut, ArrayRef, ArrayView, ArrayViewMut};
}

pub(crate) mod plumbing {
    pub use super::allocation::{ArrayAllocation, ArrayDescriptor};
    pub use super::format::TexelFormat;
    pub use super::raw::{RawArray, Recycle};
}

use crate::{Error, ErrorKind};

/// Pads one to three coordinates to three.
const fn xyz<const N: usize>(given: [usize; N], rest: usize) -> [usize; 3] {
    const { assert!(N >= 1 && N <= 3, "give one, two or three dimensions") };
    [given[0], if N > 1 { given[1] } else { rest }, if N > 2 { given[2] } else { rest }]
}

/// The elements in an extent. It saturates, at a number that nothing can hold.
fn volume(extent: [usize; 3]) -> usize {
    extent.into_iter().fold(1, usize::saturating_mul)
}

#[cold]
fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, message.into())
}
