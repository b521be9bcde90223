//! Ctrl-C during a call that waits for the GPU.
//!
//! A handler may call us, so none runs until the call has released its locks. Python's default
//! handler always raises, so the first Ctrl-C ends the wait. A program's own handler may want the
//! call to go on, so then the wait ends only at a second Ctrl-C.

use std::cell::Cell;

use custrata::Result;
use custrata::plumbing::interrupt::interruptible;
use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::ffi;
use pyo3::prelude::*;

use crate::error::detached;
use crate::gil::{is_main_thread, with_gil};

thread_local! {
    /// The signals that were taken from Python, and whose handler has yet to run.
    static UNHANDLED: Cell<u32> = const { Cell::new(0) };
}

fn handler(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
    // Unlike `signal`, `_signal` has no Python code, in which other signals' handlers could run.
    py.import("_signal")?.call_method1("getsignal", (libc::SIGINT,))
}

fn is_interrupted() -> bool {
    let ask = |py: Python<'_>| -> PyResult<bool> {
        // SAFETY: this thread has the GIL.
        if unsafe { ffi::PyOS_InterruptOccurred() } == 0 {
            return Ok(false);
        }
        UNHANDLED.set(UNHANDLED.get() + 1);
        let default = py.import("_signal")?.getattr("default_int_handler")?;
        Ok(UNHANDLED.get() > 1 || handler(py)?.is(default))
    };
    with_gil(|py| ask(py).unwrap_or(true)).unwrap_or(false)
}

/// As [`detached`], and Ctrl-C ends the waits for the GPU in `work`.
pub(crate) fn detached_until_ctrl_c<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T> + Send,
) -> PyResult<T> {
    if !is_main_thread() {
        return detached(py, work);
    }
    let (outcome, was_interrupted) = interruptible(is_interrupted, || detached(py, work));
    for _ in 0..UNHANDLED.take() {
        let frame = py.import("sys")?.call_method0("_getframe").ok();
        handler(py)?.call1((libc::SIGINT, frame))?;
    }
    outcome.map_err(|error| if was_interrupted { PyKeyboardInterrupt::new_err(()) } else { error })
}
