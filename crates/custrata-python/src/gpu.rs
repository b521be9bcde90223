//! What a runtime's Python objects share: its private streams, and the ways to wait.

use std::cell::Cell;
use std::mem;
use std::ops::Deref;
use std::sync::Arc;

use custrata::plumbing::sync::{AtomicBool, AtomicUsize, Mutex, Ordering};
use custrata::plumbing::{BlockingPool, Pending, Promise, Use, interrupt};
use custrata::sys::process::delaying_exit;
use custrata::{Context, Error, ErrorKind, Event, EventFlags, Function, Result, Runtime, Stream};
use pyo3::prelude::*;

use crate::error::{detached, is_runtime_error};
use crate::gil::release_dropped;
use crate::memory::LentMemory;
use crate::signals::detached_until_ctrl_c;
use crate::write_detection::Hasher;

thread_local! {
    /// Whether Python has called us on this thread. If so, the thread is not one of the driver's
    /// callback threads, where driver calls are forbidden.
    static HAS_CALLED: Cell<bool> = const { Cell::new(false) };
}

pub(crate) struct Gpu {
    pub(crate) runtime: Runtime,
    /// The stream for allocations, and for work whose caller names no stream.
    pub(crate) work: Stream,
    /// A stream for copies and hashes that are ready to run, so that none holds up another.
    pub(crate) downloads: Stream,
    /// The stream that waits for each fence, and so for all of the context's work.
    pub(crate) fences: Stream,
    /// `None` if the driver cannot record a whole context.
    fence_event: Option<Mutex<Event>>,
    /// Without `fence_event`, a thread here synchronizes the context for Python's main thread.
    waiter: BlockingPool,
    /// Loans that have ended, and have yet to be fenced.
    ended_loans: Mutex<Vec<LentMemory>>,
    fencing: Mutex<()>,
    is_closed: AtomicBool,
    handles: AtomicUsize,
    calls_in_progress: AtomicUsize,
    pub(crate) gather: Mutex<Option<Function>>,
    pub(crate) hasher: Arc<Hasher>,
}

/// A counted reference, held by each Python object that can still make a call. When the last one
/// is dropped, no later call will fence the ended loans, so that is done then.
pub(crate) struct GpuHandle(Arc<Gpu>);

impl GpuHandle {
    pub(crate) fn new(gpu: &Arc<Gpu>) -> Self {
        gpu.handles.fetch_add(1, Ordering::SeqCst);
        Self(gpu.clone())
    }
}

impl Deref for GpuHandle {
    type Target = Arc<Gpu>;

    fn deref(&self) -> &Arc<Gpu> {
        &self.0
    }
}

impl Drop for GpuHandle {
    fn drop(&mut self) {
        let is_last = self.handles.fetch_sub(1, Ordering::SeqCst) == 1;
        if is_last && self.is_usable() && !self.ended_loans.lock().is_empty() {
            self.fence_ended_loans_soon();
        }
    }
}

pub(crate) fn closed() -> Error {
    Error::new(ErrorKind::ShutDown, "the runtime has been closed; make a new one")
}

struct InProgress<'a>(&'a AtomicUsize);

impl Drop for InProgress<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::SeqCst);
    }
}

impl Gpu {
    pub(crate) fn new(runtime: Runtime) -> Result<Arc<Self>> {
        let context = runtime.context();
        let new_event = || context.new_event(EventFlags::DISABLE_TIMING).map(Mutex::new);
        let work = runtime.device_pool().new_stream()?;
        let (downloads, fences) = (context.new_stream()?, context.new_stream()?);
        Ok(Arc::new(Self {
            hasher: Hasher::new([work.clone(), fences.clone(), downloads.clone()]),
            work,
            downloads,
            fences,
            fence_event: context.driver().has("cuCtxRecordEvent").then(new_event).transpose()?,
            waiter: BlockingPool::elastic("custrata-wait"),
            ended_loans: Mutex::default(),
            fencing: Mutex::default(),
            is_closed: AtomicBool::new(false),
            handles: AtomicUsize::new(0),
            calls_in_progress: AtomicUsize::new(0),
            gather: Mutex::default(),
            runtime,
        }))
    }

    pub(crate) fn context(&self) -> &Context {
        self.runtime.context()
    }

    /// False in a forked child, where any lock may be held for ever.
    pub(crate) fn is_usable(&self) -> bool {
        self.runtime.driver().is_usable()
    }

    /// Waits for the device, and frees all that no view or other library's array holds.
    pub(crate) fn close(&self, py: Python<'_>) -> PyResult<()> {
        if !self.is_usable() {
            return Ok(());
        }
        let waited = self.wait(py, || self.fence(&[]));
        self.is_closed.store(true, Ordering::SeqCst);
        // After a signal the device may still be busy, and freeing would wait for it.
        let is_idle = waited.as_ref().err().is_none_or(|error| is_runtime_error(py, error));
        py.detach(|| {
            if is_idle {
                self.fence_ended_loans();
            }
            self.runtime.storage().close();
            self.runtime.end_profile();
            if is_idle {
                self.trim();
            }
        });
        waited
    }

    pub(crate) fn trim(&self) -> usize {
        let pools = &self.runtime;
        pools.device_pool().trim() + pools.pinned_pool().trim() + pools.host_pool().trim()
    }

