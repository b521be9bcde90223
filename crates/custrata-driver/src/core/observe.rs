//! Watching a context's launches and copies: the profiler's hook, and debug mode.

use std::any::Any;
use std::sync::Arc;

use custrata_sys::{CUmemorytype, CUstream, CallError};

use crate::base::sync::{AtomicU32, Ordering, RwLock};
use crate::base::threads::contain_panic;
use crate::core::tracking::Use;
use crate::{Context, Driver, Error, ErrorKind, Function, Result, Stream};

const OBSERVED: u32 = 1;
const DEBUG: u32 = 2;

/// What a submission does.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the names say it")]
pub enum Work<'a> {
    Launch { function: &'a Function, grid: [u32; 3], block: [u32; 3], shared_bytes: u32 },
    Replay,
    Copy { name: &'static str, bytes: usize },
    Fill { bytes: usize },
}

/// Called right after a submission, with whether the driver took it.
pub type Submitted<'a> = Box<dyn FnOnce(bool) + 'a>;

/// Sees the work of a context's streams, except what is captured in a graph.
pub trait Observer: Any + Send + Sync {
    /// Called after the stream's waits and just before the work, with the context current. `raw`
    /// is the stream's handle.
    fn before<'a>(&'a self, stream: &'a Stream, raw: CUstream, work: Work<'a>) -> Submitted<'a>;
}

/// Who watches a context.
#[derive(Default)]
pub(crate) struct Watchers {
    active: AtomicU32,
    observer: RwLock<Option<Arc<dyn Observer>>>,
}

impl Watchers {
    fn set(&self, flag: u32, on: bool) {
        match on {
            true => self.active.fetch_or(flag, Ordering::Relaxed),
            false => self.active.fetch_and(!flag, Ordering::Relaxed),
        };
    }

    fn has(&self, flag: u32) -> bool {
        self.active.load(Ordering::Relaxed) & flag != 0
    }
}

/// In [debug mode](Context::set_debug_mode), the detail of an [`ErrorKind::DeviceFault`] that a
/// launch caused.
#[derive(Clone, Debug, thiserror::Error)]
#[error("kernel `{kernel}` faulted, with grid {grid:?} and block {block:?}: {cause}")]
#[non_exhaustive]
pub struct KernelFault {
    /// The kernel's name.
    pub kernel: String,
    /// The launch's blocks.
    pub grid: [u32; 3],
    /// The threads of each.
    pub block: [u32; 3],
    #[source]
    cause: Error,
}

impl Work<'_> {
    /// A copy that is named by where the two addresses lie.
    pub(crate) fn copy(context: &Context, from: u64, to: u64, bytes: usize) -> Self {
        let on_device = |at| context.lies_in(at, CUmemorytype::CU_MEMORYTYPE_DEVICE);
        let name = match (on_device(from), on_device(to)) {
            (true, true) => "copy device to device",
            (true, false) => "copy device to host",
            (false, true) => "copy host to device",
            (false, false) => "copy host to host",
        };
        Self::Copy { name, bytes }
    }

    fn blame(self, cause: Error) -> Error {
        match self {
            _ if cause.kind() != ErrorKind::DeviceFault => cause,
            Self::Launch { function, grid, block, .. } => {
                let fault = KernelFault { kernel: function.name().into(), grid, block, cause };
                Error::new(ErrorKind::DeviceFault, fault)
            }
            _ => cause,
        }
    }
}

impl Context {
    /// Switches debug mode, in which each launch and graph replay of the context waits for its
    /// stream. A fault is then the error of the launch that caused it, with a [`KernelFault`].
    pub fn set_debug_mode(&self, on: bool) {
        self.0.watchers.set(DEBUG, on);
    }

    /// Whether [debug mode](Self::set_debug_mode) is on.
    pub fn debug_mode(&self) -> bool {
        self.0.watchers.has(DEBUG)
    }

    /// Installs the observer, unless there is one, and says whether it did.
    #[doc(hidden)]
    pub fn attach_observer(&self, observer: Arc<dyn Observer>) -> bool {
        let mut place = self.0.watchers.observer.write();
        let vacant = place.is_none();
        place.get_or_insert(observer);
        self.0.watchers.set(OBSERVED, true);
        vacant
    }

    #[doc(hidden)]
    pub fn detach_observer(&self) -> Option<Arc<dyn Observer>> {
        let mut place = self.0.watchers.observer.write();
        self.0.watchers.set(OBSERVED, false);
        place.take()
    }

    #[doc(hidden)]
    pub fn observer(&self) -> Option<Arc<dyn Observer>> {
        // In a forked child the lock may be held for ever.
        let present = self.0.watchers.has(OBSERVED) && self.driver().is_usable();
        present.then(|| self.0.watchers.observer.read().clone())?
    }

    /// All that watching costs while it is off.
    #[inline(always)]
    pub(crate) fn is_watched(&self) -> bool {
        self.0.watchers.has(OBSERVED | DEBUG)
    }
}

impl Stream {
    /// As [`Stream::submit`], for work that the profiler and debug mode see.
    #[inline]
    pub(crate) fn submit_as<'a>(
        &self,
        describe: impl FnOnce() -> Work<'a>,
        uses: &[Use<'_>],
        work: impl FnOnce(&Driver, CUstream) -> Result<(), CallError>,
    ) -> Result<()> {
        self.submit(uses, |driver, raw| self.watched(describe, raw, || work(driver, raw)))?
    }

    /// Runs `work` within a submission. The inner error is one that debug mode met by waiting.
    #[inline]
    pub(crate) fn watched<'a>(
        &self,
        describe: impl FnOnce() -> Work<'a>,
        raw: CUstream,
        work: impl FnOnce() -> Result<(), CallError>,
    ) -> Result<Result<()>, CallError> {
        if !self.context().is_watched() || self.is_capturing() {
            return work().map(Ok);
        }
        let (context, described) = (self.context(), describe());
        let waits = context.debug_mode() && matches!(described, Work::Launch { .. } | Work::Replay);
        // So that an earlier fault is not laid on this work.
        if waits && let Err(error) = self.synchronize() {
            return Ok(Err(error));
        }
        let observer = context.observer();
        let submitted = observer.as_ref().map(|observer| observer.before(self, raw, described));
        let outcome = work();
        // Unwinding would skip the wait that ends a copy of a borrowed slice.
        contain_panic(|| submitted.into_iter().for_each(|submitted| submitted(outcome.is_ok())));
        outcome?;
        Ok(if waits { self.synchronize().map_err(|error| described.blame(error)) } else { Ok(()) })
    }
}
