//! One process's private folder, which a lock marks as alive, and the removal of dead ones.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use custrata_driver::plumbing::sync::{AtomicU64, Mutex, Ordering};

use super::catalog::{self, Found};
use super::names::{LOCK, SESSION, SPILL};
use super::os::{File, Lock, Os, if_present};

/// A sweep can take a new session for a dead one until it is locked; it then starts again.
const ATTEMPTS: usize = 100;

#[derive(Debug)]
pub(super) struct Session {
    os: Os,
    folder: PathBuf,
    number: u128,
    process: u32,
    files_named: AtomicU64,
    lock: Mutex<Lock>,
}

impl Session {
    pub(super) fn start(os: &Os, root: &Path) -> io::Result<Self> {
        let process = std::process::id();
        for _ in 0..ATTEMPTS {
            let random = || u128::from(RandomState::new().hash_one((process, SystemTime::now())));
            let number = random() << 64 | random();
            let folder = root.join(SESSION.name(number));
            os.make_folder(&folder)?;
            match lock_new(os, &folder.join(LOCK.name(number))) {
                Ok(Some(lock)) => {
                    let (files_named, lock) = (AtomicU64::new(0), Mutex::new(lock));
                    return Ok(Self { os: os.clone(), folder, number, process, files_named, lock });
                }
                failed => {
                    _ = erase(os, &folder, number);
                    failed?;
                }
            }
        }
        Err(io::Error::other("something keeps removing new files; choose another folder"))
    }

    /// Whether this process is a forked child of the one that the session belongs to.
    pub(super) fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    /// Makes the file `serial`. If someone has emptied the folder, the session moves in again.
    pub(super) fn create(&self, serial: u64, size: u64) -> io::Result<File> {
        let create = || self.os.create(&self.path(serial), size);
        if let Some(file) = if_present(create())? {
            return Ok(file);
        }
        let mut lock = self.lock.lock();
        let lock_path = self.folder.join(LOCK.name(self.number));
        if self.os.status(&lock_path)?.is_none() {
            self.os.ensure_folder(&self.folder)?;
            *lock = lock_new(&self.os, &lock_path)?.ok_or(io::ErrorKind::NotFound)?;
        }
        create()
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
        if !self.is_inherited()
            && let Err(error) = erase(&self.os, &self.folder, self.number)
        {
            tracing::warn!(%error, folder = ?self.folder, "left temporary files for a later sweep");
        }
    }
}

/// `None` if a sweep came first.
fn lock_new(os: &Os, path: &Path) -> io::Result<Option<Lock>> {
    let Some(file) = if_present(os.create(path, 0))? else { return Ok(None) };
    let lock = file.try_lock()?;
    Ok(os.status(path)?.and(lock))
}

/// A count of temporary files.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Sessions: one for each time that a process opened the folder.
    pub sessions: u64,
    /// Their temporary files.
    pub files: u64,
    /// The bytes in those files, without any that a persistent object shares.
    pub bytes: u64,
}

impl Usage {
    fn add(&mut self, other: Self) {
        self.sessions += other.sessions;
        self.files += other.files;
        self.bytes += other.bytes;
    }
}

/// Counts the session's temporary files, calling `visit` on each.
fn spills(os: &Os, folder: &Path, visit: impl Fn(&Path) -> io::Result<()>) -> io::Result<Usage> {
    let mut usage = Usage { sessions: 1, ..Usage::default() };
    for found in if_present(catalog::find(os, folder, SPILL))?.into_iter().flatten() {
        let Found { path, status, .. } = found?;
        if status.is_own_file {
            visit(&path)?;
            usage.files += 1;
            usage.bytes += if status.links == 1 { status.size } else { 0 };
        }
    }
    Ok(usage)
}

/// The lock file goes last, so that a sweep can finish what a crash here leaves.
fn erase(os: &Os, folder: &Path, number: u128) -> io::Result<Usage> {
    let removed = spills(os, folder, |path| os.remove(path).map(drop))?;
    os.remove(&folder.join(LOCK.name(number)))?;
    os.remove_folder(folder)?;
    Ok(removed)
}

enum State {
    Alive,
    /// With its lock, now ours.
    Dead(#[expect(dead_code, reason = "held, not read")] Lock),
    /// It is just starting or just ending, or it died doing so.
    WithoutLock,
}

fn state(os: &Os, session: &Found) -> io::Result<State> {
    let path = session.path.join(LOCK.name(session.number));
    if !os.status(&path)?.is_some_and(|status| status.is_own_file) {
        return Ok(State::WithoutLock);
    }
    Ok(match if_present(os.open_to_lock(&path))? {
        Some(file) => file.try_lock()?.map_or(State::Alive, State::Dead),
        None => State::WithoutLock,
    })
}

/// Calls `visit` on each session in `root`. One that fails does not keep the rest from their turn.
fn for_each(
    os: &Os,
    root: &Path,
    mut visit: impl FnMut(&Found, &State) -> io::Result<()>,
) -> io::Result<()> {
    let mut outcome = Ok(());
    for session in catalog::find(os, root, SESSION)? {
        let session = session?;
        if session.status.is_own_folder {
            let visited = state(os, &session).and_then(|state| visit(&session, &state));
            outcome = outcome.and(visited);
        }
    }
    outcome
}

/// Removes what dead processes left in `root`.
pub(super) fn sweep(os: &Os, root: &Path) -> io::Result<Usage> {
    let mut removed = Usage::default();
    for_each(os, root, |session, state| match state {
        State::Alive => Ok(()),
        State::Dead(_) => erase(os, &session.path, session.number).map(|usage| removed.add(usage)),
        State::WithoutLock => os.remove_folder(&session.path),
    })?;
    Ok(removed)
}

/// The temporary files in `root` of living processes, and those of dead ones.
pub(super) fn survey(os: &Os, root: &Path) -> io::Result<(Usage, Usage)> {
    let (mut alive, mut dead) = (Usage::default(), Usage::default());
    for_each(os, root, |session, state| {
        let total = match state {
            State::Alive => &mut alive,
            State::Dead(_) => &mut dead,
            State::WithoutLock => return Ok(()),
        };
        spills(os, &session.path, |_| Ok(())).map(|usage| total.add(usage))
    })?;
    Ok((alive, dead))
}
