//! What a runtime's Python objects share: its private streams, and the ways to wait.

use std::cell::Cell;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use custrata::plumbing::sync::Mutex;
use custrata::plumbing::{Pending, Promise, Use};
use custrata::{Context, Error, ErrorKind, Event, EventFlags, Function, Result, Runtime, Stream};
use pyo3::prelude::*;

use crate::error::detached;
use crate::memory::Claim;
use crate::watch::Hasher;

/// How often a wait looks for Ctrl-C.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(20);

thread_local! {
    /// A thread that has called us is not one of the driver's, where no driver call is allowed.
    static HAS_CALLED: Cell<bool> = const { Cell::new(false) };
}

pub(crate) struct Gpu {
    pub(crate) runtime: Runtime,
    /// Allocates, and takes the work for which the caller names no stream.
    pub(crate) work: Stream,
    /// Gets only copies and hashes that are ready to run, so that none holds up another.
    pub(crate) downloads: Stream,
    /// Follows all of the context's work, other libraries' too.
    pub(crate) fences: Stream,
    /// `None` if the driver cannot record a whole context.
    fence_event: Option<Mutex<Event>>,
    /// Loans that ended where no fence could be made.
    overdue: Mutex<Vec<Claim>>,
    settling: Mutex<()>,
    pub(crate) gather: Mutex<Option<Function>>,
    pub(crate) hasher: Arc<Hasher>,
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
            overdue: Mutex::default(),
            settling: Mutex::default(),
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

    /// Runs `work` without the GIL. Whatever takes a lock or calls the driver goes through here.
    pub(crate) fn run<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce() -> Result<T> + Send,
    ) -> PyResult<T> {
        detached(py, || {
            if !self.is_usable() {
                let message = "CUDA does not work in a forked child or during exit; start \
                               processes with the \"spawn\" method";
                return Err(Error::new(ErrorKind::ShutDown, message));
            }
            HAS_CALLED.set(true);
            self.settle_overdue();
            work()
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
            pending.mark()?;
            let (promise, completion) = Promise::new();
            self.context().device().cleanup().when_done(pending, |outcome| promise.settle(outcome));
            Ok(Some(completion))
        };
        let Some(mut completion) = self.run(py, start)? else { return Ok(()) };
        while !py.detach(|| completion.wait_timeout(SIGNAL_INTERVAL)) {
            py.check_signals()?;
        }
        detached(py, || completion.wait())
    }

    /// Counts all work in the context so far, whoever queued it, as these uses.
    ///
    /// No less will do for lent memory: the borrower may have used any stream, and may have
    /// destroyed the one that it named. Before CUDA 12.5 this blocks until the work is done.
    pub(crate) fn fence(&self, uses: &[Use<'_>]) -> Result<Pending> {
        let Some(event) = &self.fence_event else {
            return self.context().synchronize().map(|()| Pending::new());
        };
        let event = event.lock();
        // SAFETY: the context, its event and the stream are alive.
        self.fences.submit(uses, |driver, stream| unsafe {
            driver.cuCtxRecordEvent(self.context().as_raw(), event.as_raw())?;
            driver.cuStreamWaitEvent(stream, event.as_raw(), 0)
        })?;
        Ok(self.fences.checkpoint()?.point().clone().into())
    }

    /// Ends a loan. It never waits, since a deleter may run with the GIL or in a driver callback.
    pub(crate) fn take_back(self: &Arc<Self>, claim: Claim) {
        let may_fence = HAS_CALLED.get() && self.fence_event.is_some();
        if !self.is_usable() || (may_fence && claim.cover()) {
            return;
        }
        self.overdue.lock().push(claim);
        let gpu = self.clone();
        self.context().device().cleanup().defer(Pending::new(), move || gpu.settle_overdue());
    }

    fn settle_overdue(&self) {
        let _alone = self.settling.lock();
        let mut claims = mem::take(&mut *self.overdue.lock());
        claims.retain(|claim| !claim.cover());
        self.overdue.lock().append(&mut claims);
    }
}
