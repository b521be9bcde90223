//! Every system call of the disk tier. Each first asks the fault hook, so that tests can fail it.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, Metadata, OpenOptions, TryLockError};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::{Arc, LazyLock};

use custrata_driver::plumbing::sync::{AtomicBool, Ordering};
use rustix::fs::{FallocateFlags, OFlags, fallocate, fcntl_setfl, statfs};
use rustix::io::Errno;
use rustix::process::geteuid;

use super::ALIGN;
use super::faults::{Fault, FaultHook, Operation};

/// Smaller files use the page cache, as a copy costs them far less than a wait for the disk.
pub(super) const SMALLEST_DIRECT_FILE: u64 = 64 << 10;

/// The `statfs` magic numbers of the file systems that only one kernel can have mounted.
const LOCAL_FILE_SYSTEMS: [u32; 8] = [
    0x0000_ef53, // ext2, ext3 and ext4
    0x5846_5342, // XFS
    0x9123_683e, // Btrfs
    0x2fc1_2fc1, // ZFS
    0xf2f5_2010, // F2FS
    0xca45_1a4e, // bcachefs
    0x0102_1994, // tmpfs
    0x794c_7630, // overlayfs
];

/// Text that differs between machines and between boots, but not between a machine's containers.
pub(super) fn boot_id() -> Option<&'static str> {
    static ID: LazyLock<Option<String>> =
        LazyLock::new(|| fs::read_to_string("/proc/sys/kernel/random/boot_id").ok());
    ID.as_deref().map(str::trim).filter(|id| !id.is_empty())
}

/// The file system, as one folder sees it.
#[derive(Clone, Debug)]
pub(super) struct Os {
    faults: Option<FaultHook>,
    direct: Arc<AtomicBool>,
}

/// A file's metadata. Symbolic links are not followed.
#[derive(Clone, Copy, Debug)]
pub(super) struct Status {
    pub(super) device: u64,
    pub(super) inode: u64,
    pub(super) size: u64,
    /// The bytes on the disk, which are fewer than `size` if the file has holes.
    pub(super) allocated: u64,
    pub(super) links: u64,
    /// When the inode last changed, in seconds and nanoseconds.
    pub(super) changed: (i64, i64),
    /// A regular file.
    pub(super) is_file: bool,
    is_folder: bool,
    owner: u32,
    pub(super) is_world_writable: bool,
}

impl Status {
    pub(super) fn is_own_file(&self) -> bool {
        self.is_file && self.is_own()
    }

    pub(super) fn is_own_folder(&self) -> bool {
        self.is_folder && self.is_own()
    }

    /// Root counts every user's files as its own.
    fn is_own(&self) -> bool {
        let user = geteuid();
        user.as_raw() == self.owner || user.is_root()
    }

    /// Only meaningful while one of the two files is known to exist, as inodes are reused.
    pub(super) fn is_same_file(&self, other: &Self) -> bool {
        (self.device, self.inode) == (other.device, other.inode)
    }
}

impl From<Metadata> for Status {
    fn from(metadata: Metadata) -> Self {
        Self {
            device: metadata.dev(),
            inode: metadata.ino(),
            size: metadata.len(),
            allocated: metadata.blocks().saturating_mul(512),
            links: metadata.nlink(),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
            is_file: metadata.is_file(),
            is_folder: metadata.is_dir(),
            owner: metadata.uid(),
            is_world_writable: metadata.mode() & 0o002 != 0,
        }
    }
}

/// Turns "no such file" into `None`.
pub(super) fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Whether space or descriptors ran out, so that deleting or closing files could help.
pub(super) fn is_shortage(error: &io::Error) -> bool {
    let errno = Errno::from_io_error(error);
    matches!(errno, Some(Errno::NOSPC | Errno::DQUOT | Errno::MFILE | Errno::NFILE))
}

pub(super) fn is_read_only(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::ReadOnlyFilesystem | ErrorKind::PermissionDenied)
}

pub(super) fn is_unsupported(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::INVAL | Errno::OPNOTSUPP | Errno::NOSYS))
}

fn direct_flag(direct: bool) -> OFlags {
    if direct { OFlags::DIRECT } else { OFlags::empty() }
}

impl Os {
    pub(super) fn new(direct: bool, faults: Option<FaultHook>) -> Self {
        Self { faults, direct: Arc::new(AtomicBool::new(direct)) }
    }

    pub(super) fn is_direct(&self) -> bool {
        self.direct.load(Ordering::Relaxed)
    }

    fn give_up_direct(&self, cause: &io::Error) {
        if self.direct.swap(false, Ordering::Relaxed) {
            tracing::warn!(%cause, "the file system refuses direct I/O; using buffered I/O");
        }
    }

    /// Asks the fault hook. Returns how many bytes the operation may move.
    fn begin(&self, operation: Operation) -> io::Result<usize> {
        match self.faults.as_ref().and_then(|hook| hook.0(operation)) {
            Some(Fault::Errno(code)) => Err(io::Error::from_raw_os_error(code)),
            Some(Fault::Short(bytes)) => Ok(bytes),
            None => Ok(usize::MAX),
        }
    }

