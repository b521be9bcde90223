//! What a resource knows of the graphs that refer to it.
//!
//! A replay holds no borrow of its buffers, so a gate does the borrow checker's job: it keeps
//! conflicting submissions, and the opening of a host view, out of a replay's wait, submit and
//! stamp. Gates are taken in the order of their resources' addresses.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::mem;
use std::sync::{Arc, OnceLock};

use smallvec::SmallVec;

use super::{Access, Resource, Use};
use crate::cleanup::in_host_function;
use crate::plumbing::sync::{
    AtomicU64, AtomicUsize, Mutex, Ordering, RwLock, RwLockReadGuard, RwLockWriteGuard, fence,
};
use crate::threads::contain_panic;
use crate::{Driver, Error, ErrorKind, Result};

#[derive(Default)]
pub(super) struct Retention {
    gate: RwLock<()>,
    /// The readers that hold the gate across their own submissions.
    steady_readers: AtomicUsize,
    writes: AtomicU64,
    holders: Mutex<Holders>,
    /// What it is a copy of, each with its count of writes at the time, if that is known.
    originals: OnceLock<Vec<(Arc<Retention>, Option<u64>)>>,
}

thread_local! {
    /// `Some` within [`find_use_of_captured`].
    static CAPTURED_USE: RefCell<Option<Option<Arc<Resource>>>> = const { RefCell::new(None) };
}

/// Runs `code`, and returns one of the resources in graphs that it submitted work on, if any.
pub fn find_use_of_captured<R>(code: impl FnOnce() -> R) -> (R, Option<Arc<Resource>>) {
    struct Restore(Option<Option<Arc<Resource>>>);

    impl Drop for Restore {
        fn drop(&mut self) {
            drop(CAPTURED_USE.replace(self.0.take()));
        }
    }

    let _outer = Restore(CAPTURED_USE.replace(Some(None)));
    (code(), CAPTURED_USE.take().flatten())
}

#[derive(Default)]
struct Holders {
    count: usize,
    listeners: Vec<Box<dyn FnOnce() + Send>>,
}

impl Resource {
    /// Whether a graph, or a capture in progress, refers to it. It must then stay at its address
    /// and be reached through this `Resource` alone, as a replay may use it at any time.
    pub fn is_in_graph(&self) -> bool {
        self.retention_in_use().is_some()
    }

    /// Calls `notify` when the last graph has let go. If none holds it, the answer is false and
    /// `notify` is never called. It runs in a graph's `Drop`, so it neither waits nor calls the
    /// driver.
    #[must_use]
    pub fn when_out_of_graphs(&self, notify: impl FnOnce() + Send + 'static) -> bool {
        let Some(retention) = self.retention.get() else { return false };
        let mut holders = retention.holders.lock();
        if holders.count > 0 {
            holders.listeners.push(Box::new(notify));
        }
        holders.count > 0
    }

    /// How many replays have written it. A copy is current only while this stays as it was just
    /// before the copy was submitted.
    pub fn writing_replays(&self) -> u64 {
        self.retention.get().map_or(0, |retention| retention.writes.load(Ordering::SeqCst))
    }

    /// Declares a new resource a copy of others, each as it was after that many writing replays.
    /// Once one has had more, or for `None` at once, graphs that use the copy refuse to replay.
    pub fn mirror<'a>(&self, originals: impl IntoIterator<Item = (&'a Self, Option<u64>)>) {
        let captured =
            |(original, count): (&Self, _)| Some((original.retention.get()?.clone(), count));
        let originals = Vec::from_iter(originals.into_iter().filter_map(captured));
        if !originals.is_empty() {
            _ = self.retention.get_or_init(Arc::default).originals.set(originals);
        }
    }

    /// Keeps replays that write it from being submitted while the result lives, for a reader that
    /// no borrow protects from them. Hold one at a time.
    #[must_use]
    pub fn hold_off_replays(&self) -> Option<impl Sized> {
        let retention = &**self.retention.get()?;
        let _shared = retention.gate.read();
        retention.steady_readers.fetch_add(1, Ordering::Relaxed);
        Some(SteadyReader { _shared, retention })
    }

    /// Waits until any replay that missed a host view, just counted, has stamped its use. Call it
    /// between counting the view and asking for its conflicts.
    pub(crate) fn wait_for_replay_submissions(&self) -> Result<()> {
        fence(Ordering::SeqCst);
        // A replay of a later graph finds the view, and goes no further.
        let Some(retention) = self.retention_in_use() else { return Ok(()) };
        // A replay could be stuck in a full queue behind this very function.
        if in_host_function() {
            let message = "a host function may not view a graph's buffer; use `Stream::then`";
            return Err(Error::new(ErrorKind::NotAllowed, message));
        }
        drop(retention.gate.write());
        Ok(())
    }

    fn retention_in_use(&self) -> Option<&Retention> {
        self.retention.get().map(Arc::as_ref).filter(|it| it.holders.lock().count > 0)
    }
}

