//! Picks the one call that fails in a run.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard};
use std::{io, thread};

use custrata::storage::DiskFull;
use custrata::storage::disk::{Fault, FaultHook};
use custrata::sys::CUresult;
use custrata::{Error, ErrorKind, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// A driver call gives this status. A sticky one faults the device instead.
    Driver(CUresult),
    /// A file operation gives this `errno`.
    File(i32),
}

impl Failure {
    pub fn is_sticky(self) -> bool {
        matches!(self, Self::Driver(status) if status.is_sticky())
    }

    /// Whether the error tells of this failure, and not of something that did not happen.
    pub fn explains(self, error: &Error) -> bool {
        let kind = error.kind();
        match self {
            Self::Driver(CUresult::CUDA_ERROR_OUT_OF_MEMORY) => kind == ErrorKind::OutOfMemory,
            Self::Driver(status) if status.is_sticky() => {
                kind == ErrorKind::DeviceFault && error.status() == Some(status)
            }
            Self::Driver(status) => kind == ErrorKind::Driver && error.status() == Some(status),
            Self::File(libc::ENOSPC) if kind == ErrorKind::OutOfMemory => {
                error.detail::<DiskFull>().is_some()
            }
            Self::File(errno) => {
                kind == ErrorKind::Io
                    && error.detail().and_then(io::Error::raw_os_error) == Some(errno)
            }
        }
    }
}

/// Threads interleave differently in each run, so "call N" names no particular call. A call is
/// named by its function, its kind of thread, and its number among those.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Call {
    thread: String,
    pub function: String,
    nth: usize,
}

/// Fails the first call that no earlier run has failed. The default fails nothing.
#[derive(Clone, Default)]
pub struct Injector(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    failure: Option<Failure>,
    earlier: HashSet<Call>,
    counts: HashMap<(String, String), usize>,
    failed: Option<Call>,
    is_paused: bool,
}

impl Injector {
    pub fn new(failure: Failure, earlier: HashSet<Call>) -> Self {
        Self(Arc::new(Mutex::new(State { failure: Some(failure), earlier, ..State::default() })))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    fn decide<T>(&self, function: &str, select: impl Fn(Failure) -> Option<T>) -> Option<T> {
        let mut state = self.state();
        let outcome =
            select(state.failure.filter(|_| state.failed.is_none() && !state.is_paused)?)?;
        let (thread, function) =
            (thread::current().name().unwrap_or("").to_owned(), function.into());
        let count = state.counts.entry((thread.clone(), String::clone(&function))).or_default();
        *count += 1;
        let call = Call { thread, function, nth: *count };
        state.earlier.insert(call.clone()).then(|| {
            state.failed = Some(call);
            outcome
        })
    }

    pub fn driver_hook(&self) -> impl Fn(&str) -> Option<CUresult> + use<> {
        let this = self.clone();
        move |function| {
            this.decide(function, |failure| match failure {
                Failure::Driver(status) => Some(status),
                Failure::File(_) => None,
            })
        }
    }

    pub fn file_hook(&self) -> FaultHook {
        let this = self.clone();
        FaultHook::new(move |operation| {
            let name = format!("{operation:?}");
            this.decide(name.split(' ').next()?, |failure| match failure {
                Failure::File(errno) => Some(Fault::Errno(errno)),
                Failure::Driver(_) => None,
            })
        })
    }

    /// The call that has failed in this run, if any.
    pub fn failed(&self) -> Option<Call> {
        self.state().failed.clone()
    }

    pub fn has_faulted(&self) -> bool {
        let state = self.state();
        state.failed.is_some() && state.failure.is_some_and(Failure::is_sticky)
    }

    /// Runs checks that are no part of the program.
    pub fn paused<T>(&self, checks: impl FnOnce() -> T) -> T {
        self.state().is_paused = true;
        let outcome = checks();
        self.state().is_paused = false;
        outcome
    }

    /// Ends the run, and gives the calls that have been failed so far.
    pub fn finish(&self) -> HashSet<Call> {
        let mut state = self.state();
        state.failure = None;
        std::mem::take(&mut state.earlier)
    }
}

thread_local!(static FORGIVABLE: RefCell<Option<Failure>> = const { RefCell::new(None) });

/// Lets the calling thread's program try once more after an error that tells of `failure`.
pub fn retry_after(failure: Failure) {
    FORGIVABLE.set(Some(failure));
}

pub fn forgive(error: Error) -> Result<()> {
    if FORGIVABLE.take().is_some_and(|it| it.explains(&error)) { Ok(()) } else { Err(error) }
}
