//! `custrata._native`, the module behind the Python package.
//!
//! No lock of ours is ever taken with the GIL held and then waited on for long, and nothing that
//! holds one of our locks needs the GIL: work runs inside [`error::detached`].

mod allocator;
mod arguments;
mod driver;
mod error;
mod runtime;

use pyo3::prelude::*;

#[pymodule]
#[pyo3(name = "_native")]
fn native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<runtime::Runtime>()?;
    module.add_function(wrap_pyfunction!(driver::device_count, module)?)?;
    module.add_function(wrap_pyfunction!(driver::_restart_simulator, module)?)?;
    module.add_function(wrap_pyfunction!(driver::_driver_function, module)?)?;
    allocator::register(module)
}
