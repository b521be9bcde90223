//! A host pool's slow path, and its calls to the source of its memory.
//!
//! Lock order: `compactor`, `growth`, then `arenas`. No call to the driver or the system holds
//! `arenas`, a relocator runs with only `compactor`, and a reclaimer with none.

use std::ptr;
use std::sync::Arc;

use custrata_driver::plumbing::sync::{Mutex, MutexGuard};
use custrata_driver::plumbing::{Block, Pending, Point, require_usable};
use custrata_driver::{Error, ErrorKind, Result};

use super::arena::SegmentMemory;
use super::arenas::{Arenas, IdleMemory};
use super::relocate::Compactor;
use super::request::{ArenaKind, HostRequest, Options};
use crate::hooks::{POISON, Reclaimers};
use crate::stats::{LabelUsage, OutOfMemory, Stats};
use crate::wait_queue::WaitQueue;

/// How often a request waits for freed blocks that other threads then take first.
const MOST_DRAINS: usize = 8;
/// How often a request compacts, while other threads take the memory that this frees.
const MOST_COMPACTIONS: usize = 8;

/// Where a pool's segments come from.
///
/// # Safety
/// A segment is fresh, initialised, as long as asked for, and valid until it is given back.
pub(super) unsafe trait Source: Send + Sync + 'static {
    /// Reads like "pinned".
    const NAME: &str;
    type SegmentMemory: SegmentMemory;

    /// False in a forked child, where the pool's locks may be held for ever.
    fn is_usable(&self) -> bool;

    fn obtain(&self, bytes: usize) -> Result<Self::SegmentMemory>;

    /// Runs `job` once `pending` is done, without waiting for that.
    fn defer(&self, pending: Pending, job: impl FnOnce() + Send + 'static);

    /// Blocks until whatever was dropped or deferred so far has been dealt with.
    fn wait_for_deferred(&self);

    /// Frees segments before it returns, which may stall.
    ///
    /// # Safety
    /// Nothing uses them.
    unsafe fn free_now(&self, segments: Vec<Self::SegmentMemory>);

    /// Frees segments without waiting for the GPU.
    ///
    /// # Safety
    /// Only `pending` uses them.
    unsafe fn free_after(&self, pending: Pending, segments: Vec<Self::SegmentMemory>);
}

/// What a builder sets.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Settings {
    pub(super) limit: Option<usize>,
    pub(super) poison: bool,
    pub(super) report_leaks: bool,
}

/// What all handles and blocks of a pool share.
pub(super) struct Core<S: Source> {
    pub(super) source: S,
    pub(super) reclaimers: Reclaimers,
    pub(super) wait_queue: Arc<WaitQueue>,
    poison: bool,
    pub(super) compactor: Mutex<Compactor>,
    pub(super) arenas: Mutex<Arenas<S::SegmentMemory>>,
    /// Held while a segment is on its way, so that none is counted twice against the limit.
    growth: Mutex<()>,
}

impl<S: Source> Core<S> {
    pub(super) fn new(source: S, Settings { limit, poison, .. }: Settings) -> Self {
        let (arenas, growth) = (Mutex::new(Arenas::new(limit)), Mutex::new(()));
        Self {
            source,
            reclaimers: Reclaimers::default(),
            wait_queue: Arc::default(),
            poison,
            compactor: Mutex::default(),
            arenas,
            growth,
        }
    }

