//! Any array that can be copied from: ours, another library's, or NumPy's.

use std::sync::Arc;

use custrata::plumbing::{Access, Pending};
use custrata::{MemoryKind, Result, SliceMut};
use pyo3::exceptions::PyException;
use pyo3::prelude::*;

use crate::buffer::Buffer;
use crate::error::{invalid, is_runtime_error};
use crate::gather::Strides;
use crate::host::{self, HostBytes};
use crate::layout::Layout;
use crate::memory::Memory;
use crate::stored::Stored;
use crate::stream::CallStream;
use crate::{dlpack, interface};

pub(crate) struct Source {
    pub(crate) layout: Layout,
    pub(crate) place: Place,
}

pub(crate) enum Place {
    Host(HostBytes),
    Device(DeviceArray),
}

pub(crate) struct DeviceArray {
    pub(crate) memory: Arc<Memory>,
    pub(crate) strides: Strides,
    pub(crate) is_readonly: bool,
    /// The producer has just made the array ready on our stream, so no fence is needed.
    is_handed_over: bool,
}

/// Another library's description of an array.
pub(crate) struct Foreign {
    pub(crate) layout: Layout,
    pub(crate) address: u64,
    /// In bytes; `None` for C order.
    pub(crate) strides: Option<Vec<i64>>,
    pub(crate) is_readonly: bool,
    pub(crate) owner: Py<PyAny>,
}

impl Source {
    pub(crate) fn new(source: &Bound<'_, PyAny>, call: &CallStream) -> PyResult<Self> {
        let py = source.py();
        if let Ok(buffer) = source.cast::<Buffer>() {
            return Self::of(buffer.get(), call);
        }
        if let Ok(stored) = source.cast::<Stored>() {
            return Self::of(&stored.get().read(py)?, call);
        }
        let through_numpy = || {
            let (layout, bytes) = HostBytes::convert(source)?;
            Ok(Self { layout, place: Place::Host(bytes) })
        };
        // NumPy's own DLPack refuses some of its arrays.
        if source.is_instance(&host::numpy(py)?.getattr("ndarray")?)? {
            return through_numpy();
        }
        let is_refusal =
            |error: &PyErr| error.is_instance_of::<PyException>(py) && !is_runtime_error(py, error);
        match Self::without_a_copy(source, call) {
            Ok(Some(source)) => Ok(source),
            Ok(None) => through_numpy(),
            // For example, Arrow's DLPack refuses bools and nulls, and JAX's refuses sharded arrays.
            Err(refusal) if is_refusal(&refusal) => {
                through_numpy().map_err(|error| if is_refusal(&error) { refusal } else { error })
            }
            Err(error) => Err(error),
        }
    }

    /// An array whose DLPack refuses is not tried through `__cuda_array_interface__`, which may
    /// describe it wrongly.
    fn without_a_copy(source: &Bound<'_, PyAny>, call: &CallStream) -> PyResult<Option<Self>> {
        if source.hasattr("__dlpack__")? {
            return dlpack::import(source, call).map(Some);
        }
        let described = source.getattr_opt("__cuda_array_interface__")?;
        described.map(|described| interface::import(source, &described, call)).transpose()
    }

    pub(crate) fn of(buffer: &Buffer, call: &CallStream) -> PyResult<Self> {
        if buffer.gpu().context() != call.gpu.context() {
            return Err(wrong_device());
        }
        let array = DeviceArray {
            memory: buffer.memory()?,
            strides: Strides::new(&buffer.layout, None),
            is_readonly: buffer.is_readonly,
            is_handed_over: false,
        };
        Ok(Self { layout: buffer.layout.clone(), place: Place::Device(array) })
    }

    /// An array on the device, which is ready for work on `ready_on`.
    pub(crate) fn on_device(
        py: Python<'_>,
        Foreign { layout, address, strides, is_readonly, owner }: Foreign,
        call: &CallStream,
        ready_on: &custrata::Stream,
    ) -> PyResult<Self> {
        let (gpu, strides) = (&call.gpu, Strides::new(&layout, strides.as_deref()));
        let unreachable = || {
            invalid(format!(
                "the array at {address:#x} is not in GPU memory; check that it is alive, and that \
                 the runtime is not on \"sim\" while the array is on a real GPU"
            ))
        };
        let span = strides.span(address).ok_or_else(unreachable)?;
        for end in [span.start, span.end.wrapping_sub(1)].into_iter().filter(|_| !span.is_empty()) {
            let info = gpu.run(py, || gpu.context().pointer_info(end))?.ok_or_else(unreachable)?;
            if info.kind == MemoryKind::Device && info.device != gpu.runtime.device().ordinal() {
                return Err(wrong_device());
            }
        }
        let memory = gpu.run(py, || {
            // SAFETY: the producer vouches for its array, and both ends of it are in reach.
            let memory = unsafe { Memory::borrow(gpu, span, owner) }?;
            ready_on.submit(&[memory.as_use(Access::Write)], |_, _| Ok(()))?;
            Ok(memory)
        })?;
        let array = DeviceArray { memory, strides, is_readonly, is_handed_over: true };
        Ok(Self { layout, place: Place::Device(array) })
    }

    /// Queues a copy. Afterwards call [`Self::finish`].
    pub(crate) fn copy_to(&self, mut to: SliceMut<'_, u8>, call: &CallStream) -> Result<()> {
        match &self.place {
            Place::Host(bytes) => call.stream().copy_from_host(bytes.as_slice(), &mut to),
            Place::Device(DeviceArray { memory, strides, is_handed_over, .. }) => {
                if !is_handed_over {
                    memory.wait_for_consumers(Access::Read)?;
                }
                strides.pack(&call.gpu, call.stream(), memory.slice(), to)
            }
        }
    }

    /// Unless the caller named a stream, waits until other libraries may change the source, and
    /// use `target`.
    pub(crate) fn finish(
        &self,
        py: Python<'_>,
        target: Option<&Memory>,
        call: &CallStream,
    ) -> PyResult<()> {
        if call.named.is_some() {
            return Ok(());
        }
        call.gpu.wait(py, || {
            let mut pending = Pending::new();
            if let Place::Device(array) = &self.place {
                pending.extend(array.memory.work_unknown_to_consumers(Access::Read));
            }
            pending.extend(
                target
                    .into_iter()
                    .flat_map(|memory| memory.work_unknown_to_consumers(Access::Write)),
            );
            Ok(pending)
        })
    }
}

pub(crate) fn wrong_device() -> PyErr {
    invalid("the array is on another device than the runtime; use that device's runtime")
}
