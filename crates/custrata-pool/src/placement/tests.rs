//! Checks the placement against a model that is too simple to be wrong: one cell for each unit.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

use super::*;

const CELLS: u64 = 600;
/// Spans never join here.
const WALL: u64 = 300 * UNIT;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Cell {
    Absent,
    Free { stamp: u64 },
    Live,
}

#[derive(Clone, Debug)]
enum Step {
    Add { start: u64, units: u64 },
    Allocate { units: u64, alignment_bits: u32 },
    Free { choice: usize, stamp: u64 },
    RemoveBlock { choice: usize },
    RemoveFree { choice: usize },
    MoveFrontier { choice: usize },
}

fn step() -> impl Strategy<Value = Step> {
    let choice = || any::<usize>();
    prop_oneof![
        3 => (0..CELLS, 1..250_u64).prop_map(|(start, units)| Step::Add { start, units }),
        8 => (prop_oneof![1..12_u64, 1..200_u64], prop_oneof![Just(0), 0..5_u32])
            .prop_map(|(units, alignment_bits)| Step::Allocate { units, alignment_bits }),
        6 => (choice(), 0..99_u64).prop_map(|(choice, stamp)| Step::Free { choice, stamp }),
        1 => choice().prop_map(|choice| Step::RemoveBlock { choice }),
        1 => choice().prop_map(|choice| Step::RemoveFree { choice }),
        1 => choice().prop_map(|choice| Step::MoveFrontier { choice }),
    ]
}

struct Checked {
    placement: Placement,
    cells: Vec<Cell>,
    live: Vec<Run>,
}

impl Checked {
    fn cells(&mut self, range: Range<u64>) -> &mut [Cell] {
        &mut self.cells[(range.start / UNIT) as usize..(range.end / UNIT) as usize]
    }

    fn is_absent(&self, cell: u64) -> bool {
        self.cells.get(cell as usize).is_none_or(|cell| *cell == Cell::Absent)
    }

    /// The model's free runs, each with its highest stamp.
    fn free_runs(&self) -> Vec<(Range<u64>, u64)> {
        let mut runs: Vec<(Range<u64>, u64)> = Vec::new();
        for (offset, cell) in (0..).step_by(UNIT as usize).zip(&self.cells) {
            let &Cell::Free { stamp } = cell else { continue };
            match runs.last_mut().filter(|(run, _)| run.end == offset && offset != WALL) {
                Some(last) => *last = (last.0.start..offset + UNIT, last.1.max(stamp)),
                None => runs.push((offset..offset + UNIT, stamp)),
            }
        }
        runs
    }

    fn free(&mut self, slot: Slot, stamp: u64) {
        self.cells(self.placement.run(slot).range()).fill(Cell::Free { stamp });
        let merged = self.placement.free(slot, stamp);
        assert!(self.free_runs().contains(&(merged.range(), merged.stamp)));
        self.cells(merged.range()).fill(Cell::Free { stamp: merged.stamp });
    }

    fn allocate(&mut self, len: u64, alignment: u64) {
        let fits = |run: &Range<u64>| run.start.next_multiple_of(alignment) + len <= run.end;
        let fitting = self.free_runs().into_iter().filter(|(run, _)| fits(run));
        let cost = |run: &Range<u64>| (run.end == self.placement.frontier, run.end - run.start);
        let best = fitting.min_by_key(|(run, _)| (cost(run), run.start));
        let expected = best.map(|(run, stamp)| (run.start.next_multiple_of(alignment), len, stamp));
        let block = self.placement.allocate_thoroughly(len, alignment);
        assert_eq!(block.map(|block| (block.offset, block.len, block.stamp)), expected);
        if let Some(block) = block {
            self.cells(block.range()).fill(Cell::Live);
            self.live.push(block);
        }
    }

    fn remove(&mut self, run: Run) {
        self.placement.remove(run.slot);
        self.cells(run.range()).fill(Cell::Absent);
    }