    /// Locks the arenas, or fails in a forked child and during exit.
    #[inline]
    fn enter(&self) -> Result<MutexGuard<'_, Arenas<S::SegmentMemory>>> {
        require_usable(self.source.is_usable()).map(|()| self.arenas.lock())
    }

    /// A block that is free right now.
    pub(super) fn take_free(&self, bytes: usize, options: Options) -> Option<Block> {
        self.enter().ok()?.take_free(&HostRequest::new(bytes, options))
    }

    pub(super) fn allocate(&self, bytes: usize, options: Options) -> Result<(Block, Pending)> {
        let mut request = HostRequest::new(bytes, options);
        if let Some(block) = self.enter()?.take_free(&request) {
            return Ok((block, Pending::new()));
        }
        if self.limit().is_some_and(|limit| request.len > limit) {
            return Err(self.out_of_memory(&request));
        }
        let (mut has_waited, mut compactions) = (false, 0);
        loop {
            if let Some(found) = self.find(&request, options.reuse_first)? {
                return Ok(found);
            }
            if request.kind == ArenaKind::Budgeted && !request.may_overdraw {
                compactions += 1;
                request.may_overdraw = compactions > MOST_COMPACTIONS || !self.compact(&request);
                continue;
            }
            if !has_waited {
                self.source.wait_for_deferred();
            } else if options.reuse_first {
                return Err(self.out_of_memory(&request));
            } else if !self.reclaimers.reclaim(bytes) {
                // Another thread may have just spilled what the reclaimers had.
                let found = self.find(&request, false)?;
                return found.ok_or_else(|| self.out_of_memory(&request));
            }
            has_waited = !has_waited;
        }
    }

    fn find(&self, request: &HostRequest, reuse_first: bool) -> Result<Option<(Block, Pending)>> {
        let idle = |block: Option<Block>| block.map(|block| (block, Pending::new()));
        let finished = || {
            self.collect_finished();
            Ok(idle(self.arenas.lock().take_free(request)))
        };
        let grown = || self.grow(request, IdleMemory::Keep).map(idle);
        let pending = || Ok(self.arenas.lock().take_pending(request));
        let borrowed = || Ok(self.arenas.lock().borrow(request));
        let anywhere = || Ok(self.arenas.lock().take_anywhere(request));
        let exchanged = || self.grow(request, IdleMemory::Exchange).map(idle);
        let drained = || {
            for _ in 0..MOST_DRAINS {
                let waited = self.drain_if_useful(request);
                match exchanged()? {
                    None if waited => {}
                    outcome => return Ok(outcome),
                }
            }
            Ok(None)
        };
        // Other threads free and take blocks meanwhile, so the last step looks at both arenas
        // again.
        let mut steps: [&dyn Fn() -> Result<_>; _] =
            [&finished, &grown, &pending, &borrowed, &exchanged, &drained, &anywhere];
        if reuse_first {
            steps.swap(1, 2);
        }
        steps.iter().find_map(|step| step().transpose()).transpose()
    }

    /// `None` if the limit, the budget or the system allows no more memory.
    fn grow(&self, request: &HostRequest, idle: IdleMemory) -> Result<Option<Block>> {
        let _growth = self.growth.lock();
        let mut arenas = self.arenas.lock();
        if let Some(block) = arenas.take_free(request) {
            return Ok(Some(block));
        }
        let Some((released, bytes)) = arenas.plan_growth(request, idle) else { return Ok(None) };
        drop(arenas);
        match (idle, request.kind) {
            (IdleMemory::Keep, ArenaKind::Ordinary) => self.free_soon(released),
            // Memory that is still on its way back would count against the limit or the budget.
            // SAFETY: what the arenas release is unused.
            _ => unsafe { self.source.free_now(released) },
        }
        match self.source.obtain(bytes) {
            Ok(memory) => {
                tracing::debug!(pool = S::NAME, bytes, "grew");
                Ok(self.arenas.lock().grow(memory, bytes, request))
            }
            Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn free_soon(&self, released: Vec<S::SegmentMemory>) {
        if !released.is_empty() {
            tracing::debug!(pool = S::NAME, segments = released.len(), "shrank");
            // SAFETY: what the arenas release is unused.
            unsafe { self.source.free_after(Pending::new(), released) };
        }
    }

    fn collect_finished(&self) {
        self.collect_by(&ArenaKind::ALL, Point::is_done);
    }

    /// Waits for the freed blocks' work, unless the request would not fit even then. Says whether
    /// it waited.
    fn drain_if_useful(&self, request: &HostRequest) -> bool {
        let kinds = self.arenas.lock().worth_draining(request);
        self.drain(kinds);
        !kinds.is_empty()
    }

    /// Waits for the work of the budgeted blocks that have been freed.
    pub(super) fn drain_budgeted(&self) {
        if self.poison {
            self.source.wait_for_deferred();
        }
        self.drain(&[ArenaKind::Budgeted]);
    }

    fn drain(&self, kinds: &[ArenaKind]) {
        self.collect_by(kinds, |point| point.wait().map(|()| true));
    }

    /// Frees the blocks whose work `is_done` finds over. If `is_done` fails, the block
    /// stays pending.
    fn collect_by(&self, kinds: &[ArenaKind], is_done: impl Fn(&Point) -> Result<bool>) {
        let mut points = self.arenas.lock().points(kinds);
        if points.is_empty() {
            return;
        }
        let stream_of = |point: &Point| point.timeline().id();
        points.sort_by_key(|point| (stream_of(point), point.count()));
        let mut dead_streams = Vec::new();
        for of_one_stream in points.chunk_by(|a, b| stream_of(a) == stream_of(b)) {
            // A stream finishes in order, so a binary search of a few queries covers all its
            // points.
            _ = of_one_stream.partition_point(|point| {
                is_done(point).unwrap_or_else(|error| {
                    dead_streams.extend(error.ends_all_work().then(|| stream_of(point)));
                    false
                })
            });
        }
        self.change(|arenas| {
            arenas
                .collect(|point| point.is_known_done() || dead_streams.contains(&stream_of(point)));
        });
    }

    /// Changes the arenas, and then gives back what is idle and over the limit.
    fn change(&self, change: impl FnOnce(&mut Arenas<S::SegmentMemory>)) {
        let mut arenas = self.arenas.lock();
        change(&mut arenas);
        let excess = arenas.over_limit(0);
        if excess > 0 {
            let released = arenas.release_idle(excess);
            drop(arenas);
            self.free_soon(released);
        }
    }

    /// Frees a block. It neither waits nor calls the driver.
    ///
    /// # Safety
    /// The block came from this pool, is released once, and only `pending` uses it.
    pub(super) unsafe fn release(self: &Arc<Self>, block: Block, pending: Pending) {
        if !self.poison {
            self.change(|arenas| arenas.release(block, pending));
            return self.wait_queue.note_change();
        }
        let core = self.clone();
        self.source.defer(pending, move || {
            let start = ptr::with_exposed_provenance_mut::<u8>(block.address as usize);
            // SAFETY: the block is still ours, and its work is done.
            unsafe { start.write_bytes(POISON, block.bytes) };
            core.change(|arenas| arenas.release(block, Pending::new()));
            core.wait_queue.note_change();
        });
    }

    pub(super) fn declines(&self, bytes: usize, options: Options) -> bool {
        self.enter().is_ok_and(|mut arenas| arenas.declines(&HostRequest::new(bytes, options)))
    }

    /// Adds a storage's budget to the pool's, or takes it off again.
    pub(super) fn update_budget(&self, update: impl FnOnce(usize) -> usize) {
        if let Ok(mut arenas) = self.enter() {
            arenas.budget.0 = update(arenas.budget.0);
        }
    }

    #[cold]
    fn out_of_memory(&self, request: &HostRequest) -> Error {
        let arenas = self.arenas.lock();
        let limit = arenas.limit.filter(|_| arenas.over_limit(request.least_segment()) > 0);
        OutOfMemory::error(S::NAME, request.bytes, limit, arenas.stats(), arenas.label_usage())
    }

    /// Gives back about `bytes` of one arena's idle memory, without waiting for that.
    pub(super) fn shrink(&self, bytes: usize, options: Options) {
        if self.source.is_usable() {
            self.collect_finished();
            let released = self.arenas.lock()[options.kind].release_idle(bytes);
            self.free_soon(released);
        }
    }

    /// Gives back all idle memory, and says how much that was.
    pub(super) fn trim(&self) -> usize {
        if !self.source.is_usable() {
            return 0;
        }
        self.collect_finished();
        let _growth = self.growth.lock();
        let mut arenas = self.arenas.lock();
        let (bytes, released) = (arenas.idle_bytes(), arenas.release_idle(usize::MAX));
        drop(arenas);
        // SAFETY: what the arenas release is unused.
        unsafe { self.source.free_now(released) };
        tracing::debug!(pool = S::NAME, bytes, "trimmed");
        bytes
    }

    pub(super) fn stats(&self) -> Stats {
        if !self.source.is_usable() {
            return Stats::default();
        }
        self.change(|arenas| arenas.collect(Point::is_known_done));
        self.arenas.lock().stats()
    }

    pub(super) fn label_id(&self, label: &str) -> u32 {
        self.enter().map_or(0, |mut arenas| arenas.labels.id(label))
    }

    pub(super) fn labels(&self) -> Vec<LabelUsage> {
        self.enter().map(|arenas| arenas.label_usage()).unwrap_or_default()
    }

    pub(super) fn limit(&self) -> Option<usize> {
        self.enter().ok()?.limit
    }

    pub(super) fn set_limit(&self, limit: Option<usize>) {
        if !self.source.is_usable() {
            return;
        }
        self.change(|arenas| arenas.limit = limit);
        self.wait_queue.note_change();
        self.collect_finished();
    }
}

impl<S: Source> Drop for Core<S> {
    fn drop(&mut self) {
        let (segments, pending) = self.arenas.get_mut().take_all();
        // SAFETY: every live block keeps the pool alive, so only freed blocks' work is left.
        unsafe { self.source.free_after(pending, segments) };
    }
}
