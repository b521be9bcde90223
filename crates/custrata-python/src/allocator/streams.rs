//! The few things that may be done to a framework's stream.

use std::ptr;
use std::sync::{Arc, Weak};

use custrata::plumbing::Pending;
use custrata::plumbing::sync::Mutex;
use custrata::sys::{CUgraph, CUstream, CUstreamCaptureStatus};
use custrata::{Context, Error, ErrorKind, Event, EventFlags, Result};

/// The driver's handle of a stream. The driver may reuse it once the stream is destroyed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct StreamHandle(usize);

impl StreamHandle {
    pub(super) const LEGACY: Self = Self(1);
    pub(super) const PER_THREAD: Self = Self(2);

    /// Null is the legacy stream.
    #[inline]
    pub(super) fn new(raw: usize) -> Self {
        Self(raw.max(Self::LEGACY.0))
    }

    pub(super) fn is_default(self) -> bool {
        self == Self::LEGACY || self == Self::PER_THREAD
    }

    /// The handle as the frameworks show it.
    pub(super) fn number(self) -> usize {
        if self == Self::LEGACY { 0 } else { self.0 }
    }

    fn raw(self) -> CUstream {
        ptr::with_exposed_provenance_mut(self.0)
    }
}

/// A capture in progress.
pub(super) struct Capture {
    pub(super) id: u64,
    pub(super) graph: CUgraph,
    /// The stream through which the capture was found.
    pub(super) stream: StreamHandle,
}

/// A stream that may have been destroyed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct ForeignStream {
    pub(super) context: Context,
    pub(super) handle: StreamHandle,
}

/// The capture that a stream takes part in.
///
/// # Safety
/// The stream is alive.
#[inline]
pub(super) unsafe fn capture_of(
    context: &Context,
    stream: StreamHandle,
) -> Result<Option<Capture>> {
    use CUstreamCaptureStatus as Status;
    let (mut status, mut id, mut graph) = (Status(0), 0, ptr::null_mut());
    let (nodes, len) = (ptr::null_mut(), ptr::null_mut());
    // SAFETY: the stream is alive, and the pointers are to live locals or optional.
    context.call(|driver| unsafe {
        let (status, id, graph) = (&raw mut status, &raw mut id, &raw mut graph);
        driver.cuStreamGetCaptureInfo(stream.raw(), status, id, graph, nodes, len)
    })?;
    match status {
        Status::CU_STREAM_CAPTURE_STATUS_NONE => Ok(None),
        Status::CU_STREAM_CAPTURE_STATUS_ACTIVE => Ok(Some(Capture { id, graph, stream })),
        _ => {
            let message = "the stream's graph capture has failed earlier; end the capture";
            Err(Error::new(ErrorKind::NotAllowed, message))
        }
    }
}

/// A number that no other stream has or will have.
///
/// # Safety
/// The stream is alive, and is not being captured.
pub(super) unsafe fn id_of(context: &Context, stream: StreamHandle) -> Result<u64> {
    let mut id = 0;
    // SAFETY: the stream is alive, and the pointer is to a live local.
    context.call(|driver| unsafe { driver.cuStreamGetId(stream.raw(), &raw mut id) })?;
    Ok(id)
}

impl ForeignStream {
    /// The legacy stream stands for the per-thread ones, as it waits for them all.
    pub(super) fn new(context: &Context, handle: StreamHandle) -> Self {
        let handle = if handle.is_default() { StreamHandle::LEGACY } else { handle };
        Self { context: context.clone(), handle }
    }

    /// Whether work can be submitted without joining or ruining a capture. The legacy stream says
    /// no while a stream that it waits for is being captured.
    ///
    /// # Safety
    /// The stream is alive.
    pub(super) unsafe fn is_running(&self) -> bool {
        // SAFETY: by the caller's promise.
        matches!(unsafe { capture_of(&self.context, self.handle) }, Ok(None))
    }

