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
use crate::base::sync::{
    AtomicU64, AtomicUsize, Mutex, Ordering, RwLock, RwLockReadGuard, RwLockWriteGuard, fence,
};
use crate::base::threads::contain_panic;
use crate::core::cleanup::in_host_function;
use crate::{Driver, Error, ErrorKind, Result};

#[derive(Default)]
pub(super) struct GraphRefs {
    replay_lock: RwLock<()>,
    /// The readers that hold the gate across their own submissions.
    steady_readers: AtomicUsize,
    writes: AtomicU64,
    holders: Mutex<Holders>,
    /// What it is a copy of, each with its count of writes at the time, if that is known.
    originals: OnceLock<Vec<(Arc<GraphRefs>, Option<u64>)>>,
}

thread_local! {
    /// `Some` within [`find_use_of_graph_resource`].
    static CAPTURED_USE: RefCell<Option<Option<Arc<Resource>>>> = const { RefCell::new(None) };
}

/// Runs `code`, and returns one of the resources in graphs that it submitted work on, if any.
pub fn find_use_of_graph_resource<R>(code: impl FnOnce() -> R) -> (R, Option<Arc<Resource>>) {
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
        self.graph_refs_in_use().is_some()
    }

    /// Calls `notify` when the last graph has let go. If none holds it, the answer is false and
    /// `notify` is never called. It runs in a graph's `Drop`, so it neither waits nor calls the
    /// driver.
    #[must_use]
    pub fn when_out_of_graphs(&self, notify: impl FnOnce() + Send + 'static) -> bool {
        let Some(graph_refs) = self.graph_refs.get() else { return false };
        let mut holders = graph_refs.holders.lock();
        if holders.count > 0 {
            holders.listeners.push(Box::new(notify));
        }
        holders.count > 0
    }

    /// How many replays have written it. A copy is current only while this stays as it was just
    /// before the copy was submitted.
    pub fn writing_replays(&self) -> u64 {
        self.graph_refs.get().map_or(0, |graph_refs| graph_refs.writes.load(Ordering::SeqCst))
    }

    /// Declares a new resource a copy of others, each as it was after that many writing replays.
    /// Once one has had more, or for `None` at once, graphs that use the copy refuse to replay.
    pub fn set_copy_of<'a>(&self, originals: impl IntoIterator<Item = (&'a Self, Option<u64>)>) {
        let captured =
            |(original, count): (&Self, _)| Some((original.graph_refs.get()?.clone(), count));
        let originals = Vec::from_iter(originals.into_iter().filter_map(captured));
        if !originals.is_empty() {
            _ = self.graph_refs.get_or_init(Arc::default).originals.set(originals);
        }
    }

    /// Keeps replays that write it from being submitted while the result lives, for a reader that
    /// no borrow protects from them. Hold one at a time.
    #[must_use]
    pub fn block_writing_replays(&self) -> Option<impl Sized> {
        let graph_refs = &**self.graph_refs.get()?;
        let _shared = graph_refs.replay_lock.read();
        graph_refs.steady_readers.fetch_add(1, Ordering::Relaxed);
        Some(SteadyReader { _shared, graph_refs })
    }

    /// Waits until any replay that missed a host view, just counted, has stamped its use. Call it
    /// between counting the view and asking for its conflicts.
    pub(crate) fn wait_for_replay_submissions(&self) -> Result<()> {
        fence(Ordering::SeqCst);
        // A replay of a later graph finds the view, and goes no further.
        let Some(graph_refs) = self.graph_refs_in_use() else { return Ok(()) };
        // A replay could be stuck in a full queue behind this very function.
        if in_host_function() {
            let message = "a host function may not view a graph's buffer; use `Stream::then`";
            return Err(Error::new(ErrorKind::NotAllowed, message));
        }
        drop(graph_refs.replay_lock.write());
        Ok(())
    }

    fn graph_refs_in_use(&self) -> Option<&GraphRefs> {
        self.graph_refs.get().map(Arc::as_ref).filter(|it| it.holders.lock().count > 0)
    }
}

struct SteadyReader<'a> {
    _shared: RwLockReadGuard<'a, ()>,
    graph_refs: &'a GraphRefs,
}

impl Drop for SteadyReader<'_> {
    fn drop(&mut self) {
        self.graph_refs.steady_readers.fetch_sub(1, Ordering::Relaxed);
    }
}

