//! `custrata.Runtime`.

use std::path::PathBuf;
use std::sync::Arc;

use custrata::{Error, ErrorKind, RuntimeBuilder};
use pyo3::prelude::*;

use crate::arguments::{Count, Shape, Size};
use crate::buffer::Buffer;
use crate::error::{detached, invalid};
use crate::gpu::{Caller, Gpu};
use crate::layout::{Dtype, FLOAT32, Layout};
use crate::scan::Scan;
use crate::source::Source;
use crate::stored::Stored;
use crate::stream::{Order, Stream};

/// One device's memory pools, storage manager and streams.
///
/// Sizes are bytes, or text like "8GiB". A setting that is left out comes from the environment
/// variable of its name, such as CUSTRATA_DEVICE_BUDGET, or has a default. `driver` is "cuda", or
/// "sim" for the simulator; neither falls back to the other.
#[pyclass(frozen, weakref, module = "custrata")]
pub(crate) struct Runtime {
    gpu: Caller,
    driver: String,
}

impl Runtime {
    pub(crate) fn inner(&self) -> &custrata::Runtime {
        &self.gpu.runtime
    }

    pub(crate) fn gpu(&self) -> &Arc<Gpu> {
        &self.gpu
    }
}

#[pymethods]
impl Runtime {
    #[new]
    #[pyo3(signature = (
        device = Count(0), *, driver = "cuda", cache_dir = None,
        device_budget = None, pinned_budget = None, host_budget = None, disk_budget = None,
        device_soft_limit = None, pinned_soft_limit = None, host_soft_limit = None,
        device_pool_limit = None, pinned_pool_limit = None, host_pool_limit = None, streams = None,
        virtual_memory = None,
    ))]
    #[pyo3(text_signature = "(device=0, *, driver='cuda', cache_dir=None, device_budget=None, \
        pinned_budget=None, host_budget=None, disk_budget=None, device_soft_limit=None, \
        pinned_soft_limit=None, host_soft_limit=None, device_pool_limit=None, \
        pinned_pool_limit=None, host_pool_limit=None, streams=None, virtual_memory=None)")]
    #[expect(clippy::too_many_arguments)]
    fn new(
        py: Python<'_>,
        device: Count,
        driver: &str,
        cache_dir: Option<PathBuf>,
        device_budget: Option<Size>,
        pinned_budget: Option<Size>,
        host_budget: Option<Size>,
        disk_budget: Option<Size>,
        device_soft_limit: Option<Size>,
        pinned_soft_limit: Option<Size>,
        host_soft_limit: Option<Size>,
        device_pool_limit: Option<Size>,
        pinned_pool_limit: Option<Size>,
        host_pool_limit: Option<Size>,
        streams: Option<Count>,
        virtual_memory: Option<bool>,
    ) -> PyResult<Self> {
        let mut builder = RuntimeBuilder::default().device(device.0).virtual_memory(virtual_memory);
        macro_rules! settings {
            ($($name:ident)*) => {$(
                if let Some(value) = $name {
                    builder = builder.$name(value.0);
                }
            )*};
        }
        settings! {
            device_budget pinned_budget host_budget disk_budget device_soft_limit pinned_soft_limit
            host_soft_limit device_pool_limit pinned_pool_limit host_pool_limit streams
        }
        if let Some(folder) = cache_dir {
            if folder.as_os_str().is_empty() {
                return Err(invalid("`cache_dir` is empty; name a folder, or pass None"));
            }
            builder = builder.cache_dir(folder);
        }
        let gpu =
            detached(py, || Gpu::new(builder.driver(&crate::driver::open(driver)?).build()?))?;
        Ok(Self { gpu: Caller::new(&gpu), driver: driver.to_owned() })
    }

    /// The device's number.
    #[getter]
    fn device(&self) -> usize {
        self.inner().device().ordinal()
    }

    /// "cuda" or "sim".
    #[getter]
    fn driver(&self) -> &str {
        &self.driver
    }

    /// The configuration, a setting a line.
    fn describe(&self) -> String {
        self.inner().describe()
    }

    /// The figures of the pools and the storage, as plain dictionaries. It walks the pools, so keep
    /// it out of inner loops.
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let json = self.gpu.run(py, || {
            let json = serde_json::to_string(&self.inner().stats());
            json.map_err(|error| Error::new(ErrorKind::Other, error))
        })?;
        py.import("json")?.call_method1("loads", (json,))
    }

    /// Gives the pools' idle memory back to the driver and the system, and returns its bytes.
    fn trim(&self, py: Python<'_>) -> PyResult<usize> {
        let gpu = self.inner();
        self.gpu.run(py, || {
            Ok(gpu.device_pool().trim() + gpu.pinned_pool().trim() + gpu.host_pool().trim())
        })
    }

    /// Waits for all work on the device, other libraries' too.
    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        self.gpu.wait(py, || self.gpu.fence(&[]))
    }

    /// The next of the runtime's streams, in turn. None of them waits for the default stream.
    fn stream(&self) -> Stream {
        Stream { gpu: self.gpu.clone(), inner: self.inner().stream() }
    }

    /// A new buffer of zeros.
    #[pyo3(signature = (shape, dtype = FLOAT32), text_signature = "($self, shape, dtype='float32')")]
    fn zeros(&self, py: Python<'_>, shape: Shape, dtype: Dtype) -> PyResult<Buffer> {
        Buffer::zeros(py, &self.gpu, Layout::new(dtype, shape.0)?)
    }

    /// Copies any array, on the host or the device, into a new buffer.
    ///
    /// It returns once `source` may be changed. With a `stream`, a copy from the device is only
    /// queued there.
    #[pyo3(signature = (source, *, stream = None))]
    fn array(
        &self,
        source: &Bound<'_, PyAny>,
        stream: Option<Bound<'_, PyAny>>,
    ) -> PyResult<Buffer> {
        let order = Order::new(&self.gpu, stream.as_ref())?;
        Buffer::copy_of(source.py(), &Source::new(source, &order)?, &order)
    }

    /// A buffer over another library's array, which it keeps alive.
    ///
    /// An array that is on the host or not in C order is copied, or with `copy=False` refused.
    #[pyo3(signature = (source, /, *, copy = None))]
    #[expect(clippy::wrong_self_convention)]
    fn from_dlpack(&self, source: &Bound<'_, PyAny>, copy: Option<bool>) -> PyResult<Buffer> {
        Buffer::import(source, &Order::new(&self.gpu, None)?, copy)
    }

    /// Stores a copy of any array: in host memory if it is on the host, and else on the device.
    ///
    /// It returns once `source` may be changed. With a `stream`, a copy from the device is only
    /// queued there.
    #[pyo3(signature = (source, *, stream = None))]
    fn store(
        &self,
        source: &Bound<'_, PyAny>,
        stream: Option<Bound<'_, PyAny>>,
    ) -> PyResult<Stored> {
        let order = Order::new(&self.gpu, stream.as_ref())?;
        Stored::copy_of(source.py(), &Source::new(source, &order)?, &order)
    }

    /// Stores zeros, which take no room until they are used.
    #[pyo3(signature = (shape, dtype = FLOAT32), text_signature = "($self, shape, dtype='float32')")]
    fn store_zeros(&self, py: Python<'_>, shape: Shape, dtype: Dtype) -> PyResult<Stored> {
        let layout = Layout::new(dtype, shape.0)?;
        self.gpu.run(py, || {
            Ok(Stored::new(&self.gpu, self.inner().storage().zeros(layout.nbytes)?, layout))
        })
    }

    /// Gives a view of each part in turn, with the next ones already on their way to the device.
    #[pyo3(signature = (parts, *, write = false, passes = Count(1)))]
    #[pyo3(text_signature = "($self, parts, *, write=False, passes=1)")]
    fn scan(&self, parts: &Bound<'_, PyAny>, write: bool, passes: Count) -> PyResult<Scan> {
        Scan::new(&self.gpu, parts, write, passes.0)
    }

    /// The object that was persisted under `key`, or None. It is read when it is first used.
    ///
    /// Elements that Python has no type for, such as a Rust struct, need a `dtype`: they open as
    /// one dimension of that type. Any object opens as bytes with "uint8".
    #[pyo3(signature = (key, *, dtype = None))]
    fn open(&self, py: Python<'_>, key: &str, dtype: Option<Dtype>) -> PyResult<Option<Stored>> {
        self.gpu.run(py, || Stored::open(&self.gpu, key, dtype))
    }

    /// The keys of the persistent objects in the cache folder, in order.
    fn keys(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        self.gpu.run(py, || self.inner().storage().keys())
    }

    /// Removes a key for good, and says whether it was there. Open objects keep their values.
    fn remove(&self, py: Python<'_>, key: &str) -> PyResult<bool> {
        self.gpu.run(py, || self.inner().storage().remove(key))
    }

    fn __repr__(&self) -> String {
        format!("custrata.Runtime({}, driver='{}')", self.device(), self.driver)
    }
}
