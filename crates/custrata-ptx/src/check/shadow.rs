//! Shadow memory: which threads have touched each byte in this launch.
//!
//! A page is made when first touched, and has a cell for each unit of the smallest access to it. For
//! each [`AccessKind`], a cell keeps two records that nothing orders. Where only whole blocks synchronise,
//! the two that are furthest apart are enough to find every race. Otherwise it keeps more.
//!
//! Most kernels stream through memory, with each warp's lanes side by side. So a page keeps whole
//! [`Run`]s for as long as they are few and trivially ordered, and only then makes its cells.

use std::ops::Range;

use super::Accessor;
use crate::Access;

const PAGE: usize = 1024;
/// Pages in each table of the directory.
const TABLE: usize = 512;
/// The most runs of a kind that a page keeps before it turns them into cells.
const MAX_RUNS: usize = 16;
/// Beyond so many unordered accesses of one kind to one cell, some are forgotten.
const MAX_RECORDS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AccessKind {
    Read,
    Write,
    /// Volatile or atomic.
    StrongRead,
    StrongWrite,
}

impl AccessKind {
    const ALL: [Self; 4] = [Self::Read, Self::Write, Self::StrongRead, Self::StrongWrite];

    pub(crate) fn writes(self) -> bool {
        matches!(self, Self::Write | Self::StrongWrite)
    }

    pub(crate) fn is_strong(self) -> bool {
        matches!(self, Self::StrongRead | Self::StrongWrite)
    }
}

/// An access by some lanes of a warp. A record with no lanes is an empty slot.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct AccessRecord {
    pub(crate) warp: u32,
    pub(crate) lanes: u32,
    pub(crate) time: u32,
    /// The instruction's number in the launch, and [`AccessRecord::BLOCK_SCOPE`].
    pub(crate) site: u32,
}

impl AccessRecord {
    /// Set in `site` for an access that is atomic only within its block.
    pub(crate) const BLOCK_SCOPE: u32 = 1 << 31;
}

/// Accesses to adjacent elements: the first by the record's lanes, and each next by the next lane.
#[derive(Clone, Copy)]
pub(crate) struct Run {
    pub(crate) offset: usize,
    /// A power of two, which divides the offset.
    pub(crate) size: usize,
    pub(crate) count: usize,
    pub(crate) kind: AccessKind,
    pub(crate) record: AccessRecord,
}

impl Run {
    #[inline(always)]
    fn overlaps(&self, other: &Self) -> bool {
        self.offset < other.offset + other.size * other.count
            && other.offset < self.offset + self.size * self.count
    }

    #[inline(always)]
    fn has_same_range(&self, other: &Self) -> bool {
        (self.offset, self.size, self.count) == (other.offset, other.size, other.count)
    }

    /// Whether a barrier lies between the two runs, or the same thread touches each element in
    /// both.
    #[inline(always)]
    fn trivially_follows(&self, earlier: &Self, accessor: Accessor<'_>) -> bool {
        let is_same_thread = self.record.warp == earlier.record.warp
            && (self.record.lanes | earlier.record.lanes).is_power_of_two();
        (is_same_thread && self.has_same_range(earlier))
            || accessor.has_barrier_since(&earlier.record)
    }

    /// The run's cells in a page, and the right shift that turns an index among them into an
    /// element's.
    #[inline(always)]
    fn cells(&self, shift: u32) -> (Range<usize>, u32) {
        let (first, per_element) =
            ((self.offset % PAGE) >> shift, self.size.trailing_zeros() - shift);
        (first..first + (self.count << per_element), per_element)
    }
}

pub(crate) struct Conflict {
    pub(crate) offsets: Range<usize>,
    pub(crate) lanes: u32,
    pub(crate) kind: AccessKind,
    pub(crate) earlier: AccessRecord,
}

/// A bit for each byte of a page.
#[derive(Clone, Copy, Default)]
struct Bitmap([u64; PAGE / 64]);

