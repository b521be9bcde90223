//! The choice between a direct and a staged copy of a slice. The `transfer` benchmark measures the
//! alternatives.

use super::ring::SLOT_BYTES;

const MIB: usize = 1 << 20;

/// Below these sizes, staging gains nothing that holds on every host.
const UPLOADS_STAGED_FROM: usize = 2 * MIB;
const DOWNLOADS_STAGED_FROM: usize = 4 * MIB;
/// Enough pieces to overlap the CPU's copies with the link's. Each piece costs some driver calls,
/// which the driver serialises.
const FEWEST_PIECES: usize = 8;
const SMALLEST_PIECE: usize = MIB / 2;

/// How a slice of ordinary memory gets to or from the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// In one call to the driver.
    Direct,
    /// Through the context's ring of pinned buffers.
    Staged {
        /// The bytes that a thread moves at a time.
        piece: usize,
        /// The number of threads, including the caller's.
        threads: usize,
    },
}

impl Route {
    /// The fastest route for an upload, given this many threads.
    pub fn up(bytes: usize, threads: usize) -> Self {
        Self::choose(bytes, threads, UPLOADS_STAGED_FROM)
    }

    /// The fastest route for a download, given this many threads.
    pub fn down(bytes: usize, threads: usize) -> Self {
        Self::choose(bytes, threads, DOWNLOADS_STAGED_FROM)
    }

    /// One thread alone is no faster than the driver's own staging.
    fn choose(bytes: usize, threads: usize, staged_from: usize) -> Self {
        if bytes < staged_from || threads < 2 {
            return Self::Direct;
        }
        let piece = (bytes / FEWEST_PIECES).next_multiple_of(SMALLEST_PIECE).min(SLOT_BYTES);
        Self::Staged { piece, threads }
    }
}
