//! Splits a long transfer among threads, each with an aligned bounce buffer for direct I/O.

use std::ops::{Deref, DerefMut};

use custrata_driver::plumbing::ForkJoinPool;
use custrata_driver::plumbing::sync::Mutex;

use super::ALIGN;
use super::error::DiskError;

pub(super) const SMALLEST_PIECE: usize = 1 << 20;
pub(super) const LARGEST_PIECE: usize = 4 << 20;
/// The pool has enough threads for this many long transfers at once.
const FULL_TRANSFERS: usize = 16;

/// The threads of one folder's long transfers. They mostly wait for the disk, so they are separate
/// from the threads that copy memory, and may outnumber the cores.
#[derive(Debug)]
pub(super) struct IoThreads {
    pool: ForkJoinPool,
    per_transfer: usize,
}

impl IoThreads {
    /// `per_transfer` counts the caller's thread.
    pub(super) fn new(per_transfer: usize) -> Self {
        let per_transfer = per_transfer.max(1);
        let helpers = (per_transfer - 1).saturating_mul(FULL_TRANSFERS);
        Self { pool: ForkJoinPool::new("custrata-disk", helpers), per_transfer }
    }

    /// How many bytes one thread moves at a time: a multiple of `chunk`.
    pub(super) fn piece_len(&self, len: usize, chunk: usize) -> usize {
        // A caller that hands over one piece at a time has its own threads.
        let share = if len <= LARGEST_PIECE { len } else { len / self.per_transfer };
        share.clamp(SMALLEST_PIECE, LARGEST_PIECE).next_multiple_of(chunk)
    }

    /// Runs `work` on each piece, on this thread and others, until one fails.
    pub(super) fn for_each<P>(
        &self,
        pieces: impl ExactSizeIterator<Item = P> + Send,
        work: impl Fn(P, &mut BounceBuffer) -> Result<(), DiskError> + Sync,
    ) -> Result<(), DiskError> {
        let threads = self.per_transfer.min(pieces.len());
        let queue = Mutex::new(Ok(pieces));
        let next = || queue.lock().as_mut().ok()?.next();
        self.pool.run(threads, &|| {
            let mut buffer = BounceBuffer::default();
            while let Some(piece) = next() {
                if let Err(cause) = work(piece, &mut buffer) {
                    *queue.lock() = Err(cause);
                }
            }
        });
        queue.into_inner().map(drop)
    }

    /// Runs `work` on every item, with `factor` times the threads of a transfer.
    pub(super) fn map<T: Send, R: Send>(
        &self,
        factor: usize,
        items: Vec<T>,
        work: impl Fn(T, &mut BounceBuffer) -> R + Sync,
    ) -> Vec<R> {
        let mut outcomes = Vec::from_iter(items.iter().map(|_| None));
        let threads = self.per_transfer.saturating_mul(factor).min(items.len());
        let queue = Mutex::new(items.into_iter().zip(&mut outcomes));
        let next = || queue.lock().next();
        self.pool.run(threads, &|| {
            let mut buffer = BounceBuffer::default();
            while let Some((item, outcome)) = next() {
                *outcome = Some(work(item, &mut buffer));
            }
        });
        drop(queue);
        outcomes.into_iter().flatten().collect()
    }
}

pub(super) fn is_aligned(bytes: &[u8]) -> bool {
    bytes.as_ptr().addr().is_multiple_of(ALIGN)
}

/// Whole aligned blocks of memory, for data that is not aligned itself.
#[derive(Default)]
pub(super) struct BounceBuffer {
    memory: Vec<u8>,
    start: usize,
    len: usize,
}

impl BounceBuffer {
    /// Makes the buffer `len` bytes long, rounded up to whole blocks, with unspecified contents.
    pub(super) fn resize(&mut self, len: usize) {
        self.len = len.next_multiple_of(ALIGN);
        if self.memory.len() < self.len + ALIGN {
            self.memory = vec![0; self.len + ALIGN];
            self.start = self.memory.as_ptr().addr().wrapping_neg() % ALIGN;
        }
    }

    /// Holds a copy of `parts`, one after another, padded with zeros.
    pub(super) fn load(&mut self, parts: &[&[u8]]) {
        self.resize(parts.iter().map(|part| part.len()).sum());
        let mut end = 0;
        for part in parts {
            self[end..][..part.len()].copy_from_slice(part);
            end += part.len();
        }
        self[end..].fill(0);
    }
}

impl Deref for BounceBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory[self.start..][..self.len]
    }
}

impl DerefMut for BounceBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory[self.start..][..self.len]
    }
}
