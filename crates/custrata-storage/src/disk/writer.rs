//! Writes an object's chunks, in any order and from any thread.

use std::sync::Arc;

use custrata_driver::plumbing::sync::{AtomicU64, Ordering};
use custrata_driver::{Error, Result};

use super::blob::Blob;
use super::error::DiskError;
use super::file_ref::FileRef;
use super::format::{self, FileHeader, FileLayout};
use super::names::key_number;
use super::os::File;
use super::pieces::{self, BounceBuffer};
use super::state::FolderState;
use super::{ALIGN, CHUNK};

/// Stands for the checksum of a chunk that is not on the disk yet.
const UNWRITTEN: u64 = u64::MAX;

/// An object being written. Dropping it has the partial file deleted in the background.
#[derive(Debug)]
pub struct Writer {
    file_ref: FileRef,
    name: String,
    header: Option<FileHeader>,
    layout: FileLayout,
    sums: Vec<AtomicU64>,
}

impl Writer {
    pub(super) fn new(
        folder: &Arc<FolderState>,
        name: String,
        len: usize,
        header: Option<FileHeader>,
    ) -> Result<Self> {
        let start = || -> Result<_, DiskError> {
            folder.check_process()?;
            let layout = FileLayout::plan(len, header.as_ref())?;
            let charge = folder.reserve(layout.file_size())?;
            let create = || Ok(FileRef::create(folder, layout.file_size(), &charge)?);
            Ok((folder.retry_after_deletions(create)?, layout))
        };
        let (file_ref, layout) =
            start().map_err(|cause| cause.writing(&name, len as u64, &folder.path))?;
        let sums = (0..len.div_ceil(CHUNK)).map(|_| AtomicU64::new(UNWRITTEN)).collect();
        Ok(Self { file_ref, name, header, layout, sums })
    }

