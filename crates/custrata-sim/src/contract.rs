//! The buffers that a launch declares, which are all that its kernel may touch.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;

use custrata_ptx::Permission;
use custrata_sys::Declared;

use crate::execution::Execution;
use crate::schedule::Work;

thread_local! {
    /// The contract of the launch that this thread is making.
    static DECLARED: Cell<Option<Contract>> = const { Cell::new(None) };
}

#[derive(Clone, Debug)]
pub(crate) struct Contract {
    declared: Vec<Declared>,
    pub(crate) buffers: Vec<Range<u64>>,
    /// Sorted ranges. Overlapping buffers are merged. Adjacent buffers are not, so that an overrun
    /// from one into the next is reported.
    readable: Vec<Range<u64>>,
    writable: Vec<Range<u64>>,
}

fn addresses(buffer: &Declared) -> Range<u64> {
    buffer.address..buffer.address.saturating_add(buffer.bytes as u64)
}

fn joined<'a>(buffers: impl Iterator<Item = &'a Declared>) -> Vec<Range<u64>> {
    let mut ranges: Vec<_> = buffers.map(addresses).filter(|range| !range.is_empty()).collect();
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, last| {
        let overlaps = next.start < last.end;
        if overlaps {
            last.end = last.end.max(next.end);
        }
        overlaps
    });
    ranges
}

/// The range that holds an address, or as an error the gap between ranges that holds it.
fn around(ranges: &[Range<u64>], address: u64) -> Result<Range<u64>, Range<u64>> {
    let (before, after) = ranges.split_at(ranges.partition_point(|range| range.end <= address));
    match after.first() {
        Some(range) if range.start <= address => Ok(range.clone()),
        next => Err(before.last().map_or(0, |it| it.end)..next.map_or(u64::MAX, |it| it.start)),
    }
}

impl Contract {
    fn new(buffers: &[Declared]) -> Self {
        Self {
            declared: buffers.to_vec(),
            buffers: buffers.iter().map(addresses).collect(),
            readable: joined(buffers.iter()),
            writable: joined(buffers.iter().filter(|buffer| buffer.is_writable)),
        }
    }

    pub(crate) fn declare(buffers: Option<&[Declared]>) {
        _ = DECLARED.try_with(|declared| declared.set(buffers.map(Self::new)));
    }

    pub(crate) fn and(&self, other: &Self) -> Self {
        Self::new(&[&self.declared[..], &other.declared].concat())
    }

    /// Lets the kernels of a graph's work touch these buffers too.
    pub(crate) fn widen(self: &Arc<Self>, work: Work) -> Work {
        let (Work::Device(run), contract) = (work.clone(), self.clone()) else { return work };
        Work::device(move |execution| {
            let (state, replay_declared) = (&mut *execution.state, Some(&*contract));
            run(&mut Execution { state, deferred_reports: None, replay_declared, ..*execution })
        })
    }

    /// Takes the contract of this thread's launch. A raw driver launch has none.
    pub(crate) fn take() -> Option<Self> {
        DECLARED.try_with(Cell::take).ok().flatten()
    }

    /// What the kernel may do at an address, and how far around it the same holds.
    pub(crate) fn at(&self, address: u64) -> (Permission, Range<u64>) {
        match (around(&self.writable, address), around(&self.readable, address)) {
            (Ok(range), _) => (Permission::ReadWrite, range),
            (Err(gap), Ok(range)) => {
                (Permission::Read, gap.start.max(range.start)..gap.end.min(range.end))
            }
            (_, Err(gap)) => (Permission::Undeclared, gap),
        }
    }

    /// What is wrong with one access of a closure, if anything.
    pub(crate) fn check_access(&self, range: Range<u64>, writes: bool) -> Option<String> {
        let fits = |ranges| around(ranges, range.start).is_ok_and(|buffer| range.end <= buffer.end);
        match around(&self.readable, range.start) {
            Err(_) => Some(
                "which is in no buffer that the launch declares; pass it, or wrap it in `Indirect`"
                    .into(),
            ),
            Ok(buffer) if range.end > buffer.end => {
                Some(format!("which overruns its buffer by {} bytes", range.end - buffer.end))
            }
            Ok(_) if writes && !fits(&self.writable) => {
                Some("which the launch declares as read-only; pass it as `&mut`".into())
            }
            Ok(_) => None,
        }
    }
}
