//! Going through a list of steps, with the next ones already on their way.

mod list;
mod window;

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{self, Poll, ready};

use custrata_driver::{Result, Stream};

use self::list::StepList;
use self::window::Window;
use super::{OnDevice, WorkingSet};
use crate::api::objects::Guard;
use crate::engine::{AccessRequest, Acquisition, Lease, Leases, ObjectHandle, Timeout};
use crate::{Lend, Storage};

/// Bounds the time under the lock where objects are resident or tiny.
const MOST_USES_AHEAD: usize = 4096;

/// Makes a step's guards, given its place in the list.
type Assemble<'a, G> = dyn Fn(usize, &mut dyn Iterator<Item = Lease>) -> G + Send + Sync + 'a;

/// An iterator of guards, from [`Storage::scan`], [`Storage::scan_mut`] or [`Storage::scan_sets`].
/// It owns handles of its objects.
///
/// A step that cannot be acquired gives an error, and the scan can go on with the next.
#[must_use = "iterators are lazy"]
pub struct Scan<'a, G> {
    /// The request of the step that is being awaited. It is dropped before the objects.
    acquisition: Acquisition,
    list: StepList,
    assemble: Box<Assemble<'a, G>>,
    /// Steps are counted through all passes.
    next: usize,
    passes: usize,
    window: Window,
}

impl Storage {
    /// Acquires each of `parts` in turn for reading on the stream's device, and fetches ahead, so
    /// that transfers overlap the work on earlier parts. Drop each guard before taking the next.
    ///
    /// As much as fits stays on the device for the next pass, or the next scan of the same list.
    /// An object may be in the list more than once, and in several scans at a time.
    pub fn scan<'a, O: Lend<OnDevice> + 'a>(
        &self,
        parts: impl IntoIterator<Item = &'a O>,
        stream: &Stream,
    ) -> Scan<'static, O::Guard> {
        Scan::of_objects(self, parts.into_iter().map(|part| &part.0), stream)
    }

    /// As [`scan`](Self::scan), for writing. Write-backs overlap uploads and kernels.
    pub fn scan_mut<'a, O: Lend<OnDevice> + 'a>(
        &self,
        parts: impl IntoIterator<Item = &'a O>,
        stream: &Stream,
    ) -> Scan<'static, O::GuardMut> {
        Scan::of_objects(self, parts.into_iter().map(|part| &part.0), stream)
    }

    /// As [`scan`](Self::scan), where each step is a [`WorkingSet`], such as a layer's tensors or a
    /// partition's columns. An object may be in several steps.
    pub fn scan_sets<'a, W: WorkingSet<OnDevice> + 'a>(
        &self,
        steps: impl IntoIterator<Item = W>,
        stream: &Stream,
    ) -> Scan<'a, W::Guards> {
        let (sets, mut requests) = (Vec::from_iter(steps), Vec::new());
        let mut append = |set| {
            W::requests(set, &mut requests);
            requests.len()
        };
        let ends = sets.iter().map(&mut append).collect();
        let list = StepList::new(self, requests, ends, stream);
        Scan::new(list, Box::new(move |step, leases| sets[step].guards(leases)))
    }
}

impl<G: Guard> Scan<'static, G> {
    fn of_objects<'a>(
        storage: &Storage,
        handles: impl Iterator<Item = &'a Arc<ObjectHandle>>,
        stream: &Stream,
    ) -> Self {
        let requests = Vec::from_iter(handles.map(|it| AccessRequest::new(it, G::IS_UNIQUE)));
        let ends = (1..=requests.len()).collect();
        Self::new(
            StepList::new(storage, requests, ends, stream),
            Box::new(|_, leases| G::next(leases)),
        )
    }
}

impl<'a, G> Scan<'a, G> {
    fn new(list: StepList, assemble: Box<Assemble<'a, G>>) -> Self {
        let acquisition = Acquisition::new(list.engine.clone(), Some(list.context.clone()));
        Self { acquisition, list, assemble, next: 0, passes: 1, window: Window::new() }
    }

