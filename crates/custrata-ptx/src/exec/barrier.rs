//! Barriers of a block, and those that only part of it reaches.
//!
//! A thread that has exited counts as arrived, as on the hardware, so an early `return` is allowed.
//! A thread that skipped the barrier is reported: one that stored to shared memory for others to
//! see, or ran code that comes after the barrier.

use super::warp::{Path, PathState, Warp};
use super::{Block, Grid, Machine, Outcome};
use crate::check::VectorClock;
use crate::ir::{Barrier, Code, Op, Predicate, Reduction, WARP};
use crate::{Finding, FindingKind};

const BARRIERS: usize = 16;

/// A warp's number, some of its lanes, and a site.
type ThreadSite = (u32, u32, u32);

#[derive(Default)]
struct PendingBarrier {
    threads: u32,
    /// For a barrier with a thread count: the arrived lanes of each warp that has not fully
    /// arrived, and the number of warps that have.
    lanes: Vec<u32>,
    warps: u32,
    /// The barrier's thread count, or `None` for the whole block.
    expected: Option<u32>,
    votes: u32,
    first: ThreadSite,
    clock: VectorClock,
}

#[derive(Default)]
pub(super) struct Barriers {
    pending: [PendingBarrier; BARRIERS],
    /// A bit for each barrier at which some thread has arrived.
    in_use: u32,
    /// Threads that have exited since the last barrier after a store to shared, or to global,
    /// memory.
    exited_after_shared: Option<ThreadSite>,
    exited_after_global: Option<ThreadSite>,
}

impl Barriers {
    fn complete(&self, live: u32) -> Option<usize> {
        crate::ir::lanes_in(self.in_use).find(|&id| {
            let PendingBarrier { threads, warps, expected, .. } = self.pending[id];
            expected.map_or(threads >= live, |expected| warps * WARP as u32 >= expected)
        })
    }

    #[inline]
    pub(super) fn may_release(&self, live: u32) -> bool {
        self.in_use != 0 && self.complete(live).is_some()
    }
}

/// Whether control can go from one instruction of a function to another.
fn reaches(code: &Code, from: u32, to: u32) -> bool {
    let (mut seen, mut worklist) = (vec![false; code.instructions.len()], vec![from]);
    while let Some(pc) = worklist.pop() {
        if std::mem::replace(&mut seen[pc as usize], true) {
            continue;
        }
        let instruction = &code.instructions[pc as usize];
        match &instruction.op {
            Op::Branch(target) => worklist.push(*target),
            Op::BranchByIndex { table, .. } => worklist.extend(&code.tables[*table]),
            Op::Return | Op::Exit | Op::Trap => {}
            _ => worklist.push(pc + 1),
        }
        worklist.extend((instruction.guard != Predicate::TRUE).then_some(pc + 1));
    }
    seen[to as usize]
}

impl<'a> Machine<'_, 'a> {
    pub(super) fn arrive(&mut self, path: &mut Path<'a>, barrier: &Barrier) -> Outcome {
        let (warp, lanes) = (&mut *self.warp, path.lanes);
        let read = |source| warp.read(&path.frame, source)[lanes.trailing_zeros() as usize] as u32;
        let (id, expected) = (read(barrier.id) as usize, barrier.threads.map(read));
        if id >= BARRIERS || expected.is_some_and(|count| count == 0 || count % WARP as u32 != 0) {
            let what = "needs a barrier below 16, and a count of threads that is a multiple of 32";
            return Err(self.finding(FindingKind::Unsupported, path, lanes, what));
        }
        let (barriers, here) = (&mut self.block.barriers, (warp.order.warp, lanes, path.site()));
        let pending = &mut barriers.pending[id];
        if barriers.in_use & 1 << id == 0 {
            barriers.in_use |= 1 << id;
            *pending = PendingBarrier { expected, first: here, ..PendingBarrier::default() };
        }
        pending.threads += lanes.count_ones();
        if let Some((_, vote)) = barrier.reduction {
            pending.votes += (warp.test(&path.frame, vote) & lanes).count_ones();
        }
        if pending.expected.is_some() {
            pending.clock.join(&warp.order.snapshot(&mut self.block.order, lanes));
            pending.lanes.resize(self.block.order.warps as usize, 0);
            let arrived = &mut pending.lanes[warp.index as usize];
            *arrived |= lanes;
            if warp.live & !*arrived == 0 {
                (*arrived, pending.warps) = (0, pending.warps + 1);
            }
        }
        warp.stored_shared &= !lanes;
        warp.stored_global.0 &= !lanes;
        let first = pending.first;
        if barrier.is_aligned && expected.is_none() && first.2 != here.2 {
            let what = format!(
                "waits at one barrier, while {} waits at another",
                self.grid.describe_thread(first)
            );
            self.grid.report(FindingKind::DivergentBarrier, here, first.2, || what);
        }
        match barrier.waits {
            true => path.state = PathState::AtBarrier(id),
            false => path.pc += 1,
        }
        Ok(())
    }

    pub(super) fn note_exit(&mut self, path: &Path<'a>) {
        let (warp, barriers) = (&*self.warp, &mut self.block.barriers);
        if warp.stored_shared & path.lanes != 0 {
            barriers.exited_after_shared =
                Some((warp.order.warp, warp.stored_shared & path.lanes, path.site()));
        }
        if let (lanes, site) = warp.stored_global
            && lanes & path.lanes != 0
        {
            barriers.exited_after_global = Some((warp.order.warp, lanes & path.lanes, site));
        }
    }
}

