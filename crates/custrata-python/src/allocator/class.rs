//! The allocator as `custrata.torch` and `custrata.cupy` see it.

use std::ffi::CString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};

use super::device::DeviceAllocator;
use super::graphs::PoolId;
use super::history::{HistorySettings, METADATA, Snapshot};
use super::stats::AllocatorStats;
use super::streams::{Keeper, StreamHandle};
use super::{Allocator, torch};
use crate::arguments::{Count, Limit};
use crate::error::detached;
use crate::runtime::Runtime;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<PyAllocator>()?;
    module.add_class::<Allocation>()
}

/// One framework's allocator. It trusts the stream handles that it is given.
#[pyclass(frozen, name = "_Allocator", module = "custrata._native")]
struct PyAllocator {
    inner: Arc<Allocator>,
    #[pyo3(get)]
    runtime: Option<Py<Runtime>>,
}

/// A block, which is freed with this object.
#[pyclass(frozen, name = "_Allocation", module = "custrata._native")]
struct Allocation {
    allocator: Arc<Allocator>,
    device: usize,
    #[pyo3(get)]
    address: u64,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Some(device) = self.allocator.opened(self.device) {
            // SAFETY: the arrays in the block are gone, and CuPy's rule is that other streams'
            // work on them was ordered before their own stream's.
            unsafe { device.free(self.address) };
        }
    }
}

#[pymethods]
impl PyAllocator {
    #[new]
    fn new(runtime: Option<Py<Runtime>>) -> PyResult<Self> {
        let inner =
            Allocator::new(runtime.as_ref().map(|runtime| runtime.get().gpu()).transpose()?);
        Ok(Self { inner: Arc::new(inner), runtime })
    }

    fn set_limit(&self, py: Python<'_>, limit: Limit) -> PyResult<()> {
        detached(py, || self.inner.set_limit(limit.0))
    }

    fn limit(&self, py: Python<'_>, device: usize) -> PyResult<Option<usize>> {
        detached(py, || Ok(self.inner.open(device)?.pool().limit()))
    }

    /// Allocates for a stream's work. `keeper` keeps the stream alive, if anything can.
    fn allocate(
        &self,
        py: Python<'_>,
        bytes: usize,
        device: usize,
        stream: usize,
        keeper: Option<Py<PyAny>>,
    ) -> PyResult<Allocation> {
        let (allocator, stream) = (self.inner.clone(), StreamHandle::new(stream));
        let hit = match bytes {
            0 => Some(0),
            // SAFETY: the stream is the framework's current one on the device.
            _ => allocator.opened(device).and_then(|device| unsafe { device.hit(stream, bytes) }),
        };
        let miss = || {
            let keeper = keeper.map(|keeper| Box::new(keeper) as Keeper);
            // SAFETY: as above, and the keeper owns the stream.
            detached(py, || unsafe { allocator.open(device)?.miss(stream, keeper, bytes) })
        };
        Ok(Allocation { address: hit.map_or_else(miss, Ok)?, allocator, device })
    }

    fn trim(&self, py: Python<'_>) -> usize {
        py.detach(|| self.inner.trim())
    }

    fn figures(&self, device: Count) -> AllocatorStats {
        self.inner.opened(device.0).map(|d| d.with_stats(|stats| *stats)).unwrap_or_default()
    }

    /// The bytes of the framework's live blocks. This is much cheaper than `figures`.
    fn used_bytes(&self, device: usize) -> usize {
        self.inner.opened(device).map_or(0, |device| device.used_bytes())
    }

    /// What the pool has reserved, and none of its users holds.
    fn idle_bytes(&self, py: Python<'_>, device: usize) -> usize {
        let stats = py.detach(|| self.inner.opened(device).map(|device| device.pool().stats()));
        stats.map_or(0, |stats| stats.cached_bytes + stats.pending_bytes)
    }

    fn reset_peaks(&self, device: usize) {
        self.inner.opened(device).inspect(|device| device.with_stats(AllocatorStats::reset_peaks));
    }

    fn reset_sums(&self, device: usize) {
        self.inner.opened(device).inspect(|device| device.with_stats(AllocatorStats::reset_sums));
    }

    /// The addresses of PyTorch's hooks, which this allocator serves from now on.
    fn serve_torch<'py>(&self, py: Python<'py>, library: PathBuf) -> PyResult<Bound<'py, PyDict>> {
        let library = CString::new(library.into_os_string().into_vec())?;
        py.detach(|| torch::serve(self.inner.clone(), &library)).into_py_dict(py)
    }

    /// Gives PyTorch's installed allocator the methods that it has no hooks for.
    #[staticmethod]
    fn override_methods() {
        torch::custrata_shim_override_methods();
    }

    /// Serves this thread from a private pool, until PyTorch ends the use of that pool.
    fn route_thread(&self, py: Python<'_>, device: usize, pool: (u64, u64)) -> PyResult<()> {
        let pool = PoolId(pool.0, pool.1);
        detached(py, || self.inner.open(device).map(|device| device.captures.route_thread(pool)))
    }

    /// The address and the size of each live block of a private pool.
    fn private_blocks(&self, py: Python<'_>, device: usize, pool: (u64, u64)) -> Vec<(u64, usize)> {
        let blocks = |device: &DeviceAllocator| device.private_blocks(PoolId(pool.0, pool.1));
        py.detach(|| self.inner.opened(device).map(blocks).unwrap_or_default())
    }

    /// Allocates blocks of a private pool again, for PyTorch to take over when it next restores a
    /// checkpoint.
    fn restore(
        &self,
        py: Python<'_>,
        device: usize,
        pool: (u64, u64),
        blocks: Vec<(u64, usize)>,
    ) -> PyResult<()> {
        detached(py, || torch::restore(&self.inner, device, PoolId(pool.0, pool.1), &blocks))
    }

    /// Starts or changes the memory history, or with no settings stops it.
    fn record_history(&self, py: Python<'_>, settings: Option<HistorySettings>, clear: bool) {
        let Allocator { observers, .. } = &*self.inner;
        py.detach(|| observers.history.configure(settings, clear, self.inner.all_opened()));
        crate::gil::release_dropped(py);
    }

    fn is_recording_history(&self) -> bool {
        self.inner.observers.history.is_on()
    }

    /// None for a device that has not been used.
    fn snapshot(&self, py: Python<'_>, device: usize, with_events: bool) -> Option<Snapshot> {
        Some(self.inner.observers.history.snapshot(py, self.inner.opened(device)?, with_events))
    }

    /// The text that the history gives this thread's events.
    #[staticmethod]
    fn metadata() -> String {
        METADATA.with_borrow(String::clone)
    }

    #[staticmethod]
    fn set_metadata(text: String) {
        METADATA.set(text);
    }

    /// Calls `observer` before each `torch.OutOfMemoryError`.
    fn observe_refusals(&self, observer: Py<PyAny>) {
        self.inner.observers.of_refusals.lock().push(Arc::new(observer));
    }

    /// For tests, which check that nothing is left.
    #[staticmethod]
    fn stop_serving_torch(py: Python<'_>) {
        py.detach(|| drop(torch::stop_serving()));
    }
}