    /// Plans for a caller that still holds the guards of this many earlier steps when it takes the
    /// next, so that they evict neither what is kept nor what is prefetched. The default is 0.
    pub fn held_steps(mut self, steps: usize) -> Self {
        self.list.reservations.spare_steps = steps.min(self.list.ends.len());
        self.replan()
    }

    /// Leaves this much of the device's budget to objects outside the list, such as pinned ones.
    pub fn reserved_bytes(mut self, bytes: usize) -> Self {
        self.list.reservations.held_bytes = bytes;
        self.replan()
    }

    /// Prefetches this far ahead even if the steps are small, which keeps the link busy for a caller
    /// that pauses between steps. At most a sixteenth of the budget counts, and less if the space
    /// would be better spent on keeping objects for their next use.
    pub fn prefetch_bytes(mut self, bytes: usize) -> Self {
        self.list.reservations.ahead_bytes = bytes;
        self.replan()
    }

    fn replan(mut self) -> Self {
        self.list.replan();
        self
    }

    /// Goes through the list this many times, fetching ahead from one pass into the next.
    pub fn passes(self, passes: usize) -> Self {
        Self { passes, ..self }
    }

    fn left(&self) -> usize {
        self.list.ends.len().saturating_mul(self.passes).saturating_sub(self.next)
    }

    /// As [`next`](Iterator::next), without blocking. Like any awaited acquire, it also waits for
    /// capacity that guards hold.
    ///
    /// # Cancel safety
    /// Dropping the future skips no step.
    pub async fn next_async(&mut self) -> Option<Result<G>> {
        poll_fn(|context| self.poll_next(context)).await
    }

    /// [`next_async`](Self::next_async) as a poll, for a `Stream` of the `futures` crate.
    pub fn poll_next(&mut self, context: &mut task::Context<'_>) -> Poll<Option<Result<G>>> {
        if self.left() == 0 {
            return Poll::Ready(None);
        }
        let requests = self.list.requests(self.next, self.window.pace);
        let leases = ready!(self.acquisition.poll(&{ requests }, context.waker()));
        Poll::Ready(Some(self.finish_step(leases, false)))
    }

    /// Only a caller that `may_block` queues copies itself.
    fn finish_step(&mut self, leases: Result<Leases>, may_block: bool) -> Result<G> {
        let (list, step) = (&self.list, self.next);
        self.next += 1;
        let (leases, places) = (leases?, list.places(step));
        let next = step / list.ends.len() * list.uses.len() + places.end;
        // One pass ahead would come round to the objects that are held now.
        let reach = (list.uses.len() - places.len()).min(MOST_USES_AHEAD);
        let end = list.uses.len().saturating_mul(self.passes).min(next + reach);
        self.window.advance(list, next..end, list.plan.ahead(step), may_block)?;
        self.window.decode_ahead(list, next..end, may_block)?;
        let guards = (self.assemble)(step % list.ends.len(), &mut leases.into_iter());
        if self.next.is_multiple_of(list.ends.len()) && self.left() > 0 {
            self.list.replan_if_sizes_changed();
        }
        Ok(guards)
    }
}

impl<G> Iterator for Scan<'_, G> {
    type Item = Result<G>;

    fn next(&mut self) -> Option<Result<G>> {
        self.acquisition.cancel();
        let (list, pace) = (&self.list, self.window.pace);
        let requests = (self.left() > 0).then(|| list.requests(self.next, pace))?;
        let leases = list.engine.acquire(&{ requests }, Some(&list.context), Timeout::Never);
        Some(self.finish_step(leases, true))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.left(), Some(self.left()))
    }
}

impl<G> ExactSizeIterator for Scan<'_, G> {}

impl<G> fmt::Debug for Scan<'_, G> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Scan(step {} of {})", self.next, self.next.saturating_add(self.left()))
    }
}