    fn apply(&mut self, step: Step) -> Option<()> {
        match step {
            Step::Add { start, units } => {
                let most =
                    (start + units).min(if start * UNIT < WALL { WALL / UNIT } else { CELLS });
                let end = (start..most).take_while(|&cell| self.is_absent(cell)).last()? + 1;
                let slot = self.placement.add_block(start * UNIT..end * UNIT, |at| at != WALL);
                self.free(slot, 0);
            }
            Step::Allocate { units, alignment_bits } => {
                self.allocate(units * UNIT, UNIT << alignment_bits);
            }
            Step::Free { choice, stamp } => {
                let block = self.live.swap_remove(choice.checked_rem(self.live.len())?);
                self.free(block.slot, stamp);
            }
            Step::RemoveBlock { choice } => {
                let block = self.live.swap_remove(choice.checked_rem(self.live.len())?);
                self.remove(block);
            }
            Step::RemoveFree { choice } => {
                let run = self.placement.free_runs().nth(choice % 4)?;
                self.remove(run);
            }
            Step::MoveFrontier { choice } => {
                self.placement.set_frontier(*self.placement.ends.keys().nth(choice % 4)?);
            }
        }
        Some(())
    }

    fn compare(&self) {
        fn sorted(runs: impl Iterator<Item = Run>) -> Vec<Range<u64>> {
            let mut ranges: Vec<_> = runs.map(|run| run.range()).collect();
            ranges.sort_by_key(|range| range.start);
            ranges
        }
        let (placement, free) = (&self.placement, self.free_runs().into_iter().map(|(run, _)| run));
        let only =
            |keep: &dyn Fn(&Range<u64>) -> bool| free.clone().filter(keep).collect::<Vec<_>>();
        let is_outer = |run: &Range<u64>| {
            let beside = [(run.start / UNIT).wrapping_sub(1), run.end / UNIT];
            run.start == WALL || run.end == WALL || beside.into_iter().any(|c| self.is_absent(c))
        };
        assert_eq!(sorted(placement.free_runs()), only(&|_| true));
        assert_eq!(sorted(placement.outer_runs()), only(&is_outer));
        assert_eq!(sorted(placement.long_runs(9 * UNIT)), only(&|r| r.end - r.start >= 9 * UNIT));
        assert_eq!(sorted(placement.blocks()), sorted(self.live.iter().copied()));
        assert_eq!(placement.largest_free(), free.map(|r| r.end - r.start).max().unwrap_or(0));
        assert_eq!(placement.is_empty(), (0..CELLS).all(|cell| self.is_absent(cell)));
    }
}

#[test]
fn it_places_as_a_best_fit_over_single_units_does() {
    let config = Config { cases: 64, failure_persistence: None, ..Config::default() };
    let seeded = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    let steps = prop::collection::vec(step(), 1..200);
    let outcome = TestRunner::new_with_rng(config, seeded).run(&steps, |steps| {
        let cells = vec![Cell::Absent; CELLS as usize];
        let mut checked = Checked { placement: Placement::default(), cells, live: Vec::new() };
        for step in steps {
            checked.apply(step);
            checked.compare();
        }
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn a_longer_run_is_never_in_a_lower_class() {
    let around = |bits: u32| [(1 << bits) - 1, 1 << bits, (1 << bits) + 1, 3 << (bits - 1)];
    let mut lens: Vec<u64> = (1..56).flat_map(around).chain(1..999).map(|n| n * UNIT).collect();
    lens.sort_unstable();
    assert!(lens.iter().map(|&len| Class::of(len)).chain([Class::LAST]).is_sorted());
}

#[test]
fn only_a_thorough_search_looks_through_a_crowded_class() {
    let (mut placement, len) = (Placement::default(), 1 << 20);
    let wanted = placement.add_span(0..len + UNIT);
    (1..=20).for_each(|span| _ = placement.add_span(2 * span * len..(2 * span + 1) * len));
    assert_eq!(placement.allocate(len + UNIT, UNIT), None);
    assert_eq!(placement.allocate_thoroughly(len + UNIT, UNIT), Some(wanted));
}

#[test]
fn a_block_takes_under_128_bytes_even_just_after_the_list_has_doubled() {
    assert!(2 * size_of::<Node>() < 128);
}
