//! Copies of small objects, which share their reads, writes and trips over the link.

use std::sync::Arc;

use custrata_driver::plumbing::copy_all_in_parallel;
use custrata_driver::{Result, Stream};

use super::copier::Copier;
use super::copy::{Copied, CopyTask};
use super::data::Data;
use super::refusal::failure_of;
use super::staging::Staging;
use crate::core::{Failure, Source, TierId};
use crate::disk::ALIGN;
use crate::error::contain_panic;

/// About the most that is copied in one go.
pub(super) const BATCH_BYTES: usize = 8 << 20;

impl CopyTask {
    /// The copy's share of a batch, which is at least what it takes of a staging buffer or of the
    /// disk.
    pub(super) fn batch_bytes(&self) -> usize {
        self.bytes.max(1).next_multiple_of(ALIGN)
    }
}

/// The outcomes of `make` for each copy up to the first that fails, and that failure.
fn up_to_failure<T>(
    batch: &[CopyTask],
    mut make: impl FnMut(&CopyTask) -> Result<T, Failure>,
) -> (Vec<T>, Result<(), Failure>) {
    let mut made = Vec::with_capacity(batch.len());
    let outcome = batch.iter().try_for_each(|copy| make(copy).map(|it| made.push(it)));
    (made, outcome)
}

/// # Safety
/// `fresh` is host memory that was allocated for each copy, and that nothing else uses.
unsafe fn targets<'a>(batch: &[CopyTask], fresh: &'a mut [Data]) -> Vec<&'a mut [u8]> {
    // SAFETY: pools hand out initialised memory, and the caller vouches for the rest.
    let target = |(copy, fresh): (&CopyTask, &mut Data)| unsafe { &mut *fresh.on_host(copy.bytes) };
    batch.iter().zip(fresh).map(target).collect()
}

impl Copier {
    /// Appends each copy's replica or its own failure. An error applies to all the remaining
    /// copies.
    ///
    /// The copies have one route, and either all have keys or none.
    pub(super) fn copy_small(
        &self,
        mut all: &[CopyTask],
        made: &mut Vec<Copied>,
    ) -> Result<(), Failure> {
        while let Some(first) = all.first() {
            let (mut capacity, before) =
                (BATCH_BYTES.min(self.staging_for(first).piece()), made.len());
            let fits = |copy: &&CopyTask| {
                capacity.checked_sub(copy.batch_bytes()).map(|it| capacity = it).is_some()
            };
            let batch = &all[..all.iter().take_while(fits).count().max(1)];
            match (first.transfer.route.through, &first.up, &first.down) {
                (Some(tier), ..) => self.write_through(batch, tier, made)?,
                (_, Some(link), _) => self.upload(batch, &link.up, made)?,
                (_, _, Some(link)) => self.download(batch, &link.down, made)?,
                _ if first.transfer.to == TierId::DISK => {
                    made.extend(
                        self.write(batch.iter().map(|it| (it, it.read_on_host(&it.source))))?,
                    );
                }
                _ => self.read_to_host(batch, made)?,
            }
            all = &all[made.len() - before..];
        }
        Ok(())
    }

    fn staging_for(&self, copy: &CopyTask) -> &Staging {
        match (copy.transfer.from, copy.transfer.to) {
            (Source::Tier(TierId::DISK), _) | (_, TierId::DISK) => &self.staging,
            _ => &self.pageable_staging,
        }
    }

    fn upload(
        &self,
        batch: &[CopyTask],
        stream: &Stream,
        made: &mut Vec<Copied>,
    ) -> Result<(), Failure> {
        let staging = self.staging_for(&batch[0]);
        let (mut blocks, allocated) =
            up_to_failure(batch, |copy| copy.allocate(stream.allocator(), copy.transfer.to));
        let batch = &batch[..blocks.len()];
        let to = batch.iter().zip(&mut blocks).map(|(copy, block)| copy.write(block)).collect();
        let outcomes = staging.upload_all(stream, to, |staged| self.read(batch, staged))?;
        let replica =
            |(outcome, block): (Result<()>, _)| Ok(outcome.map(|()| Data::Device(block))?);
        made.extend(outcomes.into_iter().zip(blocks).map(replica));
        allocated
    }

