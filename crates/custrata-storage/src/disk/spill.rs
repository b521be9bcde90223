//! Writes temporary objects in batches, appending the small ones to segments.

use std::mem;
use std::sync::Arc;

use custrata_driver::Result;
use custrata_driver::plumbing::sync::Ordering;

use super::blob::Blob;
use super::error::DiskError;
use super::file_ref::FileRef;
use super::folder::Folder;
use super::holes::Holes;
use super::os::{File, SMALLEST_DIRECT_FILE, if_present, is_unsupported};
use super::pieces::SMALLEST_PIECE;
use super::segment::{Extent, Segment};
use super::{ALIGN, CHUNK};

/// The most bytes of an object in a segment. One checksum covers it.
pub const SMALL: usize = CHUNK;
const SEGMENT_BYTES: usize = 64 << 20;
/// The most that is appended at a time.
const LONGEST_RUN: usize = SEGMENT_BYTES / 4;

/// An object's number, for errors, and its bytes.
type Value<'a> = (u64, &'a [u8]);

/// A segment that one thread is appending to.
struct OpenSegment {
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
    /// Writes temporary objects, each given with the number that errors call it by. Small objects
    /// share files and writes. If the disk cannot take them all, those that fit are written.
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

    /// Writes values that use the same kind of I/O. A run that fails is halved and tried again,
    /// until one value fails alone.
    fn spill_alike(&self, values: &[Value]) -> Vec<Result<Blob>> {
        let (mut blobs, mut most_bytes) = (Vec::with_capacity(values.len()), LONGEST_RUN);
        while let rest @ [first, ..] = &values[blobs.len()..] {
            let run = &rest[..count_within(rest, most_bytes)];
            let name = || format!("object {}", first.0);
            let error = match self
                .state
                .check_process()
                .and_then(|()| self.state.retry_after_deletions(|| self.append(run)))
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
            // The values that follow would fail too, unless they are smaller.
            let failed = rest.iter().take_while(|it| padded_len(it) >= padded_len(first));
            blobs.extend(failed.map(|_| Err(error.clone())));
        }
        blobs
    }

    /// Appends the run to a segment. `None` if the values need a file each.
    fn append(&self, run: &[Value]) -> Result<Option<Vec<Blob>>, DiskError> {
        let segments = &self.segments;
        if run[0].1.len() > SMALL || segments.lacks_holes.load(Ordering::Relaxed) {
            return Ok(None);
        }
        let (bytes, suits_direct) = (run.iter().map(padded_len).sum(), suits_direct(&run[0]));
        let charge = self.state.reserve(bytes as u64)?;
        let Some(OpenSegment { segment, file, len }) = self.open_segment(bytes, suits_direct)?
        else {
            return Ok(None);
        };
        segment.file_ref.charge.absorb(&charge);
        let sums = self.write_run(&file, len, run);
        let sums = sums.inspect_err(|_| segment.release(len..len + bytes))?;
        segments.idle[usize::from(suits_direct)]
            .lock()
            .push((Arc::downgrade(&segment), len + bytes));

        let mut end = len;
        let blob = |(value @ &(number, bytes), sum): (&Value, u32)| {
            let (offset, len) = (end as u32, bytes.len() as u32);
            end += padded_len(value);
            Blob::in_segment(Extent { segment: segment.clone(), number, offset, len, sum })
        };
        Ok(Some(run.iter().zip(sums).map(blob).collect()))
    }

    /// Opens a segment that can take `bytes` more. `None` if the file system cannot punch holes.
    fn open_segment(
        &self,
        bytes: usize,
        suits_direct: bool,
    ) -> Result<Option<OpenSegment>, DiskError> {
        let (segments, size) = (&self.segments, Segment::access_size(suits_direct));
        let pop = || segments.idle[usize::from(suits_direct)].lock().pop();
        while let Some((segment, len)) = pop() {
            // Someone may have removed the file.
            if let Some(segment) = segment.upgrade().filter(|_| len + bytes <= SEGMENT_BYTES)
                && let Some(file) =
                    if_present(self.state.os.open_to_write(&segment.holes.path, size))?
            {
                return Ok(Some(OpenSegment { segment, file, len }));
            }
        }
        let file_ref = FileRef::create(&self.state, 0, &self.state.quota.empty_charge())?.close();
        let path = file_ref.path().ok_or(DiskError::Missing)?;
        let file = self.state.os.open_to_write(&path, size)?;
        match file.punch(0..ALIGN as u64) {
            Err(error) if is_unsupported(&error) => {
                segments.lacks_holes.store(true, Ordering::Relaxed);
                return Ok(None);
            }
            other => other?,
        }
        let holes = Arc::new(Holes::new(path, file_ref.charge.clone()));
        Ok(Some(OpenSegment {
            segment: Arc::new(Segment { file_ref, holes, suits_direct }),
            file,
            len: 0,
        }))
    }

    /// Writes the run at offset `start`, and returns the values' checksums.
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
        self.state.threads.for_each(pieces.into_iter(), |(range, values, sums), buffer| {
            buffer.resize(range.len());
            let mut at = 0;
            for (value, sum) in values.iter().zip(sums) {
                let (copy, padding) = buffer[at..][..padded_len(value)].split_at_mut(value.1.len());
                copy.copy_from_slice(value.1);
                padding.fill(0);
                *sum = crc32fast::hash(copy);
                at += padded_len(value);
            }
            Ok(file.write_at(range.start as u64, buffer)?)
        })?;
        Ok(sums)
    }
}
