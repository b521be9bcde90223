//! What a resource knows of the graphs that refer to it.
//!
//! A replay holds no borrow of its buffers, so each resource in a graph has a *replay lock*, which
//! does the borrow checker's job. A replay holds it from its waits until its uses are recorded,
//! exclusively if it writes the resource. So does any other submission, and so does the opening of
//! a host view. Replay locks are taken in the order of their resources' addresses.

use std::mem;
use std::sync::{Arc, OnceLock};

use super::Access;
use crate::base::fork::ForkGuard;
use crate::base::panics::contain_panic;
use crate::base::sync::{
    AtomicU64, AtomicUsize, Mutex, Ordering, RwLock, RwLockReadGuard, RwLockWriteGuard,
};

#[derive(Default)]
pub(super) struct GraphRefs {
    pub(super) replay_lock: RwLock<()>,
    /// The number of [`LongRead`] guards.
    long_reads: AtomicUsize,
    /// The number of replays that have written the resource.
    pub(super) writes: AtomicU64,
    graphs: ForkGuard<Mutex<Graphs>>,
    /// The resources that this one is a copy of, each with its `writes` at the time, if known.
    pub(super) originals: OnceLock<Vec<(Arc<GraphRefs>, Option<u64>)>>,
}

#[derive(Default)]
struct Graphs {
    count: usize,
    /// Called when `count` falls to 0.
    listeners: Vec<Box<dyn FnOnce() + Send>>,
}

impl GraphRefs {
    pub(super) fn is_in_graph(&self) -> bool {
        self.graphs.get().is_some_and(|graphs| graphs.lock().count > 0)
    }

    /// Adds a listener if a graph refers to the resource, and returns whether one does.
    pub(super) fn listen(&self, listener: impl FnOnce() + Send + 'static) -> bool {
        let Some(mut graphs) = self.graphs.get().map(Mutex::lock) else { return false };
        if graphs.count > 0 {
            graphs.listeners.push(Box::new(listener));
        }
        graphs.count > 0
    }

    /// Whether a replay has written a resource that this one is a copy of, since the copy.
    pub(super) fn is_outdated(&self) -> bool {
        let mut originals = self.originals.get().into_iter().flatten();
        originals.any(|(original, count)| *count != Some(original.writes.load(Ordering::SeqCst)))
    }

    pub(super) fn lock(&self, access: Access) -> ReplayGuard<'_> {
        // A thread with a `LongRead` must not queue behind a writer that is waiting for that guard.
        let share = || match self.long_reads.load(Ordering::Relaxed) {
            0 => self.replay_lock.read(),
            _ => self.replay_lock.read_recursive(),
        };
        ReplayGuard {
            _shared: (access == Access::Read).then(share),
            exclusive: (access == Access::Write).then(|| self.replay_lock.write()),
            graph_refs: self,
        }
    }

    pub(super) fn long_read(&self) -> LongRead<'_> {
        let _shared = self.replay_lock.read();
        self.long_reads.fetch_add(1, Ordering::Relaxed);
        LongRead { _shared, graph_refs: self }
    }
}

/// Holds a replay lock while a replay, or work that may conflict with one, is being submitted.
pub(crate) struct ReplayGuard<'a> {
    _shared: Option<RwLockReadGuard<'a, ()>>,
    exclusive: Option<RwLockWriteGuard<'a, ()>>,
    graph_refs: &'a GraphRefs,
}

impl ReplayGuard<'_> {
    /// Counts the replay, whose uses are recorded by now, and unlocks.
    pub(crate) fn finish(self) {
        if self.exclusive.is_some() {
            self.graph_refs.writes.fetch_add(1, Ordering::SeqCst);
        }
    }
}

/// A shared hold of a replay lock, during which its thread submits reads that lock it again.
pub(super) struct LongRead<'a> {
    _shared: RwLockReadGuard<'a, ()>,
    graph_refs: &'a GraphRefs,
}

impl Drop for LongRead<'_> {
    fn drop(&mut self) {
        self.graph_refs.long_reads.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Counts as one graph that refers to a resource.
pub(super) struct GraphCount(pub(super) Arc<GraphRefs>);

impl GraphCount {
    pub(super) fn new(graph_refs: Arc<GraphRefs>) -> Self {
        if let Some(graphs) = graph_refs.graphs.get() {
            graphs.lock().count += 1;
        }
        Self(graph_refs)
    }
}

impl Drop for GraphCount {
    fn drop(&mut self) {
        let Some(mut graphs) = self.0.graphs.get().map(Mutex::lock) else { return };
        graphs.count -= 1;
        if graphs.count == 0 {
            let listeners = mem::take(&mut graphs.listeners);
            drop(graphs);
            listeners.into_iter().for_each(contain_panic);
        }
    }
}
