//! Going through a list of objects, with the next ones already on their way.

use std::collections::VecDeque;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use custrata_driver::{Context, Result, Stream};

use super::OnDevice;
use crate::api::objects::Guard;
use crate::core::policy::{ScanPlan, ScanStep};
use crate::core::{Reuse, TierId};
use crate::engine::{AccessRequest, Engine, Handle, Locked, Timeout};
use crate::{Lend, Storage};

/// Parts are fetched in batches of about this size; larger ones go alone.
const BATCH_BYTES: usize = 4 << 20;
/// Bounds the time under the lock where parts are resident or tiny.
const MOST_STEPS_AHEAD: usize = 4096;

/// An iterator of guards, from [`Storage::scan`] or [`Storage::scan_mut`].
///
/// A part that cannot be acquired gives an error, and the scan can go on with the next.
#[must_use = "iterators are lazy"]
pub struct Scan<'a, G> {
    engine: Arc<Engine>,
    context: Context,
    parts: Vec<&'a Arc<Handle>>,
    plan: ScanPlan,
    /// Steps are counted through all passes.
    next: usize,
    end: usize,
    /// The first step that has not been prepared for.
    prepared: usize,
    /// The steps that take up the window, with the bytes that had entered it before each.
    window: VecDeque<(usize, u64)>,
    entered_bytes: u64,
    batch_bytes: usize,
    /// The table's clock at the first step, and its ticks for each step since.
    start: Option<u64>,
    pace: u64,
    guards: PhantomData<fn() -> G>,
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
    ) -> Scan<'a, O::Guard> {
        Scan::new(self, parts.into_iter().map(|part| &part.0).collect(), stream)
    }

    /// As [`scan`](Self::scan), for writing. Write-backs overlap uploads and kernels.
    pub fn scan_mut<'a, O: Lend<OnDevice> + 'a>(
        &self,
        parts: impl IntoIterator<Item = &'a O>,
        stream: &Stream,
    ) -> Scan<'a, O::GuardMut> {
        Scan::new(self, parts.into_iter().map(|part| &part.0).collect(), stream)
    }
}

impl<'a, G: Guard> Scan<'a, G> {
    fn new(storage: &Storage, parts: Vec<&'a Arc<Handle>>, stream: &Stream) -> Self {
        let (engine, context) = (storage.engine.clone(), stream.context().clone());
        Self {
            plan: Self::plan(&engine, &context, &parts, 0),
            end: parts.len(),
            engine,
            context,
            parts,
            next: 0,
            prepared: 0,
            window: VecDeque::new(),
            entered_bytes: 0,
            batch_bytes: BATCH_BYTES,
            start: None,
            pace: 1,
            guards: PhantomData,
        }
    }

    fn plan(
        engine: &Arc<Engine>,
        context: &Context,
        parts: &[&Arc<Handle>],
        spare: usize,
    ) -> ScanPlan {
        // Each acquire reports whatever fails here.
        let budget = engine.lock().and_then(|s| Ok(s.table.tiers[s.tier_of(context)?].soft_limit));
        let (budget, sizes) = (budget.unwrap_or(0), parts.iter().map(|part| part.device_bytes));
        let largest = sizes.max().unwrap_or(0);
        // Fetching one part ahead matters more than the spare room.
        let most_spare = budget.saturating_sub(largest.saturating_mul(2));
        let budget = budget - largest.saturating_mul(spare).min(most_spare);
        let sizes: Vec<_> = parts.iter().map(|part| (part.id, part.device_bytes)).collect();
        // An upload and a kernel, and for a writer a write-back.
        ScanPlan::new(&sizes, budget, 2 + usize::from(G::IS_UNIQUE))
    }

    /// Leaves room for this many earlier parts, for a caller that lets go of them late.
    #[doc(hidden)]
    pub fn with_spare_room(self, parts: usize) -> Self {
        Self { plan: Self::plan(&self.engine, &self.context, &self.parts, parts), ..self }
    }

    /// Goes through the list this many times, fetching ahead from one pass into the next.
    pub fn passes(mut self, passes: usize) -> Self {
        self.end = self.parts.len().saturating_mul(passes);
        self
    }

