//! Which object one tier gives up next. Pure code: it knows ids, sizes and a clock of accesses.
//!
//! Objects with a hint go by it, the latest needed first. The rest are *hot* or *cold*, after the
//! idea of LIRS: an object turns hot when it comes back sooner than the stalest hot one has, and
//! cold ones go first. A loop larger than the tier so keeps most of itself resident, where LRU
//! keeps nothing. The cold share grows while misses show that recency would have paid, which
//! takes the policy towards LRU.

mod lists;
mod loads;
mod scan;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::hint;

use self::lists::{Links, List};
pub(crate) use self::scan::{Needs, ScanPlan};

/// An object's place in the table.
pub(crate) type Id = u32;

/// The cold objects' least share of the bytes, as a divisor. Transfers rotate through that share.
const LEAST_COLD: usize = 32;
/// Bounds the search for a spare object of one size.
const SPARES_CHECKED: usize = 64;

/// How readily an object is evicted. A tier gives up all of its lower ones first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Priority {
    /// Goes first.
    Low,
    /// The default.
    #[default]
    Normal,
    /// Goes last.
    High,
}

/// What is known of an object's next use: nothing, a time, or that it is not worth keeping.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Hint(u64);

impl Hint {
    pub(crate) const UNKNOWN: Self = Self(0);
    pub(crate) const EVICT_FIRST: Self = Self(u64::MAX);

    #[inline]
    pub(crate) fn at(time: u64) -> Self {
        Self(time.clamp(1, u64::MAX - 1))
    }

    #[inline]
    pub(crate) fn time(self) -> Option<u64> {
        Some(self.0).filter(|_| !matches!(self, Self::UNKNOWN | Self::EVICT_FIRST))
    }
}

/// An object that could be evicted.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Victim {
    class: Reverse<usize>,
    /// The accesses until it is expected.
    distance: u64,
    pub(crate) id: Id,
}

