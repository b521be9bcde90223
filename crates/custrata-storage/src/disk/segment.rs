//! Segments: files that small temporary objects share.
//!
//! A segment is only appended to, so a batch is one run of blocks, and no offset ever holds a second
//! value. A dropped object's blocks become a hole, and the file goes with its last object.

use std::mem;
use std::ops::Range;
use std::sync::{Arc, Weak};

use custrata_driver::Result;
use custrata_driver::plumbing::sync::{AtomicBool, Mutex, Ordering};

use super::error::DiskError;
use super::file_ref::FileRef;
use super::holes::Holes;
use super::os::{File, SMALLEST_DIRECT_FILE, if_present, is_unsupported};
use super::pieces::SMALLEST_PIECE;
use super::{ALIGN, Blob, CHUNK, Folder};

/// The most bytes of an object in a segment. One checksum covers it.
pub const SMALL: usize = CHUNK;
const SEGMENT_BYTES: usize = 64 << 20;
/// The most that is appended at a time.
const LONGEST_RUN: usize = SEGMENT_BYTES / 4;

/// An object's number, for errors, and its bytes.
type Value<'a> = (u64, &'a [u8]);

#[derive(Debug)]
pub(super) struct Segment {
    file_ref: FileRef,
    holes: Arc<Holes>,
    /// Its objects are large enough for direct I/O. No file mixes that with buffered I/O, as
    /// readahead could cache a block while it is written past the cache.
    suits_direct: bool,
}

impl Segment {
    /// The size that [`Os`](super::os::Os) picks the kind of I/O by.
    fn access_size(suits_direct: bool) -> u64 {
        if suits_direct { SMALLEST_DIRECT_FILE } else { 0 }
    }

    pub(super) fn folder(&self) -> &Folder {
        &self.file_ref.folder
    }

    pub(super) fn read_at(&self, offset: usize, blocks: &mut [u8]) -> Result<(), DiskError> {
        self.folder().check_process()?;
        let size = Self::access_size(self.suits_direct);
        self.folder().retry_after_deletions(|| {
            self.file_ref.with_file(size, |file| Ok(file.read_at(offset as u64, blocks)?))
        })
    }

    fn release(&self, blocks: Range<usize>) {
        self.folder().0.deleter.push_hole(&self.holes, blocks.start as u64..blocks.end as u64);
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
    pub(super) number: u64,
    offset: u32,
    len: u32,
    sum: u32,
}

impl Extent {
    pub(super) fn len(&self) -> usize {
        self.len as usize
    }

    pub(super) fn blocks(&self) -> Range<usize> {
        let start = self.offset as usize;
        start..start + self.len().next_multiple_of(ALIGN)
    }

    /// The value, out of what was read from the start of its blocks.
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

/// The segments that have room, and that no thread is appending to.
#[derive(Debug, Default)]
pub(super) struct Tails {
    /// For buffered I/O, and for direct.
    idle: [Mutex<Vec<IdleTail>>; 2],
    /// The file system cannot free part of a file.
    lacks_holes: AtomicBool,
}

/// A segment, and its length.
type IdleTail = (Weak<Segment>, usize);

/// A segment that one thread is appending to.
struct Tail {
    segment: Arc<Segment>,
    file: File,
    len: usize,
}

fn suits_direct(value: &Value) -> bool {
    padded_len(value) as u64 >= SMALLEST_DIRECT_FILE
}

fn padded_len((_, bytes): &Value) -> usize {
    bytes.len().next_multiple_of(ALIGN)
}

/// How many of the first values fit in `bytes`; at least one.
fn count_within(values: &[Value], bytes: usize) -> usize {
    let ends = values.iter().scan(0, |end, value| {
        *end += padded_len(value);
        Some(*end)
    });
    ends.take_while(|&end| end <= bytes).count().max(1)
}

impl Folder {
    /// Writes temporary objects, each given with the number that errors call it by. Small ones share
    /// files and writes. If there is no room for all, those that fit are written.
    pub fn spill_all(&self, values: &[Value]) -> Vec<Result<Blob>> {
        let kind = |&(_, value): &(usize, Value)| (value.1.len() > SMALL, suits_direct(&value));
        let mut sorted = Vec::from_iter(values.iter().copied().enumerate());
        sorted.sort_by_key(kind);
        let mut blobs = Vec::with_capacity(values.len());
        for alike in sorted.chunk_by(|a, b| kind(a) == kind(b)) {
            let (places, values): (Vec<_>, Vec<_>) = alike.iter().copied().unzip();
            blobs.extend(places.into_iter().zip(self.spill_alike(&values)));
        }
        blobs.sort_by_key(|&(place, _)| place);
        blobs.into_iter().map(|(_, blob)| blob).collect()
    }

