//! Gives the blocks of a segment's dropped objects back to the file system.

use std::mem;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use custrata_driver::plumbing::sync::{AtomicBool, Mutex, Ordering};

use super::os::{Os, if_present};
use super::quota::Charge;

/// The ranges of one segment that are to be punched out. They count against the quota until then.
#[derive(Debug)]
pub(super) struct Holes {
    pub(super) path: PathBuf,
    charge: Arc<Charge>,
    waiting: Mutex<Vec<Range<u64>>>,
    is_cancelled: AtomicBool,
}

impl Holes {
    pub(super) fn new(path: PathBuf, charge: Arc<Charge>) -> Self {
        Self { path, charge, waiting: Mutex::default(), is_cancelled: AtomicBool::new(false) }
    }

    /// Queues `range`. True if it is the first since the last [`punch`](Self::punch) began.
    pub(super) fn add(&self, range: Range<u64>) -> bool {
        let mut waiting = self.waiting.lock();
        waiting.push(range);
        waiting.len() == 1
    }

    /// Stops the punching, as the whole file is about to be deleted.
    pub(super) fn cancel(&self) {
        self.is_cancelled.store(true, Ordering::Relaxed);
    }

    /// Punches out `ranges` and the queued ranges, merging neighbours. What fails stays in
    /// `ranges`.
    pub(super) fn punch(&self, os: &Os, ranges: &mut Vec<Range<u64>>) {
        ranges.extend(mem::take(&mut *self.waiting.lock()));
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.dedup_by(|next, run| {
            let is_adjacent = run.end == next.start;
            run.end = if is_adjacent { next.end } else { run.end };
            is_adjacent
        });
        let is_cancelled = || self.is_cancelled.load(Ordering::Relaxed);
        if is_cancelled() {
            return ranges.clear();
        }
        let Ok(file) = if_present(os.open_to_write(&self.path, 0)) else { return };
        while !is_cancelled()
            && let Some(range) = ranges.last()
        {
            if file.as_ref().is_some_and(|file| file.punch(range.clone()).is_err()) {
                return;
            }
            self.charge.release(range.end - range.start);
            ranges.pop();
        }
        ranges.clear();
    }
}
