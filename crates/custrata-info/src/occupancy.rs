//! How many blocks of a kernel an SM runs at once.

use std::fmt;

use crate::{Architecture, Error, Result};

const WARP_THREADS: u32 = 32;
const BLOCK_THREADS: u32 = 1024;
/// An SM's register file is in quarters, and a warp's registers all lie in one of them.
const QUARTERS: u32 = 4;
/// The registers that a quarter has for each of a warp's 32 lanes.
const LANE_REGISTERS: u32 = 512;
const THREAD_REGISTERS: u32 = 256;
/// A thread's registers are a multiple of this.
const REGISTER_UNIT: u32 = 8;

/// What a kernel takes of an SM. `ptxas -v` prints the figures.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct KernelUsage {
    registers: u32,
    shared_bytes: usize,
    shared_bytes_per_thread: usize,
}

impl KernelUsage {
    /// A kernel that takes nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// The registers of each thread.
    pub fn registers(self, registers: u32) -> Self {
        Self { registers, ..self }
    }

    /// The shared memory of each block, static and dynamic together.
    pub fn shared_bytes(self, shared_bytes: usize) -> Self {
        Self { shared_bytes, ..self }
    }

    /// Further shared memory, which grows with the block.
    pub fn shared_bytes_per_thread(self, shared_bytes_per_thread: usize) -> Self {
        Self { shared_bytes_per_thread, ..self }
    }
}

/// A resource that bounds the blocks on an SM. It displays in snake case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Limiter {
    /// The SM's slots for warps, or the 1,024 threads that a block may have.
    Warps,
    /// The SM's slots for blocks.
    Blocks,
    /// The register file.
    Registers,
    /// Shared memory.
    SharedMemory,
}

impl fmt::Display for Limiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Warps => "warps",
            Self::Blocks => "blocks",
            Self::Registers => "registers",
            Self::SharedMemory => "shared_memory",
        })
    }
}

/// The blocks on an SM that each resource alone would allow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Bounds {
    /// The bound from [`Limiter::Warps`].
    pub warps: u32,
    /// The bound from [`Limiter::Blocks`].
    pub blocks: u32,
    /// The bound from [`Limiter::Registers`], if a block takes any.
    pub registers: Option<u32>,
    /// The bound from [`Limiter::SharedMemory`], if a block takes any. From 8.0 on, every block
    /// does.
    pub shared_memory: Option<u32>,
}

impl Bounds {
    /// Each resource that a block takes, with its bound, in the order of [`Limiter`].
    pub fn iter(&self) -> impl Iterator<Item = (Limiter, u32)> + use<> {
        let bounds = [
            (Limiter::Warps, Some(self.warps)),
            (Limiter::Blocks, Some(self.blocks)),
            (Limiter::Registers, self.registers),
            (Limiter::SharedMemory, self.shared_memory),
        ];
        bounds.into_iter().filter_map(|(limiter, bound)| Some((limiter, bound?)))
    }

    /// The lowest bound; of equal bounds, the first in the order of [`Limiter`].
    fn tightest(&self) -> (Limiter, u32) {
        self.iter().min_by_key(|&(_, bound)| bound).unwrap_or((Limiter::Warps, self.warps))
    }
}

/// How well blocks of one size fill an SM.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Occupancy {
    /// The threads of a block.
    pub threads: u32,
    /// The blocks that an SM runs at once; 0 if such a block cannot be launched.
    pub blocks_per_sm: u32,
    /// The warps of those blocks.
    pub warps_per_sm: u32,
    /// Their share of the most warps that an SM holds, from 0 to 1.
    pub fraction: f64,
    /// The resource that allows no more blocks. Of several, it is the first in the order of
    /// [`Limiter`], so it names registers or shared memory only if the slots have room to spare.
    pub limiter: Limiter,
    /// What each resource would allow.
    pub bounds: Bounds,
}

impl Architecture {
    /// The occupancy of `kernel` in blocks of `threads`.
    ///
    /// It assumes that the kernel has opted in to the most shared memory, prefers no smaller
    /// carve-out, and uses one barrier at most.
    ///
    /// # Errors
    /// [`Error::EmptyBlock`] if `threads` is 0. A block that is too large is no error: an SM holds
    /// none of them.
    pub fn occupancy(&self, kernel: KernelUsage, threads: u32) -> Result<Occupancy> {
        if threads == 0 {
            return Err(Error::EmptyBlock);
        }
        let warps = threads.div_ceil(WARP_THREADS);
        let bounds = Bounds {
            warps: if threads > BLOCK_THREADS { 0 } else { self.warps_per_sm() / warps },
            blocks: self.blocks_per_sm(),
            registers: warps_by_registers(kernel.registers).map(|room| room / warps),
            shared_memory: self.blocks_by_shared_memory(kernel, threads),
        };
        let (limiter, blocks_per_sm) = bounds.tightest();
        let warps_per_sm = blocks_per_sm * warps;
        let fraction = f64::from(warps_per_sm) / f64::from(self.warps_per_sm());
        Ok(Occupancy { threads, blocks_per_sm, warps_per_sm, fraction, limiter, bounds })
    }

    /// The block size that puts the most threads on an SM, and of several the largest, as the
    /// driver chooses. `None` if no block fits.
    pub fn best_block_size(&self, kernel: KernelUsage) -> Option<Occupancy> {
        self.best_block_size_up_to(kernel, BLOCK_THREADS)
    }

    /// As [`Architecture::best_block_size`], for a kernel that takes at most `most_threads`.
    pub fn best_block_size_up_to(
        &self,
        kernel: KernelUsage,
        most_threads: u32,
    ) -> Option<Occupancy> {
        let sizes = (WARP_THREADS..=BLOCK_THREADS).step_by(WARP_THREADS as usize);
        sizes
            .filter_map(|threads| self.occupancy(kernel, threads.min(most_threads)).ok())
            .filter(|candidate| candidate.blocks_per_sm > 0)
            .max_by_key(|candidate| candidate.blocks_per_sm * candidate.threads)
    }

    fn blocks_by_shared_memory(&self, kernel: KernelUsage, threads: u32) -> Option<u32> {
        let bytes = (kernel.shared_bytes_per_thread.saturating_mul(threads as usize))
            .saturating_add(kernel.shared_bytes)
            .saturating_add(self.reserved_shared_bytes());
        let units = self.shared_bytes_per_sm() / self.shared_unit();
        units.checked_div(bytes.div_ceil(self.shared_unit())).map(|blocks| blocks as u32)
    }
}

fn warps_by_registers(registers: u32) -> Option<u32> {
    if registers > THREAD_REGISTERS {
        return Some(0);
    }
    LANE_REGISTERS.checked_div(registers.next_multiple_of(REGISTER_UNIT)).map(|n| n * QUARTERS)
}
