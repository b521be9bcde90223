//! A scan's steps, and its plan for them.

use std::collections::HashMap;
use std::mem;
use std::ops::Range;
use std::sync::Arc;

use custrata_driver::{Context, Stream};
use smallvec::SmallVec;

use crate::Storage;
use crate::core::policy::{Needs, ScanPlan};
use crate::core::{Member, Reuse, TierId};
use crate::engine::{AccessRequest, Engine, LockedState, ObjectHandle};

/// Small steps are decoded in batches of this size, if that is at most this fraction of the budget.
/// A launch for each would take the host longer than their uploads take.
const DECODED_AHEAD: usize = 16 << 20;
const DECODED_AHEAD_FRACTION: usize = 16;
/// Keeping blocks to decode into may take this fraction of the budget, beyond the largest step.
const KEPT_BLOCKS_FRACTION: usize = 16;

/// The steps, one after another.
pub(super) struct StepList {
    pub(super) engine: Arc<Engine>,
    pub(super) context: Context,
    pub(super) uses: Vec<(Arc<ObjectHandle>, Member)>,
    /// Where each step's uses end.
    pub(super) ends: Vec<usize>,
    pub(super) reservations: Reservations,
    pub(super) sizes: Sizes,
    pub(super) plan: ScanPlan,
    /// The capacity for objects that are decoded before their steps.
    pub(super) decoded_ahead: usize,
}

/// What a list's plan was made from.
pub(super) struct Sizes {
    budget: usize,
    /// What each use's object takes of the device between uses.
    pub(super) stored: Vec<usize>,
    /// The table's count of changes to those sizes.
    packings: u64,
    fits_decoded: bool,
}

/// What the caller needs of the device's budget, beyond the present step.
#[derive(Clone, Copy, Default)]
pub(super) struct Reservations {
    /// Earlier steps whose guards the caller still holds.
    pub(super) spare_steps: usize,
    /// Objects that are not in the list.
    pub(super) held_bytes: usize,
    pub(super) ahead_bytes: usize,
}

/// A step's places in a list whose steps have these `ends`.
fn places(ends: &[usize], step: usize) -> Range<usize> {
    step.checked_sub(1).map_or(0, |before| ends[before])..ends[step]
}

fn steps(ends: &[usize]) -> impl Iterator<Item = Range<usize>> {
    (0..ends.len()).map(|step| places(ends, step))
}

impl Sizes {
    /// Gives raw sizes and no budget if the storage cannot be asked; the scan's acquires report
    /// why.
    fn of(engine: &Arc<Engine>, context: &Context, uses: &[(Arc<ObjectHandle>, Member)]) -> Self {
        let mut stored = Vec::from_iter(uses.iter().map(|(handle, _)| handle.device_bytes()));
        let found = engine.lock().and_then(|state| Ok((state.tier_of(context)?, state)));
        let Ok((tier, state)) = found else {
            return Self { budget: 0, stored, packings: 0, fits_decoded: false };
        };
        let (budget, packings) = (state.table.tiers[tier].soft_limit, state.table.packings);
        for ((handle, member), stored) in uses.iter().zip(&mut stored) {
            if !member.is_unique && Arc::ptr_eq(&handle.engine, engine) {
                *stored = state.table.packed_bytes(handle.id, tier).unwrap_or(*stored);
            }
        }
        drop(state);
        let mut sizes = Self { budget, stored, packings, fits_decoded: true };
        if (0..uses.len()).any(|place| sizes.stored[place] < uses[place].0.device_bytes()) {
            let objects =
                HashMap::<_, _>::from_iter(uses.iter().map(|(it, _)| (it.id, it.device_bytes())));
            sizes.fits_decoded = objects.into_values().fold(0, usize::saturating_add) <= budget;
        }
        sizes
    }

    /// The bytes of the fewest blocks that can hold each step's decoded objects, if a block serves
    /// only one size.
    fn blocks(&self, uses: &[(Arc<ObjectHandle>, Member)], ends: &[usize]) -> usize {
        // For each size: the last step that had it, its count there, and its greatest count.
        let mut counts = HashMap::<usize, (usize, usize, usize)>::new();
        for (step, places) in steps(ends).enumerate() {
            let sizes = places.map(|place| (self.stored[place], uses[place].0.device_bytes()));
            for (_, raw) in sizes.filter(|(stored, raw)| stored < raw) {
                let (last, count, most) = counts.entry(raw).or_default();
                *count = if mem::replace(last, step) == step { *count + 1 } else { 1 };
                *most = (*count).max(*most);
            }
        }
        let bytes = counts.into_iter().map(|(size, (.., most))| size.saturating_mul(most));
        bytes.fold(0, usize::saturating_add)
    }

