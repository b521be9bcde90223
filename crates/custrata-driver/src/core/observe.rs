//! Watching a context's launches and copies: the profiler's hook, and debug mode.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use custrata_sys::{CUmemorytype, CUstream, CallError};

use super::extensions::Extension;
use crate::base::fork::ForkGuard;
use crate::base::panics::contain_panic;
use crate::base::sync::{Ordering, RwLock};
use crate::core::tracking::Use;
use crate::{Context, Driver, Error, ErrorKind, Result, Stream};

const OBSERVED: u32 = 1;
const DEBUG: u32 = 2;

/// What a submission does.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the names say it")]
pub enum Work<'a> {
    Launch { function: &'a dyn LaunchedKernel, grid: [u32; 3], block: [u32; 3], shared_bytes: u32 },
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

/// A launched `Function`, which this layer knows only by name.
pub trait LaunchedKernel: Any + fmt::Debug {
    /// The kernel's name.
    fn name(&self) -> &str;
}

#[derive(Default)]
struct ObserverSlot(ForkGuard<RwLock<Option<Arc<dyn Observer>>>>);

impl Extension for ObserverSlot {}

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
    /// The threads of each block.
    pub block: [u32; 3],
    #[source]
    cause: Error,
}

impl Work<'_> {
    /// A copy, named after the kinds of memory at its two addresses.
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

    fn attribute_fault(self, cause: Error) -> Error {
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
        self.set_watcher(DEBUG, on);
    }

    /// Whether [debug mode](Self::set_debug_mode) is on.
    pub fn debug_mode(&self) -> bool {
        self.has_watcher(DEBUG)
    }

    /// Installs the observer unless there is one already, and returns whether it did.
    #[doc(hidden)]
    pub fn attach_observer(&self, observer: Arc<dyn Observer>) -> bool {
        let Some(mut slot) = self.observer_slot().map(RwLock::write) else { return false };
        let vacant = slot.is_none();
        slot.get_or_insert(observer);
        self.set_watcher(OBSERVED, true);
        vacant
    }

    #[doc(hidden)]
    pub fn detach_observer(&self) -> Option<Arc<dyn Observer>> {
        let mut slot = self.observer_slot()?.write();
        self.set_watcher(OBSERVED, false);
        slot.take()
    }

    #[doc(hidden)]
    pub fn observer(&self) -> Option<Arc<dyn Observer>> {
        self.has_watcher(OBSERVED).then(|| self.observer_slot()?.read().clone())?
    }

    fn observer_slot(&self) -> Option<&RwLock<Option<Arc<dyn Observer>>>> {
        self.extension::<ObserverSlot>().0.get()
    }

    fn set_watcher(&self, flag: u32, on: bool) {
        match on {
            true => self.0.watchers.fetch_or(flag, Ordering::Relaxed),
            false => self.0.watchers.fetch_and(!flag, Ordering::Relaxed),
        };
    }

    #[inline(always)]
    fn has_watcher(&self, flags: u32) -> bool {
        self.0.watchers.load(Ordering::Relaxed) & flags != 0
    }

    /// Whether the profiler or debug mode is on. This load is all that they cost while off.
    #[inline(always)]
    pub(crate) fn is_watched(&self) -> bool {
        self.has_watcher(OBSERVED | DEBUG)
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
        // Wait first, so that an earlier fault is not attributed to this work.
        if waits && let Err(error) = self.synchronize() {
            return Ok(Err(error));
        }
        let observer = context.observer();
        let submitted = observer.as_ref().map(|observer| observer.before(self, raw, described));
        let outcome = work();
        // Unwinding would skip the wait that ends a copy of a borrowed slice.
        contain_panic(|| submitted.into_iter().for_each(|submitted| submitted(outcome.is_ok())));
        outcome?;
        Ok(if waits {
            self.synchronize().map_err(|error| described.attribute_fault(error))
        } else {
            Ok(())
        })
    }
}
