//! `custrata.Buffer`.

use std::sync::{Arc, OnceLock};

use custrata::plumbing::Access;
use custrata::plumbing::sync::Mutex;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict, PyTuple};

use crate::dlpack::ExportRequest;
use crate::error::invalid;
use crate::gpu::{Gpu, GpuHandle};
use crate::interface;
use crate::layout::Layout;
use crate::memory::{Loan, Memory};
use crate::source::{Place, Source};
use crate::stored::Stored;
use crate::stream::CallStream;

/// An array on the device, in C order, which other libraries can use with no copy.
#[pyclass(frozen, weakref, module = "custrata")]
pub(crate) struct Buffer {
    /// `None` once the buffer has been released.
    memory: Mutex<Option<Arc<Memory>>>,
    /// What a consumer may do with the memory.
    pub(crate) access: Access,
    pub(crate) layout: Layout,
    pub(crate) is_readonly: bool,
    /// The loan to whoever has read `__cuda_array_interface__`. It lasts while this object lives.
    interface_loan: OnceLock<Loan>,
    gpu: GpuHandle,
}

impl Buffer {
    pub(crate) fn new(memory: Arc<Memory>, layout: Layout, is_readonly: bool) -> Self {
        Self {
            gpu: GpuHandle::new(&memory.gpu),
            access: if is_readonly && !memory.detects_writes() {
                Access::Read
            } else {
                Access::Write
            },
            memory: Mutex::new(Some(memory)),
            layout,
            is_readonly,
            interface_loan: OnceLock::new(),
        }
    }

    pub(crate) fn zeros(py: Python<'_>, gpu: &Arc<Gpu>, layout: Layout) -> PyResult<Self> {
        gpu.run(py, || {
            let memory = Memory::allocate(gpu, layout.nbytes)?;
            gpu.work.fill(&mut memory.slice_mut(), 0)?;
            Ok(Self::new(memory, layout, false))
        })
    }

    pub(crate) fn copy_of(py: Python<'_>, source: &Source, call: &CallStream) -> PyResult<Self> {
        let memory = call.gpu.run(py, || {
            let memory = Memory::allocate(&call.gpu, source.layout.nbytes)?;
            source.copy_to(memory.slice_mut(), call).map(|()| memory)
        })?;
        source.finish(py, None, call)?;
        Ok(Self::new(memory, source.layout.clone(), false))
    }

    pub(crate) fn import(
        array: &Bound<'_, PyAny>,
        call: &CallStream,
        copy: Option<bool>,
    ) -> PyResult<Self> {
        let source = match array.cast::<Stored>() {
            Ok(stored) if copy != Some(true) => Source::of(&stored.get().write(array.py())?, call),
            _ => Source::new(array, call),
        }?;
        match source.place {
            Place::Device(array) if array.strides.is_packed() && copy != Some(true) => {
                Ok(Self::new(array.memory, source.layout, array.is_readonly))
            }
            _ if copy == Some(false) => Err(invalid(
                "the array is on the host or not in C order, so it must be copied; leave `copy` out",
            )),
            _ => Self::copy_of(array.py(), &source, call),
        }
    }

    pub(crate) fn gpu(&self) -> &Arc<Gpu> {
        &self.gpu
    }

    pub(crate) fn memory(&self) -> PyResult<Arc<Memory>> {
        let memory = self.memory.lock().clone();
        memory.ok_or_else(|| invalid("the buffer has been released; take a new view of its object"))
    }

    pub(crate) fn download(&self, py: Python<'_>, to: &mut [u8]) -> PyResult<()> {
        let memory = self.memory()?;
        self.gpu().wait(py, || memory.wait_for_consumers(Access::Read))?;
        self.gpu().run(py, || self.gpu().downloads.copy_to_host(&memory.slice(), to))
    }

    pub(crate) fn export<'py>(
        &self,
        py: Python<'py>,
        request: &ExportRequest,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        if !request.wants_copy {
            return request.lend(py, self);
        }
        let call = CallStream::new(self.gpu(), None)?;
        request.lend(py, &Self::copy_of(py, &Source::of(self, &call)?, &call)?)
    }
}

fn overlaps(memory: &Memory, source: &Source) -> bool {
    let Place::Device(array) = &source.place else { return false };
    let (ours, theirs) = (memory.range(), array.memory.range());
    ours.start < theirs.end && theirs.start < ours.end
}

#[pymethods]
impl Buffer {
    /// Whether `copy_from` refuses the buffer, and other libraries are told not to write.
    #[getter]
    fn readonly(&self) -> bool {
        self.is_readonly
    }

    /// Overwrites the buffer with any array of the same shape and type.
    ///
    /// It returns once `source` may be changed and views see the new values. With a `stream`, that
    /// holds only for later work on the stream.
    #[pyo3(signature = (source, *, stream = None))]
    fn copy_from(
        &self,
        source: &Bound<'_, PyAny>,
        stream: Option<Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        if self.is_readonly {
            return Err(invalid(
                "the buffer is read-only; write to a copy, or to `stored.write()`",
            ));
        }
        let (py, call) = (source.py(), CallStream::new(self.gpu(), stream.as_ref())?);
        let (memory, mut source) = (self.memory()?, Source::new(source, &call)?);
        if source.layout != self.layout {
            let (from, to) = (&source.layout, &self.layout);
            return Err(invalid(format!(
                "cannot copy {from} into {to}; convert or reshape it first"
            )));
        }
        if overlaps(&memory, &source) {
            source = Source::of(&Self::copy_of(py, &source, &call)?, &call)?;
        }
        call.gpu.run(py, || {
            memory.wait_for_consumers(Access::Write)?;
            source.copy_to(memory.slice_mut(), &call)
        })?;
        source.finish(py, Some(&memory), &call)
    }

    /// Releases the buffer now, so that a stored object can be evicted. Another library's
    /// arrays over it stay valid, and hold the memory until they are freed.
    fn release(&self) {
        let _memory = self.memory.lock().take();
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (*_arguments))]
    fn __exit__(&self, _arguments: Bound<'_, PyTuple>) {
        self.release();
    }

    /// The interface, in version 3. Reading this waits for the work that uses the buffer.
    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (described, memory) = (interface::describe(py, self)?, self.memory()?);
        self.gpu().wait(py, || {
            memory.wait_for_consumers(self.access)?;
            if self.interface_loan.get().is_none() {
                _ = self.interface_loan.set(memory.lend(self.access)?.0);
            }
            // Read the conflicts after the loan has begun, so that they include its hash.
            Ok(memory.conflicts(self.access))
        })?;
        Ok(described)
    }
}