    pub(super) fn make_folder(&self, path: &Path) -> io::Result<()> {
        self.begin(Operation::MakeFolder)?;
        DirBuilder::new().mode(0o700).create(path)
    }

    /// Makes whatever is missing of the absolute `path`, durably.
    pub(super) fn ensure_folder(&self, path: &Path) -> io::Result<()> {
        let Some(parent) = path.parent().filter(|_| !path.is_dir()) else { return Ok(()) };
        self.ensure_folder(parent)?;
        match self.make_folder(path) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
            Err(_) if !path.is_dir() => Err(Errno::NOTDIR.into()),
            _ => self.sync_folder(parent),
        }
    }

    /// Removes the folder if it is empty.
    pub(super) fn remove_folder(&self, path: &Path) -> io::Result<()> {
        self.begin(Operation::RemoveFolder)?;
        match if_present(fs::remove_dir(path)) {
            Err(error) if error.kind() != ErrorKind::DirectoryNotEmpty => Err(error),
            _ => Ok(()),
        }
    }

    pub(super) fn sync_folder(&self, path: &Path) -> io::Result<()> {
        match self.begin(Operation::Sync).and_then(|_| fs::File::open(path)?.sync_all()) {
            // Some network file systems cannot sync a folder; they commit each name as it changes.
            Err(error) if is_unsupported(&error) => Ok(()),
            other => other,
        }
    }

    pub(super) fn list(
        &self,
        folder: &Path,
    ) -> io::Result<impl Iterator<Item = io::Result<OsString>> + use<>> {
        self.begin(Operation::List)?;
        Ok(fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name())))
    }

    pub(super) fn status(&self, path: &Path) -> io::Result<Option<Status>> {
        self.begin(Operation::Stat)?;
        if_present(fs::symlink_metadata(path).map(Status::from))
    }

    /// As [`status`](Self::status), but `folder` may be a symbolic link to a folder.
    pub(super) fn folder_status(&self, folder: &Path) -> io::Result<Option<Status>> {
        self.status(&folder.join("."))
    }

    /// The device number of `folder`'s file system, and whether that is known to be a local one.
    pub(super) fn file_system(&self, folder: &Path) -> io::Result<(u64, bool)> {
        self.begin(Operation::Stat)?;
        let magic = statfs(folder)?.f_type as u32;
        Ok((fs::metadata(folder)?.dev(), LOCAL_FILE_SYSTEMS.contains(&magic)))
    }

    pub(super) fn link(&self, existing: &Path, new: &Path) -> io::Result<()> {
        self.begin(Operation::Link)?;
        fs::hard_link(existing, new)
    }

    pub(super) fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.begin(Operation::Rename)?;
        fs::rename(from, to)
    }

    /// Returns whether there was such a file.
    pub(super) fn remove(&self, path: &Path) -> io::Result<bool> {
        self.begin(Operation::Remove)?;
        Ok(if_present(fs::remove_file(path))?.is_some())
    }

    /// Makes a private file that is to hold `size` bytes.
    pub(super) fn create(&self, path: &Path, size: u64) -> io::Result<File> {
        let file = self.open_with(OpenOptions::new().write(true).create_new(true), path, false)?;
        // Direct I/O is set afterwards, because an `open` that refuses it still creates the file.
        if self.suits_direct(size) {
            let asked = self.begin(Operation::Open { direct: true });
            match asked.and_then(|_| file.set_direct(true)) {
                Err(error) if is_unsupported(&error) => self.give_up_direct(&error),
                other => other?,
            }
        }
        file.allocate(0..size)?;
        Ok(file)
    }

    /// Opens a file in order to read about `size` bytes.
    pub(super) fn open(&self, path: &Path, size: u64) -> io::Result<File> {
        self.open_for(OpenOptions::new().read(true), path, size)
    }

    /// Opens a file that exists in order to write about `size` bytes.
    pub(super) fn open_to_write(&self, path: &Path, size: u64) -> io::Result<File> {
        self.open_for(OpenOptions::new().write(true), path, size)
    }

    fn open_for(&self, options: &mut OpenOptions, path: &Path, size: u64) -> io::Result<File> {
        if self.suits_direct(size) {
            match self.open_with(options, path, true) {
                Err(error) if is_unsupported(&error) => self.give_up_direct(&error),
                other => return other,
            }
        }
        self.open_with(options, path, false)
    }

    /// NFS grants an exclusive lock only on a file that is open for writing.
    pub(super) fn open_to_lock(&self, path: &Path) -> io::Result<File> {
        match self.open_to_write(path, 0) {
            Err(error) if is_read_only(&error) => self.open(path, 0),
            other => other,
        }
    }

    fn suits_direct(&self, size: u64) -> bool {
        size >= SMALLEST_DIRECT_FILE && self.is_direct()
    }

    fn open_with(&self, options: &mut OpenOptions, path: &Path, direct: bool) -> io::Result<File> {
        self.begin(Operation::Open { direct })?;
        // `O_NONBLOCK` means nothing to a regular file, and keeps a named pipe from hanging us.
        let flags = direct_flag(direct) | OFlags::NOFOLLOW | OFlags::NONBLOCK;
        let file = options.mode(0o600).custom_flags(flags.bits() as i32).open(path)?;
        Ok(File { file, direct: AtomicBool::new(direct), os: self.clone() })
    }
}

