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
    /// Whether a graph, or a capture in progress, refers to the resource. The memory must then stay
    /// at its address and be reached through this `Resource` alone, as a replay may use it at any
    /// time.
    pub fn is_in_graph(&self) -> bool {
        self.graph_refs_in_use().is_some()
    }

    /// Calls `notify` once no graph refers to the resource. If none does now, this returns false
    /// and never calls `notify`. That runs in a graph's `Drop`, so it must not wait or call the
    /// driver.
    #[must_use]
    pub fn when_out_of_graphs(&self, notify: impl FnOnce() + Send + 'static) -> bool {
        self.graph_refs.get().is_some_and(|graph_refs| graph_refs.listen(notify))
    }

    /// The number of replays that have written the resource. A copy is current only while this
    /// number is the same as just before the copy was submitted.
    pub fn writing_replays(&self) -> u64 {
        self.graph_refs.get().map_or(0, |graph_refs| graph_refs.writes.load(Ordering::SeqCst))
    }

    /// Declares this new resource a copy of `originals`, each given with its
    /// [`writing_replays`](Self::writing_replays) at the time. Graphs that use the copy refuse to
    /// replay once an original has been written again, or at once if its count is `None`.
    pub fn set_copy_of<'a>(&self, originals: impl IntoIterator<Item = (&'a Self, Option<u64>)>) {
        let captured =
            |(original, count): (&Self, _)| Some((original.graph_refs.get()?.clone(), count));
        let originals = Vec::from_iter(originals.into_iter().filter_map(captured));
        if !originals.is_empty() {
            _ = self.graph_refs.get_or_init(Arc::default).originals.set(originals);
        }
    }

    /// Blocks replays that write the resource while the result lives, for a reader that no borrow
    /// protects from them. A thread may hold only one such result at a time.
    #[must_use]
    pub fn block_writing_replays(&self) -> Option<impl Sized> {
        self.graph_refs.get().map(|graph_refs| graph_refs.long_read())
    }

    /// Waits until every replay that did not see a new host view has recorded its uses. Call this
    /// after counting the view, and before asking for conflicts.
    pub(crate) fn wait_for_replay_submissions(&self) -> Result<()> {
        fence(Ordering::SeqCst);
        // A graph that is captured later sees the view, and refuses to replay.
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
    /// Whether a replay, which no borrow excludes, may conflict with this use.
    #[inline]
    pub(crate) fn may_race_replay(&self) -> bool {
        self.access != Access::Hold && self.resource.graph_refs.get().is_some()
    }

    /// Tells [`find_use_of_graph_resource`] of these uses, if this thread is inside it.
    pub(crate) fn report_captured(uses: &[Self]) {
        let is_captured = |used: &&Self| used.may_race_replay() && used.resource.is_in_graph();
        _ = CAPTURED_USE.try_with(|found| {
            if let Some(found @ None) = &mut *found.borrow_mut() {
                *found = uses.iter().find(is_captured).map(|used| used.resource.clone());
            }
        });
    }

    /// Takes the replay lock of each resource that is in a graph.
    pub(crate) fn lock_replays(uses: &[Self]) -> Vec<ReplayGuard<'a>> {
        Self::in_lock_order(uses).into_iter().filter_map(Self::lock_replay).collect()
    }

    /// Each resource that has a replay lock, with its strongest access, in lock order.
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

/// A graph's reference to a resource.
pub(crate) struct GraphRef {
    // Dropped first, so that a listener finds this `Arc` gone.
    resource: Arc<Resource>,
    count: GraphCount,
}

impl GraphRef {
    pub(crate) fn new(resource: &Arc<Resource>) -> Self {
        let count = GraphCount::new(resource.graph_refs.get_or_init(Arc::default).clone());
        // Pairs with the fence of a host view that found the resource in no graph.
        fence(Ordering::SeqCst);
        Self { resource: resource.clone(), count }
    }

    pub(crate) fn resource(&self) -> &Arc<Resource> {
        &self.resource
    }

    /// Takes the replay lock. Fails if the host has a view or the resource is out of date.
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