    fn step(&self, step: usize) -> (&'a Arc<Handle>, ScanStep) {
        let place = step % self.parts.len();
        (self.parts[place], self.plan.steps[place])
    }

    fn window_bytes(&self) -> usize {
        self.window
            .front()
            .map_or(0, |(_, before)| self.entered_bytes.wrapping_sub(*before) as usize)
    }

    fn look_ahead(&mut self) -> Result<()> {
        while self.window.pop_front_if(|(step, _)| *step < self.next).is_some() {}
        self.prepared = self.prepared.max(self.next);
        // Small parts wait until they make a batch.
        let room = self.plan.ahead - self.window_bytes();
        let wanted = self.step(self.prepared).1.bytes.max(self.batch_bytes);
        if room < wanted.min(self.plan.ahead / 2) {
            return Ok(());
        }
        let engine = self.engine.clone();
        let mut state = engine.lock()?;
        let tier = state.tier_of(&self.context)?;
        let ticks = state.table.accesses - *self.start.get_or_insert(state.table.accesses);
        self.pace = (ticks / self.next as u64).max(1);
        while self.fetch_a_batch(&mut state, tier) {}
        Ok(())
    }

    /// Whether it is worth trying another.
    fn fetch_a_batch(&mut self, state: &mut Locked, tier: TierId) -> bool {
        let reach = (self.parts.len() - 1).min(MOST_STEPS_AHEAD);
        let end = self.end.min(self.next.saturating_add(reach));
        let (mut ids, mut last_needed_in, mut reuse) = (Vec::new(), 0, 0);
        let (mut first, mut bytes) = (self.prepared, 0);
        while self.prepared < end && (ids.is_empty() || bytes < self.batch_bytes) {
            let (part, step) = self.step(self.prepared);
            if !Arc::ptr_eq(&part.engine, &self.engine) {
                break;
            }
            let is_missing = !state.table.tiers_of(part.id).any(|it| it == tier);
            if is_missing || !step.keep {
                if step.bytes > self.plan.ahead - self.window_bytes() {
                    break;
                }
                self.window.push_back((self.prepared, self.entered_bytes));
                self.entered_bytes = self.entered_bytes.wrapping_add(step.bytes as u64);
            }
            let needed_in = (self.prepared - self.next + 1) as u64 * self.pace;
            state.table.set_next_use(part.id, needed_in);
            if is_missing {
                first = if ids.is_empty() { self.prepared } else { first };
                (last_needed_in, reuse) = (needed_in, step.comes_again_in * self.pace);
                ids.push(part.id);
                bytes += step.bytes;
            }
            self.prepared += 1;
        }
        if ids.is_empty() {
            return false;
        }
        let found_room = state.prefetch(&ids, tier, last_needed_in, reuse);
        if !found_room {
            self.prepared = first;
            self.batch_bytes = bytes / 2;
            while let Some((_, before)) = self.window.pop_back_if(|(step, _)| *step >= first) {
                self.entered_bytes = before;
            }
        }
        found_room
    }
}

impl<G: Guard> Iterator for Scan<'_, G> {
    type Item = Result<G>;

    fn next(&mut self) -> Option<Result<G>> {
        let (handle, step) = (self.next < self.end).then(|| self.step(self.next))?;
        self.next += 1;
        let reuse =
            Reuse { in_accesses: step.comes_again_in * self.pace, stays_on_device: step.keep };
        let requests = &[AccessRequest { handle, is_unique: G::IS_UNIQUE }];
        let leases =
            self.engine.acquire(requests, Some(&self.context), Some(reuse), Timeout::Never);
        Some(leases.and_then(|mut leases| {
            self.look_ahead()?;
            Ok(G::new(leases.swap_remove(0)))
        }))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let left = self.end.saturating_sub(self.next);
        (left, Some(left))
    }
}

impl<G: Guard> ExactSizeIterator for Scan<'_, G> {}

impl<G> fmt::Debug for Scan<'_, G> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Scan(step {} of {})", self.next, self.end)
    }
}
