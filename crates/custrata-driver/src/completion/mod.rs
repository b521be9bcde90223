//! Futures for GPU work, and closures that run after it. Neither holds up a stream.

mod handle;
mod wait_condition;

pub use self::handle::{Completion, Promise};
use self::wait_condition::WaitCondition;
use crate::core::cleanup::boxed;
use crate::core::tracking::Access;
use crate::kind::HostVisible;
use crate::{Buffer, Checkpoint, Error, ErrorKind, Event, Pod, Result, Stream, View};

impl Stream {
    /// Completes when the work so far is done: [`synchronize`](Self::synchronize) as a future.
    ///
    /// # Cancel safety
    /// Dropping it changes nothing: the work goes on.
    #[must_use = "it only waits if it is awaited"]
    pub fn done(&self) -> Completion<()> {
        WaitCondition::done(self.wait_condition())
    }

    /// Runs `closure` on a background thread once the work so far is done. Later work does not
    /// wait for it, and it may call CUDA, block or panic without harm to any other.
    ///
    /// Closures can run at the same time, so they finish in any order. A panic becomes an
    /// [`ErrorKind::Other`]. If the work faults, the closure is dropped without being called, and
    /// the result is the fault.
    ///
    /// ```
    /// # let driver = custrata_sim::Simulator::new().driver();
    /// # let stream = custrata_driver::Device::new(&driver, 0)?.new_stream()?;
    /// let mut results = stream.context().alloc_pinned::<u32>(4)?;
    /// stream.fill(&mut results, 5)?;
    /// let sum = stream.then(move || results.read().map(|all| all.iter().sum::<u32>()))?;
    /// assert_eq!(sum.wait()??, 20);
    /// # Ok::<(), custrata_driver::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the closure cannot be queued, as during a capture. The call says so itself, since the
    /// completion need not be kept.
    ///
    /// # Cancel safety
    /// If the completion is dropped, the closure still runs, and its result is dropped.
    pub fn then<T: Send + 'static>(
        &self,
        closure: impl FnOnce() -> T + Send + 'static,
    ) -> Result<Completion<T>> {
        self.wait_condition()?.then(closure)
    }

    /// [`download`](Self::download) as a future. It gives the values as they are after the work so
    /// far, and the buffer may be written or dropped at once.
    ///
    /// Until it completes, it holds a copy on the device, from [`alloc`](Self::alloc). To avoid
    /// that copy, [`copy`](Self::copy) into a pinned buffer and await [`Buffer::readable`].
    ///
    /// # Cancel safety
    /// Dropping it loses only the values. They are not fetched, unless that has begun.
    #[must_use = "the values are lost unless it is awaited"]
    pub fn download_async<T: Pod + Send>(
        &self,
        from: &impl View<Element = T>,
    ) -> Completion<Vec<T>> {
        Completion::started_by(|| {
            self.forbid_in_capture("a download", "copy into a pinned buffer")?;
            let from = from.as_slice();
            let mut snapshot = self.alloc(from.len())?;
            self.copy(&from, &mut snapshot)?;
            let side = self.side_stream()?.clone();
            self.wait_condition()?.run(move |promise| match promise.is_wanted() {
                true => side.download(&snapshot),
                false => Ok(Vec::new()),
            })
        })
    }

    fn wait_condition(&self) -> Result<WaitCondition<'_>> {
        self.forbid_in_capture("a future or a closure", "ask for it after each replay")?;
        // Waiters with no work between them share an event, so they never fill the stream's queue.
        let timeline = self.timeline();
        let end = || if timeline.is_shared() { self.now() } else { timeline.last_point() };
        WaitCondition::after(self.context(), || Ok(end().into()))
    }
}

impl Checkpoint {
    /// Completes when the work before it is done.
    ///
    /// # Cancel safety
    /// Dropping it changes nothing: the work goes on.
    #[must_use = "it only waits if it is awaited"]
    pub fn done(&self) -> Completion<()> {
        WaitCondition::done(self.wait_condition())
    }

    /// As [`Stream::then`], once the work before the checkpoint is done.
    ///
    /// # Cancel safety
    /// If the completion is dropped, the closure still runs, and its result is dropped.
    pub fn then<T: Send + 'static>(
        &self,
        closure: impl FnOnce() -> T + Send + 'static,
    ) -> Result<Completion<T>> {
        self.wait_condition()?.then(closure)
    }

    fn wait_condition(&self) -> Result<WaitCondition<'_>> {
        let timeline = self.point().timeline();
        if timeline.is_captured() {
            let message = "a checkpoint of a capture is never reached; make one after the replay";
            return Err(Error::new(ErrorKind::NotAllowed, message));
        }
        WaitCondition::after(timeline.context(), || Ok(self.point().clone().into()))
    }
}

impl Event {
    /// Completes when the work before its latest record is done. The event may be dropped, or
    /// recorded again by [`Stream::record`], meanwhile. A new record by another library or process
    /// takes the place of the awaited one.
    ///
    /// # Cancel safety
    /// Dropping it changes nothing: the work goes on.
    #[must_use = "it only waits if it is awaited"]
    pub fn done(&self) -> Completion<()> {
        WaitCondition::done(self.wait_condition())
    }

    /// As [`Stream::then`], once the work that [`done`](Self::done) waits for is done.
    ///
    /// # Cancel safety
    /// If the completion is dropped, the closure still runs, and its result is dropped.
    pub fn then<T: Send + 'static>(
        &self,
        closure: impl FnOnce() -> T + Send + 'static,
    ) -> Result<Completion<T>> {
        self.wait_condition()?.then(closure)
    }

    fn wait_condition(&self) -> Result<WaitCondition<'_>> {
        WaitCondition::new(self.context(), || Ok(boxed([self.latest_record()?])))
    }
}

impl<T: Pod, Kind: HostVisible> Buffer<T, Kind> {
    /// Completes when the writes so far are done, on every stream. [`read`](Self::read) then does
    /// not block, unless the buffer has been written again.
    ///
    /// # Cancel safety
    /// Dropping it changes nothing: the work goes on, and the buffer stays ordered after it.
    #[must_use = "it only waits if it is awaited"]
    pub fn readable(&self) -> Completion<()> {
        self.accessible(Access::Read)
    }

    /// Completes when all uses so far are done, on every stream. [`write`](Self::write) then does
    /// not block, unless the buffer has been used again.
    ///
    /// # Cancel safety
    /// Dropping it changes nothing: the work goes on, and the buffer stays ordered after it.
    #[must_use = "it only waits if it is awaited"]
    pub fn writable(&self) -> Completion<()> {
        self.accessible(Access::Write)
    }

    fn accessible(&self, access: Access) -> Completion<()> {
        WaitCondition::done(WaitCondition::after(self.context(), || self.host_conflicts(access)))
    }
}
