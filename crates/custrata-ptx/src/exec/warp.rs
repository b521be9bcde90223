//! A warp's threads, as they diverge and meet again.
//!
//! Lanes at the same instruction of the same call form a [`Path`]. The path in the deepest call,
//! and then at the earliest instruction, runs first, so that it catches up with the paths that wait
//! where the branches join. A path that polls memory lets the others run, as independent thread
//! scheduling promises.

use std::collections::VecDeque;
use std::rc::Rc;

use super::access::PendingCopy;
use super::{BoundFunction, Machine, Outcome, Scratch};
use crate::FindingKind;
use crate::check::WarpOrder;
use crate::ir::{Lanes, Predicate, Source, WARP, lanes_in};

/// Instructions in a turn.
const TURN: u32 = 2048;
/// A path that uses up this many turns yields to the warp's other paths, even if it does not poll.
const LONGEST_RUN: u32 = 16;

/// How a warp's turn went. A block's outcome is the greatest of its warps' outcomes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Turn {
    /// Nothing could run.
    Blocked,
    /// The warp waits for memory to change.
    Polled,
    Advanced,
}

/// One call of a function.
pub(super) struct Frame<'a> {
    pub(super) bound: Rc<BoundFunction<'a>>,
    /// The caller's frame, and the index of its call.
    pub(super) caller: Option<(Rc<Self>, u32)>,
    pub(super) depth: u32,
    /// Where its registers, predicates and local memory start.
    pub(super) registers: usize,
    pub(super) predicates: usize,
    pub(super) local: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PathState {
    Ready,
    /// Paused until the warp's next turn.
    Yielded,
    /// Waiting at a collective for more of the warp's lanes.
    AtWarp,
    AtBarrier(usize),
}

#[derive(Clone)]
pub(super) struct Path<'a> {
    pub(super) frame: Rc<Frame<'a>>,
    pub(super) pc: u32,
    pub(super) lanes: u32,
    pub(super) state: PathState,
}

impl Path<'_> {
    pub(super) fn site(&self) -> u32 {
        self.frame.bound.first_site + self.pc
    }
}

#[derive(Default)]
pub(super) struct Warp<'a> {
    /// The warp's index in its block.
    pub(super) index: u32,
    /// Lanes that have not exited.
    pub(super) live: u32,
    pub(super) paths: Vec<Path<'a>>,
    /// Lanes are independent columns, so frames of different paths may overlap.
    #[allow(clippy::vec_box, reason = "a result is swapped in, and not copied")]
    pub(super) registers: Vec<Box<Lanes>>,
    pub(super) predicates: Vec<u32>,
    pub(super) local: [Vec<u8>; WARP],
    pub(super) order: WarpOrder,
    /// What `%clock` and `%globaltimer` read, in nanoseconds.
    pub(super) time: u64,
    /// The strong reads since the warp last changed memory.
    pub(super) polls: u32,
    /// Since their last barrier: the lanes that stored to shared memory, and the lanes and the site of
    /// the last store to global memory.
    pub(super) stored_shared: u32,
    pub(super) stored_global: (u32, u32),
    pub(super) copies: VecDeque<PendingCopy>,
    /// The groups of copies that each lane has committed.
    pub(super) copy_groups: [u32; WARP],
    long_turns: u32,
}

