//! The allocator as `custrata.torch` and `custrata.cupy` see it.

use std::ffi::CString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};

use super::figures::Figures;
use super::streams::{Handle, Keeper};
use super::{Allocator, torch};
use crate::arguments::{Count, Size};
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
    fn new(runtime: Option<Py<Runtime>>) -> Self {
        let inner = Allocator::new(runtime.as_ref().map(|runtime| runtime.get().inner().clone()));
        Self { inner: Arc::new(inner), runtime }
    }

    fn set_limit(&self, py: Python<'_>, limit: Size) -> PyResult<()> {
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
        let (allocator, stream) = (self.inner.clone(), Handle::new(stream));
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

    fn figures(&self, device: Count) -> Figures {
        self.inner.opened(device.0).map(|d| d.with_figures(|figures| *figures)).unwrap_or_default()
    }

    fn reset_peaks(&self, device: usize) {
        self.inner.opened(device).inspect(|device| device.with_figures(Figures::reset_peaks));
    }

    fn reset_sums(&self, device: usize) {
        self.inner.opened(device).inspect(|device| device.with_figures(Figures::reset_sums));
    }

    /// The addresses of PyTorch's hooks, which this allocator serves from now on.
    fn serve_torch<'py>(&self, py: Python<'py>, library: PathBuf) -> PyResult<Bound<'py, PyDict>> {
        let library = CString::new(library.into_os_string().into_vec())?;
        py.detach(|| torch::serve(self.inner.clone(), &library)).into_py_dict(py)
    }

    /// Teaches PyTorch's installed allocator to size cuDNN's workspaces, and says if it could.
    #[staticmethod]
    fn answer_cache_info() -> bool {
        torch::custrata_shim_answer_cache_info()
    }

    /// For tests, which check that nothing is left.
    #[staticmethod]
    fn stop_serving_torch(py: Python<'_>) {
        py.detach(|| drop(torch::stop_serving()));
    }
}
