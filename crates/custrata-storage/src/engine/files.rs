//! Reads ranges of users' files into a device or host memory, in pieces on several threads.
//!
//! A large range is cut into pieces, and small ones share a piece. On its way to a device each
//! piece takes a staging buffer, and crosses the link while its thread reads the next.

use std::mem;

use custrata_driver::plumbing::ForkJoinPool;
use custrata_driver::plumbing::sync::{Condvar, Mutex};
use custrata_driver::{Result, SliceMut};

use super::copy::{Copied, CopyTask, LARGEST_PIECE};
use super::data::Data;
use super::staging::{Staging, slot_bytes};
use crate::backing::{Backing, FileRange};
use crate::core::{Failure, TierId};

/// The batches that are read at once. Each batch has its own thread, and they share the helpers.
const BATCHES: usize = 4;
/// Enough to fill the link from the page cache, and a disk's queue.
const HELPERS: usize = 10;
/// The threads take turns to submit, at some 25 us a piece, so smaller pieces cannot fill the link.
const SMALLEST_PIECE: usize = 1 << 20;

pub(crate) struct FileReader {
    helpers: ForkJoinPool,
    /// It has buffers for every thread, as handing them over at each piece would leave cores idle.
    staging: Staging,
    batches: Mutex<usize>,
    batch_ended: Condvar,
}

/// Counts as one of the batches that are being read.
struct BatchPermit<'a>(&'a FileReader);

impl Drop for BatchPermit<'_> {
    fn drop(&mut self) {
        *self.0.batches.lock() -= 1;
        self.0.batch_ended.notify_one();
    }
}

impl Default for FileReader {
    fn default() -> Self {
        Self {
            helpers: ForkJoinPool::new("custrata-files", HELPERS),
            staging: Staging::for_files(BATCHES + HELPERS, LARGEST_PIECE),
            batches: Mutex::new(0),
            batch_ended: Condvar::new(),
        }
    }
}

/// The part of an object that one piece holds.
struct Span<'a> {
    /// The object's place in its batch.
    object: usize,
    range: &'a FileRange,
    start: usize,
    len: usize,
}

impl Span<'_> {
    fn offset(&self) -> u64 {
        self.range.offset + self.start as u64
    }

    fn precedes(&self, next: &Self) -> bool {
        std::ptr::eq(&*self.range.file, &*next.range.file)
            && self.offset() + self.len as u64 == next.offset()
    }
}

/// Reads each span into its target, with one call for those that are neighbours in a file.
fn read(spans: &[Span], targets: Vec<&mut [u8]>) -> Result<Vec<Result<()>>> {
    let (mut targets, mut outcomes) = (targets.into_iter(), Vec::with_capacity(spans.len()));
    for run in spans.chunk_by(Span::precedes) {
        let own = Vec::from_iter(targets.by_ref().take(run.len()));
        outcomes.resize(outcomes.len() + run.len(), run[0].range.file.read(run[0].offset(), own));
    }
    Ok(outcomes)
}

/// Memory that an object is read into.
trait Target: Send + Sized {
    fn split(self, middle: usize) -> Result<(Self, Self)>;
}

impl Target for SliceMut<'_, u8> {
    fn split(self, middle: usize) -> Result<(Self, Self)> {
        self.into_halves(middle)
    }
}

impl Target for &mut [u8] {
    fn split(self, middle: usize) -> Result<(Self, Self)> {
        Ok(self.split_at_mut(middle))
    }
}

type Piece<'a, T> = (Vec<Span<'a>>, Vec<T>);

