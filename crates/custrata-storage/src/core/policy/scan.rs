//! What a scan keeps on the device, and how far it fetches ahead.
//!
//! Keeping an object from one use to the next saves its upload, and takes its capacity at every
//! step between. Gaps between uses within a pass are chosen first, the shortest before others, as
//! long as every step still has capacity for its own objects and for those that are fetched ahead.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use super::Id;
use super::loads::Loads;

/// Small steps are fetched this far ahead, if that is at most this fraction of the budget.
const SMALL_STEPS_AHEAD: u64 = 32 << 20;
const BUDGET_FRACTION: u64 = 16;
/// Capacity for fetching ahead keeps no object resident. Beyond one step, it may add this fraction
/// to the uploads.
const UPLOAD_FRACTION: u64 = 8;
/// More than any device has, and small enough for sums not to overflow.
const MOST_BYTES: u64 = 1 << 60;

/// One object in one step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Use {
    /// The uses until the same object comes again, if passes go on.
    pub(crate) again_in: usize,
    /// The uses since it last came.
    pub(crate) since_last: usize,
    /// Whether it stays on the device until its next use.
    pub(crate) stays: bool,
    /// Whether it has stayed since its last.
    pub(crate) has_stayed: bool,
}

/// What a scan needs capacity for, beside its objects.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Needs<'a> {
    /// The stages of the pipeline that is kept busy.
    pub(crate) stages: u64,
    /// The earlier steps that the caller holds on to.
    pub(crate) spare: usize,
    /// The bytes that the caller would like to be fetched ahead.
    pub(crate) ahead_bytes: usize,
    /// For each step, the bytes of the replicas that are decoded for it, if any are.
    pub(crate) decoded: &'a [usize],
}

/// One pass over a list of steps.
#[derive(Debug)]
pub(crate) struct ScanPlan {
    pub(crate) uses: Vec<Use>,
    /// The most bytes that there is any point in fetching ahead.
    most_ahead: u64,
    /// The capacity for what is uploaded, that of the steps which are held included.
    streaming: u64,
    /// The bytes that a typical step uploads.
    typical: u64,
    /// The earlier steps that the caller holds.
    spare: usize,
    /// The bytes that each step uploads.
    uploads: Vec<u64>,
}

/// The list, with what does not depend on the budget.
struct Pass<'a> {
    objects: &'a [(Id, usize)],
    /// Each use's step.
    steps: Vec<usize>,
    /// For each use, the next use of the same object.
    next: Vec<usize>,
    /// Each step's bytes.
    sizes: Vec<u64>,
    /// The uses whose objects skip a step or more, in the order in which they are worth keeping.
    order: Vec<usize>,
}

fn clamp(bytes: usize) -> u64 {
    (bytes as u64).min(MOST_BYTES)
}

fn add(sum: &mut u64, bytes: u64) {
    *sum = (*sum + bytes).min(MOST_BYTES);
}

impl<'a> Pass<'a> {
    fn new(objects: &'a [(Id, usize)], ends: &[usize]) -> Self {
        let mut steps = Vec::with_capacity(objects.len());
        ends.iter().enumerate().for_each(|(step, &end)| steps.resize(end, step));
        let (mut next, mut seen) = (Vec::from_iter(0..objects.len()), HashMap::new());
        for (place, &(id, _)) in objects.iter().enumerate() {
            // The uses of one object form a ring.
            if let Some(last) = seen.insert(id, place) {
                next.swap(last, place);
            }
        }
        let mut pass = Self { objects, steps, next, sizes: vec![0; ends.len()], order: Vec::new() };
        for (place, &(_, bytes)) in objects.iter().enumerate() {
            if pass.steps_to_next(place) > 0 {
                add(&mut pass.sizes[pass.steps[place]], clamp(bytes));
            }
        }
        pass
    }

    fn steps_to_next(&self, place: usize) -> usize {
        let next = self.next[place];
        self.steps[next] + if next <= place { self.sizes.len() } else { 0 } - self.steps[place]
    }

    /// Large objects go before small ones, as one that is uploaded needs its capacity free at some
    /// time anyway. Those of one size are spread evenly: keeping one run of them would upload as
    /// little, but leave the link idle during that run's kernels.
    fn sort(&mut self) {
        let (mut keys, mut ranks) = (Vec::new(), HashMap::new());
        for (place, &step) in self.steps.iter().enumerate() {
            let kind = (self.steps_to_next(place), Reverse(self.objects[place].1.checked_ilog2()));
            // Each step keeps one object before any step keeps a second.
            let (last_step, rank) = ranks.entry(kind).or_insert((usize::MAX, 0_u32));
            *rank = if std::mem::replace(last_step, step) == step { *rank + 1 } else { 0 };
            // Another pass may never come.
            let is_last = self.next[place] <= place;
            keys.extend((kind.0 > 1).then_some((is_last, kind, *rank, step.reverse_bits(), place)));
        }
        keys.sort_unstable();
        self.order = keys.into_iter().map(|key| key.4).collect();
    }

    /// The steps between a use and the next, which may run into the next pass.
    fn between(&self, place: usize) -> [Range<usize>; 2] {
        let (step, count) = (self.steps[place], self.sizes.len());
        let end = step + self.steps_to_next(place);
        [step + 1..end.min(count), 0..end.saturating_sub(count)]
    }

