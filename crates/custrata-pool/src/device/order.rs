//! How a heap's frees are ordered with the work that used the blocks.

use std::sync::Arc;

use custrata_driver::Stream;
use custrata_driver::plumbing::sync::Mutex;
use custrata_driver::plumbing::{Raw, Timeline};
use custrata_driver::sys::{CUstream, CUstream_st};

use super::stitch::Stitch;

/// What the stamps of a heap's free runs count. A stamp can be ahead of its timeline, and the
/// variant then says what brings the timeline up to it.
pub(super) enum Order {
    /// The reuse-first heap has no stream: every freed block carries its own points.
    Unordered,
    /// Stamps count a stream's submissions. A raw allocator's free is stamped with the next count,
    /// which any thread can make through `raw_streams`, where each such allocator has an entry.
    Stream { timeline: Arc<Timeline>, raw_streams: Vec<Stream> },
    /// Stamps count the fences of a proxy stream.
    Fenced { timeline: Arc<Timeline>, unfenced: Box<Unfenced> },
}

impl Order {
    pub(super) fn of(timeline: &Arc<Timeline>) -> Self {
        Self::Stream { timeline: timeline.clone(), raw_streams: Vec::new() }
    }

    pub(super) fn timeline(&self) -> Option<&Arc<Timeline>> {
        match self {
            Self::Unordered => None,
            Self::Stream { timeline, .. } | Self::Fenced { timeline, .. } => Some(timeline),
        }
    }

    /// The stream, if a raw allocator lets work on it go uncounted.
    pub(super) fn raw_stream(&self) -> Option<&Stream> {
        if let Self::Stream { raw_streams, .. } = self { raw_streams.first() } else { None }
    }

    pub(super) fn raw_streams(&mut self) -> Option<&mut Vec<Stream>> {
        if let Self::Stream { raw_streams, .. } = self { Some(raw_streams) } else { None }
    }

    #[inline]
    pub(super) fn unfenced(&mut self) -> Option<&mut Unfenced> {
        if let Self::Fenced { unfenced, .. } = self { Some(unfenced) } else { None }
    }

    /// Whether no fence covers the stamp yet, so that only the heap's own stream may use its run.
    pub(super) fn is_unfenced(&self, stamp: u64) -> bool {
        matches!(self, Self::Fenced { timeline, .. } if stamp > timeline.submitted())
    }
}

/// Makes a stream wait for all work that may use the blocks freed so far, or says that it cannot
/// now. Any thread may call it, with no lock of the pool held.
pub(super) type Fence = dyn Fn(CUstream) -> bool + Send + Sync;

/// The pool's own stream, which stands in for a stream that the pool may not touch.
pub(super) struct Proxy {
    /// Locked while its count is raised, so that two threads cannot raise it past a fence's stamp.
    pub(super) stream: Mutex<Stream>,
    pub(super) raw: Raw<CUstream_st>,
    pub(super) fence: Box<Fence>,
}

impl Proxy {
    pub(super) fn fence(&self) -> bool {
        (self.fence)(self.raw.get())
    }
}

/// The frees of a fenced heap that wait for a fence.
pub(super) struct Unfenced {
    pub(super) proxy: Arc<Proxy>,
    /// The stamp of frees from now on, which no fence in progress covers.
    pub(super) next: u64,
    /// The highest stamp given out.
    pub(super) highest: u64,
    /// The stitches of freed blocks, which stay mapped up to their stamp.
    pub(super) stitches: Vec<(Arc<Stitch>, u64)>,
}

impl Unfenced {
    #[inline]
    pub(super) fn stamp(&mut self) -> u64 {
        self.highest = self.next;
        self.next
    }

    pub(super) fn keep_mapped(&mut self, stitch: Arc<Stitch>) {
        let stamp = self.stamp();
        self.stitches.retain(|(known, _)| !Arc::ptr_eq(known, &stitch));
        self.stitches.push((stitch, stamp));
    }
}
