//! Taking the GIL from code that Python did not call, and what becomes of threads when it exits.

use std::ffi::{c_int, c_void};
use std::time::{Duration, Instant};
use std::{mem, ptr, thread};

use custrata::plumbing::sync::{AtomicBool, AtomicUsize, Mutex, Ordering};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

/// Exit waits this long for threads in [`with_gil`], since a user's loader may never return.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

static MAIN_THREAD: AtomicUsize = AtomicUsize::new(0);
static IS_EXITING: AtomicBool = AtomicBool::new(false);
/// The threads that have the GIL through [`with_gil`], or may be about to take it.
static ENTERED: AtomicUsize = AtomicUsize::new(0);
static DROPPED: Mutex<Vec<Py<PyAny>>> = Mutex::new(Vec::new());

fn this_thread() -> usize {
    // SAFETY: it takes nothing and cannot fail.
    unsafe { libc::pthread_self() as usize }
}

/// Whether this is the thread that runs Python's signal handlers.
pub(crate) fn is_main_thread() -> bool {
    MAIN_THREAD.load(Ordering::Relaxed) == this_thread()
}

/// Room for the C library's record of a cleanup handler.
type CleanupRecord = [usize; 4];

// What `pthread_cleanup_push` and `pthread_cleanup_pop` are, where they cannot be macros.
unsafe extern "C" {
    fn _pthread_cleanup_push(
        record: *mut CleanupRecord,
        handler: extern "C" fn(*mut c_void),
        argument: *mut c_void,
    );
    fn _pthread_cleanup_pop(record: *mut CleanupRecord, execute: c_int);
}

/// A handler that `pthread_exit` runs. Its record is off the stack, so glibc runs it before it
/// unwinds any frame.
struct ExitHandler(*mut CleanupRecord);

impl ExitHandler {
    fn push() -> Self {
        extern "C" fn hang_if_exiting(_: *mut c_void) {
            while IS_EXITING.load(Ordering::SeqCst) {
                thread::sleep(Duration::MAX);
            }
        }
        let record = Box::into_raw(Box::default());
        // SAFETY: the record stays where it is until this thread pops it.
        unsafe { _pthread_cleanup_push(record, hang_if_exiting, ptr::null_mut()) };
        Self(record)
    }
}

impl Drop for ExitHandler {
    fn drop(&mut self) {
        // SAFETY: this thread pushed the record, and is ending.
        unsafe { _pthread_cleanup_pop(self.0, 0) };
        // SAFETY: it came from a box, and nothing refers to it now.
        drop(unsafe { Box::from_raw(self.0) });
    }
}

/// Call this before running Python code, or C code that may release the GIL, as NumPy's copies do.
///
/// Before 3.14, an exiting Python ends a daemon thread that wants the GIL with `pthread_exit`, and
/// unwinding Rust's frames that way aborts the process. From now on this thread hangs instead, as
/// it does in later Pythons.
pub(crate) fn hang_at_exit() {
    thread_local!(static HANDLER: ExitHandler = ExitHandler::push());
    _ = HANDLER.try_with(|_| ());
}

struct GilGuard(Option<ffi::PyGILState_STATE>);

impl Drop for GilGuard {
    fn drop(&mut self) {
        // SAFETY: this thread was given the state, and has not released it.
        self.0.inspect(|state| unsafe { ffi::PyGILState_Release(*state) });
        ENTERED.fetch_sub(1, Ordering::SeqCst);
    }
}

/// Runs `work` with the GIL, unless the interpreter is exiting.
///
/// `Python::attach` is not enough: within a call from Python to us, PyO3 assumes that the GIL is
/// held, even if PyTorch has released it since.
pub(crate) fn with_gil<R>(work: impl FnOnce(Python<'_>) -> R) -> Option<R> {
    ENTERED.fetch_add(1, Ordering::SeqCst);
    let mut entry = GilGuard(None);
    if IS_EXITING.load(Ordering::SeqCst) {
        return None;
    }
    hang_at_exit();
    // SAFETY: the interpreter waits for this thread before it finalizes, and if it gives up, a
    // thread that wants the GIL hangs.
    entry.0 = Some(unsafe { ffi::PyGILState_Ensure() });
    Python::try_attach(|py| {
        release_dropped(py);
        work(py)
    })
}

/// A Python object that any thread may drop, with or without the GIL. It is released at the next
/// [`release_dropped`].
#[derive(Debug)]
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

/// Releases the [`Object`]s that have been dropped.
pub(crate) fn release_dropped(_: Python<'_>) {
    let dropped = mem::take(&mut *DROPPED.lock());
    drop(dropped);
}

#[pyfunction]
fn refuse_the_gil_at_exit(py: Python<'_>) {
    IS_EXITING.store(true, Ordering::SeqCst);
    py.detach(|| {
        let start = Instant::now();
        while ENTERED.load(Ordering::SeqCst) > 0 && start.elapsed() < EXIT_TIMEOUT {
            thread::sleep(Duration::from_micros(200));
        }
    });
}

#[pyfunction]
fn reset_after_fork() {
    ENTERED.store(0, Ordering::SeqCst);
    MAIN_THREAD.store(this_thread(), Ordering::Relaxed);
}

pub(crate) fn watch_exit_and_fork(py: Python<'_>) -> PyResult<()> {
    let main = py.import("threading")?.call_method0("main_thread")?.getattr("ident")?;
    MAIN_THREAD.store(main.extract()?, Ordering::Relaxed);
    py.import("atexit")?
        .call_method1("register", (wrap_pyfunction!(refuse_the_gil_at_exit, py)?,))?;
    let hook = [("after_in_child", wrap_pyfunction!(reset_after_fork, py)?)].into_py_dict(py)?;
    py.import("os")?.call_method("register_at_fork", (), Some(&hook)).map(drop)
}
