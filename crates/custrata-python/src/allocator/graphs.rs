//! Tying the memory that is allocated during a capture to the life of its graph.
//!
//! The graph gets a *user object*, which the driver destroys once the graph, its executables and
//! their replays are all over. So this needs no word from the framework, and CuPy gives none.

use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, Weak};
use std::thread::{self, ThreadId};

use custrata::plumbing::sync::{AtomicBool, AtomicUsize, Mutex, Ordering};
use custrata::sys::{CUuserObject_flags, CUuserObjectRetain_flags};
use custrata::{Context, Result};

use super::private::PrivatePool;
use super::streams::{Capture, StreamHandle, capture_of};

/// How many graphs have let go of their memory, on all devices.
static GRAPHS_ENDED: AtomicUsize = AtomicUsize::new(0);

/// PyTorch's name for memory that several graphs share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(C)]
pub(super) struct PoolId(pub(super) u64, pub(super) u64);

/// A weak reference to some graphs that share their memory. Each graph holds a [`GraphsAlive`].
#[derive(Clone, Debug)]
pub(super) struct Graphs(Weak<()>);

/// A strong reference to some [`Graphs`].
pub(super) struct GraphsAlive(Arc<()>);

impl GraphsAlive {
    pub(super) fn graphs(&self) -> Graphs {
        Graphs(Arc::downgrade(&self.0))
    }
}

impl Graphs {
    /// A number that no other graphs get while `self` lives.
    pub(super) fn id(&self) -> usize {
        self.0.as_ptr().addr()
    }

    pub(super) fn are_gone(&self) -> bool {
        self.0.strong_count() == 0
    }
}

/// A device's captures.
#[derive(Default)]
pub(super) struct Captures {
    state: Mutex<CaptureState>,
    any_routed: AtomicBool,
    /// [`GRAPHS_ENDED`], as last acknowledged.
    ends_seen: AtomicUsize,
}

#[derive(Default)]
struct CaptureState {
    by_capture: HashMap<u64, Graphs>,
    by_pool: HashMap<PoolId, Graphs>,
    /// By the stream that begins them, the captures that PyTorch has announced. A failed
    /// capture may never be ended, and so outlive its stream.
    announced: HashMap<StreamHandle, Announcement>,
    /// How often PyTorch has begun to use each pool, less how often it has released it.
    uses: HashMap<PoolId, usize>,
    private: HashMap<PoolId, Arc<PrivatePool>>,
    /// The threads that allocate from a private pool even outside a capture.
    routed: HashMap<ThreadId, PoolId>,
}

impl CaptureState {
    /// A reference to the graphs that share `pool`, or to a new set of graphs.
    fn graphs_for(&mut self, pool: Option<PoolId>) -> GraphsAlive {
        let count = pool.and_then(|pool| self.by_pool.get(&pool)?.0.upgrade());
        let alive = GraphsAlive(count.unwrap_or_else(|| Arc::new(())));
        self.by_pool.extend(pool.map(|pool| (pool, alive.graphs())));
        alive
    }
}

struct Announcement {
    pool: PoolId,
    origin_lasts: bool,
}

impl Captures {
    /// The capture that `origin` begins next shares the memory of `pool`.
    ///
    /// # Safety
    /// With `origin_lasts`, the stream is never destroyed.
    pub(super) unsafe fn announce(&self, origin: StreamHandle, origin_lasts: bool, pool: PoolId) {
        self.state.lock().announced.insert(origin, Announcement { pool, origin_lasts });
    }

    pub(super) fn end(&self, pool: PoolId) {
        let mut state = self.state.lock();
        state.announced.retain(|_, announced| announced.pool != pool);
        state.routed.retain(|_, routed| *routed != pool);
        self.any_routed.store(!state.routed.is_empty(), Ordering::Relaxed);
    }

    pub(super) fn retain(&self, pool: PoolId) {
        *self.state.lock().uses.entry(pool).or_default() += 1;
    }

    /// After the last release, a private pool keeps only the segments of its live blocks.
    pub(super) fn release(&self, pool: PoolId) {
        let mut state = self.state.lock();
        let uses = state.uses.remove(&pool).unwrap_or(0);
        if uses > 1 {
            state.uses.insert(pool, uses - 1);
        } else {
            let private = state.private.remove(&pool);
            drop(state);
            private.inspect(|private| private.release());
        }
    }

