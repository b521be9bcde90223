//! The process's threads for moving and touching host memory, and how a range is split among them.

use std::num::NonZero;
use std::ops::Range;
use std::sync::LazyLock;
use std::thread;

use crate::base::sync::{AtomicUsize, Ordering};
use crate::base::threads::ForkJoinPool;

/// More threads than this add no memory bandwidth.
const MOST_THREADS: usize = 16;

/// The most threads that work on one copy, the caller's included.
pub fn copy_threads() -> usize {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| thread::available_parallelism().map_or(1, NonZero::get));
    MOST_THREADS.min(*CORES)
}

/// As [`ForkJoinPool::run`].
pub(crate) fn run(threads: usize, work: &(dyn Fn() + Sync)) {
    static POOL: LazyLock<ForkJoinPool> =
        LazyLock::new(|| ForkJoinPool::new("custrata-copy", MOST_THREADS - 1));
    if threads <= 1 { work() } else { POOL.run(threads, work) }
}

/// Calls `work` once for each piece of `0..bytes`, on several threads.
pub fn for_each_piece(bytes: usize, piece: usize, work: impl Fn(Range<usize>) + Sync) {
    let pieces = Pieces::new(bytes, piece);
    run(copy_threads().min(pieces.left()), &|| {
        while let Some(range) = pieces.claim() {
            work(range);
        }
    });
}

/// Hands each piece of a range to exactly one thread.
pub(crate) struct Pieces {
    bytes: usize,
    piece: usize,
    next: AtomicUsize,
}

impl Pieces {
    pub(crate) fn new(bytes: usize, piece: usize) -> Self {
        Self { bytes, piece, next: AtomicUsize::new(0) }
    }

    pub(crate) fn claim(&self) -> Option<Range<usize>> {
        let start = self.next.fetch_add(self.piece, Ordering::Relaxed);
        (start < self.bytes).then(|| start..self.bytes.min(start + self.piece))
    }

    pub(crate) fn left(&self) -> usize {
        self.bytes.saturating_sub(self.next.load(Ordering::Relaxed)).div_ceil(self.piece)
    }
}