impl Bitmap {
    /// Each word that a range touches, with the range's bits in it.
    #[inline(always)]
    fn words(range: Range<usize>) -> impl Iterator<Item = (usize, u64)> {
        (range.start / 64..range.end.div_ceil(64)).map(move |word| {
            let (below, above) =
                (range.start.saturating_sub(word * 64), (word * 64 + 64).saturating_sub(range.end));
            (word % (PAGE / 64), u64::MAX << below & u64::MAX >> above)
        })
    }

    fn set(&mut self, range: Range<usize>) {
        Self::words(range).for_each(|(word, bits)| self.0[word] |= bits);
    }

    fn for_each_run(&self, mut visit: impl FnMut(Range<usize>)) {
        if self.0 == [u64::MAX; _] {
            return visit(0..PAGE);
        }
        for (word, mut bits) in self.0.into_iter().enumerate() {
            while bits != 0 {
                let start = bits.trailing_zeros();
                let end = start + (bits >> start).trailing_ones();
                visit(word * 64 + start as usize..word * 64 + end as usize);
                bits &= u64::MAX.unbounded_shl(end);
            }
        }
    }
}

/// The records of one kind in a page: either runs that do not overlap, or cells. `first`, `second`
/// and `more` are each empty until needed, and then have an entry for every cell.
#[derive(Default)]
struct Records {
    runs: Vec<Run>,
    first: Vec<AccessRecord>,
    second: Vec<AccessRecord>,
    more: Vec<Vec<AccessRecord>>,
}

#[derive(Default)]
struct Page {
    /// A cell has `1 << shift` bytes.
    shift: u32,
    records: [Records; 4],
    /// The bytes that were unwritten before the launch.
    unwritten: Bitmap,
    read: Bitmap,
    written: Bitmap,
    has_block_scope: bool,
}

#[derive(Default)]
pub(crate) struct Shadow {
    directory: Vec<Vec<Option<Box<Page>>>>,
}

fn repeat_each<T: Clone>(cells: &mut Vec<T>, times: usize) {
    *cells = cells.iter().flat_map(|cell| std::iter::repeat_n(cell.clone(), times)).collect();
}

impl Shadow {
    /// Checks and records a run, and returns the offset of its first unwritten byte. `unwritten`
    /// gives the ranges that were unwritten before the launch. With `keeps_all`, cells keep more
    /// than two records of a kind.
    pub(crate) fn access(
        &mut self,
        mut run: Run,
        (accessor, keeps_all): (Accessor<'_>, bool),
        conflicts: &mut Vec<Conflict>,
        unwritten: &mut dyn FnMut(Range<usize>) -> Vec<Range<usize>>,
    ) -> Option<usize> {
        let mut first_unwritten = None;
        loop {
            let start = run.offset % PAGE;
            let count = run.count.min((PAGE - start) >> run.size.trailing_zeros());
            let (part, bytes) = (Run { count, ..run }, start..start + count * run.size);
            let page = self.page(run.offset / PAGE, run.size.trailing_zeros(), unwritten);
            page.check(&part, accessor, conflicts);
            page.record(&part, accessor, keeps_all);
            for (word, bits) in Bitmap::words(bytes) {
                let missing = bits & page.unwritten.0[word] & !page.written.0[word];
                if missing != 0 {
                    first_unwritten.get_or_insert(
                        run.offset - start + word * 64 + missing.trailing_zeros() as usize,
                    );
                }
                if run.kind.writes() { &mut page.written } else { &mut page.read }.0[word] |= bits;
            }
            if count == run.count {
                return first_unwritten;
            }
            run.offset += count * run.size;
            run.count -= count;
            run.record.lanes <<= count;
        }
    }

    /// Checks a run within one page, and leaves no record of it.
    pub(crate) fn check(
        &mut self,
        run: &Run,
        accessor: Accessor<'_>,
        conflicts: &mut Vec<Conflict>,
    ) {
        let index = run.offset / PAGE;
        if let Some(Some(page)) =
            self.directory.get_mut(index / TABLE).and_then(|table| table.get_mut(index % TABLE))
        {
            page.refine(run.size.trailing_zeros());
            page.check(run, accessor, conflicts);
        }
    }

    #[inline(always)]
    fn page(
        &mut self,
        index: usize,
        shift: u32,
        unwritten: &mut dyn FnMut(Range<usize>) -> Vec<Range<usize>>,
    ) -> &mut Page {
        if self.directory.len() <= index / TABLE {
            self.directory.resize_with(index / TABLE + 1, Vec::new);
        }
        let table = &mut self.directory[index / TABLE];
        if table.len() <= index % TABLE {
            table.resize_with(index % TABLE + 1, || None);
        }
        let page =
            table[index % TABLE].get_or_insert_with(|| Page::new(index * PAGE, shift, unwritten));
        page.refine(shift);
        page
    }

    /// Forgets every access, and keeps the memory for the next block.
    pub(crate) fn clear(&mut self) {
        for page in self.directory.iter_mut().flatten().flatten() {
            for Records { runs, first, second, more } in &mut page.records {
                runs.clear();
                first.clear();
                second.clear();
                more.clear();
            }
            page.written = Bitmap::default();
        }
    }

    /// Visits the longest ranges that were read, or written.
    pub(crate) fn for_each_touched(&self, access: Access, mut visit: impl FnMut(Range<usize>)) {
        let mut open = 0..0;
        for (number, table) in self.directory.iter().enumerate() {
            for (index, page) in (number * TABLE..).zip(table) {
                let Some(page) = page else { continue };
                if access == Access::Read { &page.read } else { &page.written }.for_each_run(
                    |run| {
                        let run = index * PAGE + run.start..index * PAGE + run.end;
                        if run.start == open.end {
                            open.end = run.end;
                        } else if let closed = std::mem::replace(&mut open, run)
                            && !closed.is_empty()
                        {
                            visit(closed);
                        }
                    },
                );
            }
        }
        if !open.is_empty() {
            visit(open);
        }
    }
}

impl Page {
    #[inline(never)]
    fn new(
        start: usize,
        shift: u32,
        unwritten: &mut dyn FnMut(Range<usize>) -> Vec<Range<usize>>,
    ) -> Box<Self> {
        let mut page = Box::new(Self { shift, ..Self::default() });
        for gap in unwritten(start..start + PAGE) {
            page.unwritten
                .set(gap.start.saturating_sub(start)..gap.end.saturating_sub(start).min(PAGE));
        }
        page
    }

