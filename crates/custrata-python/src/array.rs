//! The methods that `Buffer` and `Stored` have in common.

use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyTuple};

use crate::buffer::Buffer;
use crate::dlpack::{self, ExportRequest};
use crate::error::invalid;
use crate::host;
use crate::stored::Stored;

macro_rules! array_methods {
    ($($class:ident)*) => {$(
        #[pymethods]
        impl $class {
            /// The length of each dimension.
            #[getter]
            fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
                self.layout.shape_tuple(py)
            }

            /// The name of the elements' type, such as "float32".
            #[getter]
            fn dtype(&self) -> &'static str {
                self.layout.dtype.name
            }

            /// The size in bytes.
            #[getter]
            fn nbytes(&self) -> usize {
                self.layout.nbytes
            }

            /// A copy on the host, made after all work so far that writes the array.
            fn numpy<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
                host::new_array(py, &self.layout, |to| self.download(py, to))
            }

            /// A copy on the host. It is read-only where the caller may have expected a view, so
            /// that a write to `numpy.asarray(array)` is an error and is not lost.
            #[pyo3(signature = (dtype = None, copy = None))]
            fn __array__<'py>(
                &self,
                py: Python<'py>,
                dtype: Option<Bound<'py, PyAny>>,
                copy: Option<bool>,
            ) -> PyResult<Bound<'py, PyAny>> {
                if copy == Some(false) {
                    return Err(invalid("NumPy can only be given a copy; leave `copy` out"));
                }
                let own = self.numpy(py)?;
                let array = py.import("numpy")?.call_method1("asarray", (&own, dtype))?;
                if copy.is_none() && array.getattr("dtype")?.eq(own.getattr("dtype")?)? {
                    array.getattr("flags")?.setattr("writeable", false)?;
                }
                Ok(array)
            }

            /// A view for `cupy.asarray`, which does not look for DLPack and would take a copy.
            fn __cupy_get_ndarray__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
                this.py().import("cupy")?.call_method1("from_dlpack", (this,))
            }

            #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
            fn __dlpack__<'py>(
                &self,
                py: Python<'py>,
                stream: Option<isize>,
                max_version: Option<(i64, i64)>,
                dl_device: Option<(i32, i32)>,
                copy: Option<bool>,
            ) -> PyResult<Bound<'py, PyCapsule>> {
                let request = ExportRequest::new(self.gpu(), stream, max_version, dl_device, copy)?;
                if request.is_for_host() {
                    return request.export_to_host(py, &self.layout, |to| self.download(py, to));
                }
                self.export(py, &request)
            }

            fn __dlpack_device__(&self) -> (i32, i32) {
                dlpack::device_of(self.gpu())
            }

            fn __repr__(&self) -> String {
                format!("<custrata.{} {}>", stringify!($class), self.layout)
            }
        }
    )*};
}

array_methods!(Buffer Stored);
