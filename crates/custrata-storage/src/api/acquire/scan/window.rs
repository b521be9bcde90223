//! Fetching and decoding ahead of a scan.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use custrata_driver::Result;

use super::list::StepList;
use crate::core::{Members, Prefetch, TierId};
use crate::engine::LockedState;

/// Objects are fetched in batches of about this size; larger ones go alone.
const BATCH_BYTES: usize = 4 << 20;

/// What has been fetched ahead. Uses are counted through all passes.
pub(super) struct Window {
    /// The first use that has not been prepared for.
    prepared: usize,
    /// The first use that has not been considered for decoding.
    decoded: usize,
    /// The uses that take up capacity, with the bytes that had entered before each.
    uses: VecDeque<(usize, u64)>,
    entered_bytes: u64,
    batch_bytes: usize,
    /// The table's clock and the count of uses at the first step.
    start: Option<(u64, usize)>,
    /// The clock's ticks for each use since.
    pub(super) pace: u64,
}

impl Window {
    pub(super) fn new() -> Self {
        Self {
            prepared: 0,
            decoded: 0,
            uses: VecDeque::new(),
            entered_bytes: 0,
            batch_bytes: BATCH_BYTES,
            start: None,
            pace: 1,
        }
    }

    fn bytes(&self) -> usize {
        self.uses.front().map_or(0, |(_, before)| self.entered_bytes.wrapping_sub(*before) as usize)
    }

    /// Fetches up to `ahead` bytes of the uses that are `coming`.
    pub(super) fn advance(
        &mut self,
        list: &StepList,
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
        let wanted = list.sizes.stored[self.prepared % list.uses.len()].max(self.batch_bytes);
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
            let bytes = members.iter().map(|member| state.table[member.id].device_bytes());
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

    /// Once the last batch is used up, decodes the next uses that the device has, in one launch.
    pub(super) fn decode_ahead(
        &mut self,
        list: &StepList,
        coming: Range<usize>,
        may_block: bool,
    ) -> Result<()> {
        if list.decoded_ahead == 0 || self.decoded > coming.start {
            return Ok(());
        }
        let mut state = list.engine.lock()?;
        let (tier, mut members) = (state.tier_of(&list.context)?, Members::new());
        let mut capacity = list.decoded_ahead;
        self.decoded = coming.start;
        while self.decoded < coming.end {
            let place = self.decoded % list.uses.len();
            let ((handle, member), distance) = (&list.uses[place], self.decoded - coming.start);
            let is_there = Arc::ptr_eq(&handle.engine, &list.engine)
                && state.table.tiers_of(handle.id).any(|it| it == tier);
            let Some(left) = capacity.checked_sub(handle.device_bytes()).filter(|_| is_there)
            else {
                break;
            };
            let is_nearest = list.plan.uses[place].since_last > distance;
            if is_nearest && !member.overwrites && state.table.needs_decoding(handle.id, tier) {
                state.table.set_next_use(handle.id, (distance + 1) as u64 * self.pace);
                members.push(*member);
            }
            (capacity, self.decoded) = (left, self.decoded + 1);
        }
        if !members.is_empty() {
            let needed_in = (self.decoded - coming.start) as u64 * self.pace;
            let prefetch =
                Prefetch { tier, needed_in, reuse: 0, scanning_since: None, decodes: true };
            state.prefetch(members, prefetch, may_block);
        }
        Ok(())
    }

    /// The next objects to fetch, with the first one's use.
    fn next_batch(
        &mut self,
        list: &StepList,
        state: &mut LockedState,
        tier: TierId,
        coming: &Range<usize>,
        ahead: usize,
    ) -> (usize, Members, Prefetch) {
        let scanning_since = self.start.map(|(accesses, _)| accesses);
        let mut prefetch =
            Prefetch { tier, needed_in: 0, reuse: 0, scanning_since, decodes: false };
        let (mut first, mut members, mut bytes) = (self.prepared, Members::new(), 0);
        while self.prepared < coming.end && (members.is_empty() || bytes < self.batch_bytes) {
            let (place, distance) = (self.prepared % list.uses.len(), self.prepared - coming.start);
            let ((handle, member), planned) = (&list.uses[place], list.plan.uses[place]);
            if !Arc::ptr_eq(&handle.engine, &list.engine) {
                break;
            }
            // Only an object's nearest use counts, and an object that stays on the device is
            // already in the plan.
            let is_missing = !state.table.tiers_of(handle.id).any(|it| it == tier);
            if planned.since_last > distance && (is_missing || !planned.has_stayed) {
                let size = list.sizes.stored[place];
                if size > ahead.saturating_sub(self.bytes()) {
                    break;
                }
                self.uses.push_back((self.prepared, self.entered_bytes));
                self.entered_bytes = self.entered_bytes.wrapping_add(size as u64);
                let needed_in = (distance + 1) as u64 * self.pace;
                state.table.set_next_use(handle.id, needed_in);
                if is_missing {
                    first = if members.is_empty() { self.prepared } else { first };
                    prefetch.needed_in = needed_in;
                    prefetch.reuse = planned.again_in as u64 * self.pace;
                    members.push(*member);
                    bytes += size;
                }
            }
            self.prepared += 1;
        }
        (first, members, prefetch)
    }
}
