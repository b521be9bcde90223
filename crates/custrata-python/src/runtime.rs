//! `custrata.Runtime`.

use std::path::PathBuf;
use std::sync::Arc;

use custrata::plumbing::sync::Mutex;
use custrata::{Error, ErrorKind, RuntimeBuilder};
use pyo3::exceptions::PyRuntimeWarning;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::arguments::{Count, DeviceName, Shape, with_settings};
use crate::buffer::Buffer;
use crate::error::{detached, raise};
use crate::gil::hang_at_exit;
use crate::gpu::{Gpu, GpuHandle, closed};
use crate::layout::{Dtype, FLOAT32, Layout};
use crate::lazy;
use crate::scan::Scan;
use crate::sets::{Set, Writes};
use crate::source::Source;
use crate::stored::Stored;
use crate::stream::{CallStream, Stream};

const MAX_ERRORS_SHOWN: usize = 5;

/// One device's memory pools, storage manager and streams.
///
/// `device` is like 0 or "cuda:0". Budgets and limits are bytes, text like "8GiB", or a share of the
/// tier like 0.8 or "80%". A setting that is left out comes from the environment variable of its
/// name, such as CUSTRATA_DEVICE_BUDGET, or has a default. `driver` is "cuda", "sim" for the
/// simulator, or "auto", which is the simulator only when there is no GPU.
#[pyclass(frozen, weakref, module = "custrata")]
pub(crate) struct Runtime {
    /// `None` once the runtime has been closed.
    gpu: Mutex<Option<GpuHandle>>,
    device: usize,
    driver: &'static str,
}

impl Runtime {
    pub(crate) fn gpu(&self) -> PyResult<Arc<Gpu>> {
        hang_at_exit();
        self.gpu.lock().as_deref().cloned().ok_or_else(|| raise(closed()))
    }
}

