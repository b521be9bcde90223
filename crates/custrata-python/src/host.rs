//! NumPy arrays, in and out.

use std::{ptr, slice};

use pyo3::buffer::PyBuffer;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict, PyTuple};

use crate::error::invalid;
use crate::gil::hang_at_exit;
use crate::layout::Layout;

/// Imports NumPy, and prepares this thread for Python's exit, as NumPy may release the GIL.
pub(crate) fn numpy(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    hang_at_exit();
    py.import("numpy")
}

/// The bytes of a NumPy array in C order, which cannot be freed or resized meanwhile.
pub(crate) struct HostBytes(PyBuffer<u8>);

impl HostBytes {
    /// Copies the array only if it is not in C order.
    pub(crate) fn of(array: &Bound<'_, PyAny>, layout: &Layout) -> PyResult<Self> {
        let buffer = PyBuffer::get(&array.call_method0("ravel")?.call_method1("view", ("u1",))?)?;
        if !buffer.is_c_contiguous() || buffer.len_bytes() != layout.nbytes {
            return Err(invalid("the array changed its shape during the call"));
        }
        Ok(Self(buffer))
    }

    /// Anything that `numpy.asarray` takes, in the host's byte order.
    pub(crate) fn convert(source: &Bound<'_, PyAny>) -> PyResult<(Layout, Self)> {
        let numpy = numpy(source.py())?;
        let mut array = numpy.call_method1("asarray", (source,))?;
        if !array.is(source) {
            if numpy.getattr("ma")?.call_method1("isMaskedArray", (source,))?.is_truthy()? {
                let message = "masked arrays are not supported; pass `array.filled()`";
                return Err(PyTypeError::new_err(message));
            }
            if array.getattr("dtype")?.eq("object")? {
                array = as_numbers(&array)?.ok_or_else(|| {
                    PyTypeError::new_err(format!(
                        "a source of {} is not supported; pass numbers with no missing values, or \
                         an array that has __dlpack__ or __cuda_array_interface__",
                        source.get_type()
                    ))
                })?;
            }
            if array.getattr("dtype")?.eq("float64")? {
                let checks = source.py().import("custrata._numpy")?;
                checks.call_method1("refuse_rounded_integers", (source, &array))?;
            }
        }
        let dtype = array.getattr("dtype")?;
        let layout = Layout::new(dtype.extract()?, array.getattr("shape")?.extract()?)?;
        let native = dtype.call_method1("newbyteorder", ("=",))?;
        let bytes = Self::of(&numpy.call_method1("asarray", (array, native, "C"))?, &layout)?;
        Ok((layout, bytes))
    }

    fn as_ptr(&self) -> *mut u8 {
        if self.0.len_bytes() == 0 { ptr::dangling_mut() } else { self.0.buf_ptr().cast() }
    }

    pub(crate) fn as_slice(&self) -> &[u8] {
        // SAFETY: the buffer is that many adjacent bytes, which are only ever copied.
        unsafe { slice::from_raw_parts(self.as_ptr(), self.0.len_bytes()) }
    }
}

/// Converts an array of objects as NumPy converts a list, if that gives numbers. A table becomes
/// objects if its columns are nullable, or if it has both bools and numbers.
fn as_numbers<'py>(objects: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    let py = objects.py();
    let array = match numpy(py)?.call_method1("asarray", (objects.call_method0("tolist")?,)) {
        // The rows differ in length.
        Err(error) if error.is_instance_of::<PyValueError>(py) => return Ok(None),
        array => array?,
    };
    let kind: char = array.getattr("dtype")?.getattr("kind")?.extract()?;
    Ok("biufc".contains(kind).then_some(array))
}

fn numpy_dtype<'py>(py: Python<'py>, layout: &Layout) -> PyResult<Bound<'py, PyAny>> {
    let (numpy, name) = (numpy(py)?, layout.dtype.name);
    if layout.dtype.kind.is_some() {
        return numpy.call_method1("dtype", (name,));
    }
    let extra = py.import("ml_dtypes").and_then(|module| module.getattr(name)).map_err(|_| {
        PyTypeError::new_err(format!("NumPy has no {name}; install ml_dtypes, or use DLPack"))
    })?;
    numpy.call_method1("dtype", (extra,))
}

/// A new array, which `fill` writes.
pub(crate) fn new_array<'py>(
    py: Python<'py>,
    layout: &Layout,
    fill: impl FnOnce(&mut [u8]) -> PyResult<()>,
) -> PyResult<Bound<'py, PyAny>> {
    let arguments = (layout.shape_tuple(py)?, numpy_dtype(py, layout)?);
    let array = numpy(py)?.call_method1("empty", arguments)?;
    let bytes = HostBytes::of(&array, layout)?;
    // SAFETY: the array is new, so it is writable and nothing else uses it.
    fill(unsafe { slice::from_raw_parts_mut(bytes.as_ptr(), layout.nbytes) })?;
    Ok(array)
}

/// Shows another library's host memory to NumPy, and keeps it alive.
#[pyclass(frozen, module = "custrata._native")]
struct HostMemory {
    address: usize,
    layout: Layout,
    strides: Option<Vec<i64>>,
    _owner: Py<PyAny>,
}

#[pymethods]
impl HostMemory {
    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let interface = [("version", 3)].into_py_dict(py)?;
        interface.set_item("data", (self.address, true))?;
        interface.set_item("typestr", format!("|V{}", self.layout.dtype.size))?;
        interface.set_item("shape", self.layout.shape_tuple(py)?)?;
        let strides = self.strides.as_ref().map(|strides| PyTuple::new(py, strides));
        interface.set_item("strides", strides.transpose()?)?;
        Ok(interface)
    }
}

/// A read-only array of untyped elements, with no copy. `strides` is in bytes.
///
/// # Safety
/// The elements can be read while `owner` lives.
pub(crate) unsafe fn view_raw<'py>(
    py: Python<'py>,
    address: usize,
    layout: &Layout,
    strides: Option<Vec<i64>>,
    owner: Py<PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    // NumPy takes a null address to mean that there is no array.
    let address = if layout.nbytes == 0 { align_of::<u128>() } else { address };
    let memory = HostMemory { address, layout: layout.clone(), strides, _owner: owner };
    numpy(py)?.call_method1("asarray", (memory,))
}
