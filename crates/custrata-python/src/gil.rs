//! Taking the GIL from code that Python did not call, and never once it has begun to exit.

use std::mem;
use std::thread;
use std::time::Duration;

use custrata::plumbing::sync::{AtomicBool, AtomicUsize, Mutex, Ordering};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

static IS_EXITING: AtomicBool = AtomicBool::new(false);
/// The threads that have the GIL through [`with_gil`], or may be about to take it.
static ENTERED: AtomicUsize = AtomicUsize::new(0);
static DROPPED: Mutex<Vec<Py<PyAny>>> = Mutex::new(Vec::new());

struct Entry(Option<ffi::PyGILState_STATE>);

impl Drop for Entry {
    fn drop(&mut self) {
        // SAFETY: this thread was given the state, and has not released it.
        self.0.inspect(|state| unsafe { ffi::PyGILState_Release(*state) });
        ENTERED.fetch_sub(1, Ordering::SeqCst);
    }
}

/// Runs `work` with the GIL, unless the interpreter is exiting.
///
/// PyO3 alone will not do. Under a call of ours it takes the GIL as held, even if PyTorch has
/// released it since.
pub(crate) fn with_gil<R>(work: impl FnOnce(Python<'_>) -> R) -> Option<R> {
    ENTERED.fetch_add(1, Ordering::SeqCst);
    let mut entry = Entry(None);
    if IS_EXITING.load(Ordering::SeqCst) {
        return None;
    }
    // SAFETY: the interpreter does not finalize until this thread has left.
    entry.0 = Some(unsafe { ffi::PyGILState_Ensure() });
    Python::try_attach(|py| {
        release_dropped(py);
        work(py)
    })
}

/// An object that may be dropped where it is not known who has the GIL.
pub(crate) struct Object(Option<Py<PyAny>>);

impl Object {
    pub(crate) fn new(object: Py<PyAny>) -> Self {
        Self(Some(object))
    }

    pub(crate) fn get(&self, py: Python<'_>) -> Py<PyAny> {
        self.0.as_ref().map_or_else(|| py.None(), |object| object.clone_ref(py))
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        DROPPED.lock().extend(self.0.take());
    }
}

/// Lets go of the [`Object`]s that have been dropped.
pub(crate) fn release_dropped(_: Python<'_>) {
    let dropped = mem::take(&mut *DROPPED.lock());
    drop(dropped);
}

#[pyfunction]
fn stop_entering(py: Python<'_>) {
    IS_EXITING.store(true, Ordering::SeqCst);
    py.detach(|| {
        while ENTERED.load(Ordering::SeqCst) > 0 {
            thread::sleep(Duration::from_micros(200));
        }
    });
}

#[pyfunction]
fn forget_threads() {
    ENTERED.store(0, Ordering::SeqCst);
}

pub(crate) fn watch_exit_and_fork(py: Python<'_>) -> PyResult<()> {
    py.import("atexit")?.call_method1("register", (wrap_pyfunction!(stop_entering, py)?,))?;
    let hook = [("after_in_child", wrap_pyfunction!(forget_threads, py)?)].into_py_dict(py)?;
    py.import("os")?.call_method("register_at_fork", (), Some(&hook)).map(drop)
}
