//! How many blocks of a kernel run at once.

use custrata_sys::{CUfunction, CallError};

use crate::{Driver, Function, Result};

/// In order of preference. Small blocks spread a short launch over more SMs and end sooner, while
/// very small ones are slow to schedule.
const BLOCK_SIZES: [u32; 8] = [256, 128, 192, 384, 512, 640, 768, 1024];

/// # Safety
/// The function is alive, and its context is current.
unsafe fn blocks_per_sm(
    driver: &Driver,
    raw: CUfunction,
    threads: u32,
    shared_bytes: usize,
) -> Result<u32, CallError> {
    let mut blocks = 0;
    // SAFETY: by the caller's promise; the output is a live local.
    unsafe {
        let (out, threads) = (&raw mut blocks, threads as i32);
        driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(out, raw, threads, shared_bytes)
    }?;
    Ok(blocks as u32)
}

/// The first of [`BLOCK_SIZES`], each cut to `most`, that keeps the most threads on an SM.
///
/// # Safety
/// As for [`blocks_per_sm`].
pub(super) unsafe fn best_block_size(
    driver: &Driver,
    raw: CUfunction,
    most: u32,
) -> Result<u32, CallError> {
    let sizes = BLOCK_SIZES.map(|threads| threads.min(most).max(1));
    let (mut best, mut most_resident) = (sizes[0], 0);
    for threads in sizes {
        // SAFETY: by the caller's promise.
        let resident = threads * unsafe { blocks_per_sm(driver, raw, threads, 0) }?;
        if resident > most_resident {
            (best, most_resident) = (threads, resident);
        }
    }
    Ok(best)
}

impl Function {
    /// The threads of a block in a launch [over elements](crate::LaunchConfig::for_elements): 256,
    /// unless another size keeps more threads on an SM. Dynamic shared memory does not change it.
    pub fn best_block_size(&self) -> u32 {
        self.0.block_size
    }

    /// How many blocks of this many threads and this much dynamic shared memory one SM runs at
    /// once. It is 0 for blocks that cannot be launched.
    pub fn blocks_per_sm(&self, threads: u32, shared_bytes: usize) -> Result<u32> {
        let fits = (1..=self.0.attributes.max_threads_per_block).contains(&threads);
        if !fits || !self.allow_shared_bytes(shared_bytes)? {
            return Ok(0);
        }
        // SAFETY: the function is alive, and its context is current.
        self.context().call(|d| unsafe { blocks_per_sm(d, self.as_raw(), threads, shared_bytes) })
    }
}
