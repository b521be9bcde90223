//! Which object one tier gives up next. Pure code: it knows ids, sizes and a clock of accesses.
//!
//! Objects with a hint go by it, the latest needed first. The rest are *hot* or *cold*, after the
//! idea of LIRS: an object turns hot when it comes back sooner than the stalest hot one has, and
//! cold ones go first. A loop larger than the tier so keeps most of itself resident, where LRU
//! keeps nothing. The cold share grows while misses show that recency would have paid, which
//! takes the policy towards LRU.

mod lists;
mod scan;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use self::lists::{Links, List};
pub(crate) use self::scan::{ScanPlan, ScanStep};

/// An object's place in the table.
pub(crate) type Id = u32;

/// The cold objects' least share of the bytes, as a divisor. They are the slots that transfers
/// rotate through.
const LEAST_COLD: usize = 32;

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

/// What is known of an object's next use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Hint {
    #[default]
    Unknown,
    /// At this time.
    At(u64),
    /// Not worth keeping here.
    EvictFirst,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Presence {
    #[default]
    Absent,
    Listed,
    /// Present, but not on offer.
    Unevictable,
}

/// Outlives the object's stay in the tier, as its history.
#[derive(Clone, Copy, Debug, Default)]
struct Node {
    bytes: usize,
    /// 0 for never.
    last_use: u64,
    hint: Hint,
    priority: Priority,
    presence: Presence,
    is_hot: bool,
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
    /// What the misses ask the cold share to be.
    wanted_cold: usize,
}