    /// Writes whole chunks: `offset` is a multiple of [`CHUNK`], and so is the end unless it is
    /// the object's. A long write uses several threads.
    pub fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let write = || {
            self.file_ref.folder.check_process()?;
            self.check_range(offset, bytes.len())?;
            let threads = &self.file_ref.folder.threads;
            let step = threads.piece_len(bytes.len(), CHUNK);
            write_to(&self.file_ref, |file| {
                threads.for_each(bytes.chunks(step).enumerate(), |(index, piece), buffer| {
                    self.write_piece(file, offset + index * step, piece, buffer)
                })
            })
        };
        write().map_err(|cause| self.error(cause))
    }

    fn check_range(&self, offset: usize, len: usize) -> Result<(), DiskError> {
        let total = self.layout.len;
        let is_boundary = |at: usize| at == total || at < total && at.is_multiple_of(CHUNK);
        if is_boundary(offset) && offset.checked_add(len).is_some_and(is_boundary) {
            return Ok(());
        }
        let message = format!("{len} bytes at {offset} are not whole chunks of its {total}");
        Err(DiskError::Invalid(message))
    }

    fn write_piece(
        &self,
        file: &File,
        offset: usize,
        piece: &[u8],
        buffer: &mut BounceBuffer,
    ) -> Result<(), DiskError> {
        let sums = &self.sums[offset / CHUNK..][..piece.len().div_ceil(CHUNK)];
        sums.iter().for_each(|sum| sum.store(UNWRITTEN, Ordering::Relaxed));

        let usable = pieces::is_aligned(piece) || !file.is_direct();
        let (blocks, rest) = piece.split_at(if usable { piece.len() / ALIGN * ALIGN } else { 0 });
        let start = self.layout.data_start + offset as u64;
        file.write_at(start, blocks)?;
        if !rest.is_empty() {
            buffer.load(&[rest]);
            file.write_at(start + blocks.len() as u64, buffer)?;
        }

        for (sum, chunk) in sums.iter().zip(piece.chunks(CHUNK)) {
            sum.store(checksum(chunk).into(), Ordering::Relaxed);
        }
        Ok(())
    }

    /// Writes all of a persistent object and [seals](Self::seal) it. A short one takes one system
    /// call.
    pub(super) fn write_whole(&mut self, bytes: &[u8], buffer: &mut BounceBuffer) -> Result<()> {
        let Some(header) = self.header.as_ref().filter(|_| bytes.len() <= CHUNK) else {
            return self.write_at(0, bytes).and_then(|()| self.seal());
        };
        self.layout.sums = bytes.chunks(CHUNK).map(checksum).collect();
        buffer.load(&[&format::encode(header, &self.layout), bytes]);
        self.write_start(buffer).map_err(|cause| self.error(cause))
    }

    /// Writes the start of the file, which is its last write, and starts the write-back.
    fn write_start(&self, blocks: &[u8]) -> Result<(), DiskError> {
        write_to(&self.file_ref, |file| {
            file.write_at(0, blocks)?;
            file.start_writeback();
            Ok(())
        })
    }

    /// Ends the write. A persistent object takes over its key at once and durably; after an error
    /// the key holds the old value or the new one, whole.
    pub fn finish(mut self) -> Result<Blob> {
        self.seal()?;
        let Self { file_ref, name, header, layout, .. } = &self;
        if header.is_none() {
            return self.publish();
        }
        let (folder, name, len) = (file_ref.folder.clone(), name.clone(), layout.len as u64);
        self.sync()?;
        let blob = self.publish()?;
        match folder.os.sync_folder(&folder.path) {
            Ok(()) => Ok(blob),
            Err(error) => Err(DiskError::from(error).writing(&name, len, &folder.path)),
        }
    }

    /// Collects the chunks' checksums, and writes the header if there is one.
    fn seal(&mut self) -> Result<()> {
        let mut seal = || {
            self.file_ref.folder.check_process()?;
            let written = self.sums.iter().map(|sum| u32::try_from(sum.load(Ordering::Relaxed)));
            self.layout.sums = written
                .collect::<Result<_, _>>()
                .map_err(|_| DiskError::Invalid("some of its chunks were not written".into()))?;
            let Some(header) = &self.header else { return Ok(()) };
            let mut blocks = BounceBuffer::default();
            blocks.load(&[&format::encode(header, &self.layout)]);
            self.write_start(&blocks)
        };
        seal().map_err(|cause| self.error(cause))
    }

    pub(super) fn sync(&self) -> Result<()> {
        self.file_ref.with_file(0, |file| Ok(file.sync()?)).map_err(|cause| self.error(cause))
    }

    /// Gives a sealed and synced file to its key. That is durable once the folder is synced.
    pub(super) fn publish(self) -> Result<Blob> {
        let Self { file_ref, name, header, layout, .. } = self;
        let folder = file_ref.folder.clone();
        let published = match &header {
            Some(header) => link_under_key(&header.key, file_ref),
            None => Ok(file_ref.close()),
        };
        match published {
            Ok(file_ref) => Ok(Blob::new(file_ref, name, header, layout)),
            Err(cause) => Err(cause.writing(&name, layout.len as u64, &folder.path)),
        }
    }

    fn error(&self, cause: DiskError) -> Error {
        cause.writing(&self.name, self.layout.len as u64, &self.file_ref.folder.path)
    }
}

/// Makes the `written` file, which is synced, the value of `key`. The folder must be synced next.
fn link_under_key(key: &str, written: FileRef) -> Result<FileRef, DiskError> {
    let folder = &written.folder.clone();
    let FolderState { os, quota, .. } = &**folder;
    let (path, charge) = (written.path().ok_or(DiskError::Missing)?, written.charge.clone());
    let inode = written.with_file(0, |file| Ok(file.status()?.inode))?;
    // For a new key, one link gives the file both its names. It fails if the key exists.
    let link = || os.link(&path, &folder.key_path(key));
    if quota.add_key(key_number(key), (inode, charge.clone()), link).is_ok() {
        return Ok(written.close());
    }
    folder.check_replaceable(key)?;
    let kept = match FileRef::link(folder, &path, &charge) {
        Some(link) => link,
        None => FileRef::keep_open(folder, os.open(&path, 0)?, &charge),
    };
    let mut keys = quota.keys();
    written.rename(&folder.key_path(key))?;
    keys.assign(key_number(key), inode, charge);
    Ok(kept)
}

fn checksum(chunk: &[u8]) -> u32 {
    crc32fast::hash(chunk)
}

fn write_to(
    file_ref: &FileRef,
    write: impl Fn(&File) -> Result<(), DiskError>,
) -> Result<(), DiskError> {
    file_ref.folder.retry_after_deletions(|| file_ref.with_file(0, &write))
}
