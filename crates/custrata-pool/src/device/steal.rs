//! Taking a free run from one other heap, at a cost that does not grow with the number of streams.

use std::sync::Arc;

use smallvec::SmallVec;

use super::Pool;
use super::heap::{Found, Heap, StreamHeap};
use super::heaps::Heaps;
use super::last_use::{LastUse, is_done};
use super::request::Request;
use crate::placement::Run;

/// A search takes the best fit among this many heaps, and goes on only while it has found none.
pub(super) const HEAPS_COMPARED: usize = 8;
/// A tight pool needs a close fit more than it needs speed, and so compares more heaps.
const HEAPS_COMPARED_IF_TIGHT: usize = 128;
/// A search asks the driver about at most this many heaps.
pub(super) const HEAPS_POLLED: usize = 4;
/// How many of a heap's fitting runs are checked for one that will do.
pub(super) const RUNS_CHECKED: usize = 16;
/// A steal of finished memory looks for a run of at least this much, so that small blocks do not
/// miss one by one.
pub(super) const SMALLEST_STEAL: u64 = 64 << 10;
/// A steal of finished memory brings along up to this much, or this fraction of what the thief has
/// live. So a heap that keeps growing steals ever more rarely.
const LEAST_SURPLUS: u64 = 1 << 20;
const SURPLUS_FRACTION: u64 = 16;

/// Which free memory of other streams will do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Accept {
    Finished,
    Pending,
}

impl Accept {
    pub(super) fn allows(self, heap: &Heap, run: &Run) -> bool {
        match self {
            Self::Finished => heap.is_finished(run),
            Self::Pending => !heap.order.is_unfenced(run.stamp),
        }
    }
}

/// The runs of a heap that are worth stealing for a request, best fit first.
fn stealable(heap: &Heap, request: &Request, is_exact: bool) -> impl Iterator<Item = Run> {
    let len = request.len.max(if is_exact { 0 } else { SMALLEST_STEAL });
    heap.placement.fitting(len, request.alignment, RUNS_CHECKED).take(RUNS_CHECKED)
}

/// How much to steal with a block. The surplus holds whole blocks of the same size, since a
/// remainder would be lost to a program whose blocks all have one size.
fn surplus(thief: &Heap, request: &Request) -> u64 {
    let most = LEAST_SURPLUS.max(thief.account.requested as u64 / SURPLUS_FRACTION);
    most - most % request.len
}

impl Pool {
    /// Serves a request from one run of another heap. It can overlook a run that would do.
    pub(super) fn steal(
        &self,
        thief: &StreamHeap,
        request: &Request,
        accept: Accept,
    ) -> Option<Found> {
        let victims = self.heaps.lock().victims(thief, request, accept);
        for victim in &victims {
            let steal = || self.heaps.lock().steal(victim, thief, request, accept);
            let last_use = match steal() {
                Ok(found) => return Some(found),
                Err(last_use) => last_use,
            };
            victim.flush();
            if let Some(last_use) = last_use.filter(|_| accept == Accept::Finished) {
                _ = last_use.into_pending().points().iter().all(is_done);
            }
            if let Ok(found) = steal() {
                return Some(found);
            }
        }
        None
    }
}

impl Heaps {
    /// Whether a steal takes only its block. Pending memory beyond that would add to the wait.
    fn steals_exactly(&self, accept: Accept) -> bool {
        accept == Accept::Pending || self.is_tight()
    }

    /// Heaps with a run for the request, the best first. Searches take turns around the list.
    fn victims(
        &mut self,
        thief: &StreamHeap,
        request: &Request,
        accept: Accept,
    ) -> SmallVec<[Arc<StreamHeap>; HEAPS_POLLED]> {
        self.searches += 1;
        let is_exact = self.steals_exactly(accept);
        let mut found = SmallVec::<[_; HEAPS_COMPARED]>::new();
        let is_tight = self.is_tight();
        let enough = if is_tight { HEAPS_COMPARED_IF_TIGHT } else { HEAPS_COMPARED };
        // Steals would cut the shared heap into fragments too short to lend.
        let spares_shared = accept == Accept::Finished && self.share_headroom();
        // Among very many heaps, a search that still has nothing tries the likely one before the
        // rest.
        let shortcut = self
            .position(self.likely_victim)
            .ok()
            .filter(|_| self.all.len() > HEAPS_COMPARED_IF_TIGHT);
        for compared in 0..self.all.len() + usize::from(shortcut.is_some()) {
            if compared >= enough && !found.is_empty() {
                break;
            }
            let index =
                shortcut.filter(|_| compared == enough).unwrap_or_else(|| self.advance_cursor());
            let is_spared = spares_shared && self.all[index].is_shared();
            if self.all[index].id != thief.id && !is_spared {
                let heap = self.all[index].lock();
                // A whole span goes first: taking it cuts nothing that the victim could merge.
                let rank =
                    |run: Run| (is_tight || !heap.placement.is_whole_span(run.slot), run.len);
                let best = stealable(&heap, request, is_exact).next();
                found.extend(best.map(|run| (rank(run), index)));
            }
        }
        found.sort_unstable();
        found.iter().take(HEAPS_POLLED).map(|&(_, index)| self.all[index].clone()).collect()
    }

    /// Moves a run from the victim to the thief. If none will do, the error is the work on the run
    /// that fits best.
    fn steal(
        &mut self,
        victim: &StreamHeap,
        thief: &StreamHeap,
        request: &Request,
        accept: Accept,
    ) -> Result<Found, Option<LastUse>> {
        self.likely_victim = victim.id;
        let (is_exact, mut victim) = (self.steals_exactly(accept), victim.lock());
        let Some(run) =
            stealable(&victim, request, is_exact).find(|run| accept.allows(&victim, run))
        else {
            let best = stealable(&victim, request, is_exact).next();
            return Err(best.map(|run| victim.last_use(&run.range(), run.stamp)));
        };
        let mut thief = thief.lock();
        let surplus = if is_exact { 0 } else { surplus(&thief, request) };
        let len = if run.len < request.len + 2 * surplus { run.len } else { request.len + surplus };
        // Cutting at the end of the victim's span leaves the rest of it in one piece.
        let lowest = run.offset.next_multiple_of(request.alignment);
        let start = if victim.placement.ends_span(run.slot) {
            (run.end().saturating_sub(len) / request.alignment * request.alignment).max(lowest)
        } else {
            lowest
        };
        let (end, surplus_end) = (start + request.len, run.end().min(start + len));
        let last_use = victim.remove(&run, start..surplus_end);
        let slot = thief.placement.add_block(start..surplus_end, |at| self.joins_at(at));
        thief.placement.shorten(slot, end - start);
        Ok(Found { block: thief.admit(slot, start, request), last_use })
    }
}
