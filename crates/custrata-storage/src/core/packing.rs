//! Which objects are packed (compressed), and the plan that packs them.
//!
//! An object is packed on a device, just after it is granted there, once its *score* reaches a
//! threshold. Each upload adds one to the score. So does each use on a device that keeps uploading
//! other objects, since packing would free capacity for them. A write resets the score. Each
//! attempt doubles the threshold, so an object whose packing keeps being undone soon stays raw. A
//! write resets the threshold too, if the last packing has paid.
//!
//! The plan measures the object, encodes it beside the raw replica, and replaces the raw copies in
//! lower tiers. Packing is optional: a step that fails or finds no capacity leaves the object as it
//! is.

use std::mem;

use super::entry::{Entry, Replica, ReplicaState};
use super::member::NEVER_REUSED;
use super::packing_state::{Measure, Stage};
use super::planner::{Planned, Planner};
use super::policy::Id;
use super::{
    ANY_DISTANCE, BackingKind, Encoding, Member, Members, Memory, NO_TICKET, Op, Place, Purpose,
    Reuse, Serial, Table, TierId,
};
use crate::Tier;

const FIRST_THRESHOLD: u8 = 2;
const MOST_DOUBLINGS: u8 = 6;
/// An object that is used this many times as often as those that are uploaded again stays raw on
/// the device. Its decoded replica would never go, so a packed one would only take capacity.
const HOT_FACTOR: u64 = 8;

impl<M: Memory> Table<M> {
    /// Call it before a reader is granted the raw replica on a device, and before the policy is
    /// told.
    #[inline(never)]
    pub(super) fn consider_packing(&mut self, id: Id, tier: TierId, reuse: Option<Reuse>) {
        let (entry, state) = (&mut self.entries[id as usize], &self.tiers[tier]);
        let Some(stored) = entry.listed_in(tier) else { return };
        let (_, gap) = state.policy.recency(id, self.accesses);
        let is_thrashing = state.reload.gap > 0 && state.reload.at + gap >= self.accesses;
        let is_hot = gap.saturating_mul(HOT_FACTOR) < state.reload.gap;
        if stored.encoding == Encoding::Packed {
            // Without a budget, the peak shows how much the device can hold.
            let fits_raw =
                state.stats.logical_bytes <= state.soft_limit.min(state.stats.peak_bytes);
            let fits_raw = fits_raw && reuse.is_none_or(|scan| scan.fits_decoded);
            let is_useless = if is_thrashing { is_hot } else { fits_raw };
            let has_decoded = entry.listed_as(tier, true).is_some_and(|it| entry.is_current(it));
            let (serial, is_fresh) = (stored.serial, stored.is_fresh);
            entry.packing.uses = entry.packing.uses.saturating_add(1);
            if is_useless && has_decoded && !is_fresh && !entry.is_busy() {
                self.discard(id, serial);
                self.packings += 1;
            }
            return;
        }
        let scores = match stored.is_fresh {
            true => !entry.is_zeros(),
            false => is_thrashing && !is_hot,
        };
        let packing = &mut entry.packing;
        if scores && !packing.is_incompressible {
            packing.score = packing.score.saturating_add(1);
            if packing.score >= FIRST_THRESHOLD << packing.attempts {
                self.due.push(Member::new(id, false));
            }
        }
    }

    /// The objects that the last grants have shown to be worth packing.
    #[inline]
    pub(crate) fn take_due(&mut self) -> Option<Members> {
        (!self.due.is_empty()).then(|| mem::take(&mut self.due))
    }

    /// Returns the member's next stage.
    pub(super) fn note_measure(&mut self, id: Id, version: u64, measure: Measure) -> Stage {
        let packing = &mut self[id].packing;
        if measure != Measure::Postponed {
            (packing.score, packing.attempts) = (0, MOST_DOUBLINGS.min(packing.attempts + 1));
            (packing.is_incompressible, packing.uses) = (measure == Measure::Incompressible, 0);
        }
        match measure {
            Measure::PacksInto(bytes) => Stage::Measured { version, bytes },
            _ => Stage::Abandoned,
        }
    }

    /// What the object would take of a device's budget between uses, if it is packed.
    pub(crate) fn packed_bytes(&self, id: Id, tier: TierId) -> Option<usize> {
        let entry = &self[id];
        let stays_as = entry.listed_in(tier).filter(|replica| entry.is_current(replica));
        let stays_as = stays_as.or_else(|| entry.source(NO_TICKET))?;
        (stays_as.encoding == Encoding::Packed).then_some(stays_as.bytes)
    }

    /// Whether the device has the object, and would have to decode it for a guard.
    pub(crate) fn needs_decoding(&self, id: Id, tier: TierId) -> bool {
        let entry = &self[id];
        entry.packed_in(tier, NO_TICKET).is_some()
            && entry.resident(Place::Device(tier), NO_TICKET).is_none()
    }
}

