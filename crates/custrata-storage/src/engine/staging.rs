//! Copies between a device and a file, and batches of small ones between a device and pageable
//! memory, through a few pinned buffers outside the budgets.

use std::mem;
use std::ops::Range;

use custrata_driver::plumbing::sync::{Condvar, Mutex};
use custrata_driver::{PinnedBuffer, Result, Slice, SliceMut, Stream};

use super::link::record_event;
use super::refusal::failure_of;
use crate::core::{Failure, TierId};
use crate::disk::{Blob, CHUNK, Writer};

/// Enough for all of the disk's threads at once.
pub(crate) const PIECE: usize = 32 << 20;
/// Enough for the threads that copy memory.
const PAGEABLE_PIECE: usize = 4 << 20;
const DOUBLE_BUFFERS: usize = 2;
/// Each object of a batch starts at a multiple of this, as device blocks do.
const SLOT_ALIGN: usize = 256;

/// One piece crosses the link while the other is read or written. A copy takes both buffers at
/// once, so that no two copies can each wait for the other's.
type DoubleBuffer = [Option<PinnedBuffer<u8>>; 2];

pub(crate) struct Staging {
    piece: usize,
    /// The size of the smallest buffer that is made.
    least: usize,
    idle: Mutex<Vec<DoubleBuffer>>,
    returned: Condvar,
}

struct TakenBuffers<'a>(&'a Staging, DoubleBuffer);

impl Drop for TakenBuffers<'_> {
    fn drop(&mut self) {
        self.0.idle.lock().push(mem::take(&mut self.1));
        self.0.returned.notify_one();
    }
}

impl TakenBuffers<'_> {
    /// The buffer for a piece, made on first need.
    fn buffer(&mut self, stream: &Stream, piece: &Range<usize>) -> Result<&mut PinnedBuffer<u8>> {
        let slot = &mut self.1[piece.start / self.0.piece % 2];
        let buffer = match slot.take().filter(|buffer| buffer.len() >= piece.len()) {
            Some(buffer) => buffer,
            None => {
                let bytes = piece.len().next_power_of_two().max(self.0.least);
                stream.context().alloc_pinned_pages(bytes)?
            }
        };
        Ok(slot.insert(buffer))
    }

    /// The buffer that the last batch did not use, so that this one is staged while that one moves.
    fn next_buffer(&mut self, stream: &Stream, bytes: usize) -> Result<&mut PinnedBuffer<u8>> {
        self.1.swap(0, 1);
        self.buffer(stream, &(0..bytes))
    }
}

pub(super) fn slot_bytes(len: usize) -> usize {
    len.next_multiple_of(SLOT_ALIGN)
}

/// Where objects of these lengths lie in a buffer, and how much of it they take.
fn slots(lens: impl Iterator<Item = usize>) -> (Vec<Range<usize>>, usize) {
    let mut end = 0;
    let slot = |len| {
        let start = end;
        end += slot_bytes(len);
        start..start + len
    };
    (lens.map(slot).collect(), end)
}

impl Staging {
    pub(crate) fn new(piece: usize) -> Self {
        Self::with(DOUBLE_BUFFERS, piece.max(1).next_multiple_of(CHUNK), CHUNK)
    }

    /// Each of `threads` has a double buffer. They are too many to be pinned again as pieces grow.
    pub(super) fn for_files(threads: usize, piece: usize) -> Self {
        Self::with(threads, piece, piece)
    }

    fn with(double_buffers: usize, piece: usize, least: usize) -> Self {
        let idle = Mutex::new((0..double_buffers).map(|_| DoubleBuffer::default()).collect());
        Self { piece, least, idle, returned: Condvar::new() }
    }

    pub(crate) fn for_pageable() -> Self {
        Self::new(PAGEABLE_PIECE)
    }

    /// The most bytes in a buffer.
    pub(super) fn piece(&self) -> usize {
        self.piece
    }

