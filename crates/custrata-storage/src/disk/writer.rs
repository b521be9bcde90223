//! Writes an object's chunks, in any order and from any thread.

use custrata_driver::plumbing::sync::{AtomicU64, Ordering};
use custrata_driver::{Error, Result};

use super::error::DiskError;
use super::file_ref::FileRef;
use super::format::{self, Header, Layout};
use super::os::File;
use super::pieces::{self, Scratch};
use super::{ALIGN, Blob, CHUNK, Folder};

/// In place of the checksum of a chunk that is not on the disk.
const UNWRITTEN: u64 = u64::MAX;

/// An object being written. Dropping it has the partial file deleted in the background.
#[derive(Debug)]
pub struct Writer {
    file_ref: FileRef,
    name: String,
    header: Option<Header>,
    layout: Layout,
    sums: Vec<AtomicU64>,
}

impl Writer {
    pub(super) fn new(
        folder: &Folder,
        name: String,
        len: usize,
        header: Option<Header>,
    ) -> Result<Self> {
        let start = || -> Result<_, DiskError> {
            folder.check_process()?;
            let layout = Layout::plan(len, header.as_ref())?;
            let charge = folder.reserve(layout.file_size())?;
            let create = || Ok(FileRef::create(folder, layout.file_size(), &charge)?);
            Ok((folder.retry_after_deletions(create)?, layout))
        };
        let (file_ref, layout) =
            start().map_err(|cause| cause.writing(&name, len as u64, folder.path()))?;
        let sums = (0..len.div_ceil(CHUNK)).map(|_| AtomicU64::new(UNWRITTEN)).collect();
        Ok(Self { file_ref, name, header, layout, sums })
    }

    /// Writes whole chunks: `offset` is a multiple of [`CHUNK`], and so is the end unless it is
    /// the object's. A long write uses several threads.
    pub fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let write = || {
            self.file_ref.folder.check_process()?;
            self.check_range(offset, bytes.len())?;
            let threads = &self.file_ref.folder.0.threads;
            let step = threads.piece_len(bytes.len(), CHUNK);
            write_to(&self.file_ref, |file| {
                threads.for_each(bytes.chunks(step).enumerate(), |(index, piece), scratch| {
                    self.write_piece(file, offset + index * step, piece, scratch)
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
        scratch: &mut Scratch,
    ) -> Result<(), DiskError> {
        let sums = &self.sums[offset / CHUNK..][..piece.len().div_ceil(CHUNK)];
        sums.iter().for_each(|sum| sum.store(UNWRITTEN, Ordering::Relaxed));

        let usable = pieces::is_aligned(piece) || !file.is_direct();
        let (blocks, rest) = piece.split_at(if usable { piece.len() / ALIGN * ALIGN } else { 0 });
        let start = self.layout.data_start + offset as u64;
        file.write_at(start, blocks)?;
        if !rest.is_empty() {
            scratch.load(&[rest]);
            file.write_at(start + blocks.len() as u64, scratch)?;
        }

        for (sum, chunk) in sums.iter().zip(piece.chunks(CHUNK)) {
            sum.store(checksum(chunk).into(), Ordering::Relaxed);
        }
        Ok(())
    }

    /// Writes all of a persistent object and [seals](Self::seal) it: in one call, if it is short.
    pub(super) fn write_whole(&mut self, bytes: &[u8], scratch: &mut Scratch) -> Result<()> {
        let Some(header) = self.header.as_ref().filter(|_| bytes.len() <= CHUNK) else {
            return self.write_at(0, bytes).and_then(|()| self.seal());
        };
        self.layout.sums = bytes.chunks(CHUNK).map(checksum).collect();
        scratch.load(&[&format::encode(header, &self.layout), bytes]);
        self.write_start(scratch).map_err(|cause| self.error(cause))
    }

    /// The file's last write.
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
        match folder.0.os.sync_folder(folder.path()) {
            Ok(()) => Ok(blob),
            Err(error) => Err(DiskError::from(error).writing(&name, len, folder.path())),
        }
    }

    /// Fixes the checksums, and writes the header if there is one.
    fn seal(&mut self) -> Result<()> {
        let mut seal = || {
            self.file_ref.folder.check_process()?;
            let written = self.sums.iter().map(|sum| u32::try_from(sum.load(Ordering::Relaxed)));
            self.layout.sums = written
                .collect::<Result<_, _>>()
                .map_err(|_| DiskError::Invalid("some of its chunks were not written".into()))?;
            let Some(header) = &self.header else { return Ok(()) };
            let mut blocks = Scratch::default();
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
            Some(header) => folder.publish(&header.key, file_ref),
            None => Ok(file_ref.close()),
        };
        match published {
            Ok(file_ref) => Ok(Blob::new(file_ref, name, header, layout)),
            Err(cause) => Err(cause.writing(&name, layout.len as u64, folder.path())),
        }
    }

    fn error(&self, cause: DiskError) -> Error {
        cause.writing(&self.name, self.layout.len as u64, self.file_ref.folder.path())
    }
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