fn pieces<T: Target>(batch: &[CopyTask], targets: Vec<T>) -> Result<Vec<Piece<'_, T>>> {
    let bytes = batch.iter().map(|copy| slot_bytes(copy.bytes)).sum::<usize>();
    let piece_bytes = slot_bytes(bytes / (HELPERS + 1)).clamp(SMALLEST_PIECE, LARGEST_PIECE);
    let (mut all, mut piece, mut capacity) = (Vec::new(), Piece::default(), piece_bytes);
    for (object, (copy, mut rest)) in batch.iter().zip(targets).enumerate() {
        let Backing::File(range) = &copy.backing else { unreachable!("the batch reads files") };
        let mut start = 0;
        while start < copy.bytes {
            if capacity == 0 {
                all.push(mem::take(&mut piece));
                capacity = piece_bytes;
            }
            let (len, target);
            len = capacity.min(copy.bytes - start);
            (target, rest) = rest.split(len)?;
            piece.0.push(Span { object, range, start, len });
            piece.1.push(target);
            (start, capacity) = (start + len, capacity - slot_bytes(len));
        }
    }
    all.push(piece);
    Ok(all)
}

impl FileReader {
    fn wait_for_permit(&self) -> BatchPermit<'_> {
        let mut batches = self.batches.lock();
        self.batch_ended.wait_while(&mut batches, |batches| *batches == BATCHES);
        *batches += 1;
        BatchPermit(self)
    }

    /// Calls `fill` for each piece, and gives each object's outcome.
    fn fill<T: Target>(
        &self,
        batch: &[CopyTask],
        targets: Vec<T>,
        fill: impl Fn(&[Span], Vec<T>) -> Result<Vec<Result<()>>> + Sync,
    ) -> Result<Vec<Result<()>>> {
        let (outcomes, pieces) = (vec![Ok(()); targets.len()], pieces(batch, targets)?);
        let (threads, _permit) = (pieces.len(), self.wait_for_permit());
        let shared = Mutex::new((pieces.into_iter(), outcomes));
        let next = || {
            let (pieces, outcomes) = &mut *shared.lock();
            pieces.find(|(spans, _)| spans.iter().any(|span| outcomes[span.object].is_ok()))
        };
        self.helpers.run(threads, &|| {
            while let Some((spans, targets)) = next() {
                let filled = fill(&spans, targets).unwrap_or_else(|it| vec![Err(it); spans.len()]);
                for (span, failure) in spans.iter().zip(filled).filter(|(_, it)| it.is_err()) {
                    shared.lock().1[span.object] = failure;
                }
            }
        });
        Ok(shared.into_inner().1)
    }
}

impl FileReader {
    /// Appends each copy's replica or its own failure, up to the first that finds no memory.
    ///
    /// The copies read files, and go to one tier in memory.
    pub(super) fn read_files(
        &self,
        batch: &[CopyTask],
        made: &mut Vec<Copied>,
        allocate_on_host: impl Fn(&CopyTask, TierId) -> Copied,
    ) -> Result<(), Failure> {
        let (tier, link) = (batch[0].transfer.to, batch[0].up.as_ref());
        let allocate = |copy: &CopyTask| match link {
            Some(link) => copy.allocate(link.up.allocator(), tier).map(Data::Device),
            None => allocate_on_host(copy, tier),
        };
        let mut fresh = Vec::with_capacity(batch.len());
        let allocated = batch.iter().try_for_each(|copy| allocate(copy).map(|it| fresh.push(it)));
        let pairs = batch.iter().zip(&mut fresh);
        let outcomes = match link {
            Some(link) => {
                let targets = pairs.filter_map(|(copy, fresh)| match fresh {
                    Data::Device(block) => Some(copy.write(block)),
                    _ => None,
                });
                self.fill(batch, targets.collect(), |spans, targets| {
                    self.staging.upload_all(&link.up, targets, |staged| read(spans, staged))
                })?
            }
            None => {
                // SAFETY: pools hand out initialised memory, the GPU has finished with it, and
                // nothing else has seen it.
                let targets = pairs.map(|(copy, fresh)| unsafe { &mut *fresh.on_host(copy.bytes) });
                self.fill(batch, targets.collect(), read)?
            }
        };
        let replica = |(outcome, fresh): (Result<()>, _)| Ok(outcome.map(|()| fresh)?);
        made.extend(outcomes.into_iter().zip(fresh).map(replica));
        allocated
    }
}
