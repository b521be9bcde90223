//! Streams.

use std::fmt;
use std::sync::{Arc, OnceLock};

use crate::core::context::Owner;
use crate::core::tracking::{Allocator, Timeline};
use crate::memory::plain::PlainDevice;
use crate::transfer::TableMemory;
use crate::{Context, Error, ErrorKind, Result, StreamFlags};

/// A queue of GPU work, which runs in order. Clones are cheap, and are the same stream.
///
/// Methods return as soon as their work is queued, unless they say otherwise.
#[derive(Clone)]
pub struct Stream(Arc<StreamInner>);

struct StreamInner {
    timeline: Arc<Timeline>,
    allocator: Arc<dyn Allocator>,
    users: Arc<Users>,
}

/// Lives while anything can submit to the timeline.
struct Users {
    timeline: Arc<Timeline>,
    side_stream: OnceLock<Stream>,
    table_memory: TableMemory,
    /// Keeps a borrowed stream alive.
    owner: Owner,
}

impl Drop for Users {
    /// Watches the last work finish. Until that is known, every buffer that the stream used
    /// would keep the stream alive.
    fn drop(&mut self) {
        let last = self.timeline.last_point();
        let owner = self.owner.take();
        if owner.is_some() || (!last.is_known_done() && self.timeline.capture().is_none()) {
            self.timeline.context().device().cleanup().defer(last.into(), || drop(owner));
        }
    }
}

impl Context {
    /// Creates a stream that does not wait for the default stream.
    pub fn new_stream(&self) -> Result<Stream> {
        self.new_stream_with(StreamFlags::empty(), 0)
    }
}

impl Stream {
    pub(crate) fn on(timeline: Arc<Timeline>) -> Self {
        let allocator = Arc::new(PlainDevice(timeline.context().clone()));
        let (side_stream, table_memory, owner) = Default::default();
        let users =
            Arc::new(Users { timeline: timeline.clone(), side_stream, table_memory, owner });
        Self(Arc::new(StreamInner { timeline, allocator, users }))
    }

    /// Drops `owner` in the background once nothing can submit any more, and the work is done.
    #[cfg(feature = "cudarc")]
    pub(crate) fn keep(&self, owner: impl Send + Sync + 'static) {
        _ = self.0.users.owner.set(Box::new(owner));
    }

    /// A stream that this one's later work never holds up. It is kept, as making one costs more
    /// than a small copy.
    pub(crate) fn side_stream(&self) -> Result<&Self> {
        let known = &self.0.users.side_stream;
        known
            .get()
            .map_or_else(|| self.context().new_stream().map(|new| known.get_or_init(|| new)), Ok)
    }

    pub(crate) fn table_memory(&self) -> &TableMemory {
        &self.0.users.table_memory
    }

    /// The stream's context.
    #[inline]
    pub fn context(&self) -> &Context {
        self.0.timeline.context()
    }

    /// A number that no other stream of this process has or will have.
    #[inline]
    pub fn id(&self) -> u64 {
        self.0.timeline.id()
    }

    /// Blocks until all work on the stream is done.
    pub fn synchronize(&self) -> Result<()> {
        self.0.timeline.synchronize()
    }

    /// Whether all work on the stream is done.
    pub fn is_idle(&self) -> Result<bool> {
        self.0.timeline.is_idle()
    }

    /// Whether the stream belongs to a capture, so that its work is recorded and not run.
    #[doc(hidden)]
    #[inline]
    pub fn is_capturing(&self) -> bool {
        self.0.timeline.capture().is_some()
    }

    /// Refuses what a graph cannot hold: "`what` cannot be captured in a graph; `remedy`".
    #[doc(hidden)]
    #[inline]
    pub fn forbid_in_capture(&self, what: &str, remedy: &str) -> Result<()> {
        if self.is_capturing() {
            let message = format!("{what} cannot be captured in a graph; {remedy}");
            return Err(Error::new(ErrorKind::NotAllowed, message));
        }
        Ok(())
    }

    #[doc(hidden)]
    #[inline]
    pub fn timeline(&self) -> &Arc<Timeline> {
        &self.0.timeline
    }

    #[doc(hidden)]
    #[inline]
    pub fn allocator(&self) -> &Arc<dyn Allocator> {
        &self.0.allocator
    }

    /// The same stream, with its device buffers coming from `allocator`.
    #[doc(hidden)]
    pub fn with_allocator(&self, allocator: Arc<dyn Allocator>) -> Self {
        let (timeline, users) = (self.0.timeline.clone(), self.0.users.clone());
        Self(Arc::new(StreamInner { timeline, allocator, users }))
    }
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl Eq for Stream {}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({} on {:?})", self.id(), self.context().device())
    }
}