    #[inline(always)]
    fn refine(&mut self, shift: u32) {
        if shift < self.shift {
            self.split_cells(shift);
        }
    }

    #[cold]
    fn split_cells(&mut self, shift: u32) {
        let times = 1 << (self.shift - shift);
        for Records { first, second, more, .. } in &mut self.records {
            repeat_each(first, times);
            repeat_each(second, times);
            repeat_each(more, times);
        }
        self.shift = shift;
    }

    #[inline(always)]
    fn check(&mut self, run: &Run, accessor: Accessor<'_>, conflicts: &mut Vec<Conflict>) {
        let (cells, per_element) = run.cells(self.shift);
        let scope = run.record.site & AccessRecord::BLOCK_SCOPE;
        for kind in AccessKind::ALL {
            let are_strong = kind.is_strong() && run.kind.is_strong();
            if !(kind.writes() || run.kind.writes())
                || (are_strong && scope == 0 && !self.has_block_scope)
            {
                continue;
            }
            let records = &mut self.records[kind as usize];
            if records.first.is_empty() {
                if records.runs.iter().all(|earlier| {
                    !earlier.overlaps(run) || run.trivially_follows(earlier, accessor)
                }) {
                    continue;
                }
                records.make_cells(self.shift);
            }
            let Records { first, second, more, .. } = records;
            let mut check = |place: usize, earlier: &AccessRecord| {
                let lanes = run.record.lanes << (place >> per_element);
                if earlier.lanes == 0 || accessor.follows(earlier, lanes) {
                    return;
                }
                let is_scope_too_narrow = (scope | earlier.site) & AccessRecord::BLOCK_SCOPE != 0
                    && !accessor.is_in_block(earlier);
                if !are_strong || is_scope_too_narrow {
                    let start = run.offset + (place << self.shift);
                    conflicts.push(Conflict {
                        offsets: start..start + (1 << self.shift),
                        lanes,
                        kind,
                        earlier: *earlier,
                    });
                }
            };
            for records in
                [&*first, second].into_iter().filter_map(|records| records.get(cells.clone()))
            {
                records.iter().enumerate().for_each(|(place, earlier)| check(place, earlier));
            }
            for (place, records) in more.get(cells.clone()).into_iter().flatten().enumerate() {
                records.iter().for_each(|earlier| check(place, earlier));
            }
        }
    }

