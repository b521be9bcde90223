//! How many blocks run at once, from threads and shared memory alone.

use std::ffi::c_int;

use custrata_sys::{
    CUdevice_attribute as A, CUfunction, CUlaunchConfig, CUoccupancyB2DSize, CUresult,
};

use super::Function;
use crate::api::launch::Shape;
use crate::entry::{In, Out};
use crate::image::volume;
use crate::state::{Call, State, Status, require};

const WARP: usize = 32;
const SHARED_GRANULE: usize = 128;
/// The most blocks in a cluster, without the opt-in to non-portable sizes and with it.
const CLUSTER_LIMITS: [usize; 2] = [8, 16];

impl State {
    fn blocks_per_sm(&self, function: &Function, threads: usize, dynamic: usize) -> usize {
        if threads > function.max_threads || dynamic > function.max_dynamic_shared_bytes {
            return 0;
        }
        let get = |attribute| self.devices[function.device].attribute(attribute);
        let reserved = get(A::CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK);
        let shared = function.signature.static_shared_bytes + dynamic + reserved;
        let bounds = [
            (A::CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR, 1),
            (A::CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, threads.next_multiple_of(WARP)),
            (
                A::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR,
                shared.next_multiple_of(SHARED_GRANULE),
            ),
        ];
        bounds.into_iter().filter_map(|(all, each)| get(all).checked_div(each)).min().unwrap_or(0)
    }

    /// The blocks that the whole device runs at once.
    pub(crate) fn resident_blocks(
        &self,
        function: &Function,
        threads: usize,
        dynamic: usize,
    ) -> usize {
        let sms =
            self.devices[function.device].attribute(A::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
        self.blocks_per_sm(function, threads, dynamic) * sms
    }

    /// The cluster that a launch runs in.
    pub(crate) fn cluster(&self, function: &Function, shape: &Shape) -> Status<[u32; 3]> {
        let (signature, invalid) = (&function.signature, CUresult::CUDA_ERROR_INVALID_CLUSTER_SIZE);
        let Some(cluster) = shape.cluster.or(signature.cluster) else {
            return if signature.needs_cluster { Err(invalid) } else { Ok([1; 3]) };
        };
        let most = CLUSTER_LIMITS[usize::from(function.allows_large_clusters)];
        let fits = self.devices[function.device].attribute(A::CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH)
            != 0
            && signature.cluster.is_none_or(|fixed| fixed == cluster)
            && (1..=most).contains(&volume(cluster))
            && (0..3).all(|axis| shape.grid[axis].is_multiple_of(cluster[axis]));
        fits.then_some(cluster).ok_or(invalid)
    }
}

impl Call<'_> {
    pub(crate) fn cuOccupancyMaxActiveBlocksPerMultiprocessor(
        &mut self,
        out: Out<c_int>,
        function: CUfunction,
        threads: c_int,
        dynamic: usize,
    ) -> Status {
        let function = self.function(function)?;
        require(threads > 0)?;
        out.set(self.blocks_per_sm(&function, threads as usize, dynamic) as c_int)
    }

    /// Of the sizes that keep the most threads on an SM, the driver picks the largest.
    pub(crate) unsafe fn cuOccupancyMaxPotentialBlockSize(
        &mut self,
        grid: Out<c_int>,
        block: Out<c_int>,
        function: CUfunction,
        dynamic_for: CUoccupancyB2DSize,
        dynamic: usize,
        limit: c_int,
    ) -> Status {
        let function = self.function(function)?;
        require(limit >= 0)?;
        let most = function.max_threads.min(if limit == 0 { usize::MAX } else { limit as usize });
        let candidates = (1..=most.div_ceil(WARP)).map(|warps| {
            let threads = (warps * WARP).min(most);
            // SAFETY: the caller gives a function that takes any block size.
            let dynamic = dynamic_for.map_or(dynamic, |bytes| unsafe { bytes(threads as c_int) });
            (self.resident_blocks(&function, threads, dynamic), threads)
        });
        let best = candidates.filter(|&(blocks, _)| blocks > 0).max_by_key(|(b, t)| b * t);
        let (blocks, threads) = best.unwrap_or_default();
        grid.set(blocks as c_int)?;
        block.set(threads as c_int)
    }

    pub(crate) unsafe fn cuOccupancyMaxActiveClusters(
        &mut self,
        out: Out<c_int>,
        function: CUfunction,
        config: In<CUlaunchConfig>,
    ) -> Status {
        let function = self.function(function)?;
        // SAFETY: the caller gives a configuration with that many attributes.
        let shape = unsafe { Shape::of(&config.get()?) }?;
        require(shape.cluster.or(function.signature.cluster).is_some())?;
        let cluster = self.cluster(&function, &shape)?;
        let blocks =
            self.resident_blocks(&function, volume(shape.block), shape.shared_bytes as usize);
        out.set((blocks / volume(cluster)) as c_int)
    }
}
