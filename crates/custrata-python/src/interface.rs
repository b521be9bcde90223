//! `__cuda_array_interface__`, version 3.

use pyo3::exceptions::{PyAttributeError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};

use crate::arguments::{Count, Shape};
use crate::buffer::Buffer;
use crate::error::invalid;
use crate::layout::{Dtype, Layout};
use crate::source::{Foreign, Source};
use crate::stream::{self, CallStream};

/// The interface names no stream, since not every consumer would wait for one. So the caller must
/// wait until the buffer is ready.
pub(crate) fn describe<'py>(py: Python<'py>, buffer: &Buffer) -> PyResult<Bound<'py, PyDict>> {
    let Layout { dtype, .. } = buffer.layout;
    let typestr = dtype.typestr().ok_or_else(|| {
        let name = dtype.name;
        PyAttributeError::new_err(format!("__cuda_array_interface__ has no {name}; use DLPack"))
    })?;
    let interface = [("strides", py.None()), ("stream", py.None())].into_py_dict(py)?;
    interface.set_item("version", 3)?;
    interface.set_item("typestr", typestr)?;
    interface.set_item("shape", buffer.layout.shape_tuple(py)?)?;
    interface.set_item("data", (buffer.memory()?.range().start, buffer.is_readonly))?;
    Ok(interface)
}

pub(crate) fn import(
    source: &Bound<'_, PyAny>,
    interface: &Bound<'_, PyAny>,
    call: &CallStream,
) -> PyResult<Source> {
    let py = source.py();
    let optional = |key: &str| {
        interface.call_method1("get", (key,)).map(|value| Some(value).filter(|v| !v.is_none()))
    };
    let required = |key: &str| {
        optional(key)?.ok_or_else(|| invalid(format!("__cuda_array_interface__ lacks {key:?}")))
    };
    let typestr = required("typestr")?;
    let dtype: Dtype = typestr.extract()?;
    if optional("mask")?.is_some() || (dtype.size > 1 && typestr.contains(">")?) {
        let message = "masked and big-endian GPU arrays are not supported; convert the array first";
        return Err(PyTypeError::new_err(message));
    }
    let layout = Layout::new(dtype, required("shape")?.extract::<Shape>()?.0)?;
    let strides: Option<Vec<i64>> = optional("strides")?.map(|all| all.extract()).transpose()?;
    if strides.as_ref().is_some_and(|strides| strides.len() != layout.shape.len()) {
        return Err(invalid("__cuda_array_interface__ has not one stride for each dimension"));
    }
    let data = required("data")?;
    let (address, is_readonly) = (data.get_item(0)?.extract()?, data.get_item(1)?.is_truthy()?);
    let handle: Option<Count> = optional("stream")?.map(|handle| handle.extract()).transpose()?;
    // Before version 3 no stream was named, and producers worked on the default one.
    let stream = call.gpu.run(py, || stream::borrow(&call.gpu, handle.map_or(0, |h| h.0)))?;
    let array = Foreign { layout, address, strides, is_readonly, owner: source.clone().unbind() };
    Source::on_device(py, array, call, &stream)
}