    /// Halves a run that fails, until one value fails alone.
    fn spill_alike(&self, values: &[Value]) -> Vec<Result<Blob>> {
        let (mut blobs, mut most_bytes) = (Vec::with_capacity(values.len()), LONGEST_RUN);
        while let rest @ [first, ..] = &values[blobs.len()..] {
            let run = &rest[..count_within(rest, most_bytes)];
            let name = || format!("object {}", first.0);
            let error = match self
                .check_process()
                .and_then(|()| self.retry_after_deletions(|| self.append(run)))
            {
                Ok(Some(written)) => {
                    blobs.extend(written.into_iter().map(Ok));
                    continue;
                }
                Ok(None) => {
                    let alone = self.create(&name(), first.1.len());
                    match alone.and_then(|it| it.write_at(0, first.1).and_then(|()| it.finish())) {
                        Ok(blob) => {
                            blobs.push(Ok(blob));
                            continue;
                        }
                        Err(error) => error,
                    }
                }
                Err(_) if run.len() > 1 && most_bytes > 0 => {
                    most_bytes = run.iter().map(padded_len).sum::<usize>() / 2;
                    continue;
                }
                Err(cause) => cause.writing(&name(), first.1.len() as u64, self.path()),
            };
            // Only a smaller value could fare better.
            let hopeless = rest.iter().take_while(|it| padded_len(it) >= padded_len(first));
            blobs.extend(hopeless.map(|_| Err(error.clone())));
        }
        blobs
    }

    /// `None` if the values need a file each.
    fn append(&self, run: &[Value]) -> Result<Option<Vec<Blob>>, DiskError> {
        let tails = &self.0.tails;
        if run[0].1.len() > SMALL || tails.lacks_holes.load(Ordering::Relaxed) {
            return Ok(None);
        }
        let (bytes, suits_direct) = (run.iter().map(padded_len).sum(), suits_direct(&run[0]));
        let charge = self.reserve(bytes as u64)?;
        let Some(Tail { segment, file, len }) = self.take_tail(bytes, suits_direct)? else {
            return Ok(None);
        };
        segment.file_ref.charge.absorb(&charge);
        let sums = self.write_run(&file, len, run);
        let sums = sums.inspect_err(|_| segment.release(len..len + bytes))?;
        tails.idle[usize::from(suits_direct)].lock().push((Arc::downgrade(&segment), len + bytes));

        let mut end = len;
        let blob = |(value @ &(number, bytes), sum): (&Value, u32)| {
            let (offset, len) = (end as u32, bytes.len() as u32);
            end += padded_len(value);
            Blob::in_segment(Extent { segment: segment.clone(), number, offset, len, sum })
        };
        Ok(Some(run.iter().zip(sums).map(blob).collect()))
    }

    /// `None` if the file system turns out to have no holes.
    fn take_tail(&self, bytes: usize, suits_direct: bool) -> Result<Option<Tail>, DiskError> {
        let (tails, size) = (&self.0.tails, Segment::access_size(suits_direct));
        let pop = || tails.idle[usize::from(suits_direct)].lock().pop();
        while let Some((segment, len)) = pop() {
            // Someone may have removed the file.
            if let Some(segment) = segment.upgrade().filter(|_| len + bytes <= SEGMENT_BYTES)
                && let Some(file) = if_present(self.0.os.open_to_write(&segment.holes.path, size))?
            {
                return Ok(Some(Tail { segment, file, len }));
            }
        }
        let file_ref = FileRef::create(self, 0, &self.0.quota.empty_charge())?.close();
        let path = file_ref.path().ok_or(DiskError::Missing)?;
        let file = self.0.os.open_to_write(&path, size)?;
        match file.punch(0..ALIGN as u64) {
            Err(error) if is_unsupported(&error) => {
                tails.lacks_holes.store(true, Ordering::Relaxed);
                return Ok(None);
            }
            other => other?,
        }
        let holes = Arc::new(Holes::new(path, file_ref.charge.clone()));
        Ok(Some(Tail {
            segment: Arc::new(Segment { file_ref, holes, suits_direct }),
            file,
            len: 0,
        }))
    }

    /// Returns the values' checksums.
    fn write_run(&self, file: &File, start: usize, run: &[Value]) -> Result<Vec<u32>, DiskError> {
        let (mut sums, mut pieces) = (vec![0; run.len()], Vec::new());
        let (mut rest, mut rest_of_sums, mut end) = (run, &mut sums[..], start);
        while !rest.is_empty() {
            let (values, sums);
            (values, rest) = rest.split_at(count_within(rest, SMALLEST_PIECE));
            (sums, rest_of_sums) = mem::take(&mut rest_of_sums).split_at_mut(values.len());
            let offset = end;
            end += values.iter().map(padded_len).sum::<usize>();
            pieces.push((offset..end, values, sums));
        }
        file.allocate(start as u64..end as u64)?;
        self.0.threads.for_each(pieces.into_iter(), |(range, values, sums), scratch| {
            scratch.resize(range.len());
            let mut at = 0;
            for (value, sum) in values.iter().zip(sums) {
                let (copy, padding) =
                    scratch[at..][..padded_len(value)].split_at_mut(value.1.len());
                copy.copy_from_slice(value.1);
                padding.fill(0);
                *sum = crc32fast::hash(copy);
                at += padded_len(value);
            }
            Ok(file.write_at(range.start as u64, scratch)?)
        })?;
        Ok(sums)
    }
}