impl<'a> Grid<'a> {
    pub(super) fn release_barriers(&mut self, block: &mut Block, warps: &mut [Warp<'a>]) {
        while let Some(id) = block.barriers.complete(block.live) {
            block.barriers.in_use &= !(1 << id);
            let pending = std::mem::take(&mut block.barriers.pending[id]);
            if pending.expected.is_none() {
                self.check_exits(&mut block.barriers, pending.first);
                block.order.barrier(warps.iter().map(|warp| &warp.order));
            }
            for warp in warps.iter_mut() {
                let mut paths = std::mem::take(&mut warp.paths);
                // Part of a warp that has not been counted yet waits for the next round.
                let is_counted =
                    pending.lanes.get(warp.index as usize).is_none_or(|&lanes| lanes == 0);
                for path in paths
                    .iter_mut()
                    .filter(|path| is_counted && path.state == PathState::AtBarrier(id))
                {
                    pending.release(warp, path);
                }
                warp.paths = paths;
            }
            if pending.lanes.iter().any(|&lanes| lanes != 0) {
                block.barriers.in_use |= 1 << id;
                block.barriers.pending[id] =
                    PendingBarrier { threads: 0, warps: 0, votes: 0, ..pending };
            }
        }
    }

    fn check_exits(&mut self, barriers: &mut Barriers, barrier: ThreadSite) {
        let is_after = |&(.., site): &ThreadSite| {
            let ((bound, pc), (other, store)) = (self.locate(barrier.2), self.locate(site));
            bound.first_site == other.first_site
                && reaches(bound.code, pc, store)
                && !reaches(bound.code, store, pc)
        };
        let after_global = barriers.exited_after_global.take().filter(is_after);
        if let Some(absent) = barriers.exited_after_shared.take().or(after_global) {
            let what = format!(
                "waits at a barrier that {} went past without waiting",
                self.describe_thread(absent)
            );
            self.report(FindingKind::DivergentBarrier, barrier, absent.2, || what);
        }
    }

    /// Says why no thread of a block can go on.
    pub(super) fn deadlock(&self, warps: &[Warp<'a>]) -> Finding {
        let mut places = warps.iter().flat_map(|warp| {
            warp.paths.iter().map(|path| (warp.order.warp, path.lanes, path.site()))
        });
        let first = places.next().unwrap_or_default();
        let other = match places.find(|other| other.2 != first.2) {
            Some(other) => format!(", as {} waits too", self.describe_thread(other)),
            None => String::new(),
        };
        let message =
            format!("{} waits for threads that never come{other}", self.describe_thread(first));
        Finding::new(FindingKind::DivergentBarrier, message)
    }
}

impl PendingBarrier {
    fn release(&self, warp: &mut Warp<'_>, path: &mut Path<'_>) {
        let (frame, all) = (&*path.frame, |is_true: bool| if is_true { u32::MAX } else { 0 });
        if let Op::Barrier(Barrier { reduction: Some((reduction, _)), .. }) =
            frame.bound.code.instructions[path.pc as usize].op
        {
            match reduction {
                Reduction::Count(to) => warp.fill(frame, to, path.lanes, self.votes.into()),
                Reduction::All(to) => {
                    warp.set(frame, to, path.lanes, all(self.votes == self.threads))
                }
                Reduction::Any(to) => warp.set(frame, to, path.lanes, all(self.votes > 0)),
            }
        }
        if self.expected.is_some() {
            warp.order.acquire(&self.clock, path.lanes);
        }
        (path.state, path.pc) = (PathState::Ready, path.pc + 1);
    }
}
