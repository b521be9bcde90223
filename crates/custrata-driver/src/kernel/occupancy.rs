//! How many blocks of a kernel run at once.

use custrata_sys::{CUfunction, CallError};

use crate::{Driver, Result};

/// In order of preference. Small blocks spread a short launch over more SMs and end sooner, while
/// very small ones are slow to schedule.
const BLOCK_SIZES: [u32; 8] = [256, 128, 192, 384, 512, 640, 768, 1024];

/// # Safety
/// The function is alive, and its context is current.
pub(super) unsafe fn blocks_per_sm(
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
