//! The part of a plan that brings missing members to where they are wanted.
//!
//! A packed object reaches a guard in two plans: the first uploads it, and the second decodes it.
//! For a moment the device then holds both forms. Whatever fits without compression must fit with
//! it, so a request that lacks the capacity for both falls back, in this order:
//!
//! 1. The packed replica moves to a lower tier, and the CPU decodes it on the way up.
//! 2. If no lower tier can take it, the device decodes it *in place*: the raw replica takes over
//!    the packed replica's share of the budget, though the pool holds both for a moment.
//! 3. If the pool refuses that, the packed replica is swapped out to a host buffer, and the CPU
//!    decodes it.

use std::num::NonZeroU32;

use super::accounting::Capacity;
use super::member::NEVER_REUSED;
use super::planner::{Planned, Planner};
use super::policy::Id;
use super::{
    ANY_DISTANCE, BackingKind, Cost, Failure, Goal, Memory, NO_TICKET, Op, Outlook, Place, Purpose,
    Shortage, Source, TierId,
};

impl<M: Memory> Planner<'_, M> {
    /// Brings objects that nobody is moving to `place`, displacing only what is not expected within
    /// `distance` accesses.
    pub(super) fn fetch(&mut self, ids: &[Id], place: Place, distance: u64, reuse: u64) -> Planned {
        let mut planned = Ok(());
        if ids.iter().filter(|&&id| self.verify(id)).count() == 0 {
            ids.iter().for_each(|&id| self.drop_outdated(id));
            let has_packed = ids.iter().any(|&id| self.table[id].has_packed());
            planned = match has_packed && !self.request.wants_only_raw {
                true => self.fetch_packed(ids, place, distance, reuse),
                false => self.fetch_to(place, ids, distance, reuse),
            };
            if has_packed
                && self.ops.is_empty()
                && planned.as_ref().is_err_and(|it| it.outlook <= Outlook::Held)
                && let Goal::Acquire { place: Place::Device(tier), .. } = self.request.goal
                && ids.iter().any(|&id| self.table[id].packed_in(tier, NO_TICKET).is_some())
            {
                self.reset_searches();
                (self.request.wants_only_raw, self.decodes_in_place) = (true, true);
                planned = planned.or_else(|shortage| {
                    self.fetch_to_device(ids, tier, distance, reuse).map_err(|it| it.or(shortage))
                });
                if planned.is_err() && self.ops.is_empty() {
                    self.swap_out(ids, tier);
                }
                self.request.wants_only_raw = !self.ops.is_empty();
            }
        }
        self.mark_as_fetching(ids);
        Ok(planned?)
    }

    /// If the device's pool has refused the request, frees the memory of the objects' packed
    /// replicas.
    fn swap_out(&mut self, ids: &[Id], tier: TierId) {
        let mut failures = self.request.failed_tiers.iter();
        if !failures.any(|it| matches!(it.failure, Failure::Full(full, _) if full == tier)) {
            return;
        }
        for &id in ids {
            let entry = &mut self.table[id];
            if let Some(packed) = entry.packed_in(tier, NO_TICKET).filter(|it| !it.is_swapped_out())
            {
                self.ops.push(Op::SwapOut(id, packed.serial));
                entry.moves += 1;
            }
        }
    }

    /// Keeps other requests from moving the objects while this plan's operations run.
    pub(super) fn mark_as_fetching(&mut self, ids: &[Id]) {
        if !self.ops.is_empty() {
            for &id in ids {
                self.table[id].fetcher =
                    Some(NonZeroU32::new(self.ticket as u32).unwrap_or(NonZeroU32::MIN));
            }
            self.request.fetching.extend(ids);
        }
    }

    fn fetch_packed(
        &mut self,
        ids: &[Id],
        place: Place,
        distance: u64,
        reuse: u64,
    ) -> Result<(), Shortage> {
        let is_there = |&id: &Id| {
            self.source(id, Purpose::Fetch).is_some_and(|it| place == Place::Device(it.tier))
        };
        let (there, away): (Vec<_>, Vec<_>) = ids.iter().copied().partition(is_there);
        // Each object that is decoded can give up its packed replica for the next.
        let halves = (0..usize::BITS).map(|halvings| &there[..there.len() >> halvings]);
        let mut planned = Ok(());
        for part in [&away[..]].into_iter().chain(halves).filter(|part| !part.is_empty()) {
            planned = self.fetch_to(place, part, distance, reuse);
            self.reset_searches();
            if !self.ops.is_empty() || planned.as_ref().is_err_and(|it| it.outlook > Outlook::Held)
            {
                return planned;
            }
        }
        if matches!(self.request.goal, Goal::Acquire { .. }) {
            self.request.wants_only_raw = true;
            planned = self.fetch_to(place, ids, distance, reuse);
            self.request.wants_only_raw = !self.ops.is_empty();
        }
        planned
    }

    fn fetch_to(
        &mut self,
        place: Place,
        ids: &[Id],
        distance: u64,
        reuse: u64,
    ) -> Result<(), Shortage> {
        match place {
            Place::Device(tier) => self.fetch_to_device(ids, tier, distance, reuse),
            Place::Host => ids.iter().try_for_each(|&id| self.fetch_to_host(id, distance)),
        }
    }

    fn fetch_to_device(
        &mut self,
        ids: &[Id],
        tier: TierId,
        distance: u64,
        reuse: u64,
    ) -> Result<(), Shortage> {
        let Some(&first) = ids.first() else { return Ok(()) };
        let from = self.copy_plan(first, tier, Purpose::Fetch).from;
        let (mut bytes, mut is_one_batch) = (0_usize, matches!(from, Source::Tier(_)));
        for &id in ids {
            let copy_plan = self.copy_plan(id, tier, Purpose::Fetch);
            bytes = bytes.saturating_add(copy_plan.bytes);
            is_one_batch &= copy_plan.from == from && copy_plan.route.cost == Cost::Queued;
        }
        self.ops.reserve(2 * ids.len());
        let mut reordered = Vec::new();
        if is_one_batch && from == Source::Tier(tier) && self.ops.is_empty() {
            // Decode into the blocks of finished replicas of the same size. Through the pool,
            // decoded and packed blocks would fragment each other's memory, and most steps would
            // remap some.
            let has_block = |&id: &Id| self.evict_decoded(tier, self.table[id].device_bytes());
            let others: Vec<_>;
            (reordered, others) = ids.iter().copied().partition(has_block);
            reordered.extend(others);
        }
        let ids = if reordered.is_empty() { ids } else { &reordered };
        // The victims come first, as caching could take the capacity that they need.
        let capacity = self.make_room(tier, bytes, distance)?;
        // If the CPU decodes, the victims may include the members' own packed replicas.
        let may_hand_over = is_one_batch && !self.request.wants_only_raw && !self.ops.is_empty();
        if !(may_hand_over && self.hand_over(tier, bytes)) && capacity == Capacity::Pending {
            return Ok(());
        }
        let mut is_caching = false;
        for &id in ids.iter().filter(|_| !is_one_batch) {
            let distance = match self.copy_plan(id, tier, Purpose::Fetch).from {
                Source::Tier(TierId::DISK) => reuse,
                Source::Tier(from) if from.is_device() && from != tier => ANY_DISTANCE,
                Source::Backing(BackingKind::Loader) => ANY_DISTANCE,
                // Most ranges are read once, and the page cache has them too.
                Source::Backing(BackingKind::File) if self.table[id].was_loaded() => NEVER_REUSED,
                _ => continue,
            };
            // Without capacity on the host, the object passes through a buffer instead.
            is_caching |= self.fetch_to_host(id, distance).is_ok();
        }
        let mut is_clear = !is_caching;
        for &id in ids {
            is_clear = is_clear && self.clear_route(id, tier, Purpose::Fetch)? == Capacity::Free;
        }
        if !is_clear {
            // Reserve the device's capacity while the host's is made, or other requests could take
            // each in turn for ever. A slow read reserves none, as it is progress in itself.
            let is_fetch = |op: &Op<M>| matches!(op, Op::Copy(it) if it.purpose == Purpose::Fetch);
            if !self.ops.iter().any(is_fetch) {
                self.accounting.promise(tier, bytes);
            }
            return Ok(());
        }
        ids.iter().for_each(|&id| self.copy(id, tier, Purpose::Fetch));
        Ok(())
    }

    /// Fetches into free host memory if there is any. Otherwise the larger host tier evicts.
    fn fetch_to_host(&mut self, id: Id, distance: u64) -> Result<(), Shortage> {
        let mut tiers = [TierId::PINNED, TierId::HOST];
        let free = tiers.map(|tier| (tier, NEVER_REUSED));
        tiers.sort_by_key(|&tier| std::cmp::Reverse(self.table.tiers[tier].stats.budget));
        let others = tiers.map(|tier| (tier, distance));
        self.copy_to_first(id, free[0], free[1..].iter().copied().chain(others), Purpose::Fetch)
    }
}
