//! Segments: files that small temporary objects share.
//!
//! A segment is only appended to, so a batch is one run of blocks, and no offset ever holds a
//! second value. A dropped object's blocks become a hole, and the file goes with its last object.

use std::ops::Range;
use std::sync::{Arc, Weak};

use custrata_driver::plumbing::sync::{AtomicBool, Mutex};

use super::ALIGN;
use super::error::DiskError;
use super::file_ref::FileRef;
use super::holes::Holes;
use super::os::SMALLEST_DIRECT_FILE;

#[derive(Debug)]
pub(super) struct Segment {
    pub(super) file_ref: FileRef,
    pub(super) holes: Arc<Holes>,
    /// Its objects are large enough for direct I/O. No file mixes that with buffered I/O, as
    /// readahead could cache a block while it is written past the cache.
    pub(super) suits_direct: bool,
}

impl Segment {
    /// The size to tell [`Os`](super::os::Os), so that it picks the segment's kind of I/O.
    pub(super) fn access_size(suits_direct: bool) -> u64 {
        if suits_direct { SMALLEST_DIRECT_FILE } else { 0 }
    }

    pub(super) fn read_at(&self, offset: usize, blocks: &mut [u8]) -> Result<(), DiskError> {
        self.file_ref.folder.check_process()?;
        let size = Self::access_size(self.suits_direct);
        self.file_ref.folder.retry_after_deletions(|| {
            self.file_ref.with_file(size, |file| Ok(file.read_at(offset as u64, blocks)?))
        })
    }

    /// Has `blocks` punched out in the background.
    pub(super) fn release(&self, blocks: Range<usize>) {
        self.file_ref.folder.deleter.push_hole(&self.holes, blocks.start as u64..blocks.end as u64);
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        self.holes.cancel();
    }
}

/// One object's place in a segment.
#[derive(Debug)]
pub(super) struct Extent {
    pub(super) segment: Arc<Segment>,
    /// The object's number, for errors.
    pub(super) number: u64,
    pub(super) offset: u32,
    pub(super) len: u32,
    pub(super) sum: u32,
}

impl Extent {
    pub(super) fn len(&self) -> usize {
        self.len as usize
    }

    pub(super) fn blocks(&self) -> Range<usize> {
        let start = self.offset as usize;
        start..start + self.len().next_multiple_of(ALIGN)
    }

    /// Checks and returns the value at the start of `blocks`.
    pub(super) fn check<'a>(&self, blocks: &'a [u8]) -> Result<&'a [u8], DiskError> {
        let value = &blocks[..self.len()];
        if crc32fast::hash(value) == self.sum { Ok(value) } else { Err(DiskError::Checksum(0)) }
    }
}

impl Drop for Extent {
    fn drop(&mut self) {
        self.segment.release(self.blocks());
    }
}

/// The segments that are not full, and that no thread is appending to.
#[derive(Debug, Default)]
pub(super) struct IdleSegments {
    /// Indexed by [`Segment::suits_direct`].
    pub(super) idle: [Mutex<Vec<IdleSegment>>; 2],
    /// The file system cannot free part of a file.
    pub(super) lacks_holes: AtomicBool,
}

/// A segment, and its length.
type IdleSegment = (Weak<Segment>, usize);
