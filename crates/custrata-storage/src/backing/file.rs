//! A user's file, which is only ever read.
//!
//! An object must never mix the file's old and new bytes, so each read ends with a check that the
//! file is as it was opened. The kernel updates a file's modification time and its inode's change
//! time before it changes any byte, so a read after which both are unchanged saw only old bytes.
//!
//! A writer can put the modification time back, but not the change time. That time also moves on a
//! rename, a link or a `chmod`, which are harmless. So when only the change time has moved, a read
//! passes if something harmless explains that, and the file's [`Watch`] has seen no write.
//!
//! The file is not mapped, since reading a map of a file that was cut short kills the process.

use std::fmt::Display;
use std::fs::{self, File, Metadata};
use std::io::{self, IoSliceMut};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{self, Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, UNIX_EPOCH};

use custrata_driver::{Error, ErrorKind, Result};
use rustix::fs::{Advice, fadvise};
use rustix::io::{preadv, retry_on_intr};

use super::watch::Watch;
use crate::limits::{descriptor_limit, timestamp_resolution};

/// Open files keep at most the process's limit on descriptors divided by this.
const DESCRIPTOR_DIVISOR: usize = 2;

static KEPT_DESCRIPTORS: AtomicUsize = AtomicUsize::new(0);

/// The file that holds an object's bytes, and where they start.
#[derive(Clone)]
pub(crate) struct FileRange {
    pub(crate) file: Arc<UserFile>,
    pub(crate) offset: u64,
}

#[derive(Debug)]
pub(crate) struct UserFile {
    /// Absolute, as the working folder may change.
    path: PathBuf,
    /// The file's metadata when it was opened.
    opened: Metadata,
    /// Keeps the bytes readable if the file is replaced or deleted. If too many files were open
    /// there is none, and each read opens `path`.
    kept: Option<File>,
    watch: Option<Watch>,
    /// No process could write the file when it was opened.
    had_no_writer: bool,
}

impl UserFile {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let failed = |error| Self::cannot_read(path, error);
        let file = open_to_read(path).map_err(failed)?;
        if !file.metadata().map_err(failed)?.is_file() {
            let message = format!("{} is not a regular file; name one", path.display());
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let (watch, has_writer) = (Watch::new(&file), has_writer(&file));
        if has_writer == Some(true) {
            // A store through a memory map updates the file's times only if its page is clean.
            file.sync_data().map_err(failed)?;
        }
        let opened = file.metadata().map_err(failed)?;
        wait_for_new_timestamp(&opened);
        // Makes the kernel read further ahead.
        _ = fadvise(&file, 0, None, Advice::Sequential);
        let path = path::absolute(path).map_err(failed)?;
        let most = descriptor_limit() / DESCRIPTOR_DIVISOR;
        let count = |kept| (kept < most).then_some(kept + 1);
        let is_kept =
            KEPT_DESCRIPTORS.try_update(Ordering::Relaxed, Ordering::Relaxed, count).is_ok();
        // Without a descriptor the inode may be reused, and its watch would report the unlink.
        let (kept, watch) = (is_kept.then_some(file), watch.filter(|_| is_kept));
        Ok(Self { path, opened, kept, watch, had_no_writer: has_writer == Some(false) })
    }

    pub(crate) fn len(&self) -> u64 {
        self.opened.len()
    }

    /// An error about the file. `flaw` follows its name.
    pub(crate) fn error(&self, kind: ErrorKind, flaw: impl Display) -> Error {
        Error::new(kind, format!("{} {flaw}", self.path.display()))
    }

    pub(crate) fn cannot_read(path: &Path, source: io::Error) -> Error {
        let is_missing = source.kind() == io::ErrorKind::NotFound;
        let kind = if is_missing { ErrorKind::NotFound } else { ErrorKind::Io };
        Error::new(kind, CannotRead { path: path.into(), source })
    }