impl Victim {
    /// Whether it should go before `other`, which is `factor` times as costly to get back.
    pub(crate) fn goes_before(self, other: Self, factor: u64) -> bool {
        (self.class, self.distance.saturating_mul(factor)) > (other.class, other.distance)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Presence {
    #[default]
    Absent,
    Listed,
    /// In the tier, but not offered as a victim.
    Unevictable,
    /// In no list, until the plan that is being made evicts it or puts it back.
    Taken,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Temperature {
    #[default]
    Cold,
    Hot,
    /// Prefetched and not used yet, so `last_use` is still that of its previous stay.
    Prefetched,
}

impl Temperature {
    #[inline]
    fn hot_if(is_hot: bool) -> Self {
        if is_hot { Self::Hot } else { Self::Cold }
    }
}

/// One object's state in the policy. It is kept after the object leaves the tier, as its history.
#[derive(Clone, Copy, Debug, Default)]
struct ObjectState {
    bytes: usize,
    /// 0 for never.
    last_use: u64,
    /// The accesses between the last two uses; 0 if there was none.
    last_gap: u32,
    hint: Hint,
    priority: Priority,
    presence: Presence,
    temperature: Temperature,
    /// Its last use was in a scan.
    is_scanned: bool,
}

impl ObjectState {
    #[inline]
    fn is_hot(&self) -> bool {
        self.temperature == Temperature::Hot
    }

    #[inline]
    fn is_prefetched(&self) -> bool {
        self.temperature == Temperature::Prefetched
    }

    /// 0 for never.
    fn use_before_last(&self) -> u64 {
        if self.last_gap == 0 { 0 } else { self.last_use - u64::from(self.last_gap) }
    }

    #[inline]
    fn note_use(&mut self, is_hot: bool, hint: Hint, now: u64) {
        let gap = u32::try_from(now - self.last_use).ok().filter(|_| self.last_use != 0);
        (self.temperature, self.hint, self.last_use, self.last_gap) =
            (Temperature::hot_if(is_hot), hint, now, gap.unwrap_or(0));
    }
}

/// The listed objects of one priority.
#[derive(Debug, Default)]
struct Class {
    evict_first: List,
    hinted: BTreeSet<(u64, Id)>,
    hot: List,
    cold: List,
    hot_bytes: usize,
    cold_bytes: usize,
    /// The cold share that recent misses call for.
    wanted_cold: usize,
}

impl Class {
    #[inline]
    fn is_empty(&self) -> bool {
        [self.evict_first, self.hot, self.cold].iter().all(|list| list.oldest().is_none())
            && self.hinted.is_empty()
    }

    /// The cold share, and the slack above it in which no object changes sides.
    #[inline]
    fn cold_target(&self, arriving: usize) -> (usize, usize) {
        let total = self.hot_bytes + self.cold_bytes + arriving;
        let least = total.div_ceil(LEAST_COLD);
        (self.wanted_cold.min(total.saturating_sub(2 * least)).max(least), least)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Policy {
    nodes: Vec<ObjectState>,
    links: Links,
    classes: [Class; 3],
    unevictable: List,
    /// How many objects are in the tier.
    objects: u64,
    /// The bytes that are prefetched and not used yet. They count as cold, though they are in no
    /// cold list.
    prefetched_bytes: usize,
    /// The bytes that the program has lately prefetched. They are added to the cold share.
    wanted_prefetched: usize,
}

impl Policy {
    /// The object has come into the tier. Without a hint, that counts as its use.
    #[inline]
    pub(crate) fn admit(&mut self, id: Id, bytes: usize, priority: Priority, hint: Hint, now: u64) {
        if self.nodes.len() <= id as usize {
            self.nodes.resize(id as usize + 1, ObjectState::default());
        }
        let node = &mut self.nodes[id as usize];
        (node.bytes, node.priority, node.hint) = (bytes, priority, hint);
        node.temperature = Temperature::Prefetched;
        self.objects += 1;
        self.prefetched_bytes += bytes;
        if hint == Hint::UNKNOWN {
            self.wanted_prefetched = self.wanted_prefetched.saturating_sub(bytes.div_ceil(4));
            self.classify(id, hint, now);
        }
        self.list(id);
    }

    /// Makes a missed object hot or cold, when it is used. At its prefetch, it would seem to have
    /// come back sooner than the objects that are used before it.
    #[inline]
    fn classify(&mut self, id: Id, hint: Hint, now: u64) {
        let ObjectState { bytes, priority, last_use, .. } = self.nodes[id as usize];
        let came_back_soon = self.came_back_soon(id);
        let class = &mut self.classes[priority as usize];
        if hint == Hint::UNKNOWN && last_use != 0 {
            class.wanted_cold = match came_back_soon {
                true => (class.wanted_cold + bytes).min(class.hot_bytes + class.cold_bytes),
                false => class.wanted_cold.saturating_sub(bytes),
            };
        }
        let (target, slack) = class.cold_target(bytes);
        self.prefetched_bytes -= bytes;
        let cold_bytes =
            (class.cold_bytes + self.prefetched_bytes).saturating_sub(self.wanted_prefetched);
        let is_hot = came_back_soon || cold_bytes >= target + slack;
        self.nodes[id as usize].note_use(is_hot, hint, now);
    }

    /// A program is prefetching this much more.
    pub(crate) fn expect_prefetch(&mut self, bytes: usize) {
        self.wanted_prefetched =
            self.wanted_prefetched.max(self.prefetched_bytes.saturating_add(bytes));
    }

    /// Whether the object's use has yet to be counted, though it is in the tier.
    #[inline]
    pub(crate) fn is_prefetched(&self, id: Id) -> bool {
        self.nodes[id as usize].is_prefetched()
    }

    /// About how many accesses lie between the object's uses: `None` before the first use, and
    /// `u64::MAX` before the second.
    pub(crate) fn period(&self, id: Id, now: u64) -> Option<u64> {
        let node = self.nodes.get(id as usize).filter(|node| node.last_use != 0)?;
        Some(if node.last_gap == 0 { u64::MAX } else { (now - node.use_before_last()).div_ceil(2) })
    }

    /// The time of the object's last use, or 0, and the longer of its last two gaps if it is used
    /// now.
    #[inline]
    pub(crate) fn recency(&self, id: Id, now: u64) -> (u64, u64) {
        let node = self.nodes.get(id as usize).copied().unwrap_or_default();
        (node.last_use, (now - node.last_use).max(node.last_gap.into()))
    }

    /// The object, which is in the tier, now takes this much of it.
    pub(crate) fn resize(&mut self, id: Id, bytes: usize) {
        let node = &mut self.nodes[id as usize];
        let (class, before) = (&mut self.classes[node.priority as usize], node.bytes);
        node.bytes = bytes;
        if node.is_prefetched() {
            self.prefetched_bytes = self.prefetched_bytes - before + bytes;
        }
        if (node.presence, node.hint) == (Presence::Listed, Hint::UNKNOWN) {
            let total = if node.is_hot() { &mut class.hot_bytes } else { &mut class.cold_bytes };
            *total = *total - before + bytes;
        }
    }

    /// The object is used in the tier.
    #[inline]
    pub(crate) fn touch(&mut self, id: Id, hint: Hint, now: u64, is_scanned: bool) {
        let node = &mut self.nodes[id as usize];
        node.is_scanned = is_scanned;
        let is_hot = node.is_hot();
        if node.is_prefetched() {
            self.unlist(id);
            self.classify(id, hint, now);
            return self.list(id);
        }
        let is_hot = is_hot || self.came_back_soon(id);
        self.change(id, |node| node.note_use(is_hot, hint, now));
    }

    pub(crate) fn hint(&self, id: Id) -> Hint {
        self.nodes[id as usize].hint
    }

    #[inline]
    pub(crate) fn set_hint(&mut self, id: Id, hint: Hint) {
        if self.nodes[id as usize].hint != hint {
            self.change(id, |node| node.hint = hint);
        }
    }

    pub(crate) fn set_priority(&mut self, id: Id, priority: Priority) {
        self.change(id, |node| node.priority = priority);
    }

    /// The object has left the tier.
    #[inline]
    pub(crate) fn remove(&mut self, id: Id) {
        let node = &self.nodes[id as usize];
        self.objects -= 1;
        self.prefetched_bytes -= if node.is_prefetched() { node.bytes } else { 0 };
        self.unlist(id);
    }

    /// Every object in the tier, in no order.
    pub(crate) fn ids(&self) -> impl Iterator<Item = Id> {
        let lists = self.classes.iter().flat_map(|it| [&it.evict_first, &it.hot, &it.cold]);
        let hinted = self.classes.iter().flat_map(|class| &class.hinted).map(|&(_, id)| id);
        lists.chain([&self.unevictable]).flat_map(|list| self.links.iter(list)).chain(hinted)
    }

    /// The id will stand for another object.
    pub(crate) fn forget(&mut self, id: Id) {
        if let Some(node) = self.nodes.get_mut(id as usize) {
            *node = ObjectState::default();
        }
    }

    /// The next object to evict, among those not expected within `min_distance` accesses.
    ///
    /// With a `period`, objects that are used at least about that often are not offered.
    #[inline]
    pub(crate) fn peek(&mut self, now: u64, min_distance: u64, period: u64) -> Option<Victim> {
        if self.is_empty() {
            return None;
        }
        (0..self.classes.len()).find_map(|class| {
            if self.classes[class].is_empty() {
                return None;
            }
            let (distance, id) = self.furthest(class, now, period)?;
            (distance >= min_distance).then_some(Victim { class: Reverse(class), distance, id })
        })
    }

    /// The oldest object of this size that is not worth keeping, among the oldest few.
    pub(crate) fn spare_of_size(&self, bytes: usize) -> Option<Id> {
        let spares = self.classes.iter().flat_map(|class| self.links.iter(&class.evict_first));
        spares.take(SPARES_CHECKED).find(|&id| self.nodes[id as usize].bytes == bytes)
    }

    /// The object counts as unevictable from now on, so that searches look only once at an object
    /// that cannot go. Returns its size.
    #[inline]
    pub(crate) fn take(&mut self, id: Id) -> usize {
        let bytes = self.take_briefly(id);
        self.nodes[id as usize].presence = Presence::Unevictable;
        self.links.push(&mut self.unevictable, id);
        bytes
    }

    /// As [`Self::take`], for a caller that will remove the object or put it back at once.
    #[inline]
    pub(crate) fn take_briefly(&mut self, id: Id) -> usize {
        self.unlist(id);
        let node = &mut self.nodes[id as usize];
        node.presence = Presence::Taken;
        node.bytes
    }

    pub(crate) fn is_taken_briefly(&self, id: Id) -> bool {
        self.nodes[id as usize].presence == Presence::Taken
    }

    /// Reads what is known of many objects in one short loop, so that the cache misses overlap.
    #[inline]
    pub(crate) fn preload(&self, ids: impl Iterator<Item = Id>) {
        let read =
            |id| self.nodes.get(id as usize).map_or(0, |it| it.last_use) ^ self.links.preload(id);
        hint::black_box(ids.map(read).fold(0, |all, it| all ^ it));
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.objects == 0
    }

    /// Offers an unevictable object again, as if it had just been used.
    #[inline]
    pub(crate) fn restore(&mut self, id: Id) {
        // The first test spares a cache miss.
        if self.unevictable.oldest().is_some()
            && self.nodes[id as usize].presence == Presence::Unevictable
        {
            self.change(id, |_| {});
        }
    }

    /// Undoes [`Self::take`], so that the object is the first to be offered again.
    #[inline]
    pub(crate) fn put_back(&mut self, id: Id) {
        let ObjectState { presence, priority, hint, temperature, .. } = self.nodes[id as usize];
        if !matches!(presence, Presence::Unevictable | Presence::Taken) {
            return;
        }
        self.change(id, |_| {});
        let class = &mut self.classes[priority as usize];
        match hint {
            Hint::EVICT_FIRST => self.links.rotate(&mut class.evict_first),
            Hint::UNKNOWN if temperature == Temperature::Hot => self.links.rotate(&mut class.hot),
            Hint::UNKNOWN => self.links.rotate(&mut class.cold),
            _ => {}
        }
    }

    /// The object of a class that is needed last, and in how many accesses.
    #[inline]
    fn furthest(&mut self, class: usize, now: u64, period: u64) -> Option<(u64, Id)> {
        if let Some(first) = self.classes[class].evict_first.oldest() {
            return Some((u64::MAX, first));
        }
        let idle = |policy: &Self, id: Id| now + 1 - policy.nodes[id as usize].last_use;
        let stalest = |policy: &Self| {
            policy.classes[class].hot.oldest().filter(|&id| idle(policy, id) / 2 >= period)
        };
        let (cold_target, _) = self.classes[class].cold_target(0);
        // A scan that fetches ahead leaves the cold share to the acquires that need it.
        let lacks_cold = |policy: &Self| {
            let class = &policy.classes[class];
            let taken = class.cold.oldest().filter(|_| period > 0);
            let taken = taken.map_or(0, |id| policy.nodes[id as usize].bytes);
            class.cold_bytes - taken < cold_target
        };
        while lacks_cold(self)
            && let Some(stalest) = stalest(self)
        {
            self.turn_cold(class, self.least_needed(class, stalest, now));
        }
        let Class { cold, hot, hinted, .. } = &self.classes[class];
        let cold = cold.oldest().filter(|_| hot.oldest().is_none() || !lacks_cold(self));
        // An object comes back after its last gap, or else stays unused as long as it has been.
        let expected = |id: Id| {
            let (idle, gap) = (idle(self, id), u64::from(self.nodes[id as usize].last_gap));
            (idle.max(gap.saturating_sub(idle)), id)
        };
        let unhinted = cold.or_else(|| stalest(self)).map(expected);
        if hinted.is_empty() {
            return unhinted;
        }
        // A hint is believed until it is overdue by as many accesses as there are objects, and then
        // less and less.
        let distance = |&(time, id): &(u64, Id)| match time.checked_sub(now) {
            Some(ahead) => (ahead >= period).then_some((ahead, id)),
            None => Some(((now - time).saturating_sub(self.objects), id)),
        };
        hinted.first().into_iter().chain(hinted.last()).filter_map(distance).chain(unhinted).max()
    }

    #[inline]
    fn turn_cold(&mut self, class: usize, id: Id) {
        let (class, node) = (&mut self.classes[class], &mut self.nodes[id as usize]);
        node.temperature = Temperature::Cold;
        class.hot_bytes -= node.bytes;
        class.cold_bytes += node.bytes;
        self.links.remove(&mut class.hot, id);
        self.links.push(&mut class.cold, id);
    }

    /// The hot object to turn cold. In a loop that is the object just used, as the stalest is
    /// needed next.
    #[inline]
    fn least_needed(&self, class: usize, stalest: Id, now: u64) -> Id {
        let oldest = &self.nodes[stalest as usize];
        let shares_its_loop = |&id: &Id| {
            let newest = &self.nodes[id as usize];
            let pass = u64::from(newest.last_gap.max(oldest.last_gap));
            oldest.is_scanned && newest.is_scanned && now - oldest.last_use < 2 * pass
        };
        self.classes[class].hot.newest().filter(shares_its_loop).unwrap_or(stalest)
    }

    /// Whether the object has come back sooner than the stalest hot object. A scanned object must
    /// have done so twice, as threads that share a loop use its objects in another order each time.
    #[inline]
    fn came_back_soon(&self, id: Id) -> bool {
        let node = &self.nodes[id as usize];
        let since = if node.is_scanned { node.use_before_last() } else { node.last_use };
        let stalest = self.classes[node.priority as usize].hot.oldest();
        stalest.is_some_and(|stalest| since > self.nodes[stalest as usize].last_use)
    }

    #[inline(always)]
    fn change(&mut self, id: Id, change: impl FnOnce(&mut ObjectState)) {
        self.unlist(id);
        change(&mut self.nodes[id as usize]);
        self.list(id);
    }

    #[inline(always)]
    fn list(&mut self, id: Id) {
        let node = &mut self.nodes[id as usize];
        let class = &mut self.classes[node.priority as usize];
        node.presence = Presence::Listed;
        match node.hint {
            Hint::EVICT_FIRST => self.links.push(&mut class.evict_first, id),
            Hint::UNKNOWN if node.is_hot() => {
                class.hot_bytes += node.bytes;
                self.links.push(&mut class.hot, id);
            }
            Hint::UNKNOWN => {
                class.cold_bytes += node.bytes;
                self.links.push(&mut class.cold, id);
            }
            Hint(time) => _ = class.hinted.insert((time, id)),
        }
    }

    #[inline(always)]
    fn unlist(&mut self, id: Id) {
        let node = &mut self.nodes[id as usize];
        let class = &mut self.classes[node.priority as usize];
        match (std::mem::take(&mut node.presence), node.hint) {
            (Presence::Absent | Presence::Taken, _) => {}
            (Presence::Unevictable, _) => self.links.remove(&mut self.unevictable, id),
            (_, Hint::EVICT_FIRST) => self.links.remove(&mut class.evict_first, id),
            (_, Hint::UNKNOWN) if node.is_hot() => {
                class.hot_bytes -= node.bytes;
                self.links.remove(&mut class.hot, id);
            }
            (_, Hint::UNKNOWN) => {
                class.cold_bytes -= node.bytes;
                self.links.remove(&mut class.cold, id);
            }
            (_, Hint(time)) => _ = class.hinted.remove(&(time, id)),
        }
    }
}