    /// Runs `work` without the GIL. Whatever takes a lock or calls the driver goes through here.
    /// Ctrl-C ends its waits for the GPU.
    pub(crate) fn run<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce() -> Result<T> + Send,
    ) -> PyResult<T> {
        self.run_without_fencing(py, || {
            self.calls_in_progress.fetch_add(1, Ordering::SeqCst);
            let _in_progress = InProgress(&self.calls_in_progress);
            self.fence_ended_loans();
            work()
        })
    }

    /// As [`Gpu::run`], but without fencing ended loans. Use this for work that needs no memory;
    /// it is safe during a capture.
    pub(crate) fn run_without_fencing<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce() -> Result<T> + Send,
    ) -> PyResult<T> {
        if self.is_usable() {
            release_dropped(py);
        }
        detached_until_ctrl_c(py, || {
            if self.is_closed.load(Ordering::SeqCst) {
                return Err(closed());
            }
            if !self.is_usable() {
                let message = "CUDA does not work in a forked child or during exit; start \
                               processes with the \"spawn\" method";
                return Err(Error::new(ErrorKind::ShutDown, message));
            }
            HAS_CALLED.set(true);
            // A daemon thread may be here when the process exits.
            delaying_exit(work)
        })
    }

    /// Waits for the work that `find` names, without the GIL. A signal's exception ends the wait.
    pub(crate) fn wait(
        &self,
        py: Python<'_>,
        find: impl FnOnce() -> Result<Pending> + Send,
    ) -> PyResult<()> {
        let start = || {
            let pending = find()?;
            if pending.is_done()? {
                return Ok(None);
            }
            pending.record_events()?;
            let (promise, completion) = Promise::new();
            self.context().device().cleanup().when_done(pending, |outcome| promise.settle(outcome));
            Ok(Some(completion))
        };
        let Some(mut completion) = self.run(py, start)? else { return Ok(()) };
        while !py.detach(|| completion.wait_timeout(interrupt::INTERVAL)) {
            py.check_signals()?;
        }
        detached(py, || completion.wait())
    }

    /// Counts all work in the context so far, whoever queued it, as these uses.
    ///
    /// Lent memory needs the whole context: the consumer may have used any stream, and may have
    /// destroyed the one that it named. Before CUDA 12.5 this blocks until the work is done.
    pub(crate) fn fence(&self, uses: &[Use<'_>]) -> Result<Pending> {
        let Some(event) = &self.fence_event else {
            return self.synchronize().map(|()| Pending::new());
        };
        let event = event.lock();
        // SAFETY: the context, its event and the stream are alive.
        self.fences.submit(uses, |driver, stream| unsafe {
            driver.cuCtxRecordEvent(self.context().as_raw(), event.as_raw())?;
            driver.cuStreamWaitEvent(stream, event.as_raw(), 0)
        })?;
        Ok(self.fences.checkpoint()?.point().clone().into())
    }

    /// `cuCtxSynchronize` cannot be interrupted, so an interruptible thread runs it on `waiter`.
    fn synchronize(&self) -> Result<()> {
        if !interrupt::is_possible() {
            return self.context().synchronize();
        }
        let ((promise, mut completion), context) = (Promise::new(), self.context().clone());
        self.waiter.spawn(move || promise.settle(context.synchronize()))?;
        interrupt::check()?;
        while !completion.wait_timeout(interrupt::INTERVAL) {
            interrupt::check()?;
        }
        completion.wait()
    }

    /// Ends a loan, from a DLPack deleter or a dropped buffer.
    ///
    /// That may happen during a graph capture, which a fence would invalidate and which the driver
    /// cannot be asked about. So the fence is left to the next call. It happens sooner if no call
    /// can come, or if a call in progress or the library that owns the memory may need it.
    pub(crate) fn end_loan(self: &Arc<Self>, lent: LentMemory) {
        if !self.is_usable() {
            return;
        }
        let is_foreign = lent.is_foreign();
        self.ended_loans.lock().push(lent);
        if is_foreign || self.is_in_a_call() || self.handles.load(Ordering::SeqCst) == 0 {
            self.fence_ended_loans_soon();
        }
    }

    fn is_in_a_call(&self) -> bool {
        self.calls_in_progress.load(Ordering::SeqCst) > 0
    }

    /// Fences the ended loans now, or on the cleanup thread. This never waits for the GPU, since a
    /// deleter may run with the GIL or in a driver callback.
    fn fence_ended_loans_soon(self: &Arc<Self>) {
        // A call of this very thread may hold the locks that fencing takes.
        if HAS_CALLED.get() && self.fence_event.is_some() && !self.is_in_a_call() {
            return self.fence_ended_loans();
        }
        let gpu = self.clone();
        self.context().device().cleanup().defer(Pending::new(), move || gpu.fence_ended_loans());
    }

    /// Fences the loans that have ended, which releases their memory.
    pub(crate) fn fence_ended_loans(&self) {
        let _one_at_a_time = self.fencing.lock();
        let mut loans = mem::take(&mut *self.ended_loans.lock());
        loans.retain(|lent| !lent.fence_consumer());
        self.ended_loans.lock().append(&mut loans);
    }
}