impl<M: Memory> Entry<M> {
    /// Whether objects of its kind can be packed.
    pub(super) fn is_packable(&self) -> bool {
        self.encoding == Encoding::Bytes && self.backing != BackingKind::Scratch
    }

    /// The lower tier's replica, if a packed one could take its place.
    fn replaceable_in(&self, tier: TierId) -> Option<&Replica<M>> {
        self.listed_in(tier).filter(|it| {
            (it.encoding, it.state) == (Encoding::Bytes, ReplicaState::Ready)
                && it.holds.is_none()
                && !it.memory.has_key()
        })
    }
}

impl<M: Memory> Planner<'_, M> {
    pub(super) fn pack(&mut self, tier: TierId) -> Planned {
        let place = Place::Device(tier);
        if self.request.stages.is_empty()
            && self.table.turn(Some(place), &[], self.ticket).is_some()
        {
            return Ok(());
        }
        let is_free = |&id: &Id| {
            let entry = &self.table[id];
            // A replay, on any device, could outdate a copy's source in the middle of a plan.
            let is_in_graph = entry.replicas.iter().any(|it| it.memory.is_in_graph());
            !(entry.has_writer || entry.pins() > 0 || is_in_graph || entry.is_busy())
                && self.check_member(id).is_ok()
        };
        let ids = Vec::from_iter(self.request.members.iter().map(|it| it.id).filter(is_free));
        for &id in &ids {
            self.table[id].observe();
            // A write check waits for the GPU without a limit, so it comes after the measuring,
            // whose wait is limited.
            let is_measured =
                self.request.stages.get(&id).is_some_and(|&it| it != Stage::Abandoned);
            // Making room for one member may have begun to evict another.
            if !(self.table[id].is_busy() || (is_measured && self.verify(id))) {
                self.advance_packing(id, tier);
            }
        }
        self.mark_as_fetching(&ids);
        Ok(())
    }

    fn advance_packing(&mut self, id: Id, tier: TierId) {
        let entry = &self.table[id];
        let raw = entry.resident(Place::Device(tier), NO_TICKET).map(|raw| raw.serial);
        let is_encoded = entry.packed_in(tier, NO_TICKET).is_some();
        match (self.request.stages.get(&id).copied(), raw) {
            (None, Some(raw)) if !is_encoded => self.measure(id, raw),
            (Some(Stage::Measured { version, .. }), Some(_))
                if version == entry.version && !is_encoded =>
            {
                self.drop_outdated(id);
                if self.table[id]
                    .replicas
                    .iter()
                    .all(|it| it.tier != tier || it.encoding != Encoding::Packed)
                {
                    _ = self.copy_to_first(id, (tier, ANY_DISTANCE), [], Purpose::Pack);
                }
            }
            (Some(Stage::Encoded), _) if is_encoded => self.save_packed(id),
            (Some(Stage::Saved), _) => self.drop_replaced(id),
            _ => {}
        }
    }

    fn measure(&mut self, id: Id, raw: Serial) {
        let entry = &mut self.table[id];
        entry.moves += 1;
        self.request.stages.insert(id, Stage::Measuring { version: entry.version });
        self.ops.push(Op::Measure(id, raw));
    }

    /// Saves the packed replica into free host memory, or else in place of the fastest raw copy.
    fn save_packed(&mut self, id: Id) {
        let entry = &self.table[id];
        let below = || entry.current().filter(|replica| !replica.tier.is_device());
        let has_raw = |tier| entry.replaceable_in(tier).is_some();
        let is_needed = match below().any(|replica| replica.encoding == Encoding::Packed) {
            true => TierId::SHARED.into_iter().any(has_raw),
            // An object that is only on the device is saved when it is evicted.
            false => below().next().is_some() || entry.is_backed(),
        };
        let lowest = entry.lowest().unwrap_or(Tier::Disk);
        let attempt = |tier: TierId| match entry.listed_in(tier) {
            Some(_) => has_raw(tier).then_some((tier, ANY_DISTANCE)),
            None => (tier != TierId::DISK && tier.kind() <= lowest).then_some((tier, NEVER_REUSED)),
        };
        let mut attempts = TierId::SHARED.map(attempt).into_iter().flatten();
        if is_needed && let Some(first) = attempts.next() {
            _ = self.copy_to_first(id, first, attempts, Purpose::Repack);
        }
    }

    /// Drops the raw copies that are no faster to read than a packed one.
    fn drop_replaced(&mut self, id: Id) {
        let entry = &self.table[id];
        let is_packed = |tier: &TierId| entry.packed_in(*tier, NO_TICKET).is_some();
        let slower = TierId::SHARED.into_iter().skip_while(|tier| !is_packed(tier));
        let serials =
            Vec::from_iter(slower.filter_map(|tier| Some(entry.replaceable_in(tier)?.serial)));
        for serial in serials {
            self.ops.extend(self.table.detach(id, serial).map(Op::Free));
        }
    }
}
