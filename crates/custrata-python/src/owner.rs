//! Letting go of another library's object once our work on its memory is done.
//!
//! That takes the GIL, so it happens on a thread that nothing of ours waits for, and never once the
//! interpreter has begun to exit.

use std::mem::ManuallyDrop;
use std::thread;
use std::time::Duration;

use custrata::plumbing::Pending;
use custrata::plumbing::sync::{AtomicBool, AtomicUsize, Ordering};
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

use crate::gpu::Gpu;

static IS_EXITING: AtomicBool = AtomicBool::new(false);
/// The threads that have the GIL for a release, or may be about to take it.
static RELEASING: AtomicUsize = AtomicUsize::new(0);

/// The owner is leaked if the work cannot be shown to have ended.
pub(crate) fn release_after(gpu: &Gpu, pending: Pending, owner: Option<Py<PyAny>>) {
    let (owner, stream) = (ManuallyDrop::new(owner), gpu.downloads.clone());
    // From a driver callback, only the cleanup thread can be reached.
    gpu.context().device().cleanup().defer(pending, move || {
        _ = stream.then(move || release(ManuallyDrop::into_inner(owner)));
    });
}

fn release(owner: Option<Py<PyAny>>) {
    RELEASING.fetch_add(1, Ordering::SeqCst);
    if !IS_EXITING.load(Ordering::SeqCst) {
        Python::try_attach(|_| drop(owner));
    }
    RELEASING.fetch_sub(1, Ordering::SeqCst);
}

#[pyfunction]
fn stop_releasing(py: Python<'_>) {
    IS_EXITING.store(true, Ordering::SeqCst);
    py.detach(|| {
        while RELEASING.load(Ordering::SeqCst) > 0 {
            thread::sleep(Duration::from_micros(200));
        }
    });
}

#[pyfunction]
fn forget_threads() {
    RELEASING.store(0, Ordering::SeqCst);
}

pub(crate) fn watch_exit_and_fork(py: Python<'_>) -> PyResult<()> {
    py.import("atexit")?.call_method1("register", (wrap_pyfunction!(stop_releasing, py)?,))?;
    let hook = [("after_in_child", wrap_pyfunction!(forget_threads, py)?)].into_py_dict(py)?;
    py.import("os")?.call_method("register_at_fork", (), Some(&hook)).map(drop)
}
