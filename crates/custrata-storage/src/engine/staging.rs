//! Copies between a device and the disk, through a few pinned buffers outside the budgets.

use std::ops::Range;

use custrata_driver::plumbing::sync::{Condvar, Mutex};
use custrata_driver::{PinnedBuffer, Result, Slice, SliceMut, Stream};

use super::copy::failure_of;
use super::link::mark;
use crate::core::{Failure, TierId};
use crate::disk::{Blob, CHUNK, Writer};

/// Enough for all of the disk's threads at once.
pub(crate) const PIECE: usize = 32 << 20;
const DOUBLE_BUFFERS: usize = 2;

/// One piece crosses the link while the other is read or written. A copy takes both buffers at
/// once, so that no two copies can each wait for the other's.
type DoubleBuffer = [Option<PinnedBuffer<u8>>; 2];

pub(crate) struct Staging {
    piece: usize,
    idle: Mutex<Vec<DoubleBuffer>>,
    returned: Condvar,
}

struct Taken<'a>(&'a Staging, DoubleBuffer);

impl Drop for Taken<'_> {
    fn drop(&mut self) {
        self.0.idle.lock().push(std::mem::take(&mut self.1));
        self.0.returned.notify_one();
    }
}

impl Taken<'_> {
    /// The buffer for a piece, made on first need.
    fn buffer(&mut self, stream: &Stream, piece: &Range<usize>) -> Result<&mut PinnedBuffer<u8>> {
        let slot = &mut self.1[piece.start / self.0.piece % 2];
        let buffer = match slot.take().filter(|buffer| buffer.len() >= piece.len()) {
            Some(buffer) => buffer,
            None => stream.context().alloc_pinned(piece.len().next_power_of_two().max(CHUNK))?,
        };
        Ok(slot.insert(buffer))
    }
}

impl Staging {
    pub(crate) fn new(piece: usize) -> Self {
        let idle = Mutex::new((0..DOUBLE_BUFFERS).map(|_| DoubleBuffer::default()).collect());
        Self { piece: piece.max(1).next_multiple_of(CHUNK), idle, returned: Condvar::new() }
    }

    fn take(&self) -> Taken<'_> {
        let mut idle = self.idle.lock();
        self.returned.wait_while(&mut idle, |idle| idle.is_empty());
        Taken(self, idle.pop().unwrap_or_default())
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
            mark(stream);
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
                mark(stream);
            }
            if let Some(piece) = std::mem::replace(&mut arriving, piece) {
                let bytes = pair.buffer(stream, &piece)?.read()?;
                to.write_at(piece.start, &bytes[..piece.len()])
                    .map_err(failure_of(TierId::DISK))?;
            }
        }
        Ok(())
    }
}