    /// The plan, and the capacity for decoding ahead.
    fn plan(
        &self,
        uses: &[(Arc<ObjectHandle>, Member)],
        ends: &[usize],
        reservations: Reservations,
    ) -> (ScanPlan, usize) {
        let raw = |place: usize| uses[place].0.device_bytes();
        let decoded = |step: Range<usize>| {
            step.filter(|&place| self.stored[place] < raw(place))
                .map(raw)
                .fold(0, usize::saturating_add)
        };
        let mut decoded = Vec::from_iter(steps(ends).map(decoded));
        let batch = DECODED_AHEAD.min(self.budget / DECODED_AHEAD_FRACTION);
        let ahead = if decoded.iter().any(|it| (1..=batch / 2).contains(it)) { batch } else { 0 };
        let mut budget = self.budget.saturating_sub(reservations.held_bytes);
        if self.fits_decoded {
            decoded.clear();
        } else {
            // Each size keeps its blocks from one step to the next, if that takes little more
            // capacity.
            let (most, kept) =
                (decoded.iter().copied().max().unwrap_or(0), self.blocks(uses, ends));
            let mean = decoded.iter().copied().fold(0, usize::saturating_add) / ends.len().max(1);
            budget = budget.saturating_sub(
                mean.saturating_mul(reservations.spare_steps).saturating_add(ahead),
            );
            if kept <= most.saturating_add(self.budget / KEPT_BLOCKS_FRACTION) {
                decoded.iter_mut().filter(|bytes| **bytes > 0).for_each(|bytes| *bytes = kept);
            }
        }

        let ids = uses.iter().map(|(handle, _)| handle.id);
        let objects = Vec::from_iter(ids.zip(self.stored.iter().copied()));
        // An upload and a kernel, and for a writer a write-back.
        let stages = 2 + u64::from(uses.iter().any(|(_, member)| member.is_unique));
        let Reservations { spare_steps: spare, ahead_bytes, .. } = reservations;
        let needs = Needs { stages, spare, ahead_bytes, decoded: &decoded };
        (ScanPlan::new(&objects, ends, budget, needs), ahead)
    }
}

impl StepList {
    pub(super) fn new(
        storage: &Storage,
        all: Vec<AccessRequest>,
        ends: Vec<usize>,
        stream: &Stream,
    ) -> Self {
        let (engine, context) = (storage.engine.clone(), stream.context().clone());
        let uses = Vec::from_iter(all.iter().map(|one| (one.handle.clone(), one.member)));
        let (reservations, sizes) = (Reservations::default(), Sizes::of(&engine, &context, &uses));
        let (plan, decoded_ahead) = sizes.plan(&uses, &ends, reservations);
        Self { engine, context, uses, ends, reservations, sizes, plan, decoded_ahead }
    }

    pub(super) fn replan(&mut self) {
        self.sizes = Sizes::of(&self.engine, &self.context, &self.uses);
        (self.plan, self.decoded_ahead) =
            self.sizes.plan(&self.uses, &self.ends, self.reservations);
    }

    /// Plans again if objects have been packed, or are raw again.
    pub(super) fn replan_if_sizes_changed(&mut self) {
        if self.engine.lock().is_ok_and(|state| state.table.packings != self.sizes.packings) {
            self.replan();
        }
    }

    /// Tells the tier when the objects that it has are first needed, so that others go before them.
    pub(super) fn announce(&self, state: &mut LockedState, tier: TierId, coming: Range<usize>) {
        for (distance, place) in (1..).zip(coming.start..coming.end.min(self.uses.len())) {
            let handle = &self.uses[place].0;
            if Arc::ptr_eq(&handle.engine, &self.engine) {
                state.table.suggest_next_use(handle.id, tier, distance);
            }
        }
    }

    /// A step's places in the list.
    pub(super) fn places(&self, step: usize) -> Range<usize> {
        places(&self.ends, step % self.ends.len())
    }

    pub(super) fn requests(&self, step: usize, pace: u64) -> SmallVec<[AccessRequest<'_>; 1]> {
        let request = |place: usize| {
            let ((handle, member), planned) = (&self.uses[place], self.plan.uses[place]);
            let reuse = Reuse {
                in_accesses: planned.again_in as u64 * pace,
                stays_on_device: planned.stays,
                fits_decoded: self.sizes.fits_decoded,
                is_in_this_pass: place + planned.again_in < self.uses.len(),
            };
            AccessRequest { handle, member: *member, reuse: Some(reuse) }
        };
        self.places(step).map(request).collect()
    }
}
