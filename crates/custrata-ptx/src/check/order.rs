//! The happens-before order between the threads of a launch.
//!
//! A barrier of a whole block or warp only notes its time, and orders every earlier access of that
//! block or warp. Finer synchronisation (partial barriers, fences, releases and acquires) passes
//! vector clocks, whose keys stand for a block, a warp or a single thread.

use std::collections::HashMap;

use super::{AccessRecord, VectorClock};
use crate::ir::{Scope, Semantics, WARP, lanes_in};

/// Warps are numbered through the grid, and a block is named by its first warp's number.
fn block_key(first_warp: u32) -> u64 {
    u64::from(first_warp) << 2
}

fn warp_key(warp: u32) -> u64 {
    u64::from(warp) << 2 | 1
}

fn thread_key(warp: u32, lane: usize) -> u64 {
    (u64::from(warp) << 5 | lane as u64) << 2 | 2
}

#[derive(Default)]
pub(crate) struct BlockOrder {
    pub(crate) first_warp: u32,
    pub(crate) warps: u32,
    pub(crate) now: u32,
    /// The time of the last barrier of the whole block.
    last_barrier: u32,
    /// What happened before that barrier, beyond the block itself.
    known: VectorClock,
}

/// Arrays are indexed by [`Scope`].
#[derive(Clone, Default)]
struct ThreadOrder {
    known: VectorClock,
    /// The clocks that the thread's strong reads found released. Its next fence acquires them.
    observed: [VectorClock; 2],
    /// The thread's clock at its last fence. Its strong writes release this clock.
    fenced: [VectorClock; 2],
}

#[derive(Default)]
pub(crate) struct WarpOrder {
    pub(crate) warp: u32,
    last_barrier: u32,
    /// Each lane's clocks. Empty until a lane takes part in finer synchronisation.
    threads: Vec<ThreadOrder>,
}

/// What was released at each address: to one block, named by its first warp, or to the device.
#[derive(Default)]
pub(crate) struct Releases(HashMap<(u64, Option<u32>), VectorClock>);

impl BlockOrder {
    pub(crate) fn new(first_warp: u32, warps: u32) -> Self {
        Self { first_warp, warps, ..Self::default() }
    }

    fn tick(&mut self) -> u32 {
        self.now = self.now.saturating_add(1);
        self.now
    }

    pub(crate) fn barrier<'a>(&mut self, warps: impl Iterator<Item = &'a WarpOrder>) {
        self.last_barrier = self.tick();
        warps.flat_map(|warp| &warp.threads).for_each(|thread| self.known.join(&thread.known));
    }
}

impl WarpOrder {
    pub(crate) fn new(warp: u32) -> Self {
        Self { warp, ..Self::default() }
    }

    fn thread(&mut self, lane: usize) -> &mut ThreadOrder {
        self.threads.resize_with(WARP, ThreadOrder::default);
        &mut self.threads[lane]
    }

    /// All that some lanes have done, or know to be done.
    pub(crate) fn snapshot(&self, block: &mut BlockOrder, lanes: u32) -> VectorClock {
        let (now, mut clock) = (block.tick(), block.known.clone());
        clock.raise(block_key(block.first_warp), block.last_barrier);
        clock.raise(warp_key(self.warp), if lanes == u32::MAX { now } else { self.last_barrier });
        for lane in lanes_in(lanes) {
            self.threads.get(lane).inspect(|thread| clock.join(&thread.known));
            if lanes != u32::MAX {
                clock.raise(thread_key(self.warp, lane), now);
            }
        }
        clock
    }

    pub(crate) fn acquire(&mut self, clock: &VectorClock, lanes: u32) {
        lanes_in(lanes).for_each(|lane| self.thread(lane).known.join(clock));
    }

    /// `__syncwarp` among some of the `live` lanes.
    pub(crate) fn barrier(&mut self, block: &mut BlockOrder, lanes: u32, live: u32) {
        if lanes == live {
            self.last_barrier = block.tick();
        }
        if lanes != live || !self.threads.is_empty() {
            self.acquire(&self.snapshot(block, lanes), lanes);
        }
    }

