//! `custrata.Buffer`.

use std::sync::{Arc, OnceLock};

use custrata::plumbing::Access;
use custrata::plumbing::sync::Mutex;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict, PyTuple};

use crate::dlpack::Request;
use crate::error::invalid;
use crate::gpu::{Caller, Gpu};
use crate::interface;
use crate::layout::Layout;
use crate::memory::{Loan, Memory};
use crate::source::{Place, Source};
use crate::stored::Stored;
use crate::stream::Order;

/// An array on the device, in C order, which other libraries can use with no copy.
#[pyclass(frozen, weakref, module = "custrata")]
pub(crate) struct Buffer {
    /// `None` once it has been released.
    memory: Mutex<Option<Arc<Memory>>>,
    /// What a library that borrows it may do.
    pub(crate) access: Access,
    pub(crate) layout: Layout,
    pub(crate) is_readonly: bool,
    /// Whoever reads `__cuda_array_interface__` may use the memory while this object lives.
    described: OnceLock<Loan>,
    gpu: Caller,
}

impl Buffer {
    pub(crate) fn new(memory: Arc<Memory>, layout: Layout, is_readonly: bool) -> Self {
        Self {
            gpu: Caller::new(&memory.gpu),
            access: if is_readonly && !memory.is_watched() { Access::Read } else { Access::Write },
            memory: Mutex::new(Some(memory)),
            layout,
            is_readonly,
            described: OnceLock::new(),
        }
    }

    pub(crate) fn zeros(py: Python<'_>, gpu: &Arc<Gpu>, layout: Layout) -> PyResult<Self> {
        gpu.run(py, || {
            let memory = Memory::allocate(gpu, layout.nbytes)?;
            gpu.work.fill(&mut memory.slice_mut(), 0)?;
            Ok(Self::new(memory, layout, false))
        })
    }

    pub(crate) fn copy_of(py: Python<'_>, source: &Source, order: &Order) -> PyResult<Self> {
        let memory = order.gpu.run(py, || {
            let memory = Memory::allocate(&order.gpu, source.layout.nbytes)?;
            source.copy_to(memory.slice_mut(), order).map(|()| memory)
        })?;
        source.finish(py, None, order)?;
        Ok(Self::new(memory, source.layout.clone(), false))
    }

    pub(crate) fn import(
        array: &Bound<'_, PyAny>,
        order: &Order,
        copy: Option<bool>,
    ) -> PyResult<Self> {
        let source = match array.cast::<Stored>() {
            Ok(stored) if copy != Some(true) => Source::of(&stored.get().write(array.py())?, order),
            _ => Source::new(array, order),
        }?;
        match source.place {
            Place::Device(array) if array.strides.is_packed() && copy != Some(true) => {
                Ok(Self::new(array.memory, source.layout, array.is_readonly))
            }
            _ if copy == Some(false) => Err(invalid(
                "the array is on the host or not in C order, so it must be copied; leave `copy` out",
            )),
            _ => Self::copy_of(array.py(), &source, order),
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
        self.gpu().wait(py, || memory.catch_up(Access::Read))?;
        self.gpu().run(py, || self.gpu().downloads.copy_to_host(&memory.slice(), to))
    }

    pub(crate) fn export<'py>(
        &self,
        py: Python<'py>,
        request: &Request,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        if !request.wants_copy {
            return request.lend(py, self);
        }
        let order = Order::new(self.gpu(), None)?;
        request.lend(py, &Self::copy_of(py, &Source::of(self, &order)?, &order)?)
    }
}

fn overlaps(memory: &Memory, source: &Source) -> bool {
    let Place::Device(array) = &source.place else { return false };
    let (ours, theirs) = (memory.range(), array.memory.range());
    ours.start < theirs.end && theirs.start < ours.end
}

#[pymethods]
impl Buffer {
    /// Whether `copy_from` refuses it, and other libraries are told not to write it.
    #[getter]
    fn readonly(&self) -> bool {
        self.is_readonly
    }

    /// Overwrites it with any array of the same shape and type.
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
        let (py, order) = (source.py(), Order::new(self.gpu(), stream.as_ref())?);
        let (memory, mut source) = (self.memory()?, Source::new(source, &order)?);
        if source.layout != self.layout {
            let (from, to) = (&source.layout, &self.layout);
            return Err(invalid(format!(
                "cannot copy {from} into {to}; convert or reshape it first"
            )));
        }
        if overlaps(&memory, &source) {
            source = Source::of(&Self::copy_of(py, &source, &order)?, &order)?;
        }
        order.gpu.run(py, || {
            memory.catch_up(Access::Write)?;
            source.copy_to(memory.slice_mut(), &order)
        })?;
        source.finish(py, Some(&memory), &order)
    }

    /// Ends it now, as dropping it would, so that a stored object can be evicted. Another library's
    /// arrays over it stay valid, and hold the memory until they go.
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

    /// Version 3. Reading it waits for the work that uses the buffer.
    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (described, memory) = (interface::describe(py, self)?, self.memory()?);
        self.gpu().wait(py, || {
            memory.catch_up(self.access)?;
            if self.described.get().is_none() {
                _ = self.described.set(memory.lend(self.access)?.0);
            }
            // These now include the loan's hash.
            Ok(memory.conflicts(self.access))
        })?;
        Ok(described)
    }
}
