//! Size classes, and which of them hold a free run.

use super::UNIT;

/// Each power of two is cut into `1 << STEP_BITS` classes.
const STEP_BITS: u32 = 6;
const STEPS: usize = 1 << STEP_BITS;
/// A power of two, so that indexing needs no bounds check.
const CLASSES: usize = STEPS * 64;
const WORD_BITS: usize = 64;

/// A size class. Every run in a higher class is longer than every run in a lower one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Class(pub(super) u16);

impl Class {
    /// Above the class of any length.
    pub(super) const LAST: Self = Self((CLASSES - 4 * STEPS) as u16);

    #[inline]
    pub(super) fn of(len: u64) -> Self {
        let units = len / UNIT;
        let shift = (units | STEPS as u64).ilog2() - STEP_BITS;
        Self(((u64::from(shift) << STEP_BITS) + (units >> shift)) as u16)
    }

    #[inline]
    fn index(self) -> usize {
        usize::from(self.0) % CLASSES
    }

    /// The class's word in the bitmap, and its bit in that word.
    #[inline]
    fn position(self) -> (usize, usize) {
        (self.index() / WORD_BITS, self.index() % WORD_BITS)
    }
}

/// The slot of the first run of each class, or 0, under two levels of bitmaps.
#[derive(Debug)]
#[repr(C)] // The words of the high classes are seldom touched, and so come last.
pub(super) struct Bins {
    heads: Box<[u32; CLASSES]>,
    /// A bit for each of `words` that is not 0.
    summary: u64,
    /// A bit for each class that holds a run.
    words: [u64; CLASSES / WORD_BITS],
}

impl Bins {
    pub(super) fn new() -> Self {
        Self { heads: Box::new([0; _]), summary: 0, words: [0; _] }
    }

    #[inline]
    pub(super) fn head(&self, class: Class) -> u32 {
        self.heads[class.index()]
    }

    /// Makes `head` the first run of the class, and returns the run that was.
    #[inline(always)]
    pub(super) fn push(&mut self, class: Class, head: u32) -> u32 {
        let (word, bit) = class.position();
        self.words[word] |= 1 << bit;
        self.summary |= 1 << word;
        std::mem::replace(&mut self.heads[class.index()], head)
    }

    /// Replaces the first run of the class by its successor, or by 0 if it has none.
    #[inline(always)]
    pub(super) fn pop(&mut self, class: Class, next: u32) {
        let (word, bit) = class.position();
        self.words[word] ^= u64::from(next == 0) << bit;
        self.summary ^= u64::from(self.words[word] == 0) << word;
        self.heads[class.index()] = next;
    }

    /// The lowest class from `class` upwards that holds a run.
    #[inline]
    pub(super) fn at_least(&self, class: Class) -> Option<Class> {
        let (mut word, bit) = class.position();
        let mut bits = self.words[word] & (!0 << bit);
        if bits == 0 {
            word = (self.summary & (!1 << word)).trailing_zeros() as usize;
            bits = *self.words.get(word)?;
        }
        Some(Class((word * WORD_BITS) as u16 + bits.trailing_zeros() as u16))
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
        bits(self.summary).flat_map(|word| {
            bits(self.words[word]).map(move |bit| Class((word * WORD_BITS + bit) as u16))
        })
    }
}
