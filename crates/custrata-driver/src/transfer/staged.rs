//! Copies of slices through the ring, by several threads.
//!
//! The GPU only ever sees the ring's memory, so no error or panic can leave it using the slice.

use std::ops::Range;
use std::ptr;
use std::sync::OnceLock;

use super::memcpy::copy_non_temporal;
use super::ring::{Ring, SLOT_BYTES, SlotLease};
use super::slice_copy::{Direction, SliceCopy};
use crate::base::sync::{AtomicBool, Ordering};
use crate::base::threads::copy_pool::{self, Pieces};
use crate::core::tracking::Point;
use crate::{Error, Result};

/// One staged copy, as its threads share it.
///
/// It runs in rounds. A round ends when the ring is full, and only the calling thread then waits:
/// the others are not kept spinning behind a long kernel.
pub(super) struct StagedCopy<'a> {
    copy: &'a SliceCopy<'a>,
    ring: &'a Ring,
    pieces: Pieces,
    round_over: AtomicBool,
    failure: OnceLock<Error>,
}

impl<'a> StagedCopy<'a> {
    pub(super) fn new(copy: &'a SliceCopy<'a>, piece: usize) -> Self {
        Self {
            copy,
            ring: copy.stream.context().extension(),
            pieces: Pieces::new(copy.bytes, piece.clamp(1, SLOT_BYTES)),
            round_over: AtomicBool::new(false),
            failure: OnceLock::new(),
        }
    }

    pub(super) fn run(mut self, threads: usize) -> Result<()> {
        let stream = self.copy.stream;
        if self.copy.direction == Direction::Down {
            // Wait for earlier work on this thread, so that the helper threads do not.
            stream.submit(&[self.copy.used], |_, _| Ok(()))?;
            stream.synchronize()?;
        }
        while self.pieces.left() > 0 {
            self.round_over = AtomicBool::new(false);
            copy_pool::run(threads.min(self.pieces.left()), &|| self.work());
            self.failure.take().map_or(Ok(()), Err)?;
            // Where other streams hold the whole ring, the driver copies one piece directly.
            if self.pieces.left() > 0
                && !self.ring.wait_for_own(stream)?
                && let Some(piece) = self.pieces.claim()
            {
                self.copy.direct(piece)?;
            }
        }
        Ok(())
    }

    fn work(&self) {
        // Entered once, the context need not be pushed and popped around each call.
        let outcome =
            self.copy.stream.context().enter().and_then(|_entered| match self.copy.direction {
                Direction::Up => self.send(),
                Direction::Down => self.receive(),
            });
        if let Err(error) = outcome {
            self.failure.get_or_init(|| error);
            self.round_over.store(true, Ordering::Relaxed);
        }
    }

    /// The next piece, and a slot for it.
    fn claim(&self) -> Result<Option<(SlotLease<'a>, Range<usize>)>> {
        if self.round_over.load(Ordering::Relaxed) || self.pieces.left() == 0 {
            return Ok(None);
        }
        let Some(slot) = self.ring.lease(self.copy.stream)? else {
            self.round_over.store(true, Ordering::Relaxed);
            return Ok(None);
        };
        Ok(self.pieces.claim().map(|piece| (slot, piece)))
    }

    fn queue(&self, slot: &mut SlotLease<'_>, piece: &Range<usize>) -> Result<Point> {
        // SAFETY: the slot has room for a piece, and is not reused before the copy is done.
        slot.queue(|address| unsafe { self.copy.queue(address, piece.clone()) })
    }

    fn send(&self) -> Result<()> {
        while let Some((mut slot, piece)) = self.claim()? {
            // SAFETY: the piece is within the slice, and this thread holds the idle slot.
            unsafe { copy_non_temporal(self.in_slice(&piece), slot.as_ptr(), piece.len()) };
            self.queue(&mut slot, &piece)?;
        }
        Ok(())
    }

    /// Each piece crosses the link while the one before is copied out.
    fn receive(&self) -> Result<()> {
        let request = || -> Result<_> {
            let Some((mut slot, piece)) = self.claim()? else { return Ok(None) };
            let arrived = self.queue(&mut slot, &piece)?;
            Ok(Some((slot, piece, arrived)))
        };
        let mut next = request()?;
        while let Some((slot, piece, arrived)) = next {
            next = request()?;
            arrived.wait()?;
            // SAFETY: the slot's copy is done, and no other thread has this piece of the slice.
            unsafe { copy_non_temporal(slot.as_ptr(), self.in_slice(&piece), piece.len()) };
        }
        Ok(())
    }

    fn in_slice(&self, piece: &Range<usize>) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.copy.slice as usize + piece.start)
    }
}
