//! `custrata.Stream`, and other libraries' streams as arguments.

use std::ptr;
use std::sync::Arc;

use custrata::sys::CUstreamCaptureStatus;
use custrata::{Error, ErrorKind, Result};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::arguments::Count;
use crate::error::invalid;
use crate::gpu::Gpu;

const PER_THREAD_STREAM: usize = 2;
/// Other handles are pointers, which the driver follows, and nothing lies in the first page.
const LOWEST_POINTER: usize = 4096;

/// A queue of GPU work, for other libraries to run on.
#[pyclass(frozen, weakref, module = "custrata")]
pub(crate) struct Stream {
    pub(crate) gpu: Arc<Gpu>,
    pub(crate) inner: custrata::Stream,
}

#[pymethods]
impl Stream {
    /// The `CUstream` or `cudaStream_t`, which is valid while this object or its runtime lives.
    #[getter]
    fn handle(&self, py: Python<'_>) -> PyResult<usize> {
        self.gpu.run_without_fencing(py, || handle_of(&self.inner))
    }

    fn __cuda_stream__(&self, py: Python<'_>) -> PyResult<(u32, usize)> {
        Ok((0, self.handle(py)?))
    }

    /// Whether all work on the stream is done.
    fn is_idle(&self, py: Python<'_>) -> PyResult<bool> {
        self.gpu.run_without_fencing(py, || self.inner.is_idle())
    }

    /// Waits for all work on the stream.
    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        self.gpu.wait(py, || Ok(self.inner.checkpoint()?.point().clone().into()))
    }

    /// Makes later work wait for all work so far on `other`. The host does not wait.
    fn wait_for(&self, other: &Bound<'_, PyAny>) -> PyResult<()> {
        let earlier = resolve(&self.gpu, other)?;
        self.gpu.run_without_fencing(other.py(), || self.inner.wait_for(&earlier.checkpoint()?))
    }

    fn __eq__(&self, other: &Self) -> bool {
        self.inner == other.inner
    }

    fn __hash__(&self) -> u64 {
        self.inner.id()
    }

    fn __repr__(&self) -> String {
        format!("<custrata.Stream {}>", self.inner.id())
    }
}

pub(crate) fn handle_of(stream: &custrata::Stream) -> Result<usize> {
    Ok(stream.share_raw()?.expose_provenance())
}

/// The stream with this handle. Use it only during the call that named it.
///
/// The per-thread default stream and the legacy one wait for each other, so the legacy stream
/// stands for both.
pub(crate) fn borrow(gpu: &Gpu, handle: usize) -> Result<custrata::Stream> {
    if handle > PER_THREAD_STREAM && handle < LOWEST_POINTER {
        let message = format!(
            "there is no stream {handle}; pass a stream or its handle, not its index or id"
        );
        return Err(Error::new(ErrorKind::InvalidInput, message));
    }
    let raw =
        ptr::with_exposed_provenance_mut(if handle == PER_THREAD_STREAM { 0 } else { handle });
    let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    // SAFETY: a handle is documented to be a raw pointer to a living stream.
    gpu.context().call(|driver| unsafe { driver.cuStreamIsCapturing(raw, &raw mut status) })?;
    if status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
        let message = "the stream is being captured; take views before the capture, and keep \
                       them while the graph lives";
        return Err(Error::new(ErrorKind::InvalidInput, message));
    }
    // SAFETY: as above, and it is not being captured.
    unsafe { gpu.context().borrow_stream(raw) }
}

/// The driver's id of a stream that [`borrow`] has accepted. Unlike a handle it never repeats.
/// The per-thread default stream is several streams, and has no id.
pub(crate) fn id_of(gpu: &Gpu, handle: usize) -> Result<Option<u64>> {
    if handle == PER_THREAD_STREAM {
        return Ok(None);
    }
    let (raw, mut id) = (ptr::with_exposed_provenance_mut(handle), 0);
    // SAFETY: the stream is alive, and the pointer is to a live local.
    gpu.context().call(|driver| unsafe { driver.cuStreamGetId(raw, &raw mut id) })?;
    Ok(Some(id))
}

/// A `Stream`, an object with `__cuda_stream__`, or a handle.
fn resolve(gpu: &Gpu, stream: &Bound<'_, PyAny>) -> PyResult<custrata::Stream> {
    if let Ok(ours) = stream.cast::<Stream>() {
        let ours = &ours.get().inner;
        if ours.context() != gpu.context() {
            return Err(invalid("the stream is of another device or driver than the runtime"));
        }
        return Ok(ours.clone());
    }
    let Count(handle) = match stream.getattr_opt("__cuda_stream__")? {
        Some(protocol) => protocol.call0()?.extract::<(Count, Count)>()?.1,
        None if stream.hasattr("__index__")? => stream.extract()?,
        None => {
            return Err(PyTypeError::new_err(format!(
                "{} is not a stream; pass one that has __cuda_stream__, or its handle",
                stream.get_type()
            )));
        }
    };
    gpu.run_without_fencing(stream.py(), || borrow(gpu, handle))
}

/// The runtime and the stream that one call's work goes to.
pub(crate) struct CallStream {
    pub(crate) gpu: Arc<Gpu>,
    /// The caller's stream. Without one, the call blocks until other libraries may use its arrays.
    pub(crate) named: Option<custrata::Stream>,
}

impl CallStream {
    pub(crate) fn new(gpu: &Arc<Gpu>, stream: Option<&Bound<'_, PyAny>>) -> PyResult<Self> {
        Ok(Self { gpu: gpu.clone(), named: stream.map(|stream| resolve(gpu, stream)).transpose()? })
    }

    pub(crate) fn stream(&self) -> &custrata::Stream {
        self.named.as_ref().unwrap_or(&self.gpu.work)
    }

    /// The stream that a producer is asked to make its array ready on.
    pub(crate) fn producer_stream(&self) -> custrata::Stream {
        self.named.clone().unwrap_or_else(|| self.gpu.context().default_stream())
    }
}
