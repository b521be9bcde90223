//! Statistics.

use custrata::storage::Tier;

use crate::arguments::{Out, Versioned};
use crate::handles::{self, custrata_runtime};
use crate::memory::{custrata_tier, tier_of};
use crate::status::{custrata_status, ffi_boundary};

/// One tier's statistics. The `pool_` fields include stored objects, and are 0 for the disk.
#[repr(C)]
pub struct custrata_stats {
    /// Set it to `sizeof(custrata_stats)`. It comes back as the bytes that the library filled in;
    /// fields beyond them are 0.
    pub size: usize,
    /// The bytes that the pool's live blocks asked for.
    pub pool_requested_bytes: u64,
    pub pool_peak_requested_bytes: u64,
    /// The bytes that the pool holds, in use or not. The pool limit applies to this.
    pub pool_reserved_bytes: u64,
    pub pool_peak_reserved_bytes: u64,
    /// The number of live blocks.
    pub pool_live_blocks: u64,
    /// The bytes that stored objects take here. The budget applies to this.
    pub stored_bytes: u64,
    pub peak_stored_bytes: u64,
    pub budget: u64,
    /// Times that an object was wanted from this tier, and was there or was not.
    pub hits: u64,
    pub misses: u64,
    /// Replicas evicted to make room, or on request.
    pub evictions: u64,
    /// Bytes of objects copied from and to other tiers.
    pub bytes_in: u64,
    pub bytes_out: u64,
    /// What the stored objects here would take if none were compressed.
    pub logical_bytes: u64,
}

// SAFETY: every field is a 64-bit integer.
unsafe impl Versioned for custrata_stats {}

/// Fills in a tier's statistics, once `stats->size` is set. It walks the pool under its locks, so
/// keep it out of inner loops.
#[unsafe(no_mangle)]
pub extern "C" fn custrata_get_stats(
    runtime: *mut custrata_runtime,
    tier: custrata_tier,
    stats: Out<custrata_stats>,
) -> custrata_status {
    ffi_boundary(|| {
        let (gpu, tier) = (&handles::get(runtime)?.gpu, tier_of(tier)?);
        let pool = match tier {
            Tier::Device => gpu.device_pool().stats(),
            Tier::Pinned => gpu.pinned_pool().stats(),
            Tier::Host => gpu.host_pool().stats(),
            _ => Default::default(),
        };
        let stored = *gpu.storage().stats().tier(tier);
        let figures = custrata_stats {
            size: size_of::<custrata_stats>(),
            pool_requested_bytes: pool.requested_bytes as u64,
            pool_peak_requested_bytes: pool.peak_requested_bytes as u64,
            pool_reserved_bytes: pool.reserved_bytes as u64,
            pool_peak_reserved_bytes: pool.peak_reserved_bytes as u64,
            pool_live_blocks: pool.live_blocks as u64,
            stored_bytes: stored.bytes as u64,
            peak_stored_bytes: stored.peak_bytes as u64,
            budget: stored.budget as u64,
            hits: stored.hits,
            misses: stored.misses,
            evictions: stored.evictions,
            bytes_in: stored.bytes_in,
            bytes_out: stored.bytes_out,
            logical_bytes: stored.logical_bytes as u64,
        };
        stats.write_versioned("stats", &figures)
    })
}