#[pymethods]
impl Runtime {
    #[new]
    #[pyo3(signature = (
        device = DeviceName("0".into()), *, driver = "cuda", cache_dir = None, **settings
    ))]
    #[pyo3(text_signature = "(device=0, *, driver='cuda', cache_dir=None, device_budget=None, \
        pinned_budget=None, host_budget=None, disk_budget=None, device_soft_limit=None, \
        pinned_soft_limit=None, host_soft_limit=None, device_pool_limit=None, \
        pinned_pool_limit=None, host_pool_limit=None, streams=None, virtual_memory=None, \
        compression=None)")]
    fn new(
        py: Python<'_>,
        device: DeviceName,
        driver: &str,
        cache_dir: Option<PathBuf>,
        settings: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Self> {
        let builder = with_settings(RuntimeBuilder::default(), settings)?;
        let builder = cache_dir.into_iter().fold(builder, RuntimeBuilder::cache_dir);
        let (gpu, device, driver) = detached(py, || {
            let (driver, name) = crate::driver::open(driver)?;
            let device = device.ordinal(&driver)?;
            Ok((Gpu::new(builder.driver(&driver).device(device).build()?)?, device, name))
        })?;
        Ok(Self { gpu: Mutex::new(Some(GpuHandle::new(&gpu))), device, driver })
    }

    /// The device's number.
    #[getter]
    fn device(&self) -> usize {
        self.device
    }

    /// "cuda" or "sim".
    #[getter]
    fn driver(&self) -> &str {
        self.driver
    }

    /// The configuration, one setting on each line.
    fn describe(&self) -> PyResult<String> {
        let gpu = self.gpu()?;
        Ok(gpu.runtime.describe())
    }

    /// The statistics of the pools and the storage, as plain dictionaries. It walks the pools, so keep
    /// it out of inner loops.
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let gpu = self.gpu()?;
        let json = gpu.run(py, || {
            let json = serde_json::to_string(&gpu.runtime.stats());
            json.map_err(|error| Error::new(ErrorKind::Other, error))
        })?;
        py.import("json")?.call_method1("loads", (json,))
    }

    /// Gives the pools' idle memory back to the driver and the system, and returns its bytes.
    fn trim(&self, py: Python<'_>) -> PyResult<usize> {
        let gpu = self.gpu()?;
        gpu.run(py, || Ok(gpu.trim()))
    }

    /// Waits for all work on the device, other libraries' too.
    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        let gpu = self.gpu()?;
        gpu.wait(py, || gpu.fence(&[]))
    }

    /// The next of the runtime's streams, in turn. None of them waits for the default stream.
    fn stream(&self) -> PyResult<Stream> {
        let gpu = self.gpu()?;
        Ok(Stream { inner: gpu.runtime.stream(), gpu })
    }

    /// A new buffer of zeros.
    #[pyo3(signature = (shape, dtype = FLOAT32), text_signature = "($self, shape, dtype='float32')")]
    fn zeros(&self, py: Python<'_>, shape: Shape, dtype: Dtype) -> PyResult<Buffer> {
        let gpu = self.gpu()?;
        Buffer::zeros(py, &gpu, Layout::new(dtype, shape.0)?)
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
        let gpu = self.gpu()?;
        let call = CallStream::new(&gpu, stream.as_ref())?;
        Buffer::copy_of(source.py(), &Source::new(source, &call)?, &call)
    }

    /// A buffer over another library's array, which it keeps alive.
    ///
    /// An array that is on the host or not in C order is copied, or with `copy=False` refused.
    #[pyo3(signature = (source, /, *, copy = None))]
    #[expect(clippy::wrong_self_convention)]
    fn from_dlpack(&self, source: &Bound<'_, PyAny>, copy: Option<bool>) -> PyResult<Buffer> {
        let gpu = self.gpu()?;
        Buffer::import(source, &CallStream::new(&gpu, None)?, copy)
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
        let gpu = self.gpu()?;
        let call = CallStream::new(&gpu, stream.as_ref())?;
        Stored::copy_of(source.py(), &Source::new(source, &call)?, &call)
    }

    /// Stores zeros, which take no room until they are used.
    #[pyo3(signature = (shape, dtype = FLOAT32), text_signature = "($self, shape, dtype='float32')")]
    fn store_zeros(&self, py: Python<'_>, shape: Shape, dtype: Dtype) -> PyResult<Stored> {
        let gpu = self.gpu()?;
        let layout = Layout::new(dtype, shape.0)?;
        gpu.run(py, || Ok(Stored::new(&gpu, gpu.runtime.storage().zeros(layout.nbytes)?, layout)))
    }

    /// Stores the array that `loader()` returns, which is called whenever no tier has the object.
    /// Eviction drops it, unless it was written.
    ///
    /// The loader may run on any thread, and may not use stored objects. Its exception is raised by
    /// the call that needed the object.
    fn lazy(&self, shape: Shape, dtype: Dtype, loader: Bound<'_, PyAny>) -> PyResult<Stored> {
        let gpu = self.gpu()?;
        lazy::new(&gpu, Layout::new(dtype, shape.0)?, loader)
    }

    /// Brings a Stored, or a tuple, list or dict of them, to the device at once, and gives views in
    /// the same form, which `with` or `release()` ends. `write` is True, or the objects to write.
    #[pyo3(signature = (objects, *, write = Writes::All(false)))]
    #[pyo3(text_signature = "($self, objects, *, write=False)")]
    fn acquire<'py>(
        &self,
        objects: &Bound<'py, PyAny>,
        write: Writes,
    ) -> PyResult<Bound<'py, PyAny>> {
        let gpu = self.gpu()?;
        let (py, set) = (objects.py(), Set::new(&gpu, objects, &write)?);
        let views = set.arrange(py, gpu.run(py, || set.acquire(&gpu))?)?;
        py.import("custrata._views")?.call_method1("releasable", (views,))
    }

    /// Gives the views of each of `parts` in turn, with the next ones already on their way to the
    /// device. Each part, and `write`, are as for `acquire`.
    #[pyo3(signature = (parts, *, write = Writes::All(false), passes = Count(1)))]
    #[pyo3(text_signature = "($self, parts, *, write=False, passes=1)")]
    fn scan(&self, parts: &Bound<'_, PyAny>, write: Writes, passes: Count) -> PyResult<Scan> {
        let gpu = self.gpu()?;
        Scan::new(&gpu, parts, &write, passes.0)
    }

    /// The object that was persisted under `key`, or None. It is read when it is first used.
    ///
    /// Elements that Python has no type for, such as a Rust struct, need a `dtype`: they open as
    /// one dimension of that type. Any object opens as bytes with "uint8".
    #[pyo3(signature = (key, *, dtype = None))]
    fn open(&self, py: Python<'_>, key: &str, dtype: Option<Dtype>) -> PyResult<Option<Stored>> {
        let gpu = self.gpu()?;
        gpu.run(py, || Stored::open(&gpu, key, dtype))
    }

    /// The keys of the persistent objects in the cache folder, in order. Files that cannot be read
    /// are left out, with a RuntimeWarning.
    fn keys(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        let gpu = self.gpu()?;
        let (keys, errors) = gpu.run(py, || gpu.runtime.storage().keys_and_errors())?;
        if !errors.is_empty() {
            let count = errors.len();
            let shown = errors.iter().take(MAX_ERRORS_SHOWN).map(|error| format!("\n{error}"));
            let message = format!(
                "keys() leaves out {count} of {} files, which `custrata store ls` lists:{}",
                count + keys.len(),
                String::from_iter(shown)
            );
            let category = py.get_type::<PyRuntimeWarning>();
            py.import("warnings")?.call_method1("warn", (message, category))?;
        }
        Ok(keys)
    }

    /// Removes a key for good, and says whether it was there. Open objects keep their values.
    fn remove(&self, py: Python<'_>, key: &str) -> PyResult<bool> {
        let gpu = self.gpu()?;
        gpu.run(py, || gpu.runtime.storage().remove(key))
    }

    /// Waits for the device, frees the stored objects and the pools' memory, and deletes the spill
    /// files. Persistent keys stay. After that, using anything made from it is a ShutDownError; other
    /// libraries' arrays stay valid.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let Some(gpu) = self.gpu.lock().take() else { return Ok(()) };
        let closed = gpu.close(py);
        py.detach(|| drop(gpu));
        closed
    }

    /// Writes the profile that the environment asks for, as `close` does, and frees nothing.
    fn _end_profile(&self, py: Python<'_>) {
        if let Ok(gpu) = self.gpu() {
            py.detach(|| gpu.runtime.end_profile());
        }
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (*_arguments))]
    fn __exit__(&self, _arguments: Bound<'_, PyTuple>) -> PyResult<()> {
        self.close(_arguments.py())
    }

    fn __repr__(&self) -> String {
        format!("custrata.Runtime({}, driver='{}')", self.device(), self.driver)
    }
}