/// An exclusive lock on a file, which ends with its process at the latest.
#[derive(Debug)]
pub(super) struct Lock {
    file: fs::File,
    process: u32,
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing would not unlock while a forked child has the descriptor too. The child itself
        // must not unlock.
        if self.process == std::process::id() {
            _ = self.file.unlock();
        }
    }
}

/// An open file. While it is direct, offsets, lengths and addresses are multiples of [`ALIGN`].
#[derive(Debug)]
pub(super) struct File {
    file: fs::File,
    direct: AtomicBool,
    os: Os,
}

impl File {
    pub(super) fn is_direct(&self) -> bool {
        self.direct.load(Ordering::Acquire)
    }

    fn set_direct(&self, direct: bool) -> io::Result<()> {
        fcntl_setfl(&self.file, direct_flag(direct))?;
        self.direct.store(direct, Ordering::Release);
        Ok(())
    }

    /// Extends the file by `range`. That finds a full disk early, and lets threads write in
    /// parallel, as the kernel serialises writes that extend a file.
    pub(super) fn allocate(&self, range: Range<u64>) -> io::Result<()> {
        if range.end - range.start < SMALLEST_DIRECT_FILE {
            return Ok(());
        }
        match self.fallocate(Operation::Allocate, FallocateFlags::empty(), &range) {
            Err(error) if is_unsupported(&error) || error.kind() == ErrorKind::Interrupted => {
                self.file.set_len(range.end)
            }
            other => other,
        }
    }

    /// Frees the blocks in `range`.
    pub(super) fn punch(&self, range: Range<u64>) -> io::Result<()> {
        let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        loop {
            match self.fallocate(Operation::Punch, mode, &range) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                other => return other,
            }
        }
    }

    fn fallocate(
        &self,
        operation: Operation,
        mode: FallocateFlags,
        range: &Range<u64>,
    ) -> io::Result<()> {
        self.os.begin(operation)?;
        Ok(fallocate(&self.file, mode, range.start, range.end - range.start)?)
    }

    pub(super) fn status(&self) -> io::Result<Status> {
        self.os.begin(Operation::Stat)?;
        self.file.metadata().map(Status::from)
    }

    /// `None` if someone else has the lock, or has removed the file from `path`.
    pub(super) fn try_lock(self, path: &Path) -> io::Result<Option<Lock>> {
        let own = self.status()?;
        self.os.begin(Operation::Lock)?;
        let lock = match self.file.try_lock() {
            Ok(()) => Lock { file: self.file, process: std::process::id() },
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(error)) => return Err(error),
        };
        Ok(self.os.status(path)?.is_some_and(|named| named.is_same_file(&own)).then_some(lock))
    }

    /// Starts to write the file out, so that a later sync has less to wait for. A failure
    /// costs only time. `rustix` lacks this call.
    pub(super) fn start_writeback(&self) {
        // SAFETY: the descriptor is open, and the call takes only integers.
        unsafe { libc::sync_file_range(self.file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
    }

    pub(super) fn sync(&self) -> io::Result<()> {
        self.os.begin(Operation::Sync)?;
        self.file.sync_all()
    }

    pub(super) fn read_at(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.repeat(bytes.len(), ErrorKind::UnexpectedEof, |done, direct| {
            let len = self.os.begin(Operation::Read { direct })?.min(bytes.len() - done);
            self.file.read_at(&mut bytes[done..][..len], offset + done as u64)
        })
    }

    pub(super) fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.repeat(bytes.len(), ErrorKind::WriteZero, |done, direct| {
            let len = self.os.begin(Operation::Write { direct })?.min(bytes.len() - done);
            self.file.write_at(&bytes[done..][..len], offset + done as u64)
        })
    }

    /// Calls `step` until it has moved `len` bytes, leaving direct I/O if that is refused.
    fn repeat(
        &self,
        len: usize,
        stalled: ErrorKind,
        mut step: impl FnMut(usize, bool) -> io::Result<usize>,
    ) -> io::Result<()> {
        let mut done = 0;
        while done < len {
            let direct = self.is_direct();
            match step(done, direct) {
                Ok(0) => return Err(stalled.into()),
                Ok(moved) => done += moved,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                // `EFAULT` is for memory that the kernel cannot pin, such as a device's mapping.
                Err(error)
                    if direct
                        && (is_unsupported(&error)
                            || Errno::from_io_error(&error) == Some(Errno::FAULT)) =>
                {
                    // After a short transfer the rest is misaligned, which says nothing of other
                    // files.
                    if done.is_multiple_of(ALIGN) {
                        self.os.give_up_direct(&error);
                    }
                    self.set_direct(false)?;
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}