struct SteadyReader<'a> {
    _shared: RwLockReadGuard<'a, ()>,
    retention: &'a Retention,
}

impl Drop for SteadyReader<'_> {
    fn drop(&mut self) {
        self.retention.steady_readers.fetch_sub(1, Ordering::Relaxed);
    }
}

impl<'a> Use<'a> {
    /// Whether a replay, which no borrow keeps away, may conflict with it.
    #[inline]
    pub(crate) fn may_meet_replay(&self) -> bool {
        self.access != Access::Hold && self.resource.retention.get().is_some()
    }

    /// Tells [`find_use_of_captured`] of these uses, if it is looking.
    pub(crate) fn report_captured(uses: &[Self]) {
        let is_captured = |used: &&Self| used.may_meet_replay() && used.resource.is_in_graph();
        _ = CAPTURED_USE.try_with(|found| {
            if let Some(found @ None) = &mut *found.borrow_mut() {
                *found = uses.iter().find(is_captured).map(|used| used.resource.clone());
            }
        });
    }

    /// Goes through the gate of each resource that is in a graph.
    pub(crate) fn pass_gates(uses: &[Self]) -> Vec<Passage<'a>> {
        Self::gated(uses).into_iter().filter_map(Self::pass_gate).collect()
    }

    /// Each resource that has a gate, with its strongest access, in the order of the gates.
    pub(crate) fn gated(uses: &[Self]) -> SmallVec<[Self; 8]> {
        Self::report_captured(uses);
        let mut gated: SmallVec<[Self; 8]> =
            uses.iter().copied().filter(Self::may_meet_replay).collect();
        gated.sort_unstable_by_key(|used| (Arc::as_ptr(used.resource), Reverse(used.access)));
        gated.dedup_by_key(|used| Arc::as_ptr(used.resource));
        gated
    }

    pub(crate) fn pass_gate(self) -> Option<Passage<'a>> {
        Some(self.resource.retention_in_use()?.pass(self.access))
    }
}

impl Retention {
    fn pass(&self, access: Access) -> Passage<'_> {
        // A steady reader's own copies must not queue behind a writer that waits for it.
        let share = || match self.steady_readers.load(Ordering::Relaxed) {
            0 => self.gate.read(),
            _ => self.gate.read_recursive(),
        };
        Passage {
            _shared: (access == Access::Read).then(share),
            exclusive: (access == Access::Write).then(|| self.gate.write()),
            retention: self,
        }
    }
}

/// A graph's hold on a resource.
pub(crate) struct Retained {
    // Dropped first, so that a listener finds the graph's count of the resource gone.
    resource: Arc<Resource>,
    holder: Holder,
}

struct Holder(Arc<Retention>, Driver);

/// Lives while a replay, or work that may conflict with one, is being submitted.
pub(crate) struct Passage<'a> {
    _shared: Option<RwLockReadGuard<'a, ()>>,
    exclusive: Option<RwLockWriteGuard<'a, ()>>,
    retention: &'a Retention,
}

impl Retained {
    pub(crate) fn new(resource: &Arc<Resource>) -> Self {
        let retention = resource.retention.get_or_init(Arc::default).clone();
        retention.holders.lock().count += 1;
        // Pairs with the fence of a host view that found no retention.
        fence(Ordering::SeqCst);
        let holder = Holder(retention, resource.context().driver().clone());
        Self { resource: resource.clone(), holder }
    }

    pub(crate) fn resource(&self) -> &Arc<Resource> {
        &self.resource
    }

    /// Goes through the gate, unless the host has a view or the resource is out of date.
    pub(crate) fn enter(&self, access: Access) -> Result<Passage<'_>> {
        let passage = self.holder.0.pass(access);
        if access != Access::Hold && self.resource.has_host_view() {
            let message = format!(
                "the graph uses {:?}, of which the host has a view; drop the view, then replay",
                self.resource
            );
            return Err(Error::new(ErrorKind::Busy, message));
        }
        let is_outdated = |(original, count): &(Arc<Retention>, Option<u64>)| {
            *count != Some(original.writes.load(Ordering::SeqCst))
        };
        if self.holder.0.originals.get().is_some_and(|all| all.iter().any(is_outdated)) {
            let message = format!(
                "the graph uses {:?}, a copy of a stored object that a graph on another device has \
                 written since; acquire the object and capture again",
                self.resource
            );
            return Err(Error::new(ErrorKind::NotAllowed, message));
        }
        Ok(passage)
    }
}

impl Passage<'_> {
    /// Notes that the replay is stamped, and opens the gate.
    pub(crate) fn finish(self) {
        if self.exclusive.is_some() {
            self.retention.writes.fetch_add(1, Ordering::SeqCst);
        }
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        // In a forked child the lock may be held for ever.
        if !self.1.is_usable() {
            return;
        }
        let mut holders = self.0.holders.lock();
        holders.count -= 1;
        if holders.count == 0 {
            let listeners = mem::take(&mut holders.listeners);
            drop(holders);
            listeners.into_iter().for_each(contain_panic);
        }
    }
}