impl<'a> Use<'a> {
    /// Whether a replay, which no borrow keeps away, may conflict with it.
    #[inline]
    pub(crate) fn may_race_replay(&self) -> bool {
        self.access != Access::Hold && self.resource.graph_refs.get().is_some()
    }

    /// Tells [`find_use_of_graph_resource`] of these uses, if it is looking.
    pub(crate) fn report_captured(uses: &[Self]) {
        let is_captured = |used: &&Self| used.may_race_replay() && used.resource.is_in_graph();
        _ = CAPTURED_USE.try_with(|found| {
            if let Some(found @ None) = &mut *found.borrow_mut() {
                *found = uses.iter().find(is_captured).map(|used| used.resource.clone());
            }
        });
    }

    /// Goes through the gate of each resource that is in a graph.
    pub(crate) fn lock_replays(uses: &[Self]) -> Vec<ReplayGuard<'a>> {
        Self::in_lock_order(uses).into_iter().filter_map(Self::lock_replay).collect()
    }

    /// Each resource that has a gate, with its strongest access, in the order of the gates.
    pub(crate) fn in_lock_order(uses: &[Self]) -> SmallVec<[Self; 8]> {
        Self::report_captured(uses);
        let mut to_lock: SmallVec<[Self; 8]> =
            uses.iter().copied().filter(Self::may_race_replay).collect();
        to_lock.sort_unstable_by_key(|used| (Arc::as_ptr(used.resource), Reverse(used.access)));
        to_lock.dedup_by_key(|used| Arc::as_ptr(used.resource));
        to_lock
    }

    pub(crate) fn lock_replay(self) -> Option<ReplayGuard<'a>> {
        Some(self.resource.graph_refs_in_use()?.pass(self.access))
    }
}

impl GraphRefs {
    fn pass(&self, access: Access) -> ReplayGuard<'_> {
        // A steady reader's own copies must not queue behind a writer that waits for it.
        let share = || match self.steady_readers.load(Ordering::Relaxed) {
            0 => self.replay_lock.read(),
            _ => self.replay_lock.read_recursive(),
        };
        ReplayGuard {
            _shared: (access == Access::Read).then(share),
            exclusive: (access == Access::Write).then(|| self.replay_lock.write()),
            graph_refs: self,
        }
    }
}

/// A graph's hold on a resource.
pub(crate) struct GraphRef {
    // Dropped first, so that a listener finds the graph's count of the resource gone.
    resource: Arc<Resource>,
    holder: Holder,
}

struct Holder(Arc<GraphRefs>, Driver);

/// Lives while a replay, or work that may conflict with one, is being submitted.
pub(crate) struct ReplayGuard<'a> {
    _shared: Option<RwLockReadGuard<'a, ()>>,
    exclusive: Option<RwLockWriteGuard<'a, ()>>,
    graph_refs: &'a GraphRefs,
}

impl GraphRef {
    pub(crate) fn new(resource: &Arc<Resource>) -> Self {
        let graph_refs = resource.graph_refs.get_or_init(Arc::default).clone();
        graph_refs.holders.lock().count += 1;
        // Pairs with the fence of a host view that found no graph_refs.
        fence(Ordering::SeqCst);
        let holder = Holder(graph_refs, resource.context().driver().clone());
        Self { resource: resource.clone(), holder }
    }

    pub(crate) fn resource(&self) -> &Arc<Resource> {
        &self.resource
    }

    /// Goes through the gate, unless the host has a view or the resource is out of date.
    pub(crate) fn enter(&self, access: Access) -> Result<ReplayGuard<'_>> {
        let guard = self.holder.0.pass(access);
        if access != Access::Hold && self.resource.has_host_view() {
            let message = format!(
                "the graph uses {:?}, of which the host has a view; drop the view, then replay",
                self.resource
            );
            return Err(Error::new(ErrorKind::Busy, message));
        }
        let is_outdated = |(original, count): &(Arc<GraphRefs>, Option<u64>)| {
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
        Ok(guard)
    }
}

impl ReplayGuard<'_> {
    /// Notes that the replay is stamped, and opens the gate.
    pub(crate) fn finish(self) {
        if self.exclusive.is_some() {
            self.graph_refs.writes.fetch_add(1, Ordering::SeqCst);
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
