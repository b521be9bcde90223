//! Borrowing other libraries' streams, and giving ours out.

use std::ptr;

use custrata_sys::{CUresult, CUstream};

use super::stream::LEGACY_STREAM;
use super::tracking::Timeline;
use crate::base::thread_role::forbid_in_host_function;
use crate::{Context, Error, ErrorKind, EventFlags, Result, Stream};

pub(crate) const PER_THREAD_STREAM: CUstream = ptr::without_provenance_mut(2);

impl Context {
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
