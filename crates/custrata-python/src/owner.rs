//! Releasing another library's object once our work on its memory is done.
//!
//! Releasing takes the GIL, so it happens on a thread that nothing of ours waits for, and never
//! once the interpreter has begun to exit.

use std::mem::ManuallyDrop;

use custrata::plumbing::Pending;
use pyo3::prelude::*;

use crate::gil::with_gil;
use crate::gpu::Gpu;

/// The owner is leaked if the work cannot be shown to have ended.
pub(crate) fn release_after(gpu: &Gpu, pending: Pending, owner: Option<Py<PyAny>>) {
    let (owner, stream) = (ManuallyDrop::new(owner), gpu.downloads.clone());
    // From a driver callback, only the cleanup thread can be reached.
    gpu.context().device().cleanup().defer(pending, move || {
        _ = stream.then(move || _ = with_gil(|_| drop(ManuallyDrop::into_inner(owner))));
    });
}
