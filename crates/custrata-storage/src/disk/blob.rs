//! Reads an object, checking every chunk before its bytes are handed over.

use std::io::ErrorKind::{NotADirectory, StaleNetworkFileHandle};

use custrata_driver::Result;

use super::ALIGN;
use super::error::DiskError;
use super::file_ref::FileRef;
use super::format::{FileHeader, FileLayout};
use super::os::File;
use super::pieces::{self, BounceBuffer};
use super::segment::Extent;
use crate::TypeTag;

/// One value of an object on the disk. It stays the same whatever happens to its key.
///
/// Its space is freed in the background, so dropping it does no I/O unless that closes the
/// [`Folder`](super::Folder).
#[derive(Debug)]
pub struct Blob(Location);

#[derive(Debug)]
enum Location {
    File(Box<OwnFile>),
    Segment(Extent),
}

// With an `Arc`'s counts and the allocator's own word, a small object's blob takes 64 bytes.
const _: () = assert!(size_of::<Blob>() <= 40);

#[derive(Debug)]
struct OwnFile {
    file_ref: FileRef,
    name: Box<str>,
    header: Option<Box<FileHeader>>,
    layout: FileLayout,
}

impl Blob {
    pub(super) fn new(
        file_ref: FileRef,
        name: String,
        header: Option<FileHeader>,
        layout: FileLayout,
    ) -> Self {
        let (name, header) = (name.into(), header.map(Box::new));
        Self(Location::File(Box::new(OwnFile { file_ref, name, header, layout })))
    }

    pub(super) fn in_segment(extent: Extent) -> Self {
        Self(Location::Segment(extent))
    }

    pub(super) fn extent(&self) -> Option<&Extent> {
        match &self.0 {
            Location::Segment(extent) => Some(extent),
            Location::File(_) => None,
        }
    }

    fn own_file(&self) -> Option<&OwnFile> {
        match &self.0 {
            Location::File(file) => Some(file),
            Location::Segment(_) => None,
        }
    }

    /// Its size in bytes.
    pub fn len(&self) -> usize {
        match &self.0 {
            Location::File(file) => file.layout.len,
            Location::Segment(extent) => extent.len(),
        }
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Its key, if it is persistent.
    pub fn key(&self) -> Option<&str> {
        Some(&self.own_file()?.header.as_ref()?.key)
    }

    /// The type of its elements, if it is persistent.
    pub fn tag(&self) -> Option<&TypeTag> {
        Some(&self.own_file()?.header.as_ref()?.tag)
    }

    /// Whether its key names this very file now. False if any process has replaced or removed the
    /// key, if the folder or this process's link to the file is gone, and for a temporary object.
    pub fn is_under_its_key(&self) -> Result<bool> {
        let (Some(key), Some(file)) = (self.key(), self.own_file()) else { return Ok(false) };
        let folder = &file.file_ref.folder;
        let compare = || -> Result<_, DiskError> {
            folder.check_process()?;
            let named = folder.os.status(&folder.key_path(key))?;
            // Our own file is examined second: if it still exists, its inode was not reused.
            let own = file.file_ref.status()?;
            Ok(named.zip(own).is_some_and(|(named, own)| named.is_same_file(&own)))
        };
        match compare() {
            Err(DiskError::Io(it))
                if matches!(it.kind(), NotADirectory | StaleNetworkFileHandle) =>
            {
                Ok(false)
            }
            outcome => outcome
                .map_err(|cause| cause.during(format!("look for {}", file.name), &folder.path)),
        }
    }

    /// Fills `bytes` from `offset` on; after an error they are all zero. Whole chunks into
    /// [aligned](ALIGN) memory need no copy, and a long read uses several threads.
    pub fn read_at(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.read(offset, bytes).map_err(|cause| {
            bytes.fill(0);
            let (name, folder) = match &self.0 {
                Location::File(file) => (file.name.to_string(), &file.file_ref.folder),
                Location::Segment(it) => {
                    (format!("object {}", it.number), &it.segment.file_ref.folder)
                }
            };
            cause.during(format!("read {name}"), &folder.path)
        })
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<(), DiskError> {
        let (len, total) = (bytes.len(), self.len());
        if offset.checked_add(len).is_none_or(|end| end > total) {
            let message = format!("{len} bytes at {offset} lie outside its {total}");
            return Err(DiskError::Invalid(message));
        }
        match &self.0 {
            Location::File(file) => file.read(offset, bytes),
            Location::Segment(extent) => {
                let mut blocks = BounceBuffer::default();
                blocks.resize(total);
                extent.segment.read_at(extent.blocks().start, &mut blocks)?;
                bytes.copy_from_slice(&extent.check(&blocks)?[offset..][..len]);
                Ok(())
            }
        }
    }
}

impl OwnFile {
    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<(), DiskError> {
        let (folder, layout, len) = (&self.file_ref.folder, &self.layout, bytes.len());
        folder.check_process()?;
        let step = folder.threads.piece_len(len, layout.chunk);
        let mut read = |file: &File| {
            folder.threads.for_each(bytes.chunks_mut(step).enumerate(), |(index, piece), buffer| {
                read_piece(file, layout, offset + index * step, piece, buffer)
            })
        };
        folder.retry_after_deletions(|| self.file_ref.with_file(layout.file_size(), &mut read))
    }
}

/// Reads whole, aligned chunks straight into `piece`, and the rest through `buffer`.
fn read_piece(
    file: &File,
    layout: &FileLayout,
    offset: usize,
    piece: &mut [u8],
    buffer: &mut BounceBuffer,
) -> Result<(), DiskError> {
    let chunk = layout.chunk;
    let end = offset + piece.len();
    let usable = offset.is_multiple_of(chunk) && (pieces::is_aligned(piece) || !file.is_direct());
    let in_place = match (usable, end == layout.len && end.is_multiple_of(ALIGN)) {
        (false, _) => 0,
        (true, true) => piece.len(),
        (true, false) => piece.len() / chunk * chunk,
    };
    let (whole, rest) = piece.split_at_mut(in_place);
    read_chunks(file, layout, offset, whole)?;
    if !rest.is_empty() {
        let from = offset + in_place;
        let skipped = from % chunk;
        buffer.resize(end.next_multiple_of(chunk).min(layout.len) - (from - skipped));
        read_chunks(file, layout, from - skipped, buffer)?;
        rest.copy_from_slice(&buffer[skipped..][..rest.len()]);
    }
    Ok(())
}

/// Reads and checks the chunks from `offset` on. `blocks` may end in the file's padding.
pub(super) fn read_chunks(
    file: &File,
    layout: &FileLayout,
    offset: usize,
    blocks: &mut [u8],
) -> Result<(), DiskError> {
    file.read_at(layout.data_start + offset as u64, blocks)?;
    let (data, padding) = blocks.split_at(blocks.len().min(layout.len - offset));
    for (index, chunk) in (offset / layout.chunk..).zip(data.chunks(layout.chunk)) {
        if crc32fast::hash(chunk) != layout.sums[index] {
            return Err(DiskError::Checksum(index));
        }
    }
    match padding.iter().all(|&byte| byte == 0) {
        true => Ok(()),
        false => Err(DiskError::Malformed("the padding is not zero")),
    }
}