    /// Makes `pool` a private one, which serves this thread until the pool's use [ends](Self::end).
    pub(super) fn route_thread(&self, pool: PoolId) {
        let state = &mut *self.state.lock();
        let alive = state.graphs_for(Some(pool));
        state.private.entry(pool).or_insert_with(|| Arc::new(PrivatePool::new(alive)));
        // PyTorch has just called the hook that begins a capture, but none follows.
        state.announced.retain(|_, announced| announced.pool != pool);
        state.routed.insert(thread::current().id(), pool);
        self.any_routed.store(true, Ordering::Relaxed);
    }

    pub(super) fn private_pool(&self, pool: PoolId) -> Option<Arc<PrivatePool>> {
        self.state.lock().private.get(&pool).cloned()
    }

    pub(super) fn private_pools(&self) -> Vec<(PoolId, Arc<PrivatePool>)> {
        self.state.lock().private.iter().map(|(id, pool)| (*id, pool.clone())).collect()
    }

    /// The private pool that serves a capture into `graphs`, or for `None` this thread.
    #[inline]
    pub(super) fn private_pool_for(&self, graphs: Option<&Graphs>) -> Option<Arc<PrivatePool>> {
        if graphs.is_none() && !self.any_routed.load(Ordering::Relaxed) {
            return None;
        }
        let state = self.state.lock();
        match graphs {
            Some(graphs) => state.private.values().find(|pool| pool.graphs.id() == graphs.id()),
            None => state.private.get(state.routed.get(&thread::current().id())?),
        }
        .cloned()
    }

    /// Whether a graph has ended since [`Self::acknowledge_ends`].
    #[inline]
    pub(super) fn any_ended(&self) -> bool {
        GRAPHS_ENDED.load(Ordering::Relaxed) != self.ends_seen.load(Ordering::Relaxed)
    }

    pub(super) fn acknowledge_ends(&self) {
        self.ends_seen.store(GRAPHS_ENDED.load(Ordering::Acquire), Ordering::Relaxed);
    }

    pub(super) fn any_announced(&self) -> bool {
        !self.state.lock().announced.is_empty()
    }

    /// The graphs whose memory a capture uses.
    pub(super) fn graphs_of(&self, context: &Context, capture: &Capture) -> Result<Graphs> {
        let state = &mut *self.state.lock();
        if let Some(graphs) = state.by_capture.get(&capture.id) {
            return Ok(graphs.clone());
        }
        state.by_capture.retain(|_, graphs| !graphs.are_gone());
        state.by_pool.retain(|_, graphs| !graphs.are_gone());
        let begins_it = |origin, lasts| {
            // SAFETY: only a stream that lasts is asked.
            let begun = || unsafe { capture_of(context, origin) }.ok().flatten();
            origin == capture.stream || lasts && begun().is_some_and(|begun| begun.id == capture.id)
        };
        let mut announced = state.announced.iter();
        let pool =
            announced.find(|(origin, a)| begins_it(**origin, a.origin_lasts)).map(|(_, a)| a.pool);
        let alive = state.graphs_for(pool);
        let graphs = alive.graphs();
        give_to_graph(context, capture, alive.0)?;
        state.by_capture.insert(capture.id, graphs.clone());
        Ok(graphs)
    }
}

fn give_to_graph(context: &Context, capture: &Capture, count: Arc<()>) -> Result<()> {
    unsafe extern "C" fn release(count: *mut c_void) {
        // SAFETY: this is the reference that the user object was given, which is destroyed once.
        drop(unsafe { Arc::from_raw(count.cast::<()>()) });
        GRAPHS_ENDED.fetch_add(1, Ordering::Release);
    }
    let (mut object, count) = (ptr::null_mut(), Arc::into_raw(count).cast_mut().cast());
    let unsynchronized = CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC.0;
    // SAFETY: the pointer is to a live local, and the destructor calls no driver function.
    let created = context.call_relaxed(|driver| unsafe {
        driver.cuUserObjectCreate(&raw mut object, count, Some(release), 1, unsynchronized)
    });
    // SAFETY: no object took the count.
    created.inspect_err(|_| unsafe { release(count) })?;
    let moved = CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE.0;
    // SAFETY: the graph lives during its capture, and the object's one reference is ours.
    context.call_relaxed(|driver| unsafe {
        let retained = driver.cuGraphRetainUserObject(capture.graph, object, 1, moved);
        retained.inspect_err(|_| _ = driver.cuUserObjectRelease(object, 1))
    })
}