impl Class {
    /// The cold share, and the slack above it in which no object changes sides.
    fn cold_target(&self, arriving: usize) -> (usize, usize) {
        let total = self.hot_bytes + self.cold_bytes + arriving;
        let least = total.div_ceil(LEAST_COLD);
        (self.wanted_cold.min(total.saturating_sub(2 * least)).max(least), least)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Policy {
    nodes: Vec<Node>,
    links: Links,
    classes: [Class; 3],
    unevictable: List,
}

impl Policy {
    /// The object has come into the tier.
    pub(crate) fn admit(&mut self, id: Id, bytes: usize, priority: Priority, hint: Hint, now: u64) {
        if self.nodes.len() <= id as usize {
            self.nodes.resize(id as usize + 1, Node::default());
        }
        let last_use = self.nodes[id as usize].last_use;
        let came_back_soon = self.is_recent(priority, last_use);
        let class = &mut self.classes[priority as usize];
        if hint == Hint::Unknown && last_use != 0 {
            class.wanted_cold = match came_back_soon {
                true => (class.wanted_cold + bytes).min(class.hot_bytes + class.cold_bytes),
                false => class.wanted_cold.saturating_sub(bytes),
            };
        }
        let (target, slack) = class.cold_target(bytes);
        let is_hot = came_back_soon || class.cold_bytes >= target + slack;
        self.nodes[id as usize] =
            Node { bytes, last_use: now, hint, priority, presence: Presence::Absent, is_hot };
        self.list(id);
    }

    /// The object was found in the tier.
    #[inline]
    pub(crate) fn touch(&mut self, id: Id, hint: Hint, now: u64) {
        let Node { priority, last_use, is_hot, .. } = self.nodes[id as usize];
        let is_hot = is_hot || self.is_recent(priority, last_use);
        self.change(id, |node| (node.is_hot, node.last_use, node.hint) = (is_hot, now, hint));
    }

    pub(crate) fn set_hint(&mut self, id: Id, hint: Hint) {
        if self.nodes[id as usize].hint != hint {
            self.change(id, |node| node.hint = hint);
        }
    }

    pub(crate) fn set_priority(&mut self, id: Id, priority: Priority) {
        self.change(id, |node| node.priority = priority);
    }

    /// The object has left the tier.
    pub(crate) fn remove(&mut self, id: Id) {
        self.unlist(id);
    }

    /// The id will stand for another object.
    pub(crate) fn forget(&mut self, id: Id) {
        if let Some(node) = self.nodes.get_mut(id as usize) {
            node.last_use = 0;
        }
    }

    /// The next object to evict, among those not expected within `min_distance` accesses. It counts as
    /// unevictable from now on, so that searches pass an object that cannot go only once.
    pub(crate) fn next_victim(&mut self, now: u64, min_distance: u64) -> Option<Id> {
        let victim = (0..self.classes.len()).find_map(|class| {
            let (distance, id) = self.furthest(class, now)?;
            (distance >= min_distance).then_some(id)
        })?;
        self.unlist(victim);
        self.nodes[victim as usize].presence = Presence::Unevictable;
        self.links.push(&mut self.unevictable, victim);
        Some(victim)
    }

    /// Offers an unevictable object again, as if it had just been used.
    #[inline]
    pub(crate) fn restore(&mut self, id: Id) {
        if self.nodes[id as usize].presence == Presence::Unevictable {
            self.change(id, |_| {});
        }
    }

    /// Undoes [`Self::next_victim`], so that the object is the first to be offered again.
    pub(crate) fn put_back(&mut self, id: Id) {
        let Node { presence, priority, hint, is_hot, .. } = self.nodes[id as usize];
        if presence != Presence::Unevictable {
            return;
        }
        self.restore(id);
        let class = &mut self.classes[priority as usize];
        match hint {
            Hint::EvictFirst => self.links.rotate(&mut class.evict_first),
            Hint::Unknown if is_hot => self.links.rotate(&mut class.hot),
            Hint::Unknown => self.links.rotate(&mut class.cold),
            Hint::At(_) => {}
        }
    }

    /// The object of a class that is needed last, and in how many accesses.
    fn furthest(&mut self, class: usize, now: u64) -> Option<(u64, Id)> {
        if let Some(first) = self.classes[class].evict_first.oldest() {
            return Some((u64::MAX, first));
        }
        while self.classes[class].cold_bytes < self.classes[class].cold_target(0).0
            && let Some(stalest) = self.classes[class].hot.oldest()
        {
            self.change(stalest, |node| node.is_hot = false);
        }
        let class = &self.classes[class];
        // With nothing better to go by, an object will stay unused as long as it has been.
        let idle = |id: Id| (now + 1 - self.nodes[id as usize].last_use, id);
        let unhinted = class.cold.oldest().or(class.hot.oldest()).map(idle);
        // The longer a hint is overdue, the less it is believed.
        let ends = class.hinted.first().into_iter().chain(class.hinted.last());
        ends.map(|&(time, id)| (time.abs_diff(now), id)).chain(unhinted).max()
    }

    #[inline]
    fn is_recent(&self, priority: Priority, last_use: u64) -> bool {
        let stalest = self.classes[priority as usize].hot.oldest();
        stalest.is_some_and(|stalest| last_use > self.nodes[stalest as usize].last_use)
    }

    #[inline]
    fn change(&mut self, id: Id, change: impl FnOnce(&mut Node)) {
        self.unlist(id);
        change(&mut self.nodes[id as usize]);
        self.list(id);
    }

    #[inline]
    fn list(&mut self, id: Id) {
        let node = &mut self.nodes[id as usize];
        let class = &mut self.classes[node.priority as usize];
        node.presence = Presence::Listed;
        match node.hint {
            Hint::EvictFirst => self.links.push(&mut class.evict_first, id),
            Hint::At(time) => _ = class.hinted.insert((time, id)),
            Hint::Unknown if node.is_hot => {
                class.hot_bytes += node.bytes;
                self.links.push(&mut class.hot, id);
            }
            Hint::Unknown => {
                class.cold_bytes += node.bytes;
                self.links.push(&mut class.cold, id);
            }
        }
    }

    #[inline]
    fn unlist(&mut self, id: Id) {
        let node = &mut self.nodes[id as usize];
        let class = &mut self.classes[node.priority as usize];
        match (std::mem::take(&mut node.presence), node.hint) {
            (Presence::Absent, _) => {}
            (Presence::Unevictable, _) => self.links.remove(&mut self.unevictable, id),
            (_, Hint::EvictFirst) => self.links.remove(&mut class.evict_first, id),
            (_, Hint::At(time)) => _ = class.hinted.remove(&(time, id)),
            (_, Hint::Unknown) if node.is_hot => {
                class.hot_bytes -= node.bytes;
                self.links.remove(&mut class.hot, id);
            }
            (_, Hint::Unknown) => {
                class.cold_bytes -= node.bytes;
                self.links.remove(&mut class.cold, id);
            }
        }
    }
}
