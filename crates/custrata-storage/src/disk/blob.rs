//! Reads an object, checking every chunk before its bytes are handed over.

use std::io::ErrorKind::{NotADirectory, StaleNetworkFileHandle};

use custrata_driver::Result;

use super::error::DiskError;
use super::file_ref::FileRef;
use super::format::{Header, Layout};
use super::os::File;
use super::pieces::{self, Scratch};
use super::{ALIGN, Folder, Meta};

/// One value of an object on the disk. It stays the same whatever happens to its key.
///
/// Dropping it does no I/O, unless that closes the [`Folder`]: its file is deleted in the background.
#[derive(Debug)]
pub struct Blob {
    file_ref: FileRef,
    name: Box<str>,
    header: Option<Box<Header>>,
    layout: Layout,
}

impl Blob {
    pub(super) fn new(
        file_ref: FileRef,
        name: String,
        header: Option<Header>,
        layout: Layout,
    ) -> Self {
        Self { file_ref, name: name.into(), header: header.map(Box::new), layout }
    }

    /// Its size in bytes.
    pub fn len(&self) -> usize {
        self.layout.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Its key, if it is persistent.
    pub fn key(&self) -> Option<&str> {
        Some(&self.header.as_ref()?.key)
    }

    /// What its bytes stand for, if it is persistent.
    pub fn meta(&self) -> Option<&Meta> {
        Some(&self.header.as_ref()?.meta)
    }

    /// Whether its key names this very file now. False if any process has replaced or removed the
    /// key, if the folder or this process's link to the file is gone, and for a temporary object.
    pub fn is_under_its_key(&self) -> Result<bool> {
        let (Some(key), folder) = (self.key(), &self.file_ref.folder) else { return Ok(false) };
        let compare = || -> Result<_, DiskError> {
            folder.check_process()?;
            let named = folder.0.os.status(&folder.key_path(key))?;
            // Second, so that this file existed all along, and no other can have had its inode.
            let own = self.file_ref.status()?;
            Ok(named.zip(own).is_some_and(|(named, own)| named.is_same_file(&own)))
        };
        match compare() {
            Err(DiskError::Io(it))
                if matches!(it.kind(), NotADirectory | StaleNetworkFileHandle) =>
            {
                Ok(false)
            }
            outcome => outcome
                .map_err(|cause| cause.during(format!("look for {}", self.name), folder.path())),
        }
    }

    /// Fills `bytes` from `offset` on; after an error they are all zero. Whole chunks into
    /// [aligned](ALIGN) memory need no copy, and a long read uses several threads.
    pub fn read_at(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let folder = &self.file_ref.folder;
        self.read(folder, offset, bytes).map_err(|cause| {
            bytes.fill(0);
            cause.during(format!("read {}", self.name), folder.path())
        })
    }

    fn read(&self, folder: &Folder, offset: usize, bytes: &mut [u8]) -> Result<(), DiskError> {
        folder.check_process()?;
        let (layout, len) = (&self.layout, bytes.len());
        if offset.checked_add(len).is_none_or(|end| end > layout.len) {
            let message = format!("{len} bytes at {offset} lie outside its {}", layout.len);
            return Err(DiskError::Invalid(message));
        }
        let step = folder.0.threads.piece_len(len, layout.chunk);
        let mut read = |file: &File| {
            folder.0.threads.for_each(
                bytes.chunks_mut(step).enumerate(),
                |(index, piece), scratch| {
                    read_piece(file, layout, offset + index * step, piece, scratch)
                },
            )
        };
        folder.retry_after_deletions(|| self.file_ref.with_file(layout.file_size(), &mut read))
    }
}

/// Reads in place the whole chunks that it can, and the rest through `scratch`.
fn read_piece(
    file: &File,
    layout: &Layout,
    offset: usize,
    piece: &mut [u8],
    scratch: &mut Scratch,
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
        scratch.resize(end.next_multiple_of(chunk).min(layout.len) - (from - skipped));
        read_chunks(file, layout, from - skipped, scratch)?;
        rest.copy_from_slice(&scratch[skipped..][..rest.len()]);
    }
    Ok(())
}

/// Reads and checks the chunks from `offset` on. `blocks` may end in the file's padding.
pub(super) fn read_chunks(
    file: &File,
    layout: &Layout,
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
