//! Reads, opens and persists many objects in one call. Each has its own outcome.

use std::ops::Range;
use std::sync::Arc;

use custrata_driver::Result;

use super::blob::Blob;
use super::error::{DiskError, name_of};
use super::folder::Folder;
use super::pieces::{BounceBuffer, SMALLEST_PIECE};
use super::segment::Extent;
use super::writer::Writer;
use crate::TypeTag;
use crate::limits::descriptor_limit;

/// Reading over a gap of this many bytes costs less than another call.
const WIDEST_GAP: usize = 32 << 10;
/// Batches of persistent objects open at most the process's limit on descriptors divided by this.
/// Each group of files waits for the disk anew, so fewer and larger groups are faster.
const DESCRIPTOR_DIVISOR: usize = 8;
const MOST_OPEN_FILES: usize = 512;
/// A sync only waits, and the disk serves all that wait with one flush. So syncs get this many
/// times the threads of a transfer.
const SYNC_FACTOR: usize = 4;

/// An object, its index in the batch, and the memory to read it into.
type BlobRead<'a> = (&'a Blob, usize, &'a mut [u8]);

/// The first extent of `run` and the blocks that hold all of it, if the run is in a segment.
fn span<'a>(run: &[BlobRead<'a>]) -> Option<(&'a Extent, Range<usize>)> {
    let first = run.first()?.0.extent()?;
    Some((first, first.blocks().start..run.last()?.0.extent()?.blocks().end))
}

/// Whether one read can serve both `run` and `next`.
fn continues(run: &[BlobRead], next: &Blob) -> bool {
    span(run).zip(next.extent()).is_some_and(|((first, span), next)| {
        Arc::ptr_eq(&first.segment, &next.segment)
            && next.blocks().start <= span.end + WIDEST_GAP
            && next.blocks().end <= span.start + SMALLEST_PIECE
    })
}

fn read_run(run: Vec<BlobRead>, buffer: &mut BounceBuffer) -> Vec<(usize, Result<()>)> {
    let start = span(&run).and_then(|(first, span)| {
        buffer.resize(span.len());
        first.segment.read_at(span.start, buffer).is_ok().then_some(span.start)
    });
    let read = |(blob, index, bytes): BlobRead| {
        let in_run = start.zip(blob.extent()).and_then(|(start, extent)| {
            extent.check(&buffer[extent.blocks().start - start..]).ok()
        });
        match in_run.filter(|value| value.len() == bytes.len()) {
            Some(value) => bytes.copy_from_slice(value),
            // BlobRead it again alone, so that damage fails only the objects that it touches.
            None => return (index, blob.read_at(0, bytes)),
        }
        (index, Ok(()))
    };
    run.into_iter().map(read).collect()
}

impl Folder {
    /// As [`Blob::read_at`] from the start of each. Neighbours in a segment take one read.
    pub fn read_all<'a>(
        &self,
        reads: impl IntoIterator<Item = (&'a Blob, &'a mut [u8])>,
    ) -> Vec<Result<()>> {
        let reads = reads.into_iter().enumerate().map(|(index, (blob, to))| (blob, index, to));
        let mut reads = Vec::from_iter(reads);
        reads.sort_by_key(|(blob, ..)| {
            blob.extent().map(|it| (Arc::as_ptr(&it.segment), it.blocks().start, it.len()))
        });
        let (mut outcomes, mut runs) = (vec![Ok(()); reads.len()], Vec::<Vec<BlobRead>>::new());
        for read in reads {
            match runs.last_mut().filter(|run| continues(run, read.0)) {
                Some(run) => run.push(read),
                None => runs.push(vec![read]),
            }
        }
        for (index, outcome) in self.state.threads.map(1, runs, read_run).into_iter().flatten() {
            outcomes[index] = outcome;
        }
        outcomes
    }

    /// As [`get`](Self::get) for each key, on several threads.
    pub fn get_all(&self, keys: Vec<&str>) -> Vec<Result<Option<Blob>>> {
        self.state.threads.map(1, keys, |key, _| self.get(key))
    }

    /// Writes each value under its key, atomically and durably. The files are synced together, and
    /// the folder once.
    pub fn persist_all(&self, values: &[(&str, &TypeTag, &[u8])]) -> Vec<Result<Blob>> {
        if values.is_empty() {
            return Vec::new();
        }
        let threads = &self.state.threads;
        let write = |&(key, tag, bytes): &(&str, &TypeTag, &[u8]), buffer: &mut BounceBuffer| {
            let mut writer = self.create_persistent(key, bytes.len(), tag.clone())?;
            writer.write_whole(bytes, buffer).map(|()| writer)
        };
        let finish = |writer: Writer| writer.sync().and_then(|()| writer.publish());
        let mut blobs = Vec::with_capacity(values.len());
        let open_files = (descriptor_limit() / DESCRIPTOR_DIVISOR).clamp(1, MOST_OPEN_FILES);
        for group in values.chunks(open_files) {
            let _persisting = (group.len() > 1).then(|| self.state.persisting.lock());
            let written = threads.map(1, Vec::from_iter(group), write);
            // Sync only once all exist: syncing a new file may write its folder too, and each
            // creation makes the folder dirty again.
            let published = threads.map(SYNC_FACTOR, written, |writer, _| finish(writer?));
            // A value may have failed for want of the descriptors that the others held.
            let retry = |(outcome, value): (Result<Blob>, _)| match outcome {
                Err(_) if group.len() > 1 => finish(write(value, &mut BounceBuffer::default())?),
                outcome => outcome,
            };
            blobs.extend(published.into_iter().zip(group).map(retry));
        }
        if let Some(first) = blobs.iter().position(Result::is_ok)
            && let Err(error) = self.state.os.sync_folder(self.path())
        {
            let (key, _, bytes) = values[first];
            let error =
                DiskError::from(error).writing(&name_of(key), bytes.len() as u64, self.path());
            blobs.iter_mut().filter(|it| it.is_ok()).for_each(|it| *it = Err(error.clone()));
        }
        blobs
    }
}