    #[inline(always)]
    fn record(&mut self, run: &Run, accessor: Accessor<'_>, keeps_all: bool) {
        let ((cells, per_element), len) = (run.cells(self.shift), PAGE >> self.shift);
        self.has_block_scope |= run.record.site & AccessRecord::BLOCK_SCOPE != 0;
        let records = &mut self.records[run.kind as usize];
        if records.first.is_empty() {
            if records.keep_as_run(run, accessor) {
                return;
            }
            records.make_cells(self.shift);
        }
        let Records { first, second, more, .. } = records;
        for (place, first) in first[cells.clone()].iter_mut().enumerate() {
            let new =
                AccessRecord { lanes: run.record.lanes << (place >> per_element), ..run.record };
            if absorb(first, new, accessor) {
                continue;
            }
            if second.is_empty() {
                second.resize(len, AccessRecord::default());
            }
            let second = &mut second[cells.start + place];
            if absorb(second, new, accessor) {
                continue;
            }
            if keeps_all {
                keep(more, len, cells.start + place, *second, accessor);
                *second = new;
            } else if !accessor.is_in_block(first)
                || (accessor.is_in_block(second) && first.warp != new.warp)
            {
                *second = new;
            }
        }
    }
}

impl Records {
    #[inline(always)]
    fn keep_as_run(&mut self, run: &Run, accessor: Accessor<'_>) -> bool {
        match self.runs.iter().position(|earlier| earlier.overlaps(run)) {
            Some(index)
                if run.has_same_range(&self.runs[index])
                    && run.trivially_follows(&self.runs[index], accessor) =>
            {
                self.runs[index] = *run
            }
            None if self.runs.len() < MAX_RUNS => {
                // Reserve for the whole page, assuming that its other runs will have the same
                // length.
                self.runs.reserve(
                    (PAGE / (run.size * run.count)).min(MAX_RUNS).saturating_sub(self.runs.len()),
                );
                self.runs.push(*run);
            }
            _ => return false,
        }
        true
    }

    #[inline(never)]
    fn make_cells(&mut self, shift: u32) {
        self.first.resize(PAGE >> shift, AccessRecord::default());
        for run in self.runs.drain(..) {
            let (cells, per_element) = run.cells(shift);
            for (place, cell) in self.first[cells].iter_mut().enumerate() {
                *cell = AccessRecord {
                    lanes: run.record.lanes << (place >> per_element),
                    ..run.record
                };
            }
        }
    }
}

/// Merges `new` into `old`, if every access that is ordered after `new` is also ordered after
/// `old`.
#[inline(always)]
fn absorb(old: &mut AccessRecord, new: AccessRecord, accessor: Accessor<'_>) -> bool {
    let is_same_warp = old.warp == new.warp;
    if old.lanes == 0 || (is_same_warp && old.lanes & !new.lanes == 0) {
        *old = new;
    } else if is_same_warp && old.time == new.time && old.site == new.site {
        old.lanes |= new.lanes;
    } else if accessor.follows(old, new.lanes) {
        *old = new;
    } else {
        return false;
    }
    true
}

#[inline(never)]
fn keep(
    more: &mut Vec<Vec<AccessRecord>>,
    len: usize,
    cell: usize,
    record: AccessRecord,
    accessor: Accessor<'_>,
) {
    more.resize_with(len, Vec::new);
    let records = &mut more[cell];
    let is_replaced = |old: &&mut AccessRecord| {
        old.warp == record.warp && old.lanes & !record.lanes == 0 && old.time <= record.time
    };
    if let Some(old) = records.iter_mut().rev().take(8).find(is_replaced) {
        *old = record;
    } else if records.len() < MAX_RECORDS {
        records.push(record);
    } else {
        records[(accessor.warp.warp ^ record.lanes.trailing_zeros() ^ record.time) as usize
            % MAX_RECORDS] = record;
    }
}
