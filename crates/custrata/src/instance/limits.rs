//! What an instance can run.

use crate::sys::CUdevice_attribute as A;
use crate::{Error, Result, Stream};

/// An instance's concurrency, and the largest launch. A kernel's own limits may be lower.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct InstanceLimits {
    /// The multiprocessors (SMs) that the instance's kernels run on.
    pub sm_count: usize,
    /// The threads that can be resident at once: SMs times threads per SM.
    pub concurrency: usize,
    /// The threads of a warp.
    pub warp_size: u32,
    /// The most threads in a block.
    pub max_threads_per_block: u32,
    /// The largest extents of a block.
    pub max_block: [u32; 3],
    /// The largest extents of a grid.
    pub max_grid: [u32; 3],
    /// The most shared memory for a block, static and dynamic together.
    pub max_shared_bytes: usize,
    #[cfg_attr(feature = "serde", serde(skip))]
    threads_per_sm: u32,
    #[cfg_attr(feature = "serde", serde(skip))]
    blocks_per_sm: u32,
}

impl InstanceLimits {
    pub(super) fn of(stream: &Stream) -> Result<Self> {
        let get = |attribute| stream.context().device().raw_attribute(attribute);
        let xyz = |x: A| Ok::<_, Error>([get(x)?, get(A(x.0 + 1))?, get(A(x.0 + 2))?]);
        let sm_count = stream.context().sm_count() as usize;
        let threads_per_sm = get(A::CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)?;
        Ok(Self {
            sm_count,
            concurrency: sm_count * threads_per_sm as usize,
            warp_size: get(A::CU_DEVICE_ATTRIBUTE_WARP_SIZE)?,
            max_threads_per_block: get(A::CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?,
            max_block: xyz(A::CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X)?,
            max_grid: xyz(A::CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X)?,
            max_shared_bytes: get(A::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?
                as usize,
            threads_per_sm,
            blocks_per_sm: get(A::CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR)?,
        })
    }

    /// The most blocks of this many threads that can be resident at once, whatever the kernel.
    /// It is 0 if no block can have that many.
    pub fn resident_blocks(&self, block_threads: u32) -> usize {
        if !(1..=self.max_threads_per_block).contains(&block_threads) {
            return 0;
        }
        let by_threads = self.threads_per_sm / block_threads.next_multiple_of(self.warp_size);
        self.sm_count * by_threads.min(self.blocks_per_sm) as usize
    }
}
