//! Which way a copy of a slice takes. The `transfer` benchmark measures the alternatives.

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

const UPLOADS_STAGED_FROM: usize = 512 * KIB;
const DOWNLOADS_STAGED_FROM: usize = 4 * MIB;
const SMALLEST_PIECE: usize = 256 * KIB;
const LARGEST_PIECE: usize = MIB;

/// How a slice of ordinary memory gets to or from the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// In one call to the driver.
    Direct,
    /// Through the context's ring of pinned buffers.
    Staged {
        /// The bytes that a thread moves at a time.
        piece: usize,
        /// With the caller's.
        threads: usize,
        /// Whether the threads write past the CPU's caches.
        uncached: bool,
    },
}

impl Route {
    /// The fastest way up, given this many threads.
    pub fn up(bytes: usize, threads: usize) -> Self {
        if bytes < UPLOADS_STAGED_FROM { Self::Direct } else { Self::staged(bytes, threads) }
    }

    /// The fastest way down, given this many threads.
    pub fn down(bytes: usize, threads: usize) -> Self {
        if bytes < DOWNLOADS_STAGED_FROM { Self::Direct } else { Self::staged(bytes, threads) }
    }

    /// Two pieces or more for each thread, so that the CPU's copies overlap the link's.
    fn staged(bytes: usize, threads: usize) -> Self {
        let share = (bytes / 2 / threads.max(1)).next_power_of_two();
        Self::Staged { piece: share.clamp(SMALLEST_PIECE, LARGEST_PIECE), threads, uncached: true }
    }
}
