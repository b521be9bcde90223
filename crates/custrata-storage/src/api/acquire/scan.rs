//! Going through a list of steps, with the next ones already on their way.

use std::collections::VecDeque;
use std::fmt;
use std::future::poll_fn;
use std::ops::Range;
use std::sync::Arc;
use std::task::{self, Poll, ready};

use custrata_driver::{Context, Result, Stream};
use smallvec::SmallVec;

use super::{OnDevice, WorkingSet};
use crate::api::objects::Guard;
use crate::core::policy::ScanPlan;
use crate::core::{Member, Members, Prefetch, Reuse, TierId};
use crate::engine::{AccessRequest, Acquisition, Engine, Handle, Lease, Leases, Locked, Timeout};
use crate::{Lend, Storage};

/// Objects are fetched in batches of about this size; larger ones go alone.
const BATCH_BYTES: usize = 4 << 20;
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
    /// Of the step that is being awaited. It is dropped before the objects.
    acquisition: Acquisition,
    list: List,
    assemble: Box<Assemble<'a, G>>,
    /// Steps are counted through all passes.
    next: usize,
    passes: usize,
    window: Window,
}

/// The steps, one after another.
struct List {
    engine: Arc<Engine>,
    context: Context,
    uses: Vec<(Arc<Handle>, Member)>,
    /// Where each step's uses end.
    ends: Vec<usize>,
    plan: ScanPlan,
}

/// What the caller needs of the device's budget, beyond the present step.
#[derive(Clone, Copy, Default)]
struct Room {
    /// Earlier steps, which it releases late.
    spare_steps: usize,
    /// Objects that are not in the list.
    held_bytes: usize,
    ahead_bytes: usize,
}

/// What has been fetched ahead. Uses are counted through all passes.
struct Window {
    /// The first use that has not been prepared for.
    prepared: usize,
    /// The uses that take up room, with the bytes that had entered before each.
    uses: VecDeque<(usize, u64)>,
    entered_bytes: u64,
    batch_bytes: usize,
    /// The table's clock and the count of uses at the first step.
    start: Option<(u64, usize)>,
    /// The clock's ticks for each use since.
    pace: u64,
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
        let list = List::new(self, requests, ends, stream);
        Scan::new(list, Box::new(move |step, leases| sets[step].guards(leases)))
    }
}

impl<G: Guard> Scan<'static, G> {
    fn of_objects<'a>(
        storage: &Storage,
        handles: impl Iterator<Item = &'a Arc<Handle>>,
        stream: &Stream,
    ) -> Self {
        let requests = Vec::from_iter(handles.map(|it| AccessRequest::new(it, G::IS_UNIQUE)));
        let ends = (1..=requests.len()).collect();
        Self::new(List::new(storage, requests, ends, stream), Box::new(|_, leases| G::next(leases)))
    }
}

impl List {
    fn new(storage: &Storage, all: Vec<AccessRequest>, ends: Vec<usize>, stream: &Stream) -> Self {
        let (engine, context) = (storage.engine.clone(), stream.context().clone());
        let uses = Vec::from_iter(all.iter().map(|one| (one.handle.clone(), one.member)));
        let plan = Self::plan(&engine, &context, &uses, &ends, Room::default());
        Self { engine, context, uses, ends, plan }
    }

    fn plan(
        engine: &Arc<Engine>,
        context: &Context,
        uses: &[(Arc<Handle>, Member)],
        ends: &[usize],
        room: Room,
    ) -> ScanPlan {
        // Each acquire reports whatever fails here.
        let budget =
            engine.lock().and_then(|it| Ok(it.table.tiers[it.tier_of(context)?].soft_limit));
        let objects = Vec::from_iter(uses.iter().map(|(it, _)| (it.id, it.device_bytes)));
        // An upload and a kernel, and for a writer a write-back.
        let stages = 2 + u64::from(uses.iter().any(|(_, member)| member.is_unique));
        let budget = budget.unwrap_or(0).saturating_sub(room.held_bytes);
        ScanPlan::reaching(room.ahead_bytes, &objects, ends, budget, (stages, room.spare_steps))
    }

    /// Tells the tier when the objects that it has are first needed, so that others go before them.
    fn announce(&self, state: &mut Locked, tier: TierId, coming: Range<usize>) {
        for (distance, place) in (1..).zip(coming.start..coming.end.min(self.uses.len())) {
            let handle = &self.uses[place].0;
            if Arc::ptr_eq(&handle.engine, &self.engine) {
                state.table.suggest_next_use(handle.id, tier, distance);
            }
        }
    }

    /// A step's places in the list.
    fn places(&self, step: usize) -> Range<usize> {
        let step = step % self.ends.len();
        step.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[step]
    }

    fn requests(&self, step: usize, pace: u64) -> SmallVec<[AccessRequest<'_>; 1]> {
        let request = |place: usize| {
            let ((handle, member), planned) = (&self.uses[place], self.plan.uses[place]);
            let reuse = Reuse {
                in_accesses: planned.again_in as u64 * pace,
                stays_on_device: planned.stays,
                is_in_this_pass: place + planned.again_in < self.uses.len(),
            };
            AccessRequest { handle, member: *member, reuse: Some(reuse) }
        };
        self.places(step).map(request).collect()
    }
}

