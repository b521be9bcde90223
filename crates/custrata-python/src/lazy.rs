//! Stored objects that a Python function loads.

use std::sync::Arc;

use custrata::plumbing::copy_in_parallel;
use custrata::{Error, ErrorKind, Result};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::error::{Raised, invalid};
use crate::gil::{Object, with_gil};
use crate::gpu::Gpu;
use crate::host::HostBytes;
use crate::layout::Layout;
use crate::stored::Stored;

pub(crate) fn new(gpu: &Arc<Gpu>, layout: Layout, loader: Bound<'_, PyAny>) -> PyResult<Stored> {
    if !loader.is_callable() {
        return Err(PyTypeError::new_err("`loader` is a function that returns the array"));
    }
    let (py, loader, wanted) = (loader.py(), Object::new(loader.unbind()), layout.clone());
    let bytes = gpu.run(py, || {
        gpu.runtime.storage().lazy(layout.nbytes, move |to| load(&loader, &wanted, to))
    })?;
    Ok(Stored::new(gpu, bytes, layout))
}

/// The loader returns an array and is not given `to`, since it could keep a reference to that.
fn load(loader: &Object, wanted: &Layout, to: &mut [u8]) -> Result<()> {
    let outcome = with_gil(|py| {
        let loaded = loader.get(py).call0(py).and_then(|array| HostBytes::convert(array.bind(py)));
        match loaded {
            Ok((layout, from)) if layout == *wanted => {
                py.detach(|| copy_in_parallel(from.as_slice(), to))
            }
            Ok((layout, _)) => {
                let message =
                    format!("a loader returned {layout}, not {wanted}; convert or reshape it");
                Err(Raised::error(py, invalid(message)))
            }
            Err(exception) => Err(Raised::error(py, exception)),
        }
    });
    outcome.unwrap_or_else(|| Err(Error::new(ErrorKind::ShutDown, "Python is exiting")))
}
