//! `custrata._native`, the module behind the Python package.
//!
//! Whatever takes one of our locks or can wait runs without the GIL, in [`gpu::Gpu::run`]. So our
//! locks and the GIL cannot deadlock, even when a loader takes the GIL under a lock.
//!
//! Start at [`runtime`], [`buffer`] and [`stored`], which are the Python classes. [`memory`]
//! explains how other libraries' work is ordered against ours.

#![allow(unexpected_cfgs, reason = "`#[pymethods]` expands to systems that this Rust lacks")]

mod allocator;
mod arguments;
mod array;
mod buffer;
mod consumer_stream;
mod dlpack;
mod driver;
mod error;
mod files;
mod gather;
mod gil;
mod gpu;
mod host;
mod interface;
mod layout;
mod lazy;
mod lender;
mod memory;
mod owner;
mod runtime;
mod scan;
mod sets;
mod signals;
mod source;
mod stored;
mod stream;
mod write_detection;

use pyo3::prelude::*;

#[pymodule]
#[pyo3(name = "_native")]
fn native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<buffer::Buffer>()?;
    module.add_class::<lender::Lender>()?;
    module.add_class::<lender::ReadLoan>()?;
    module.add_class::<lender::Steps>()?;
    module.add_class::<runtime::Runtime>()?;
    module.add_class::<stored::Stored>()?;
    module.add_class::<stored::Pin>()?;
    module.add_class::<stream::Stream>()?;
    module.add_function(wrap_pyfunction!(driver::device_count, module)?)?;
    module.add_function(wrap_pyfunction!(driver::_restart_simulator, module)?)?;
    module.add_function(wrap_pyfunction!(driver::_driver_function, module)?)?;
    module.add_function(wrap_pyfunction!(arguments::_budget_in_bytes, module)?)?;
    module.add_function(wrap_pyfunction!(arguments::_is_cache_dir_off, module)?)?;
    module.add_function(wrap_pyfunction!(arguments::_device_number, module)?)?;
    module.add_function(wrap_pyfunction!(write_detection::_hash, module)?)?;
    allocator::register(module)?;
    gil::watch_exit_and_fork(module.py())?;
    // PyO3 lists the private names too.
    module.delattr("__all__")
}
