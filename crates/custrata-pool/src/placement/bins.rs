//! Size classes, and which of them hold a free run.

use super::{Slot, UNIT};

/// Each power of two is cut into `1 << STEP_BITS` classes.
const STEP_BITS: u32 = 6;
const STEPS: usize = 1 << STEP_BITS;
const LEVELS: usize = 64;

/// A size class. Every run in a higher class is longer than every run in a lower one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Class(u16);

impl Class {
    /// Above the class of any length.
    pub(super) const LAST: Self = Self((STEPS * (LEVELS - 8)) as u16);

    #[inline]
    pub(super) fn of(len: u64) -> Self {
        let units = len / UNIT;
        let shift = (units | STEPS as u64).ilog2() - STEP_BITS;
        Self(((u64::from(shift) << STEP_BITS) + (units >> shift)) as u16)
    }

    #[inline]
    fn index(self) -> usize {
        usize::from(self.0) % (LEVELS * STEPS)
    }
}

/// The first run of each class, under two levels of bitmaps.
#[derive(Debug)]
#[repr(C)] // The high levels are seldom touched, and so come last.
pub(super) struct Bins {
    heads: Box<[Slot; LEVELS * STEPS]>,
    levels: u64,
    steps: [u64; LEVELS],
}

impl Bins {
    pub(super) fn new() -> Self {
        Self { levels: 0, steps: [0; LEVELS], heads: Box::new([Slot::NONE; LEVELS * STEPS]) }
    }

    #[inline]
    pub(super) fn head(&self, class: Class) -> Slot {
        self.heads[class.index()]
    }

    #[inline]
    pub(super) fn fill(&mut self, class: Class, head: Slot) {
        let (level, step) = (class.index() / STEPS, class.index() % STEPS);
        self.heads[class.index()] = head;
        self.steps[level] |= 1 << step;
        self.levels |= 1 << level;
    }

    #[inline(always)]
    pub(super) fn empty(&mut self, class: Class) {
        let (level, step) = (class.index() / STEPS, class.index() % STEPS);
        self.heads[class.index()] = Slot::NONE;
        self.steps[level] &= !(1 << step);
        self.levels &= !(u64::from(self.steps[level] == 0) << level);
    }

    /// The lowest class from `class` upwards that holds a run.
    #[inline]
    pub(super) fn at_least(&self, class: Class) -> Option<Class> {
        let (mut level, step) = (class.index() / STEPS, class.index() % STEPS);
        let mut steps = self.steps[level] & (!0 << step);
        if steps == 0 {
            level = (self.levels & (!1 << level)).trailing_zeros() as usize;
            steps = *self.steps.get(level)?;
        }
        Some(Class((level * STEPS) as u16 + steps.trailing_zeros() as u16))
    }

    /// The lowest class above `class` that holds a run.
    #[inline]
    pub(super) fn above(&self, class: Class) -> Option<Class> {
        self.at_least(Class(class.0 + 1))
    }

    /// The classes that hold a run, highest first.
    pub(super) fn descending(&self) -> impl Iterator<Item = Class> {
        fn bits(mut word: u64) -> impl Iterator<Item = usize> {
            std::iter::from_fn(move || {
                let bit = word.checked_ilog2()?;
                word ^= 1 << bit;
                Some(bit as usize)
            })
        }
        bits(self.levels).flat_map(|level| {
            bits(self.steps[level]).map(move |step| Class((level * STEPS + step) as u16))
        })
    }
}
