//! Streams.

mod options;
mod submit;

use std::fmt;
use std::sync::{Arc, OnceLock};

use custrata_sys::{CUstream, CallError};

pub(super) use self::options::LEGACY_STREAM;
pub use self::options::StreamFlags;
use super::context::ForeignOwner;
use super::extensions::{Extension, Extensions};
use super::tracking::{Allocator, Point, Timeline, Use};
use crate::core::plain_allocator::PlainDevice;
use crate::{Context, Device, Driver, Error, ErrorKind, Result};

/// A queue of GPU work, which runs in order. Clones are cheap, and are the same stream.
///
/// Methods return as soon as their work is queued, unless they say otherwise.
#[derive(Clone)]
pub struct Stream(Arc<StreamInner>);

struct StreamInner {
    timeline: Arc<Timeline>,
    allocator: Arc<dyn Allocator>,
    shared: Arc<SharedStreamState>,
}

/// What all handles to one stream share, whatever their allocators. It lives while anything can
/// submit to the timeline.
struct SharedStreamState {
    timeline: Arc<Timeline>,
    capture: Option<Arc<dyn Capture>>,
    side_stream: OnceLock<Stream>,
    extensions: Extensions,
    /// Keeps a borrowed stream alive.
    owner: ForeignOwner,
}

/// One or more driver calls that queue work on the given stream.
pub(crate) type RawWork<'a> = dyn FnMut(&Driver, CUstream) -> Result<(), CallError> + 'a;

/// A graph capture, which takes the submissions and waits of the streams that are its branches.
pub(crate) trait Capture: Send + Sync {
    /// The stream that was asked to capture.
    fn origin(&self) -> &Stream;

    /// A new branch, which depends on no earlier work.
    fn new_branch(self: Arc<Self>) -> Result<Stream>;

    /// Makes a branch's later work wait for `point`. If that is outside the capture, replays wait.
    fn wait_for(&self, branch: &Timeline, point: &Point) -> Result<()>;

    /// [`Stream::submit`] on a branch, with the context current. `work` is called at most once.
    fn submit(&self, branch: &Timeline, uses: &[Use<'_>], work: &mut RawWork<'_>) -> Result<()>;
}

impl Drop for SharedStreamState {
    /// Has the poller wait for the stream's last work. Until that is known to be done, every buffer
    /// that the stream used keeps the stream alive.
    fn drop(&mut self) {
        let last = self.timeline.last_point();
        let owner = self.owner.take();
        if owner.is_some() || (!last.is_known_done() && !self.timeline.is_captured()) {
            self.timeline.context().device().cleanup().defer(last.into(), || drop(owner));
        }
    }
}

impl Device {
    /// The primary context's [default stream](crate::Context::default_stream).
    pub fn default_stream(&self) -> Result<Stream> {
        Ok(self.primary_context()?.default_stream())
    }

    /// Creates a stream in the primary context.
    pub fn new_stream(&self) -> Result<Stream> {
        self.primary_context()?.new_stream()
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
        Self::in_capture(timeline, None)
    }

    /// `capture` is given exactly if the timeline is captured.
    pub(crate) fn in_capture(timeline: Arc<Timeline>, capture: Option<Arc<dyn Capture>>) -> Self {
        let allocator = Arc::new(PlainDevice(timeline.context().clone()));
        let (side_stream, extensions, owner) = Default::default();
        let shared = SharedStreamState {
            timeline: timeline.clone(),
            capture,
            side_stream,
            extensions,
            owner,
        };
        Self(Arc::new(StreamInner { timeline, allocator, shared: Arc::new(shared) }))
    }

    /// Drops `owner` in the background once nothing can submit any more, and the work is done.
    #[cfg(feature = "cudarc")]
    pub(crate) fn keep(&self, owner: impl Send + Sync + 'static) {
        _ = self.0.shared.owner.set(Box::new(owner));
    }

    /// A second stream, which this stream's later work never delays. It is cached, as creating a
    /// stream costs more than a small copy.
    pub(crate) fn side_stream(&self) -> Result<&Self> {
        let known = &self.0.shared.side_stream;
        known
            .get()
            .map_or_else(|| self.context().new_stream().map(|new| known.get_or_init(|| new)), Ok)
    }

    /// A higher layer's state for this stream and its clones.
    #[inline]
    pub(crate) fn extension<T: Extension + Default>(&self) -> &T {
        self.0.shared.extensions.get()
    }

    /// The capture that this stream is a branch of.
    pub(crate) fn open_capture(&self) -> Option<&Arc<dyn Capture>> {
        self.0.shared.capture.as_ref()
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
        self.0.timeline.is_captured()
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
        let (timeline, shared) = (self.0.timeline.clone(), self.0.shared.clone());
        Self(Arc::new(StreamInner { timeline, allocator, shared }))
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