    /// Has `fill` write each target's bytes, and uploads in one batch those that it could.
    pub(super) fn upload_all(
        &self,
        stream: &Stream,
        to: Vec<SliceMut<u8>>,
        fill: impl FnOnce(Vec<&mut [u8]>) -> Result<Vec<Result<()>>>,
    ) -> Result<Vec<Result<()>>> {
        if to.is_empty() {
            return Ok(Vec::new());
        }
        let (mut pair, (slots, bytes)) = (self.take(), slots(to.iter().map(SliceMut::len)));
        let buffer = pair.next_buffer(stream, bytes)?;
        let outcomes = {
            let mut memory = buffer.write()?;
            let mut rest = &mut memory[..];
            let lend = |slot: &Range<usize>| {
                let lent;
                (lent, rest) = mem::take(&mut rest).split_at_mut(slot_bytes(slot.len()));
                &mut lent[..slot.len()]
            };
            fill(slots.iter().map(lend).collect())?
        };
        let filled =
            slots.into_iter().zip(to).zip(&outcomes).filter(|(_, outcome)| outcome.is_ok());
        let pairs = filled.map(|((slot, to), _)| Ok((buffer.slice(slot)?, to)));
        stream.copy_batch(pairs.collect::<Result<Vec<_>>>()?)?;
        record_event(stream);
        Ok(outcomes)
    }

    /// Downloads the sources in one batch, and lends their bytes to `take`.
    pub(super) fn download_all<R>(
        &self,
        stream: &Stream,
        from: Vec<Slice<u8>>,
        take: impl FnOnce(Vec<&[u8]>) -> Result<R>,
    ) -> Result<R> {
        if from.is_empty() {
            return take(Vec::new());
        }
        let (mut pair, (slots, bytes)) = (self.take(), slots(from.iter().map(Slice::len)));
        let buffer = pair.next_buffer(stream, bytes)?;
        let (mut rest, mut pairs) = (buffer.slice_mut(..bytes)?, Vec::with_capacity(from.len()));
        for from in from {
            let (to, after) = rest.into_halves(from.len())?;
            rest = after.into_halves(slot_bytes(from.len()) - from.len())?.1;
            pairs.push((from, to));
        }
        stream.copy_batch(pairs)?;
        record_event(stream);
        let memory = buffer.read()?;
        take(slots.into_iter().map(|slot| &memory[slot]).collect())
    }

    fn take(&self) -> TakenBuffers<'_> {
        let mut idle = self.idle.lock();
        self.returned.wait_while(&mut idle, |idle| idle.is_empty());
        TakenBuffers(self, idle.pop().unwrap_or_default())
    }

    fn pieces(&self, bytes: usize) -> impl Iterator<Item = Range<usize>> {
        (0..bytes).step_by(self.piece).map(move |start| start..bytes.min(start + self.piece))
    }

    pub(super) fn upload(&self, stream: &Stream, from: &Blob, mut to: SliceMut<u8>) -> Result<()> {
        let mut pair = self.take();
        self.pieces(to.len()).try_for_each(|piece| {
            let buffer = pair.buffer(stream, &piece)?;
            from.read_at(piece.start, &mut buffer.write()?[..piece.len()])?;
            stream.copy(&buffer.slice(..piece.len())?, &mut to.slice_mut(piece)?)?;
            record_event(stream);
            Ok(())
        })
    }

    pub(super) fn download(
        &self,
        stream: &Stream,
        from: Slice<u8>,
        to: &Writer,
    ) -> Result<(), Failure> {
        let (mut pair, mut arriving) = (self.take(), None);
        for piece in self.pieces(from.len()).map(Some).chain([None]) {
            if let Some(piece) = &piece {
                let mut target = pair.buffer(stream, piece)?.slice_mut(..piece.len())?;
                stream.copy(&from.slice(piece.clone())?, &mut target)?;
                record_event(stream);
            }
            if let Some(piece) = mem::replace(&mut arriving, piece) {
                let bytes = pair.buffer(stream, &piece)?.read()?;
                to.write_at(piece.start, &bytes[..piece.len()])
                    .map_err(failure_of(TierId::DISK))?;
            }
        }
        Ok(())
    }
}
