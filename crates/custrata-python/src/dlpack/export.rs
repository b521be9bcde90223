//! `__dlpack__`.

use std::any::Any;
use std::ptr::NonNull;

use custrata::plumbing::{Access, Pending, catch_panic};
use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use super::{
    CPU, CUDA, IS_COPIED, Legacy, Managed, READ_ONLY, Tensor, Versioned, capsule_of, refusal,
};
use crate::buffer::Buffer;
use crate::error::invalid;
use crate::gpu::Gpu;
use crate::layout::Layout;
use crate::stream;

const NO_STREAM: isize = -1;

pub(crate) fn device_of(gpu: &Gpu) -> (i32, i32) {
    (CUDA, gpu.runtime.device().ordinal() as i32)
}

/// The arguments of `__dlpack__`.
pub(crate) struct ExportRequest {
    /// `None` if the consumer wants no ordering.
    stream: Option<usize>,
    is_versioned: bool,
    device: (i32, i32),
    pub(crate) wants_copy: bool,
}

/// A managed tensor, with all that it points to.
#[repr(C)]
struct Exported<M> {
    managed: M,
    _shape_and_strides: Vec<i64>,
    _owner: Box<dyn Any + Send>,
}

/// The DLPack deleter. It needs no GIL and never waits, so any thread may call it, even at exit.
unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: the tensor is the first field of a boxed `Exported`, and is deleted once.
    let exported = unsafe { Box::from_raw(managed.cast::<Exported<M>>()) };
    _ = catch_panic("a DLPack deleter", || drop(exported));
}

impl ExportRequest {
    pub(crate) fn new(
        gpu: &Gpu,
        stream: Option<isize>,
        max_version: Option<(i64, i64)>,
        device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Self> {
        let ours = device_of(gpu);
        let device = device.unwrap_or(ours);
        if device != ours && (device != (CPU, 0) || copy == Some(false)) {
            return Err(refusal(format!(
                "the array is on DLPack device {ours:?}, not {device:?}, and can only be copied to \
                 the CPU"
            )));
        }
        let stream = match stream.unwrap_or(1) {
            NO_STREAM => None,
            handle @ 1.. => Some(handle.cast_unsigned()),
            other => {
                let message = format!("DLPack has no stream {other}; pass a handle, 1, 2 or -1");
                return Err(invalid(message));
            }
        };
        let is_versioned = max_version.is_some_and(|(major, _)| major >= 1);
        Ok(Self { stream, is_versioned, device, wants_copy: copy == Some(true) || device != ours })
    }

    /// A request for a consumer whose work the caller orders.
    pub(crate) fn unordered(gpu: &Gpu) -> Self {
        Self { stream: None, is_versioned: false, device: device_of(gpu), wants_copy: false }
    }

    pub(crate) fn is_for_host(&self) -> bool {
        self.device.0 == CPU
    }

    /// Exports a copy in host memory, which `fill` writes.
    pub(crate) fn export_to_host<'py>(
        &self,
        py: Python<'py>,
        layout: &Layout,
        fill: impl FnOnce(&mut [u8]) -> PyResult<()>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        const ALIGNMENT: usize = 256;
        let (mut storage, len) = (Vec::<u8>::new(), layout.nbytes + ALIGNMENT);
        storage
            .try_reserve_exact(len)
            .map_err(|error| PyMemoryError::new_err(error.to_string()))?;
        py.detach(|| storage.resize(len, 0));
        let start = storage.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        fill(&mut storage[start..][..layout.nbytes])?;
        let address = storage[start..].as_mut_ptr().expose_provenance() as u64;
        self.capsule(py, layout, address, 0, storage)
    }

    pub(crate) fn lend<'py>(
        &self,
        py: Python<'py>,
        buffer: &Buffer,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        let gpu = buffer.gpu();
        if buffer.access == Access::Read && !self.is_versioned {
            return Err(refusal(
                "DLPack before 1.0 cannot say that an array is read-only; pass a copy, such as \
                 `runtime.array(buffer)`",
            ));
        }
        let (memory, access) = (buffer.memory()?, buffer.access);
        let named = self.stream.map(|handle| {
            gpu.run_without_fencing(py, || {
                Ok((stream::borrow(gpu, handle)?, stream::id_of(gpu, handle)?))
            })
        });
        let named = named.transpose()?;
        let (loan, hashing) = gpu.run(py, || match &named {
            Some((stream, id)) => Ok((memory.lend_to(access, stream, *id)?, Pending::new())),
            None => memory.lend(access),
        })?;
        // A consumer that orders its own work does not know of our hash, so wait for it here.
        if !hashing.is_empty() {
            gpu.wait(py, || Ok(hashing))?;
        }
        let flags = if buffer.is_readonly { READ_ONLY } else { 0 };
        self.capsule(py, &buffer.layout, memory.range().start, flags, loan)
    }

    pub(crate) fn capsule<'py>(
        &self,
        py: Python<'py>,
        layout: &Layout,
        data: u64,
        flags: u64,
        owner: impl Any + Send,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        let numbers: Vec<_> =
            layout.shape.iter().map(|&len| len as i64).chain(layout.strides()).collect();
        let tensor = Tensor {
            data,
            device_type: self.device.0,
            device_id: self.device.1,
            ndim: layout.shape.len() as i32,
            code: layout.dtype.code,
            bits: (8 * layout.dtype.size) as u8,
            lanes: 1,
            shape: numbers.as_ptr(),
            strides: numbers[layout.shape.len()..].as_ptr(),
            byte_offset: 0,
        };
        let flags = flags | if self.wants_copy { IS_COPIED } else { 0 };
        let wrap = if self.is_versioned { wrap::<Versioned> } else { wrap::<Legacy> };
        wrap(py, tensor, flags, numbers, Box::new(owner))
    }
}

fn wrap<M: Managed>(
    py: Python<'_>,
    tensor: Tensor,
    flags: u64,
    _shape_and_strides: Vec<i64>,
    _owner: Box<dyn Any + Send>,
) -> PyResult<Bound<'_, PyCapsule>> {
    let managed = M::new(tensor, flags, Some(delete::<M>));
    let exported = Box::leak(Box::new(Exported { managed, _shape_and_strides, _owner }));
    // SAFETY: the tensor is new, and is the first field.
    unsafe { capsule_of::<M>(py, NonNull::from(exported).cast()) }
}