    fn download(
        &self,
        batch: &[CopyTask],
        stream: &Stream,
        made: &mut Vec<Copied>,
    ) -> Result<(), Failure> {
        let staging = self.staging_for(&batch[0]);
        let sources = |batch| {
            let source = |copy| Some(CopyTask::read(copy, copy.source.resource()?));
            <[CopyTask]>::iter(batch).filter_map(source).collect()
        };
        if batch[0].transfer.to == TierId::DISK {
            let write =
                |staged: Vec<&[u8]>| self.write(batch.iter().zip(staged.into_iter().map(Ok)));
            made.extend(staging.download_all(stream, sources(batch), write)?);
            return Ok(());
        }
        let (mut fresh, allocated) =
            up_to_failure(batch, |copy| self.allocate_on_host(copy, copy.transfer.to));
        staging.download_all(stream, sources(&batch[..fresh.len()]), |staged| {
            // SAFETY: the memory has just been allocated.
            copy_all_in_parallel(staged.into_iter().zip(unsafe { targets(batch, &mut fresh) }))
        })?;
        made.extend(fresh.into_iter().map(Ok));
        allocated
    }

    fn read_to_host(&self, batch: &[CopyTask], made: &mut Vec<Copied>) -> Result<(), Failure> {
        let (mut fresh, allocated) =
            up_to_failure(batch, |copy| self.allocate_on_host(copy, copy.transfer.to));
        // SAFETY: the memory has just been allocated, and the GPU has finished with it.
        let outcomes = self.read(&batch[..fresh.len()], unsafe { targets(batch, &mut fresh) })?;
        let replica = |(outcome, fresh): (Result<()>, _)| Ok(outcome.map(|()| fresh)?);
        made.extend(outcomes.into_iter().zip(fresh).map(replica));
        allocated
    }

    /// Takes as many copies as `tier` has buffers for, and at least one.
    fn write_through(
        &self,
        batch: &[CopyTask],
        tier: TierId,
        made: &mut Vec<Copied>,
    ) -> Result<(), Failure> {
        let (buffers, allocated) = up_to_failure(batch, |copy| {
            match contain_panic(|| self.hop(copy, &copy.source, tier))
                .unwrap_or_else(|it| Err(it.into()))
            {
                Err(shortage @ Failure::Full(..)) => Err(shortage),
                outcome => Ok(outcome),
            }
        });
        if buffers.is_empty() {
            return allocated;
        }
        let filled = batch
            .iter()
            .zip(&buffers)
            .filter_map(|(copy, buffer)| Some((copy, copy.read_on_host(buffer.as_ref().ok()?))));
        let mut written = self.write(filled)?.into_iter();
        made.extend(buffers.into_iter().filter_map(|buffer| match buffer {
            Ok(_) => written.next(),
            failed => Some(failed),
        }));
        Ok(())
    }

    /// Reads the sources, which are all on the disk or all in pageable memory.
    fn read(&self, batch: &[CopyTask], to: Vec<&mut [u8]>) -> Result<Vec<Result<()>>> {
        let blobs = batch.iter().map(|copy| match &copy.source {
            Data::Disk(blob) => Some(&**blob),
            _ => None,
        });
        if let Some(blobs) = blobs.collect::<Option<Vec<_>>>().filter(|it| !it.is_empty()) {
            return Ok(self.folder()?.read_all(blobs.into_iter().zip(to)));
        }
        let from = batch.iter().map(|copy| copy.read_on_host(&copy.source));
        copy_all_in_parallel(from.collect::<Result<Vec<_>>>()?.into_iter().zip(to))?;
        Ok(vec![Ok(()); batch.len()])
    }

    /// Writes to the disk each copy's bytes, unless reading them failed.
    fn write<'a>(
        &self,
        values: impl Iterator<Item = (&'a CopyTask, Result<&'a [u8]>)>,
    ) -> Result<Vec<Copied>> {
        let (mut temporary, mut persistent) = (Vec::new(), Vec::new());
        let outcomes = Vec::from_iter(values.map(|(copy, bytes)| {
            bytes.map(|bytes| match copy.key.as_deref() {
                Some((key, meta)) => persistent.push((key.as_str(), meta, bytes)),
                None => temporary.push((copy.number, bytes)),
            })
        }));
        let folder = self.folder()?;
        let blobs = folder.spill_all(&temporary).into_iter().chain(folder.persist_all(&persistent));
        let mut replicas =
            blobs.map(|blob| blob.map(Arc::new).map(Data::Disk).map_err(failure_of(TierId::DISK)));
        let replica = |outcome: Result<()>| match outcome {
            Ok(()) => replicas.next(),
            Err(error) => Some(Err(error.into())),
        };
        Ok(outcomes.into_iter().filter_map(replica).collect())
    }
}
