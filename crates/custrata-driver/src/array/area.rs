//! An untyped box of elements in any memory, and the arithmetic on it.

use std::sync::Arc;

use custrata_sys::CUarray_st;

use super::volume;
use crate::base::handle::Raw;
use crate::core::tracking::{Access, Resource, Use};
use crate::{Error, ErrorKind, LengthMismatch, Result};

/// Every element of an area lies within its memory, so no offset into it overflows.
#[derive(Clone, Copy, Debug)]
pub(super) struct Area<'a> {
    /// `None` for a borrowed Rust slice.
    pub(super) resource: Option<&'a Arc<Resource>>,
    pub(super) memory: AreaMemory,
    pub(super) extent: [usize; 3],
    pub(super) element_bytes: usize,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum AreaMemory {
    Array { handle: Raw<CUarray_st>, origin: [usize; 3] },
    Rows(Rows),
}

/// Linear memory, as planes of rows.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rows {
    /// The unified address of the first element.
    pub(super) address: u64,
    /// Bytes from one row to the next.
    pub(super) pitch: usize,
    /// Rows from one plane to the next.
    pub(super) per_plane: usize,
}

impl Rows {
    pub(super) fn address_of(&self, row: usize, plane: usize) -> u64 {
        self.address + ((plane * self.per_plane + row) * self.pitch) as u64
    }
}

impl<'a> Area<'a> {
    /// Lays `extent` over the `len` elements at `address`, with no padding.
    pub(super) fn packed(
        resource: Option<&'a Arc<Resource>>,
        (address, len): (u64, usize),
        extent: [usize; 3],
        element_bytes: usize,
    ) -> Result<Self> {
        if volume(extent) != len {
            let message = format!(
                "a region of {extent:?} cannot be laid over {len} elements; slice them to its size"
            );
            return Err(mismatch(message, len, volume(extent)));
        }
        let pitch = extent[0].saturating_mul(element_bytes);
        let memory = AreaMemory::Rows(Rows { address, pitch, per_plane: extent[1] });
        Ok(Self { resource, memory, extent, element_bytes })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.extent.contains(&0) || self.element_bytes == 0
    }

    pub(super) fn bytes(&self) -> usize {
        self.row_bytes() * self.extent[1] * self.extent[2]
    }

    pub(super) fn row_bytes(&self) -> usize {
        self.extent[0].saturating_mul(self.element_bytes)
    }

    pub(super) fn rows(&self) -> Option<Rows> {
        match self.memory {
            AreaMemory::Rows(rows) => Some(rows),
            AreaMemory::Array { .. } => None,
        }
    }

    /// The address, if the elements follow one another in linear memory.
    pub(super) fn contiguous(&self) -> Option<u64> {
        let (rows, [_, height, depth]) = (self.rows()?, self.extent);
        let rows_touch = rows.pitch == self.row_bytes() || (height, depth) == (1, 1);
        (rows_touch && (rows.per_plane == height || depth == 1)).then_some(rows.address)
    }

    pub(super) fn as_use(&self, access: Access) -> Option<Use<'a>> {
        self.resource.map(|resource| Use { resource, access })
    }

    pub(super) fn part(&self, origin: [usize; 3], extent: [usize; 3]) -> Result<Self> {
        let within =
            |i: usize| origin[i] <= self.extent[i] && extent[i] <= self.extent[i] - origin[i];
        if !(0..3).all(within) {
            let whole = self.extent;
            let message = format!("a part of {extent:?} at {origin:?} is not within {whole:?}");
            return Err(Error::new(ErrorKind::OutOfBounds, message));
        }
        Ok(self.known_part(origin, extent))
    }

    /// As [`Area::part`], for a part that is known to be within bounds.
    pub(super) fn known_part(&self, [x, y, z]: [usize; 3], extent: [usize; 3]) -> Self {
        let mut part = Self { extent, ..*self };
        // An empty part is never addressed, and its origin could overflow.
        if !part.is_empty() {
            match &mut part.memory {
                AreaMemory::Array { origin: at, .. } => *at = [at[0] + x, at[1] + y, at[2] + z],
                AreaMemory::Rows(rows) => {
                    rows.address = rows.address_of(y, z) + (x * self.element_bytes) as u64;
                }
            }
        }
        part
    }

    /// Covers the area with parts of at most `tile`, each with its origin.
    pub(super) fn tiles(self, tile: [usize; 3]) -> impl Iterator<Item = ([usize; 3], Self)> {
        let steps = move |i: usize| (0..self.extent[i]).step_by(tile[i]);
        let origins = steps(2)
            .flat_map(move |z| steps(1).flat_map(move |y| steps(0).map(move |x| [x, y, z])));
        origins.map(move |at| {
            (at, self.known_part(at, [0, 1, 2].map(|i| tile[i].min(self.extent[i] - at[i]))))
        })
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct Mismatch {
    message: String,
    source: LengthMismatch,
}

#[cold]
pub(super) fn mismatch(message: String, from: usize, to: usize) -> Error {
    Error::new(ErrorKind::LengthMismatch, Mismatch { message, source: LengthMismatch { from, to } })
}
