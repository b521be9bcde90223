//! Taking another library's tensor.

use std::ptr::NonNull;
use std::slice;

use pyo3::exceptions::PyTypeError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};

use super::{
    CPU, CUDA, CUDA_HOST, CUDA_MANAGED, Legacy, Managed, READ_ONLY, Tensor, VERSION, Versioned,
    capsule_of, device_of, refusal,
};
use crate::gather::Strides;
use crate::host::{self, HostBytes};
use crate::layout::{Dtype, Layout, MAX_DIMENSIONS};
use crate::source::{Foreign, Place, Source, wrong_device};
use crate::stream::{CallStream, handle_of};

pub(crate) fn import(source: &Bound<'_, PyAny>, call: &CallStream) -> PyResult<Source> {
    let py = source.py();
    let is_on_host = is_on_host(source.call_method0("__dlpack_device__")?.extract()?, call)?;
    let options = PyDict::new(py);
    let producer_stream = || {
        let stream = call.producer_stream();
        Ok((handle_of(&stream)?, stream))
    };
    let stream = if is_on_host { None } else { Some(call.gpu.run(py, producer_stream)?) };
    if let Some((handle, _)) = &stream {
        options.set_item("stream", handle)?;
    }
    options.set_item("max_version", <(u32, u32)>::from(VERSION))?;
    let capsule = match source.call_method("__dlpack__", (), Some(&options)) {
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            options.del_item("max_version")?;
            source.call_method("__dlpack__", (), Some(&options))
        }
        outcome => outcome,
    };
    let (array, device) = open(capsule?.cast()?)?;
    if self::is_on_host(device, call)? != is_on_host {
        return Err(refusal("the tensor is not on the device that __dlpack_device__ named"));
    }
    match stream {
        Some((_, stream)) => Source::on_device(py, array, call, &stream),
        None => on_host(py, array),
    }
}

fn is_on_host(device: (i32, i32), call: &CallStream) -> PyResult<bool> {
    match device.0 {
        CPU | CUDA_HOST => Ok(true),
        CUDA if device != device_of(&call.gpu) => Err(wrong_device()),
        CUDA | CUDA_MANAGED => Ok(false),
        other => Err(refusal(format!("DLPack device type {other} is neither CUDA nor the CPU"))),
    }
}

fn on_host(py: Python<'_>, array: Foreign) -> PyResult<Source> {
    let Foreign { layout, address, strides, owner, .. } = array;
    let span = Strides::new(&layout, strides.as_deref()).span(address);
    if span.is_none_or(|span| span.start == 0 && !span.is_empty()) {
        return Err(refusal(format!("the tensor cannot lie at {address:#x}")));
    }
    // SAFETY: the producer vouches for its tensor.
    let view = unsafe { host::view_raw(py, address as usize, &layout, strides, owner) }?;
    Ok(Source { place: Place::Host(HostBytes::of(&view, &layout)?), layout })
}

/// Moves the tensor into a capsule of our own, if it has this form.
fn take<M: Managed>(capsule: &Bound<'_, PyCapsule>) -> PyResult<Option<(NonNull<M>, Py<PyAny>)>> {
    let [fresh, used] = M::NAMES;
    let Ok(tensor) = capsule.pointer_checked(Some(fresh)) else { return Ok(None) };
    // SAFETY: the capsule is valid, the name is static, and renaming it makes the tensor ours.
    let owner = unsafe {
        ffi::PyCapsule_SetName(capsule.as_ptr(), used.as_ptr());
        capsule_of::<M>(capsule.py(), tensor.cast())
    }?;
    Ok(Some((tensor.cast(), owner.into_any().unbind())))
}

fn open(capsule: &Bound<'_, PyCapsule>) -> PyResult<(Foreign, (i32, i32))> {
    if let Some((managed, owner)) = take::<Versioned>(capsule)? {
        // SAFETY: every version starts with its number.
        let [major, minor] = unsafe { (*managed.as_ptr()).version };
        if major != VERSION[0] {
            return Err(refusal(format!("DLPack {major}.{minor} is not supported; use version 1")));
        }
        // SAFETY: the owner keeps it alive, and it has our layout.
        let Versioned { flags, tensor, .. } = unsafe { managed.as_ref() };
        return describe(tensor, flags & READ_ONLY != 0, owner);
    }
    let used = || refusal("the capsule is not a DLPack tensor, or was consumed already");
    let (managed, owner) = take::<Legacy>(capsule)?.ok_or_else(used)?;
    // SAFETY: the owner keeps it alive.
    describe(unsafe { &managed.as_ref().tensor }, false, owner)
}

fn describe(
    tensor: &Tensor,
    is_readonly: bool,
    owner: Py<PyAny>,
) -> PyResult<(Foreign, (i32, i32))> {
    let &Tensor { code, bits, lanes, .. } = tensor;
    let matches = |dtype: &Dtype| (dtype.code, 8 * dtype.size, 1) == (code, bits.into(), lanes);
    let dtype = Dtype::find(matches).ok_or_else(|| {
        refusal(format!(
            "DLPack type {code} with {bits} bits and {lanes} lanes is not supported; view the \
             array as uint8"
        ))
    })?;
    let malformed =
        || refusal(format!("the tensor has no shape of up to {MAX_DIMENSIONS} lengths"));
    let ndim = usize::try_from(tensor.ndim).ok().filter(|&ndim| ndim <= MAX_DIMENSIONS);
    let ndim = ndim.ok_or_else(malformed)?;
    let numbers = |first: *const i64| match ndim {
        0 => Some(&[][..]),
        // SAFETY: the producer vouches that there is one for each dimension.
        _ => (!first.is_null()).then(|| unsafe { slice::from_raw_parts(first, ndim) }),
    };
    let shape = numbers(tensor.shape)
        .and_then(|shape| shape.iter().map(|&len| len.try_into().ok()).collect());
    let layout = Layout::new(dtype, shape.ok_or_else(malformed)?)?;
    // CuPy divides a negative stride as if it were unsigned, which wrapping undoes.
    let in_bytes = |stride: &i64| stride.wrapping_mul(dtype.size as i64);
    let strides = numbers(tensor.strides).map(|strides| strides.iter().map(in_bytes).collect());
    let address = tensor.data.wrapping_add(tensor.byte_offset);
    Ok((
        Foreign { layout, address, strides, is_readonly, owner },
        (tensor.device_type, tensor.device_id),
    ))
}
