//! Orders graph replays against other submissions and host views, with the replay locks of
//! [`graph_refs`](super::graph_refs).

use std::cell::RefCell;
use std::cmp::Reverse;
use std::sync::Arc;

use smallvec::SmallVec;

use super::graph_refs::{GraphCount, GraphRefs, ReplayGuard};
use super::{Access, Resource, Use};
use crate::base::sync::{Ordering, fence};
use crate::base::thread_role::in_host_function;
use crate::{Error, ErrorKind, Result};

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
        self.graph_refs.get().is_some_and(|graph_refs| graph_refs.listen(notify))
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
        self.graph_refs.get().map(|graph_refs| graph_refs.long_read())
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
        self.graph_refs.get().map(Arc::as_ref).filter(|it| it.is_in_graph())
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
        Some(self.resource.graph_refs_in_use()?.lock(self.access))
    }
}

/// A graph's hold on a resource.
pub(crate) struct GraphRef {
    // Dropped first, so that a listener finds the graph's count of the resource gone.
    resource: Arc<Resource>,
    count: GraphCount,
}

impl GraphRef {
    pub(crate) fn new(resource: &Arc<Resource>) -> Self {
        let count = GraphCount::new(resource.graph_refs.get_or_init(Arc::default).clone());
        // Pairs with the fence of a host view that found no graph_refs.
        fence(Ordering::SeqCst);
        Self { resource: resource.clone(), count }
    }

    pub(crate) fn resource(&self) -> &Arc<Resource> {
        &self.resource
    }

    /// Goes through the gate, unless the host has a view or the resource is out of date.
    pub(crate) fn lock(&self, access: Access) -> Result<ReplayGuard<'_>> {
        let guard = self.count.0.lock(access);
        if access != Access::Hold && self.resource.has_host_view() {
            let message = format!(
                "the graph uses {:?}, of which the host has a view; drop the view, then replay",
                self.resource
            );
            return Err(Error::new(ErrorKind::Busy, message));
        }
        if self.count.0.is_outdated() {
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
