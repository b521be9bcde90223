//! The part of a plan that finds capacity in a tier.
//!
//! Capacity is free, or pending once evictions have been started for it. Evicting a dirty replica
//! needs capacity further down, so these steps recurse through the tiers. The budget is not the
//! only limit: once a tier's pool has refused a request, the request evicts whatever the budget
//! says.

use super::accounting::{Account, Capacity};
use super::planner::Planner;
use super::policy::Id;
use super::request::TierFailure;
use super::transfer::CopyPlan;
use super::{ANY_DISTANCE, Cause, Failure, Memory, Op, Purpose, Shortage, TierId};

impl<M: Memory> Planner<'_, M> {
    /// Finds `bytes` of capacity in the tier. Evicts only what is not expected within `distance`
    /// accesses, and nothing if that would not be enough.
    pub(super) fn make_room(
        &mut self,
        tier: TierId,
        bytes: usize,
        distance: u64,
    ) -> Result<Capacity, Shortage> {
        let state = &self.table.tiers[tier];
        if bytes > state.stats.budget {
            return Err(Shortage::new(tier, state, bytes, Cause::Budget));
        }
        if self.evict_for_pool(tier, bytes, distance)? == Capacity::Pending {
            return Ok(Capacity::Pending);
        }
        let (Account { coming, promised }, free) =
            (self.accounting.accounts[tier.index()], self.table.tiers[tier].free());
        if bytes <= free.saturating_sub(promised.saturating_sub(coming)) {
            return Ok(Capacity::Free);
        }
        let lacking = promised.saturating_add(bytes).saturating_sub(free.saturating_add(coming));
        if lacking > 0 {
            self.check_earlier_searches(tier, bytes, distance)?;
            let search = self.search(tier, lacking, lacking, distance);
            if search.evicted < lacking {
                let shortage = self.explain(tier, bytes, lacking, search);
                self.accounting.shortages.push((distance, shortage.clone()));
                return Err(shortage);
            }
        }
        self.accounting.promise(tier, bytes);
        Ok(Capacity::Pending)
    }

    /// Gives the plan's copies the capacity of its victims at once, if it only has to free memory.
    /// One job then frees and copies, and can overwrite the victims' blocks in place.
    pub(super) fn hand_over(&mut self, tier: TierId, bytes: usize) -> bool {
        let (account, state) =
            (&mut self.accounting.accounts[tier.index()], &mut self.table.tiers[tier]);
        let freed = self.ops.iter().try_fold(0, |freed: usize, op| match op {
            Op::Free(garbage) => Some(freed + if garbage.tier == tier { garbage.bytes } else { 0 }),
            _ => None,
        });
        let is_enough = |&freed: &usize| freed >= bytes.saturating_sub(state.free());
        let is_simple = account.promised <= bytes && self.request.failed_tiers.is_empty();
        let Some(freed) = freed.filter(is_enough).filter(|_| is_simple) else { return false };
        let mut left = freed.min(bytes);
        (state.leaving, state.stats.bytes) = (state.leaving - left, state.stats.bytes - left);
        *account = Account::default();
        for op in &mut self.ops {
            if let Op::Free(garbage) = op
                && garbage.tier == tier
            {
                let taken = garbage.bytes.min(left);
                (garbage.bytes, garbage.is_handed_over) = (garbage.bytes - taken, taken > 0);
                left -= taken;
            }
        }
        true
    }

    /// Fails if an earlier search of this plan shows that this search would fail.
    fn check_earlier_searches(
        &self,
        tier: TierId,
        asked_bytes: usize,
        distance: u64,
    ) -> Result<(), Shortage> {
        let applies = |(least, shortage): &&(u64, Shortage)| {
            shortage.tier == tier && shortage.asked_bytes <= asked_bytes && *least <= distance
        };
        let known = self.accounting.shortages.iter().rfind(applies);
        known.map_or(Ok(()), |(_, shortage)| Err(Shortage { asked_bytes, ..shortage.clone() }))
    }

    /// Evicts up to `bytes`, and fails only if nothing can go.
    pub(super) fn evict_some(
        &mut self,
        tier: TierId,
        bytes: usize,
        distance: u64,
    ) -> Result<(), Shortage> {
        let search = self.search(tier, bytes.max(1), 0, distance);
        if search.evicted_objects > 0 { Ok(()) } else { Err(self.explain(tier, bytes, 1, search)) }
    }

    /// Makes room for the buffer that the object passes through on its way to `to`, if it needs
    /// one.
    pub(super) fn clear_route(
        &mut self,
        id: Id,
        to: TierId,
        purpose: Purpose,
    ) -> Result<Capacity, Shortage> {
        if self.request.failed_tiers.is_empty() {
            return Ok(Capacity::Free);
        }
        let CopyPlan { route, recode, .. } = self.copy_plan(id, to, purpose);
        // The CPU's decoder can do without the pool.
        match route.through.filter(|_| recode.is_none()) {
            Some(tier) => self.evict_for_pool(tier, self.table[id].bytes, ANY_DISTANCE),
            None => Ok(Capacity::Free),
        }
    }

    /// If the tier's pool has refused this request, evicts from the tier, whatever its budget says.
    fn evict_for_pool(
        &mut self,
        tier: TierId,
        bytes: usize,
        distance: u64,
    ) -> Result<Capacity, Shortage> {
        let applies = |failed: &&TierFailure| failed.tier == tier && failed.bytes <= bytes;
        let Some(failed) = self.request.failed_tiers.iter().find(applies) else {
            return Ok(Capacity::Free);
        };
        let shortage = |cause| Err(Shortage::new(tier, &self.table.tiers[tier], bytes, cause));
        let (error, frees) = match &failed.failure {
            Failure::Full(_, error) => (error.clone(), failed.frees),
            Failure::TooLarge(_, error) => return shortage(Cause::Full(error.clone())),
            Failure::Unusable(_, error) | Failure::Object(error) | Failure::InGraph(error) => {
                return shortage(Cause::Failed(error.clone()));
            }
        };
        let evicted = self
            .check_earlier_searches(tier, bytes, distance)
            .and_then(|()| self.evict_some(tier, bytes, distance));
        let Err(mut shortage) = evicted else { return Ok(Capacity::Pending) };
        if self.table.tiers[tier].frees != frees {
            self.request.forget_full(|full| full == tier);
            return Ok(Capacity::Free);
        }
        (shortage.cause, shortage.until_changed_bytes) = (Cause::Full(error), 0);
        self.accounting.shortages.push((distance, shortage.clone()));
        Err(shortage)
    }

    /// Lets later searches consider again what earlier searches have skipped.
    pub(super) fn reset_searches(&mut self) {
        self.accounting.shortages.clear();
        for (tier, id, is_decoded) in self.accounting.passed.drain(..).rev() {
            self.table.tiers[tier].policy_for(is_decoded).put_back(id);
        }
    }

    /// Gives the policies their objects back, and keeps the free capacity that the plan counts on.
    pub(super) fn finish_accounting(&mut self) {
        self.reset_searches();
        for (tier, account) in self.table.tiers.ids().zip(&self.accounting.accounts) {
            if account.promised > 0 && !self.ops.is_empty() {
                let state = &mut self.table.tiers[tier];
                let bytes = state.free().min(account.promised);
                state.reserved += bytes;
                self.request.reserve(tier, bytes);
            }
        }
    }
}