    /// Fills each of `targets` in turn with the bytes from `offset` on. Fails if the file has
    /// changed since it was opened.
    pub(crate) fn read<'a>(
        &self,
        offset: u64,
        targets: impl IntoIterator<Item = &'a mut [u8]>,
    ) -> Result<()> {
        let failed = |error| Self::cannot_read(&self.path, error);
        let file = match &self.kept {
            Some(file) => file,
            None => &open_to_read(&self.path).map_err(failed)?,
        };
        let mut targets = Vec::from_iter(targets.into_iter().map(IoSliceMut::new));
        let outcome = read_exact_vectored_at(file, offset, &mut targets);
        let (then, now) = (&self.opened, file.metadata().map_err(failed)?);
        let flaw = if self.kept.is_none() && !is_same_file(&now, then) {
            "was replaced, and too many files were open to keep the old one; open it again, \
             or raise `ulimit -n`"
        } else if now.len() < then.len() {
            "was cut short while it was in use; open it again"
        } else if self.may_be_written(&now) {
            "was changed while it was in use; open it again. To replace a file that is in use, \
             write a new one and rename it"
        } else {
            return outcome.map_err(failed);
        };
        Err(self.error(ErrorKind::Corrupt, flaw))
    }

    /// `now` is the file's present metadata.
    fn may_be_written(&self, now: &Metadata) -> bool {
        let then = &self.opened;
        let contents = |it: &Metadata| (it.len(), it.mtime(), it.mtime_nsec());
        if contents(now) != contents(then) {
            return true;
        }
        if (now.ctime(), now.ctime_nsec()) == (then.ctime(), then.ctime_nsec()) {
            return false;
        }
        let events = self.watch.as_ref().map(Watch::events).unwrap_or_default();
        // A writer that came and went may have used a memory map.
        if events.written || (events.closed_by_writer && self.had_no_writer) {
            return true;
        }
        // The metadata itself also shows changes from other machines, and needs no watch.
        let attributes = |it: &Metadata| (it.nlink(), it.mode(), it.uid(), it.gid());
        let is_renamed = || !fs::metadata(&self.path).is_ok_and(|named| is_same_file(&named, now));
        !(events.metadata_changed || attributes(now) != attributes(then) || is_renamed())
    }
}

impl Drop for UserFile {
    fn drop(&mut self) {
        KEPT_DESCRIPTORS.fetch_sub(self.kept.is_some().into(), Ordering::Relaxed);
    }
}

#[derive(Debug, thiserror::Error)]
#[error("cannot read {}: {source}", path.display())]
struct CannotRead {
    path: PathBuf,
    source: io::Error,
}

/// `O_NONBLOCK` keeps a named pipe from hanging the call.
fn open_to_read(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)
}

fn is_same_file(one: &Metadata, other: &Metadata) -> bool {
    (one.dev(), one.ino()) == (other.dev(), other.ino())
}

/// Whether any process has the file open or mapped for writing, which is when the kernel refuses a
/// read lease. `None` for another user's file, and on file systems without leases.
fn has_writer(file: &File) -> Option<bool> {
    /// `libc` lacks it, and `rustix` has no leases.
    const F_SETSIG: libc::c_int = 10;
    let fcntl = |command, argument: libc::c_int| {
        // SAFETY: the descriptor is open, and each of the commands below takes an integer.
        match unsafe { libc::fcntl(file.as_raw_fd(), command, argument) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    };
    // A writer that comes during the lease raises a signal. `SIGIO` would kill the process.
    fcntl(F_SETSIG, libc::SIGURG).ok()?;
    match fcntl(libc::F_SETLEASE, libc::F_RDLCK) {
        Ok(()) => fcntl(libc::F_SETLEASE, libc::F_UNLCK).ok().map(|()| false),
        Err(error) => (error.kind() == io::ErrorKind::WouldBlock).then_some(true),
    }
}

/// Waits until a write would get another change time than the file has now.
fn wait_for_new_timestamp(file: &Metadata) {
    let changed = Duration::new(file.ctime().max(0) as u64, file.ctime_nsec() as u32);
    if let Some(age) = UNIX_EPOCH.elapsed().ok().and_then(|now| now.checked_sub(changed)) {
        thread::sleep(timestamp_resolution(file.ctime_nsec()).saturating_sub(age));
    }
}

fn read_exact_vectored_at(
    file: &File,
    mut offset: u64,
    mut targets: &mut [IoSliceMut],
) -> io::Result<()> {
    IoSliceMut::advance_slices(&mut targets, 0);
    while !targets.is_empty() {
        let read = retry_on_intr(|| preadv(file, targets, offset))?;
        if read == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        IoSliceMut::advance_slices(&mut targets, read);
        offset += read as u64;
    }
    Ok(())
}