    /// Which uses' objects stay, with `capacity` for all of them at any step, and what is left of
    /// that.
    fn keep(&self, capacity: u64) -> (Vec<bool>, u64) {
        let mut stays = vec![true; self.objects.len()];
        let is_short = |&place: &usize| self.steps_to_next(place) < self.sizes.len();
        let (short, long) = self.order.split_at(self.order.partition_point(is_short));
        let mut loads = self.sizes.clone();
        if !short.is_empty() {
            let mut tree = Loads::new(&loads);
            for &place in short {
                let (bytes, between) = (clamp(self.objects[place].1), self.between(place));
                stays[place] = between.iter().all(|steps| tree.most(steps) + bytes <= capacity);
                between.iter().filter(|_| stays[place]).for_each(|steps| tree.add(steps, bytes));
            }
            loads = tree.into_vec();
        }
        // The rest skip every other step. So the loads are kept apart from what has been added to
        // all, and counted by size, which needs no tree.
        let (mut counts, mut added) = (BTreeMap::<u64, usize>::new(), 0);
        loads.iter().for_each(|&load| *counts.entry(load).or_default() += 1);
        for &place in long {
            let (bytes, own) = (clamp(self.objects[place].1), &mut loads[self.steps[place]]);
            let is_other = |&(load, &count): &(&u64, &usize)| load != own || count > 1;
            let most = counts.iter().rev().find(is_other).map_or(0, |(&load, _)| load);
            stays[place] = most + added + bytes <= capacity;
            if stays[place] {
                if counts.entry(*own).and_modify(|count| *count -= 1).or_default() == &0 {
                    counts.remove(own);
                }
                (*own, added) = (own.saturating_sub(bytes), added + bytes);
                *counts.entry(*own).or_default() += 1;
            }
        }
        (
            stays,
            capacity.saturating_sub(counts.last_key_value().map_or(0, |(load, _)| load + added)),
        )
    }

    /// The bytes that each step uploads.
    fn uploads(&self, stays: &[bool]) -> Vec<u64> {
        let mut uploads = vec![0; self.sizes.len()];
        for place in (0..stays.len()).filter(|&place| !stays[place]) {
            add(&mut uploads[self.steps[self.next[place]]], clamp(self.objects[place].1));
        }
        uploads
    }
}

/// The sum of the steps' bytes, and their median weighted by bytes.
fn summarise(mut sizes: Vec<u64>) -> (u64, u64) {
    sizes.sort_unstable_by_key(|&size| Reverse(size));
    let (mut total, mut passed) = (0, 0);
    sizes.iter().for_each(|&size| add(&mut total, size));
    let is_middle = |&size: &u64| {
        add(&mut passed, size);
        2 * passed >= total
    };
    (total, sizes.into_iter().find(is_middle).unwrap_or(0))
}

impl ScanPlan {
    /// `ends` says where each step's objects end.
    pub(crate) fn new(
        objects: &[(Id, usize)],
        ends: &[usize],
        budget: usize,
        needs: Needs,
    ) -> Self {
        let Needs { stages, spare, ahead_bytes: bytes, decoded } = needs;
        let (mut pass, budget) = (Pass::new(objects, ends), clamp(budget));
        pass.sizes.iter_mut().zip(decoded).for_each(|(size, &bytes)| add(size, clamp(bytes)));
        let least = clamp(bytes).max(SMALL_STEPS_AHEAD).min(budget / BUDGET_FRACTION);
        let depth = |step: u64| step.saturating_mul(stages).max(least);
        let most_ahead = depth(pass.sizes.iter().copied().max().unwrap_or(0));
        let mut total = clamp(decoded.iter().copied().max().unwrap_or(0));
        let last_uses = (0..objects.len()).filter(|&place| pass.next[place] <= place);
        last_uses.for_each(|place| add(&mut total, clamp(objects[place].1)));

        let (mut stays, mut streaming, mut typical) = (vec![true; objects.len()], u64::MAX, 0);
        let mut uploads = Vec::new();
        if total > budget {
            pass.sort();
            let uploaded;
            (uploaded, typical) = summarise(pass.uploads(&pass.keep(budget).0));
            let held = typical.saturating_mul(spare as u64).min(budget);
            let affordable = (uploaded / UPLOAD_FRACTION).saturating_sub(held);
            let beside = (depth(typical).min(affordable).max(typical) + held).min(budget);
            let left;
            (stays, left) = pass.keep(budget - beside);
            uploads = pass.uploads(&stays);
            // Each step has that capacity beside its own, and so has the one that uploads most.
            streaming = (uploads.iter().copied().max().unwrap_or(0) + beside + left).min(budget);
        }
        let mut uses = vec![Use::default(); objects.len()];
        for (place, (&next, &stays)) in pass.next.iter().zip(&stays).enumerate() {
            let distance = next + if next <= place { objects.len() } else { 0 } - place;
            (uses[place].again_in, uses[place].stays) = (distance, stays);
            (uses[next].since_last, uses[next].has_stayed) = (distance, stays);
        }
        Self { uses, most_ahead, streaming, typical, spare, uploads }
    }

    /// Whether all of the list stays.
    pub(crate) fn fits(&self) -> bool {
        self.uploads.is_empty()
    }

    /// The most bytes to have fetched and not yet used, during a step of any pass.
    pub(crate) fn ahead(&self, step: usize) -> usize {
        let upload = |step: usize| self.uploads[step % self.uploads.len()].max(self.typical);
        let held = (step.saturating_sub(self.spare)..=step).filter(|_| !self.fits());
        let ahead = held.map(upload).fold(self.streaming, u64::saturating_sub);
        usize::try_from(ahead.min(self.most_ahead)).unwrap_or(usize::MAX)
    }
}
