//! A stitch is kept after its block: a program that repeats itself finds it again, and calls the
//! driver no more.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::Stitch;
use super::plan::{Window, window};
use crate::device::memory::Chunk;
use crate::device::request::Request;

/// Beyond this many idle stitches, the least recently used are unmapped.
const IDLE_STITCHES_KEPT: usize = 32;

/// Every stitch of a pool, most recently used first.
#[derive(Default)]
pub(in crate::device) struct StitchCache(VecDeque<Arc<Stitch>>);

/// Whether no block lives in the stitch. Only the holder of the cache can change that to false.
fn is_idle(stitch: &Arc<Stitch>) -> bool {
    Arc::strong_count(stitch) == 1
}

impl StitchCache {
    pub(in crate::device) fn iter(&self) -> impl Iterator<Item = &Arc<Stitch>> {
        self.0.iter()
    }

    /// A stitch with a free window for the request.
    pub(in crate::device) fn reuse(
        &mut self,
        free: &[Range<u64>],
        request: &Request,
    ) -> Option<(Arc<Stitch>, Window)> {
        let (index, window) = self.0.iter().enumerate().find_map(|(index, stitch)| {
            let mappings = stitch.mappings.lock();
            let chunks = mappings.iter().map(|(at, chunk)| (at - stitch.start(), &chunk.primary));
            Some((index, window(chunks, free, request)?))
        })?;
        self.0.make_contiguous()[..=index].rotate_right(1);
        Some((self.0[0].clone(), window))
    }

    pub(in crate::device) fn insert(&mut self, stitch: Stitch) -> Arc<Stitch> {
        let stitch = Arc::new(stitch);
        self.0.push_front(stitch.clone());
        self.shrink();
        stitch
    }

    /// Has the idle stitches beyond those that are kept unmapped in the background.
    pub(in crate::device) fn shrink(&mut self) {
        if self.0.len() <= IDLE_STITCHES_KEPT {
            return;
        }
        let mut idle = 0;
        for oldest in self.take_if(|stitch| {
            idle += usize::from(is_idle(stitch));
            idle > IDLE_STITCHES_KEPT && is_idle(stitch)
        }) {
            let context = oldest.addresses.memory.context.clone();
            context.device().cleanup().defer(oldest.uses(), move || drop(oldest));
        }
    }

    /// Takes out every mapping of the chunks that are being released: idle stitches whole, and
    /// then the parts of those in which a block lives.
    pub(in crate::device) fn release(
        &mut self,
        is_released: impl Fn(&Chunk) -> bool,
    ) -> (Vec<Arc<Stitch>>, Vec<Stitch>) {
        let whole = self.take_if(|stitch| {
            is_idle(stitch) && stitch.mappings.lock().iter().any(|(_, chunk)| is_released(chunk))
        });
        (whole, self.0.iter().filter_map(|stitch| stitch.split_off(&is_released)).collect())
    }

    fn take_if(&mut self, mut is_taken: impl FnMut(&Arc<Stitch>) -> bool) -> Vec<Arc<Stitch>> {
        let (taken, kept): (Vec<_>, Vec<_>) = self.0.drain(..).partition(|stitch| is_taken(stitch));
        self.0 = kept.into();
        taken
    }
}
