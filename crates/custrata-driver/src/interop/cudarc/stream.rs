//! One stream with a handle in each crate.

use std::sync::{Arc, LazyLock, Weak};

use cudarc::driver::{CudaContext, CudaStream};

use super::{DropInContext, require_context};
use crate::base::sync::Mutex;
use crate::core::context::Activity;
use crate::core::plain_allocator::PlainDevice;
use crate::{Context, Driver, Result, Stream};

/// A stream that both crates submit to. Clones are cheap.
///
/// Each handle keeps the stream alive, and may outlive this. As on any
/// [shared stream](Stream::share_raw), each of our submissions also records an event.
#[derive(Clone, Debug)]
pub struct SharedStream {
    ours: Stream,
    theirs: Arc<CudaStream>,
    // Declared last, so that it is dropped after `theirs`.
    _cleanup: Arc<ExportCleanup>,
}

/// Our streams that cudarc has handles to. Nothing tells us when the last of those is dropped.
static EXPORTS: LazyLock<Mutex<Vec<Export>>> = LazyLock::new(Mutex::default);

struct Export {
    theirs: Weak<CudaStream>,
    /// The stream, and not just its timeline, which does not keep a borrowed stream alive.
    _ours: Stream,
    /// cudarc orders its slices across streams only while a stream that it created exists.
    _cudarc_stream: Stream,
}

/// When dropped, releases the exports that cudarc has finished with.
#[derive(Debug)]
struct ExportCleanup(Driver);

impl Drop for ExportCleanup {
    fn drop(&mut self) {
        // A forked child must not take the lock.
        if self.0.is_usable() {
            let is_unused = |export: &mut Export| export.theirs.strong_count() == 0;
            let _unused: Vec<_> = EXPORTS.lock().extract_if(.., is_unused).collect();
        }
    }
}

impl SharedStream {
    /// Shares a stream of cudarc's. `context` is its context, from
    /// [`import_context`](super::import_context) or a `Runtime`.
    ///
    /// # Errors
    /// As [`Context::borrow_stream`].
    ///
    /// # Safety
    /// cudarc does not tell us of the following, so none may happen:
    /// - It captures a graph on this stream while we can submit to it, or on a stream that is
    ///   given to [`lend_on`](Self::lend_on).
    /// - A [loan](Self::lend) goes to another stream while any graph is being captured in the
    ///   context, or as an argument of `launch_builder`.
    /// - A loan is the source of `memcpy_dtod` or `clone_dtod` in another context.
    pub unsafe fn import(context: &Context, theirs: &Arc<CudaStream>) -> Result<Self> {
        require_context(context, theirs.context())?;
        // SAFETY: by the caller's promise.
        unsafe { borrow(context, theirs) }.map(|ours| Self::new(ours, theirs.clone()))
    }

    /// Shares a stream of ours. `context` is its context, from
    /// [`export_context`](super::export_context) or `CudaContext::new`. cudarc waits for all work
    /// in the context if it had only its default stream so far.
    ///
    /// If cudarc's handle outlives the result, the stream is destroyed only when both that handle
    /// and some later `SharedStream` have been dropped.
    ///
    /// # Safety
    /// As for [`import`](Self::import).
    pub unsafe fn export(ours: &Stream, context: &Arc<CudaContext>) -> Result<Self> {
        require_context(ours.context(), context)?;
        let raw = ours.share_raw()?;
        let cudarc_stream = {
            let _no_capture = Activity::synchronize(ours.context())?;
            context.new_stream()?
        };
        // SAFETY: nothing is ever submitted to it.
        let _cudarc_stream = unsafe { borrow(ours.context(), &cudarc_stream) }?;
        // SAFETY: the stream is of this context, and `EXPORTS` keeps it while cudarc has a handle.
        let theirs = unsafe { context.wrap_borrowed_stream(raw.cast()) };
        // Replace the allocator, so that the export does not keep a pool alive.
        let _ours = ours.with_allocator(Arc::new(PlainDevice(ours.context().clone())));
        EXPORTS.lock().push(Export { theirs: Arc::downgrade(&theirs), _ours, _cudarc_stream });
        Ok(Self::new(ours.clone(), theirs))
    }

    fn new(ours: Stream, theirs: Arc<CudaStream>) -> Self {
        Self { _cleanup: Arc::new(ExportCleanup(ours.context().driver().clone())), ours, theirs }
    }

    /// Our handle.
    pub fn stream(&self) -> &Stream {
        &self.ours
    }

    /// cudarc's handle.
    pub fn cudarc(&self) -> &Arc<CudaStream> {
        &self.theirs
    }
}

/// # Safety
/// The stream is of `context`'s driver, and is not captured while the result can submit.
unsafe fn borrow(context: &Context, theirs: &Arc<CudaStream>) -> Result<Stream> {
    // SAFETY: by the caller's promise, and as the result keeps the stream.
    let ours = unsafe { context.borrow_stream(theirs.cu_stream().cast()) }?;
    ours.keep(DropInContext(context.clone(), Some(theirs.clone())));
    Ok(ours)
}
