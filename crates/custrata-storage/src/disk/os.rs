//! Every call that the crate makes to the operating system.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, Metadata, OpenOptions, TryLockError};
use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::{Arc, LazyLock};

use custrata_driver::plumbing::sync::{AtomicBool, Ordering};

use super::{ALIGN, Fault, FaultHook, Operation};

/// Below this, waiting for the device costs far more than a copy into the page cache.
pub(super) const SMALLEST_DIRECT_FILE: u64 = 64 << 10;

/// What `statfs` calls the file systems that only one kernel can have mounted.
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

/// How many descriptors the process may have.
pub(super) fn descriptor_limit() -> usize {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the pointer is to a live local.
    unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &raw mut limit) };
    usize::try_from(limit.rlim_cur).unwrap_or(usize::MAX)
}

/// The file system, as one folder sees it.
#[derive(Clone, Debug)]
pub(super) struct Os {
    faults: Option<FaultHook>,
    direct: Arc<AtomicBool>,
}

/// What a name stands for. Links are not followed.
#[derive(Clone, Copy, Debug)]
pub(super) struct Status {
    pub(super) device: u64,
    pub(super) inode: u64,
    pub(super) size: u64,
    /// What it takes on the disk, which is less than its size if it has holes.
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

    /// The superuser counts everyone's as its own.
    fn is_own(&self) -> bool {
        // SAFETY: `geteuid` takes nothing and cannot fail.
        let user = unsafe { libc::geteuid() };
        user == self.owner || user == 0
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

/// Whether deleting or closing files could help.
pub(super) fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOSPC | libc::EDQUOT | libc::EMFILE | libc::ENFILE))
}

pub(super) fn is_read_only(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::ReadOnlyFilesystem | ErrorKind::PermissionDenied)
}

pub(super) fn is_unsupported(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EOPNOTSUPP | libc::ENOSYS))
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

    /// Returns how many bytes the operation may move.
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
            Err(_) if !path.is_dir() => Err(io::Error::from_raw_os_error(libc::ENOTDIR)),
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
            // Some network file systems have no such call, and commit names as they change.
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

    /// As [`status`](Self::status), but `folder` may be a symbolic link to one.
    pub(super) fn folder_status(&self, folder: &Path) -> io::Result<Option<Status>> {
        self.status(&folder.join("."))
    }

    /// The device number of `folder`'s file system, and whether that is known to be a local one.
    pub(super) fn file_system(&self, folder: &Path) -> io::Result<(u64, bool)> {
        self.begin(Operation::Stat)?;
        let folder = OpenOptions::new().read(true).custom_flags(libc::O_DIRECTORY).open(folder)?;
        let mut facts = MaybeUninit::<libc::statfs>::uninit();
        // SAFETY: the descriptor is open, and the pointer is to room for the whole answer.
        if unsafe { libc::fstatfs(folder.as_raw_fd(), facts.as_mut_ptr()) } != 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the call succeeded, so it filled the structure.
        let kind = unsafe { facts.assume_init() }.f_type;
        Ok((folder.metadata()?.dev(), LOCAL_FILE_SYSTEMS.contains(&(kind as u32))))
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
        let file = self.open_with(OpenOptions::new().write(true).create_new(true), path, 0)?;
        // Asked for afterwards, because an open that refuses direct I/O has made the file anyway.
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
            match self.open_with(options, path, libc::O_DIRECT) {
                Err(error) if is_unsupported(&error) => self.give_up_direct(&error),
                other => return other,
            }
        }
        self.open_with(options, path, 0)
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

    fn open_with(&self, options: &mut OpenOptions, path: &Path, flags: i32) -> io::Result<File> {
        let direct = flags & libc::O_DIRECT != 0;
        self.begin(Operation::Open { direct })?;
        // `O_NONBLOCK` means nothing to a regular file, and keeps a named pipe from hanging us.
        let flags = flags | libc::O_NOFOLLOW | libc::O_NONBLOCK;
        let file = options.mode(0o600).custom_flags(flags).open(path)?;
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
        // Closing is not enough, as a child may have the descriptor too; and it must not unlock.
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
        let flags = if direct { libc::O_DIRECT } else { 0 };
        // SAFETY: the descriptor is open, and `F_SETFL` takes an integer.
        if unsafe { libc::fcntl(self.file.as_raw_fd(), libc::F_SETFL, flags) } != 0 {
            return Err(io::Error::last_os_error());
        }
        self.direct.store(direct, Ordering::Release);
        Ok(())
    }

    /// Finds a full disk early, and lets threads write at once: writes that extend a file queue up.
    /// `range` ends where the file is to end.
    pub(super) fn allocate(&self, range: Range<u64>) -> io::Result<()> {
        if range.end - range.start < SMALLEST_DIRECT_FILE {
            return Ok(());
        }
        match self.fallocate(Operation::Allocate, 0, &range) {
            Err(error) if is_unsupported(&error) || error.kind() == ErrorKind::Interrupted => {
                self.file.set_len(range.end)
            }
            other => other,
        }
    }

    /// Frees the blocks in `range`.
    pub(super) fn punch(&self, range: Range<u64>) -> io::Result<()> {
        let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
        loop {
            match self.fallocate(Operation::Punch, mode, &range) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                other => return other,
            }
        }
    }

    fn fallocate(&self, operation: Operation, mode: i32, range: &Range<u64>) -> io::Result<()> {
        let offset = |at| libc::off_t::try_from(at).map_err(|_| ErrorKind::FileTooLarge);
        let (start, len) = (offset(range.start)?, offset(range.end - range.start)?);
        self.os.begin(operation)?;
        // SAFETY: the descriptor is open, and the call takes only integers.
        match unsafe { libc::fallocate(self.file.as_raw_fd(), mode, start, len) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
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

    /// Starts to write the file out, so that a later sync has less to wait for. Only advice.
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
                            || error.raw_os_error() == Some(libc::EFAULT)) =>
                {
                    // The rest of a short transfer is misaligned, which is not the disk's fault.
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
