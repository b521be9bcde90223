//! This crate's system calls.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, RawFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::{process, ptr};

use bytemuck::{Pod, Zeroable};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{self, MapFlags, ProtFlags};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
/// A multiple of every page size.
pub(crate) const LARGEST_PAGE: usize = 64 << 10;

/// Zeroed pages that take up memory only once they are touched.
#[derive(Debug)]
pub(crate) struct Pages {
    pub(crate) address: usize,
    len: usize,
}

impl Pages {
    pub(crate) fn map(len: usize) -> Option<Self> {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: a fresh anonymous mapping aliases nothing.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, READ_WRITE, flags) }.ok()?;
        Some(Self { address: start.expose_provenance(), len })
    }

    /// Puts the file's bytes from `offset` in place of these pages, at the same address.
    pub(crate) fn replace_with(&self, file: &SharedFile, offset: usize) -> Option<()> {
        (file.len()? >= offset.checked_add(self.len)?).then_some(())?;
        let (start, flags) =
            (ptr::with_exposed_provenance_mut(self.address), MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: only our own pages are replaced, and the file was checked to be long enough.
        unsafe { mm::mmap(start, self.len, READ_WRITE, flags, &file.0, offset as u64) }
            .ok()
            .map(drop)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this is exactly the range that `map` made.
        _ = unsafe { mm::munmap(ptr::with_exposed_provenance_mut(self.address), self.len) };
    }
}

/// A file in memory, which is deleted when the last process closes it.
#[derive(Debug)]
pub(crate) struct SharedFile(File);

/// Lets another process find a [`SharedFile`] while this one has it open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct FileName {
    pub(crate) process: u32,
    descriptor: RawFd,
    inode: u64,
}

// SAFETY: it is integers, with no padding.
unsafe impl Zeroable for FileName {}
// SAFETY: it is integers, with no padding.
unsafe impl Pod for FileName {}

impl SharedFile {
    pub(crate) fn create(len: usize) -> Option<Self> {
        let file = File::from(memfd_create("custrata-sim", MemfdFlags::CLOEXEC).ok()?);
        file.set_len(len as u64).ok().map(|()| Self(file))
    }

    /// The path of a process's descriptor, if that is one of these files.
    fn path(process: u32, descriptor: RawFd) -> Option<String> {
        let path = format!("/proc/{process}/fd/{descriptor}");
        fs::read_link(&path).ok()?.to_str()?.starts_with("/memfd:custrata-sim ").then_some(path)
    }

    pub(crate) fn open(name: FileName) -> Option<Self> {
        let path = Self::path(name.process, name.descriptor)?;
        let file = File::options().read(true).write(true).open(path).ok()?;
        (file.metadata().ok()?.ino() == name.inode).then_some(Self(file))
    }

    /// Duplicates `descriptor`, which stays the caller's.
    pub(crate) fn from_descriptor(descriptor: RawFd) -> Option<Self> {
        Self::path(process::id(), descriptor)?;
        // SAFETY: the descriptor was just seen to be open.
        let borrowed = unsafe { BorrowedFd::borrow_raw(descriptor) };
        borrowed.try_clone_to_owned().ok().map(|owned| Self(owned.into()))
    }

    /// A descriptor for the caller to close.
    pub(crate) fn new_descriptor(&self) -> Option<RawFd> {
        self.0.try_clone().ok().map(File::into_raw_fd)
    }

    pub(crate) fn name(&self) -> Option<FileName> {
        let inode = self.0.metadata().ok()?.ino();
        Some(FileName { process: process::id(), descriptor: self.0.as_raw_fd(), inode })
    }

    pub(crate) fn len(&self) -> Option<usize> {
        self.0.metadata().ok().map(|metadata| metadata.len() as usize)
    }

    pub(crate) fn write(&self, offset: usize, bytes: &[u8]) -> Option<()> {
        self.0.write_all_at(bytes, offset as u64).ok()
    }
}

/// False also for a process that has ended and not yet been waited for.
pub(crate) fn is_running(process: u32) -> bool {
    fs::read_link(format!("/proc/{process}/exe")).is_ok()
}