impl<'a, G> Scan<'a, G> {
    fn new(list: List, assemble: Box<Assemble<'a, G>>) -> Self {
        let acquisition = Acquisition::new(list.engine.clone(), Some(list.context.clone()));
        let window = Window {
            prepared: 0,
            uses: VecDeque::new(),
            entered_bytes: 0,
            batch_bytes: BATCH_BYTES,
            start: None,
            pace: 1,
        };
        Self { acquisition, list, assemble, next: 0, passes: 1, window }
    }

    /// Leaves room for this many earlier steps, for a caller that releases them late.
    #[doc(hidden)]
    pub fn with_spare_room(self, steps: usize) -> Self {
        self.replan(Room { spare_steps: steps, ..Room::default() })
    }

    /// Leaves room for `held_bytes` of other objects, which the caller keeps on the device. Fetches
    /// `ahead_bytes` ahead if the budget can afford it, for a caller that pauses between steps.
    #[doc(hidden)]
    pub fn with_room(self, held_bytes: usize, ahead_bytes: usize) -> Self {
        self.replan(Room { held_bytes, ahead_bytes, ..Room::default() })
    }

    fn replan(mut self, room: Room) -> Self {
        let List { engine, context, uses, ends, .. } = &self.list;
        self.list.plan = List::plan(engine, context, uses, ends, room);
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
    /// room that guards hold.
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
        Ok((self.assemble)(step % list.ends.len(), &mut leases.into_iter()))
    }
}

impl Window {
    fn bytes(&self) -> usize {
        self.uses.front().map_or(0, |(_, before)| self.entered_bytes.wrapping_sub(*before) as usize)
    }

    /// Fetches up to `ahead` bytes of the uses that are `coming`.
    fn advance(
        &mut self,
        list: &List,
        coming: Range<usize>,
        ahead: usize,
        may_block: bool,
    ) -> Result<()> {
        while self.uses.pop_front_if(|(entered, _)| *entered < coming.start).is_some() {}
        self.prepared = self.prepared.max(coming.start);
        if self.prepared >= coming.end {
            return Ok(());
        }
        // Small objects wait until they make a batch.
        let wanted =
            list.uses[self.prepared % list.uses.len()].0.device_bytes.max(self.batch_bytes);
        if ahead.saturating_sub(self.bytes()) < wanted.min(ahead / 2) {
            return Ok(());
        }
        let mut state = list.engine.lock()?;
        let (tier, accesses) = (state.tier_of(&list.context)?, state.table.accesses);
        if self.start.is_none() && !list.plan.fits() {
            list.announce(&mut state, tier, coming.clone());
        }
        let (first_access, first_use) = *self.start.get_or_insert((accesses, coming.start));
        self.pace = ((accesses - first_access) / (coming.start - first_use).max(1) as u64).max(1);
        loop {
            let (first, members, prefetch) =
                self.next_batch(list, &mut state, tier, &coming, ahead);
            let bytes = members.iter().map(|member| state.table[member.id].device_bytes);
            let bytes = bytes.fold(0, usize::saturating_add);
            if members.is_empty() {
                return Ok(());
            }
            if !state.prefetch(members, prefetch, may_block) {
                (self.prepared, self.batch_bytes) = (first, bytes / 2);
                while let Some((_, before)) = self.uses.pop_back_if(|(it, _)| *it >= first) {
                    self.entered_bytes = before;
                }
                return Ok(());
            }
            self.batch_bytes = self.batch_bytes.saturating_mul(2).clamp(1, BATCH_BYTES);
        }
    }

    /// The next objects to fetch, with the first one's use.
    fn next_batch(
        &mut self,
        list: &List,
        state: &mut Locked,
        tier: TierId,
        coming: &Range<usize>,
        ahead: usize,
    ) -> (usize, Members, Prefetch) {
        let scanning_since = self.start.map(|(accesses, _)| accesses);
        let mut prefetch = Prefetch { tier, needed_in: 0, reuse: 0, scanning_since };
        let (mut first, mut members, mut bytes) = (self.prepared, Members::new(), 0);
        while self.prepared < coming.end && (members.is_empty() || bytes < self.batch_bytes) {
            let (place, distance) = (self.prepared % list.uses.len(), self.prepared - coming.start);
            let ((handle, member), planned) = (&list.uses[place], list.plan.uses[place]);
            if !Arc::ptr_eq(&handle.engine, &list.engine) {
                break;
            }
            // Only an object's nearest use counts, and one that has stayed has its own room.
            let is_missing = !state.table.tiers_of(handle.id).any(|it| it == tier);
            if planned.since_last > distance && (is_missing || !planned.has_stayed) {
                if handle.device_bytes > ahead.saturating_sub(self.bytes()) {
                    break;
                }
                self.uses.push_back((self.prepared, self.entered_bytes));
                self.entered_bytes = self.entered_bytes.wrapping_add(handle.device_bytes as u64);
                let needed_in = (distance + 1) as u64 * self.pace;
                state.table.set_next_use(handle.id, needed_in);
                if is_missing {
                    first = if members.is_empty() { self.prepared } else { first };
                    prefetch.needed_in = needed_in;
                    prefetch.reuse = planned.again_in as u64 * self.pace;
                    members.push(*member);
                    bytes += handle.device_bytes;
                }
            }
            self.prepared += 1;
        }
        (first, members, prefetch)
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
