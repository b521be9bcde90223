//! A user's file, which is only ever read.
//!
//! Its size and its time of modification are noted when it is opened, and compared after each read.
//! The kernel sets that time before it changes any byte, so a read that passes saw only old bytes.
//! The file is not mapped, since reading a map of a file that was cut short kills the process.

use std::fmt::Display;
use std::fs::{File, Metadata};
use std::io::{self, IoSliceMut};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{self, Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use custrata_driver::{Error, ErrorKind, Result};

/// Open files keep at most one in this many of the descriptors that the process may have.
const DESCRIPTOR_SHARE: u64 = 2;
/// The longest tick of the clock from which the kernel takes the times of files.
const CLOCK_TICK: Duration = Duration::from_millis(10);
/// The same for file systems that store whole seconds.
const COARSE_TICK: Duration = Duration::from_secs(2);

static KEPT_DESCRIPTORS: AtomicU64 = AtomicU64::new(0);

/// Where an object's bytes start.
#[derive(Clone)]
pub(crate) struct FileRange {
    pub(crate) file: Arc<UserFile>,
    pub(crate) offset: u64,
}

#[derive(Debug)]
pub(crate) struct UserFile {
    /// Absolute, as the working folder may change.
    path: PathBuf,
    opened: Metadata,
    /// It keeps the bytes if the name is given to another file. Without it, each read opens `path`.
    kept: Option<File>,
}

impl UserFile {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let failed = |error| Self::cannot_read(path, error);
        let file = open_to_read(path).map_err(failed)?;
        let opened = file.metadata().map_err(failed)?;
        if !opened.is_file() {
            let message = format!("{} is not a regular file; name one", path.display());
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        wait_for_next_tick(&opened);
        // SAFETY: the descriptor is open. The advice makes the kernel read further ahead.
        unsafe { libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_SEQUENTIAL) };
        let (path, most) = (path::absolute(path).map_err(failed)?, most_kept_descriptors());
        let count = |kept| (kept < most).then_some(kept + 1);
        let is_kept = KEPT_DESCRIPTORS.try_update(Ordering::Relaxed, Ordering::Relaxed, count);
        Ok(Self { path, opened, kept: is_kept.is_ok().then_some(file) })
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

    /// Fills each of `targets` in turn with the bytes from `offset` on, as they were at the opening.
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
        let flaw = if self.kept.is_none() && (now.dev(), now.ino()) != (then.dev(), then.ino()) {
            "was replaced, and too many files were open to keep the old one; open it again, \
             or raise `ulimit -n`"
        } else if now.len() < then.len() {
            "was cut short while it was in use; open it again"
        } else if now.len() > then.len() || now.modified().ok() != then.modified().ok() {
            "was changed while it was in use; open it again. To replace a file that is in use, \
             write a new one and rename it"
        } else {
            return outcome.map_err(failed);
        };
        Err(self.error(ErrorKind::Corrupt, flaw))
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

/// It does not wait for a named pipe's writer.
fn open_to_read(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)
}

/// A write in the same tick as the last one would leave the time of modification as it is.
fn wait_for_next_tick(file: &Metadata) {
    let tick = if file.mtime_nsec() == 0 { COARSE_TICK } else { CLOCK_TICK };
    if let Some(age) = file.modified().ok().and_then(|time| time.elapsed().ok()) {
        thread::sleep(tick.saturating_sub(age));
    }
}

fn most_kept_descriptors() -> u64 {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the pointer is to a live local.
    unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &raw mut limit) };
    limit.rlim_cur / DESCRIPTOR_SHARE
}

fn read_exact_vectored_at(
    file: &File,
    mut offset: u64,
    mut targets: &mut [IoSliceMut],
) -> io::Result<()> {
    IoSliceMut::advance_slices(&mut targets, 0);
    while !targets.is_empty() {
        let (vectors, count) = (targets.as_ptr().cast(), targets.len().min(libc::UIO_MAXIOV as _));
        // SAFETY: an `IoSliceMut` is an `iovec`, and each lends its bytes uniquely.
        let read = unsafe { libc::preadv(file.as_raw_fd(), vectors, count as _, offset as _) };
        match usize::try_from(read).map_err(|_| io::Error::last_os_error()) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(read) => {
                IoSliceMut::advance_slices(&mut targets, read);
                offset += read as u64;
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