    pub(crate) fn fence(&mut self, block: &mut BlockOrder, lanes: u32, scope: Scope) {
        for lane in lanes_in(lanes) {
            let ThreadOrder { known, observed, .. } = self.thread(lane);
            observed[..=scope as usize]
                .iter_mut()
                .for_each(|seen| known.join(&std::mem::take(seen)));
            let snapshot = self.snapshot(block, 1 << lane);
            self.thread(lane).fenced[..=scope as usize].fill(snapshot);
        }
    }

    /// A lane's strong read of an address.
    pub(crate) fn acquire_at(
        &mut self,
        block: &BlockOrder,
        releases: &Releases,
        (lane, address): (usize, u64),
        semantics: Semantics,
    ) {
        let blocks = [Some(block.first_warp), None];
        let scopes = semantics.scope.map_or(0, |scope| scope as usize + 1);
        for (scope, releasing_block) in blocks.into_iter().enumerate().take(scopes) {
            if let Some(released) = releases.0.get(&(address, releasing_block)) {
                let thread = self.thread(lane);
                if semantics.acquires { &mut thread.known } else { &mut thread.observed[scope] }
                    .join(released);
            }
        }
    }

    /// A lane's strong write. An atomic update continues the address's release sequence; a store
    /// ends it.
    pub(crate) fn release_at(
        &self,
        block: &mut BlockOrder,
        releases: &mut Releases,
        (lane, address): (usize, u64),
        semantics: Semantics,
    ) {
        let snapshot = semantics.releases.then(|| self.snapshot(block, 1 << lane));
        let scopes = semantics.scope.map_or(0, |scope| scope as usize + 1);
        for (scope, releasing_block) in [Some(block.first_warp), None].into_iter().enumerate() {
            if !semantics.is_update {
                releases.0.remove(&(address, releasing_block));
            }
            let released =
                snapshot.as_ref().or(self.threads.get(lane).map(|thread| &thread.fenced[scope]));
            if let Some(released) = released.filter(|clock| scope < scopes && !clock.is_empty()) {
                releases.0.entry((address, releasing_block)).or_default().join(released);
            }
        }
    }
}

/// A warp as it makes an access.
#[derive(Clone, Copy)]
pub(crate) struct Accessor<'a> {
    pub(crate) block: &'a BlockOrder,
    pub(crate) warp: &'a WarpOrder,
}

impl Accessor<'_> {
    #[inline(always)]
    pub(crate) fn is_in_block(self, record: &AccessRecord) -> bool {
        record.warp.wrapping_sub(self.block.first_warp) < self.block.warps
    }

    /// Whether a barrier of the whole warp or block lies between a record and now.
    #[inline(always)]
    pub(crate) fn has_barrier_since(self, record: &AccessRecord) -> bool {
        (record.warp == self.warp.warp && record.time < self.warp.last_barrier)
            || (record.time < self.block.last_barrier && self.is_in_block(record))
    }

    /// Whether a record happens before what each of these lanes does now.
    #[inline(always)]
    pub(crate) fn follows(self, record: &AccessRecord, lanes: u32) -> bool {
        (record.warp == self.warp.warp && (record.lanes | lanes).is_power_of_two())
            || self.has_barrier_since(record)
            || (!self.warp.threads.is_empty() || !self.block.known.is_empty())
                && self.unordered(record, lanes).is_none()
    }

    /// A pair of lanes that no clock orders: the first from `lanes`, the second from the record.
    #[inline(never)]
    pub(crate) fn unordered(self, record: &AccessRecord, lanes: u32) -> Option<(usize, usize)> {
        let block = block_key(record.warp - record.warp % self.block.warps);
        lanes_in(lanes).find_map(|lane| {
            let own = self.warp.threads.get(lane).map(|thread| &thread.known);
            let knows = |key| {
                own.into_iter().chain([&self.block.known]).any(|clock| record.time < clock.get(key))
            };
            if knows(block) || knows(warp_key(record.warp)) {
                return None;
            }
            let is_self = |other| record.warp == self.warp.warp && other == lane;
            let other = lanes_in(record.lanes)
                .find(|&other| !is_self(other) && !knows(thread_key(record.warp, other)));
            Some((lane, other?))
        })
    }
}
