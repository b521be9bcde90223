//! What one SM of each compute capability can hold.

use crate::{ComputeCapability, Error, Result};

const KIB: usize = 1024;

/// The limits of one SM (streaming multiprocessor), from which occupancy follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct Architecture {
    compute_capability: ComputeCapability,
    warps_per_sm: u32,
    blocks_per_sm: u32,
    shared_bytes_per_sm: usize,
}

const fn row((major, minor): (u32, u32), warps: u32, blocks: u32, kib: usize) -> Architecture {
    Architecture {
        compute_capability: ComputeCapability::new(major, minor),
        warps_per_sm: warps,
        blocks_per_sm: blocks,
        shared_bytes_per_sm: kib * KIB,
    }
}

const KNOWN: &[Architecture] = &[
    row((7, 0), 64, 32, 96),
    row((7, 2), 64, 32, 96),
    row((7, 5), 32, 16, 64),
    row((8, 0), 64, 32, 164),
    row((8, 6), 48, 16, 100),
    row((8, 7), 48, 16, 164),
    row((8, 8), 48, 16, 100),
    row((8, 9), 48, 24, 100),
    row((9, 0), 64, 32, 228),
    row((10, 0), 64, 32, 228),
    // CUDA 12's name for 11.0.
    row((10, 1), 48, 24, 228),
    row((10, 3), 64, 32, 228),
    row((11, 0), 48, 24, 228),
    row((12, 0), 48, 24, 100),
    row((12, 1), 48, 24, 100),
];

impl Architecture {
    /// The architecture with this compute capability.
    ///
    /// # Errors
    /// [`Error::UnknownArchitecture`] unless it is one of [`Architecture::all`].
    pub fn of(capability: ComputeCapability) -> Result<Self> {
        Self::all()
            .find(|known| known.compute_capability == capability)
            .ok_or(Error::UnknownArchitecture(capability))
    }

    /// Every known architecture, oldest first: 7.0 to 12.1.
    pub fn all() -> impl Iterator<Item = Self> {
        KNOWN.iter().copied()
    }

    /// Its compute capability.
    pub fn compute_capability(&self) -> ComputeCapability {
        self.compute_capability
    }

    /// The most warps that an SM holds.
    pub fn warps_per_sm(&self) -> u32 {
        self.warps_per_sm
    }

    /// The most blocks that an SM holds.
    pub fn blocks_per_sm(&self) -> u32 {
        self.blocks_per_sm
    }

    /// The most shared memory that an SM divides among its blocks.
    pub fn shared_bytes_per_sm(&self) -> usize {
        self.shared_bytes_per_sm
    }

    /// The most shared memory that one block can have, with the opt-in.
    pub fn shared_bytes_per_block(&self) -> usize {
        self.shared_bytes_per_sm - self.reserved_shared_bytes()
    }

    /// What the system keeps for itself in each block.
    pub(crate) fn reserved_shared_bytes(&self) -> usize {
        if self.is_ampere_or_later() { KIB } else { 0 }
    }

    /// A block's shared memory is a multiple of this.
    pub(crate) fn shared_unit(&self) -> usize {
        if self.is_ampere_or_later() { 128 } else { 256 }
    }

    fn is_ampere_or_later(&self) -> bool {
        self.compute_capability.major() >= 8
    }
}
