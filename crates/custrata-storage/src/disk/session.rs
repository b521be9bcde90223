//! One process's private folder, which a lock marks as alive.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use custrata_driver::plumbing::sync::{AtomicBool, AtomicU64, Mutex, Ordering, thread};
use custrata_driver::sys::process;

use super::names::{LOCK, SESSION, SPILL};
use super::os::{File, Lock, Os, if_present};
use super::scope::LockScope;
use super::sweep::remove_session;

/// Until a new session is locked, a sweep can take it for dead and remove it. The session then
/// starts again, at most this often.
const ATTEMPTS: usize = 100;
/// The pause between attempts under one name, which lets the sweep finish.
const PAUSE: Duration = Duration::from_millis(10);
/// How often an ending session tries to remove its folder.
const REMOVALS: usize = 8;

#[derive(Debug)]
pub(super) struct Session {
    os: Os,
    folder: PathBuf,
    number: u128,
    /// Differs in a forked child.
    epoch: u64,
    has_ended: AtomicBool,
    files_named: AtomicU64,
    /// `None` until the session's folder could be made.
    lock: Mutex<Option<Lock>>,
}

impl Session {
    pub(super) fn start(os: &Os, root: &Path, scope: &LockScope) -> io::Result<Self> {
        for _ in 0..ATTEMPTS {
            let session = Self::unstarted(os, root, scope);
            os.make_folder(&session.folder)?;
            if let Some(lock) = session.take_lock()? {
                *session.lock.lock() = Some(lock);
                return Ok(session);
            }
        }
        Err(keeps_vanishing())
    }

    /// A session that makes its folder along with its first file.
    pub(super) fn unstarted(os: &Os, root: &Path, scope: &LockScope) -> Self {
        let number = scope.new_session_number();
        Self {
            os: os.clone(),
            folder: root.join(SESSION.name(number)),
            number,
            epoch: process::watch(),
            has_ended: AtomicBool::new(false),
            files_named: AtomicU64::new(0),
            lock: Mutex::new(None),
        }
    }

    /// Whether this process is a forked child of the one that the session belongs to.
    pub(super) fn is_inherited(&self) -> bool {
        self.epoch != process::watch()
    }

    pub(super) fn has_ended(&self) -> bool {
        self.has_ended.load(Ordering::SeqCst)
    }

    /// Removes the session's files, even while other threads use them.
    pub(super) fn end(&self) {
        if self.is_inherited() {
            return;
        }
        let mut lock = self.lock.lock();
        if self.has_ended.swap(true, Ordering::SeqCst) {
            return;
        }
        // A thread that has found the session started may yet add one file to it.
        for _ in 0..REMOVALS {
            if matches!(self.os.status(&self.folder), Ok(None)) {
                break;
            }
            if let Err(error) = remove_session(&self.os, &self.folder, self.number) {
                tracing::warn!(%error, folder = ?self.folder, "left temporary files for a later sweep");
                break;
            }
        }
        *lock = None;
    }

    /// Whether the session holds its lock, without which a sweep could take its files.
    pub(super) fn is_started(&self) -> bool {
        self.lock.lock().is_some()
    }

    /// Makes the file `serial`, and the session's folder if that is missing.
    pub(super) fn create(&self, serial: u64, size: u64) -> io::Result<File> {
        let create = || self.os.create(&self.path(serial), size);
        if self.is_started()
            && let Some(file) = if_present(create())?
        {
            return Ok(file);
        }
        self.restart()?;
        create()
    }

    fn restart(&self) -> io::Result<()> {
        let mut lock = self.lock.lock();
        if self.has_ended() {
            return Err(io::Error::other("the process is exiting"));
        }
        // Another thread may have restarted the session already.
        if lock.is_some() && self.os.status(&self.lock_path())?.is_some() {
            return Ok(());
        }
        *lock = None;
        for _ in 0..ATTEMPTS {
            self.os.ensure_folder(&self.folder)?;
            *lock = self.take_lock()?;
            if lock.is_some() {
                return Ok(());
            }
            thread::sleep(PAUSE);
        }
        Err(keeps_vanishing())
    }

    /// `None` if a sweep has the lock, or has removed the folder.
    fn take_lock(&self) -> io::Result<Option<Lock>> {
        let path = self.lock_path();
        let file = match self.os.create(&path, 0) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                self.os.open_to_lock(&path)
            }
            created => created,
        };
        if_present(file)?.map_or(Ok(None), |file| file.try_lock(&path))
    }

    fn lock_path(&self) -> PathBuf {
        self.folder.join(LOCK.name(self.number))
    }

    /// A number that no file of this session has had.
    pub(super) fn new_serial(&self) -> u64 {
        self.files_named.fetch_add(1, Ordering::Relaxed)
    }

    pub(super) fn path(&self, serial: u64) -> PathBuf {
        self.folder.join(SPILL.name(self.number.wrapping_add(serial.into())))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.end();
    }
}

fn keeps_vanishing() -> io::Error {
    io::Error::other("something keeps removing new files; choose another folder")
}