impl Warp<'_> {
    pub(super) fn reset(&mut self, index: u32, number: u32, live: u32) {
        (self.index, self.live, self.order) = (index, live, WarpOrder::new(number));
        (self.time, self.polls, self.long_turns) = (0, 0, 0);
        (self.stored_shared, self.stored_global) = (0, (0, 0));
        self.copies.clear();
    }

    #[inline(always)]
    pub(super) fn read<'s>(&'s self, frame: &'s Frame<'_>, source: Source) -> &'s Lanes {
        match source {
            Source::Register(index) => &self.registers[frame.registers + index as usize],
            Source::Constant(index) => &frame.bound.constants[index as usize],
        }
    }

    #[inline(always)]
    pub(super) fn register(&mut self, frame: &Frame<'_>, index: u32) -> &mut Lanes {
        &mut self.registers[frame.registers + index as usize]
    }

    #[inline(always)]
    pub(super) fn write(&mut self, frame: &Frame<'_>, index: u32, lanes: u32, values: &Lanes) {
        let is_whole = lanes == self.live;
        let register = self.register(frame, index);
        if is_whole {
            *register = *values;
        } else {
            lanes_in(lanes).for_each(|lane| register[lane] = values[lane]);
        }
    }

    /// As [`Warp::write`], and may leave anything in `values`.
    #[inline(always)]
    pub(super) fn write_by_swap(
        &mut self,
        frame: &Frame<'_>,
        index: u32,
        lanes: u32,
        values: &mut Box<Lanes>,
    ) {
        match lanes == self.live {
            true => std::mem::swap(&mut self.registers[frame.registers + index as usize], values),
            false => self.write(frame, index, lanes, values),
        }
    }

    #[inline(always)]
    pub(super) fn fill(&mut self, frame: &Frame<'_>, index: u32, lanes: u32, value: u64) {
        match lanes == self.live {
            true => self.register(frame, index).fill(value),
            false => self.write(frame, index, lanes, &[value; WARP]),
        }
    }

    #[inline(always)]
    pub(super) fn test(&self, frame: &Frame<'_>, predicate: Predicate) -> u32 {
        let bits = if predicate.index == 0 {
            u32::MAX
        } else {
            self.predicates[frame.predicates + predicate.index as usize]
        };
        bits ^ predicate.flip
    }

    #[inline(always)]
    pub(super) fn set(&mut self, frame: &Frame<'_>, index: u32, lanes: u32, bits: u32) {
        let predicate = &mut self.predicates[frame.predicates + index as usize];
        *predicate = *predicate & !lanes | bits & lanes;
    }
}

impl<'a> Machine<'_, 'a> {
    pub(super) fn take_turn(&mut self, scratch: &mut Scratch) -> Outcome<Turn> {
        let (mut budget, mut has_polled) = (TURN, false);
        while let Some(mut path) = self.next_path() {
            let stop = self.warp.paths.iter().filter(|other| {
                other.pc > path.pc
                    && other.state == PathState::Ready
                    && Rc::ptr_eq(&other.frame, &path.frame)
            });
            let stop = stop.map(|other| other.pc).min().unwrap_or(u32::MAX);
            let before = budget;
            self.run_path(&mut path, stop, &mut budget, scratch)?;
            self.grid.steps += u64::from(before - budget);
            has_polled |= path.state == PathState::Yielded;
            if path.lanes == 0 {
                continue;
            }
            if self.grid.steps > self.grid.launch.step_limit {
                let limit = self.grid.launch.step_limit;
                let what = format!("still runs, after {limit} steps in which no block finished");
                return Err(self.finding(FindingKind::StepLimit, &path, path.lanes, &what));
            }
            if budget == 0 {
                self.warp.long_turns += 1;
                if path.state == PathState::Ready
                    && self.warp.long_turns.is_multiple_of(LONGEST_RUN)
                {
                    path.state = PathState::Yielded;
                }
                self.warp.paths.push(path);
                return Ok(Turn::Advanced);
            }
            self.warp.paths.push(path);
            if self.block.barriers.may_release(self.block.live) {
                return Ok(Turn::Advanced);
            }
        }
        let mut has_yielded = false;
        for path in self.warp.paths.iter_mut().filter(|path| path.state == PathState::Yielded) {
            (path.state, has_yielded) = (PathState::Ready, true);
        }
        Ok(match () {
            () if has_polled => Turn::Polled,
            () if budget < TURN || has_yielded => Turn::Advanced,
            () => Turn::Blocked,
        })
    }

    /// Takes the path to run next, joined by all others at its instruction.
    fn next_path(&mut self) -> Option<Path<'a>> {
        let first_ready = |paths: &[Path<'_>]| {
            let ready = paths.iter().enumerate().filter(|(_, path)| path.state == PathState::Ready);
            ready.min_by_key(|(_, path)| (!path.frame.depth, path.pc)).map(|(index, _)| index)
        };
        let index = first_ready(&self.warp.paths).or_else(|| {
            self.complete_divergent_collectives();
            first_ready(&self.warp.paths)
        })?;
        let mut path = self.warp.paths.swap_remove(index);
        self.warp.paths.retain(|other| {
            let joins = other.pc == path.pc
                && matches!(other.state, PathState::Ready | PathState::AtWarp)
                && Rc::ptr_eq(&other.frame, &path.frame);
            path.lanes |= if joins { other.lanes } else { 0 };
            !joins
        });
        Some(path)
    }

    /// Moves some of a path's lanes to a path of their own.
    pub(super) fn split(&mut self, path: &mut Path<'a>, lanes: u32, pc: u32, state: PathState) {
        if lanes != 0 {
            path.lanes &= !lanes;
            self.warp.paths.push(Path { frame: path.frame.clone(), pc, lanes, state });
        }
    }
}