    /// # Safety
    /// The stream is alive.
    pub(super) unsafe fn is_in_its_context(&self) -> bool {
        let mut owner = ptr::null_mut();
        // SAFETY: the stream is alive, and the pointer is to a live local.
        let ask =
            |d: &custrata::Driver| unsafe { d.cuStreamGetCtx(self.handle.raw(), &raw mut owner) };
        self.context.call(ask).is_ok() && owner == self.context.as_raw()
    }

    /// An event after the stream's work so far. There is none during a capture.
    ///
    /// # Safety
    /// The stream is alive.
    pub(super) unsafe fn record_event(&self) -> Option<Event> {
        // SAFETY: by the caller's promise.
        let is_running = || unsafe { self.is_running() };
        let event =
            is_running().then(|| self.context.new_event(EventFlags::DISABLE_TIMING))?.ok()?;
        let stream = self.handle.raw();
        // SAFETY: both handles are alive.
        self.context.call(|driver| unsafe { driver.cuEventRecord(event.as_raw(), stream) }).ok()?;
        // Another thread may have begun a capture meanwhile, which using the event would ruin.
        is_running().then_some(event)
    }

    /// Orders the stream's later work after `pending`. A graph cannot wait for work outside it, so
    /// during a capture the host does.
    ///
    /// # Safety
    /// The stream is alive, and is the calling thread's to submit to.
    pub(super) unsafe fn wait_for_pending(&self, pending: &Pending) -> Result<()> {
        // SAFETY: by the caller's promise; the borrow ends here.
        unsafe {
            match self.is_running() {
                true => self.context.borrow_stream(self.handle.raw())?.wait_for_pending(pending),
                false => pending.wait(),
            }
        }
    }
}

/// Keeps a stream alive.
pub(super) type Keeper = Box<dyn Send + Sync>;

/// A stream that stays alive, so that any thread can fence it at any time.
pub(super) struct KeptStream {
    stream: ForeignStream,
    _keeper: Keeper,
}

impl KeptStream {
    /// Makes `proxy` wait for the stream's work so far, unless it is being captured.
    ///
    /// # Safety
    /// `proxy` is a living stream of the same context.
    pub(super) unsafe fn fence(&self, proxy: CUstream) -> bool {
        // SAFETY: the keeper keeps the stream alive.
        let Some(event) = (unsafe { self.stream.record_event() }) else { return false };
        // SAFETY: both handles are alive.
        event.context().call(|d| unsafe { d.cuStreamWaitEvent(proxy, event.as_raw(), 0) }).is_ok()
    }

    pub(super) fn is_running(&self) -> bool {
        // SAFETY: the keeper keeps the stream alive.
        unsafe { self.stream.is_running() }
    }
}

/// All of a device's kept streams.
pub(super) struct KeptStreams {
    legacy: Arc<KeptStream>,
    others: Mutex<Vec<Weak<KeptStream>>>,
}

impl KeptStreams {
    pub(super) fn new(context: &Context) -> Self {
        let stream = ForeignStream::new(context, StreamHandle::LEGACY);
        let legacy = Arc::new(KeptStream { stream, _keeper: Box::new(()) });
        Self { legacy, others: Mutex::default() }
    }

    /// Default streams need no keeper.
    ///
    /// # Safety
    /// The stream lives as long as its keeper.
    pub(super) unsafe fn keep(
        &self,
        handle: StreamHandle,
        keeper: Option<Keeper>,
    ) -> Option<Arc<KeptStream>> {
        if handle.is_default() {
            return Some(self.legacy.clone());
        }
        let stream = ForeignStream::new(&self.legacy.stream.context, handle);
        let kept = Arc::new(KeptStream { stream, _keeper: keeper? });
        let mut others = self.others.lock();
        others.retain(|other| other.strong_count() > 0);
        others.push(Arc::downgrade(&kept));
        Some(kept)
    }

    pub(super) fn all(&self) -> Vec<Arc<KeptStream>> {
        self.others.lock().iter().filter_map(Weak::upgrade).chain([self.legacy.clone()]).collect()
    }
}
