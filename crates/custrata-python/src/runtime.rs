//! `custrata.Runtime`.

use std::path::PathBuf;

use custrata::storage::Tier;
use custrata::{Error, ErrorKind, Result, RuntimeBuilder};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};

use crate::arguments::{Count, Size, TIERS};
use crate::error::detached;

/// One device's memory pools, storage manager and streams.
///
/// Sizes are bytes, or text like "8GiB". A setting that is left out comes from the environment
/// variable of its name, such as CUSTRATA_DEVICE_BUDGET, or has a default. `driver` is "cuda", or
/// "sim" for the simulator; neither falls back to the other.
#[pyclass(frozen, weakref, module = "custrata")]
#[derive(Debug)]
pub(crate) struct Runtime {
    inner: custrata::Runtime,
    driver: String,
}

impl Runtime {
    pub(crate) fn inner(&self) -> &custrata::Runtime {
        &self.inner
    }

    /// Runs `work` without the GIL, unless this is a forked child, where a lock may be held for ever.
    fn run<T: Send>(&self, py: Python<'_>, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
        detached(py, || match self.inner.driver().is_usable() {
            true => work(),
            false => Err(Error::new(ErrorKind::ShutDown, "this is a forked child")),
        })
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
    ))]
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
    ) -> PyResult<Self> {
        let mut builder = RuntimeBuilder::default().device(device.0);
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
            builder = builder.cache_dir(folder);
        }
        let inner = detached(py, || builder.driver(&crate::driver::open(driver)?).build())?;
        Ok(Self { inner, driver: driver.to_owned() })
    }

    /// The device's number.
    #[getter]
    fn device(&self) -> usize {
        self.inner.device().ordinal()
    }

    /// "cuda" or "sim".
    #[getter]
    fn driver(&self) -> &str {
        &self.driver
    }

    /// The configuration, a setting a line.
    fn describe(&self) -> String {
        self.inner.describe()
    }

    /// Each tier's figures. It walks the pools, so keep it out of inner loops.
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let gpu = &self.inner;
        let pool_of = |tier| match tier {
            Tier::Device => gpu.device_pool().stats(),
            Tier::Pinned => gpu.pinned_pool().stats(),
            Tier::Host => gpu.host_pool().stats(),
            _ => Default::default(),
        };
        let (storage, pools) = self.run(py, || Ok((gpu.storage().stats(), TIERS.map(pool_of))))?;
        let all = PyDict::new(py);
        for (tier, pool) in TIERS.into_iter().zip(pools) {
            let stored = storage.tier(tier);
            let figures = [
                ("stored_bytes", stored.bytes as u64),
                ("peak_stored_bytes", stored.peak_bytes as u64),
                ("hits", stored.hits),
                ("misses", stored.misses),
                ("evictions", stored.evictions),
                ("bytes_in", stored.bytes_in),
                ("bytes_out", stored.bytes_out),
                ("pool_used_bytes", pool.requested_bytes as u64),
                ("pool_peak_used_bytes", pool.peak_requested_bytes as u64),
                ("pool_reserved_bytes", pool.reserved_bytes as u64),
                ("pool_peak_reserved_bytes", pool.peak_reserved_bytes as u64),
            ];
            let figures = figures.into_py_dict(py)?;
            figures.set_item("budget", Some(stored.budget).filter(|&bytes| bytes < usize::MAX))?;
            all.set_item(tier.to_string(), figures)?;
        }
        Ok(all)
    }

    /// Gives the pools' idle memory back to the driver and the system, and returns its bytes.
    fn trim(&self, py: Python<'_>) -> PyResult<usize> {
        let gpu = &self.inner;
        self.run(py, || {
            Ok(gpu.device_pool().trim() + gpu.pinned_pool().trim() + gpu.host_pool().trim())
        })
    }

    fn __repr__(&self) -> String {
        format!("custrata.Runtime({}, driver='{}')", self.device(), self.driver)
    }
}
