//! Borrowing other libraries' contexts and streams, and giving ours out.

use std::ptr;

use custrata_sys::{CUcontext, CUresult, CUstream};

use super::current::Entered;
use super::streams::LEGACY_STREAM;
use super::{Origin, forbid_in_host_function};
use crate::core::tracking::Timeline;
use crate::{Context, Device, Driver, Error, ErrorKind, EventFlags, Result, Stream};

pub(crate) const PER_THREAD_STREAM: CUstream = ptr::without_provenance_mut(2);

impl Device {
    /// The context with this handle, if we know it already or can keep it alive by a count.
    pub(super) fn recognise(&self, raw: CUcontext) -> Result<Option<Context>> {
        let is_it = |context: &Context| context.as_raw() == raw;
        let known = self.0.contexts.known.lock().find(is_it);
        if known.is_some() || !self.primary_state()?.active {
            return Ok(known);
        }
        Ok(Some(self.primary_context()?).filter(is_it))
    }
}

impl Context {
    /// Works in another library's context, and never destroys it. The handle of a primary context,
    /// or of one of ours, gives that very context, which is then kept alive as usual.
    ///
    /// # Safety
    /// `raw` is null or a context of `driver`, and not a green one. A context that another library
    /// created stays alive until everything made from the result has been dropped and
    /// [`Device::wait_for_cleanup`] has returned.
    pub unsafe fn borrow_raw(driver: &Driver, raw: CUcontext) -> Result<Self> {
        forbid_in_host_function()?;
        if raw.is_null() {
            let message = "a null context cannot be borrowed; use `Device::primary_context`";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let entered = Entered::new(driver, raw)?;
        let device = Device::of_current_context(driver)?;
        drop(entered);
        Ok(device.recognise(raw)?.unwrap_or_else(|| {
            // Another thread may have borrowed it meanwhile.
            let mut known = device.0.contexts.known.lock();
            let found = known.find(|context| context.as_raw() == raw);
            found.unwrap_or_else(|| known.add(&device, raw, Origin::Borrowed))
        }))
    }

    /// Submits to another library's stream of this context, and never destroys it. Null and
    /// `CU_STREAM_LEGACY` give the default stream.
    ///
    /// Each submission records an event at once, so buffers may outlive the stream.
    ///
    /// # Errors
    /// [`ErrorKind::ContextMismatch`] for a stream of another context, and
    /// [`ErrorKind::InvalidInput`] for `CU_STREAM_PER_THREAD`, which names no one stream.
    ///
    /// # Safety
    /// `raw` is a stream of this driver. It stays alive, and is not being captured, while anything
    /// can submit through the result: its clones and forks, streams of pools attached to it,
    /// [`Temporaries`](crate::Temporaries) made from it, and updates of graphs captured on it.
    pub unsafe fn borrow_stream(&self, raw: CUstream) -> Result<Stream> {
        if raw.is_null() || raw == LEGACY_STREAM {
            return Ok(self.default_stream());
        }
        if raw == PER_THREAD_STREAM {
            let message = "the per-thread default stream differs from thread to thread; borrow a \
                           stream that was created, or the legacy default stream";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        // SAFETY: by the caller's promise.
        if !unsafe { self.has_stream(raw) }? {
            let message = format!("{raw:p} is no stream of {self:?}; borrow its own context first");
            return Err(Error::new(ErrorKind::ContextMismatch, message));
        }
        // SAFETY: the stream is of this context, and the caller keeps it alive.
        Ok(Stream::on(unsafe { Timeline::new(&self.on_all_sms(), raw, false) }))
    }

    /// # Safety
    /// `raw` is a living stream of this driver.
    unsafe fn has_stream(&self, raw: CUstream) -> Result<bool> {
        let mut owner = ptr::null_mut();
        // SAFETY: the stream is alive, and the pointer is to a live local.
        let asked = self.call(|driver| unsafe { driver.cuStreamGetCtx(raw, &raw mut owner) });
        if asked.is_ok() && owner == self.as_raw() {
            return Ok(true);
        }
        // A green context's stream names another context or none, yet takes the primary's events.
        let event = self.new_event(EventFlags::DISABLE_TIMING)?;
        // SAFETY: both handles are alive.
        match self.call(|driver| unsafe { driver.cuEventRecord(event.as_raw(), raw) }) {
            Err(error) if error.status() == Some(CUresult::CUDA_ERROR_INVALID_HANDLE) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }
}

impl Stream {
    /// Gives the driver's handle to a library that keeps it. It is valid while `self` lives.
    ///
    /// From now on each submission also records an event. The library's work is not tracked, so
    /// wrap calls that touch our buffers in [`Stream::with_raw`].
    pub fn share_raw(&self) -> Result<CUstream> {
        self.forbid_in_capture("a shared stream", "use `with_raw`")?;
        forbid_in_host_function()?;
        self.timeline().share();
        Ok(self.timeline().raw())
    }
}
