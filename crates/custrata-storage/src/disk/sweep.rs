//! Tells living sessions from dead ones, and removes the dead.

use std::io;
use std::path::Path;

use super::catalog::{self, NamedFile};
use super::names::{LOCK, SESSION, SPILL};
use super::os::{Lock, Os, if_present};
use super::scope::LockScope;

/// A count of temporary files.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Usage {
    /// Sessions: one for each time that a process opened the folder.
    pub sessions: u64,
    /// Their temporary files.
    pub files: u64,
    /// The bytes in those files, without holes, or any that a persistent object shares.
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
fn visit_files(
    os: &Os,
    folder: &Path,
    visit: impl Fn(&Path) -> io::Result<()>,
) -> io::Result<Usage> {
    let mut usage = Usage { sessions: 1, ..Usage::default() };
    for found in if_present(catalog::find(os, folder, SPILL))?.into_iter().flatten() {
        let NamedFile { path, status, .. } = found?;
        if status.is_own_file() {
            visit(&path)?;
            usage.files += 1;
            usage.bytes += if status.links == 1 { status.size.min(status.allocated) } else { 0 };
        }
    }
    Ok(usage)
}

/// Removes a session's files and folder. The lock file goes last, so that after a crash a later
/// sweep can finish the job.
pub(super) fn remove_session(os: &Os, folder: &Path, number: u128) -> io::Result<Usage> {
    let removed = visit_files(os, folder, |path| os.remove(path).map(drop))?;
    os.remove(&folder.join(LOCK.name(number)))?;
    os.remove_folder(folder)?;
    Ok(removed)
}

/// Whether a session's process lives. A lock that was free is held here, so that the session cannot
/// start while it is examined.
#[expect(dead_code, reason = "the locks are held, not read")]
enum Liveness {
    Alive,
    Dead(Lock),
    /// Its lock is free, but its process may be on a machine whose locks do not show here.
    Unproven(Lock),
    /// It is just starting or just ending, it died doing so, or someone removed its lock file.
    WithoutLock,
}

fn liveness(os: &Os, scope: &LockScope, session: &NamedFile) -> io::Result<Liveness> {
    let path = session.path.join(LOCK.name(session.number));
    if !os.status(&path)?.is_some_and(|status| status.is_own_file()) {
        return Ok(Liveness::WithoutLock);
    }
    let Some(file) = if_present(os.open_to_lock(&path))? else { return Ok(Liveness::WithoutLock) };
    Ok(match file.try_lock(&path)? {
        None => Liveness::Alive,
        Some(lock) if scope.covers(session.number) => Liveness::Dead(lock),
        Some(lock) => Liveness::Unproven(lock),
    })
}

/// Calls `visit` on each session in `root`. A failure does not stop the other visits.
fn for_each(
    os: &Os,
    root: &Path,
    mut visit: impl FnMut(&NamedFile, &Liveness) -> io::Result<()>,
) -> io::Result<()> {
    let scope = LockScope::of(os, root)?;
    let mut outcome = Ok(());
    for session in catalog::find(os, root, SESSION)? {
        let session = session?;
        if session.status.is_own_folder() {
            let visited = liveness(os, &scope, &session).and_then(|state| visit(&session, &state));
            outcome = outcome.and(visited);
        }
    }
    outcome
}

/// Which sessions a sweep removes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SweepMode {
    ProvenDead,
    /// Also the unproven ones, and those without a lock file.
    Unlocked,
}

/// Removes what dead processes left in `root`.
pub(super) fn sweep(os: &Os, root: &Path, mode: SweepMode) -> io::Result<Usage> {
    let mut removed = Usage::default();
    for_each(os, root, |session, state| match (state, mode) {
        (Liveness::Alive, _) => Ok(()),
        (Liveness::Unproven(_), SweepMode::ProvenDead) => {
            let advice = "if no other machine uses it, run `custrata store gc --force`";
            tracing::info!(session = ?session.path, "cannot tell whether a session is dead; {advice}");
            Ok(())
        }
        // This removes only an empty folder. A session that was starting then starts again.
        (Liveness::WithoutLock, SweepMode::ProvenDead) => os.remove_folder(&session.path),
        _ => remove_session(os, &session.path, session.number).map(|usage| removed.add(usage)),
    })?;
    Ok(removed)
}

/// The temporary files in a folder, by what is known of their processes.
#[derive(Default)]
pub(super) struct Sessions {
    pub(super) alive: Usage,
    pub(super) dead: Usage,
    pub(super) unproven: Usage,
}

pub(super) fn count(os: &Os, root: &Path) -> io::Result<Sessions> {
    let mut sessions = Sessions::default();
    for_each(os, root, |session, state| {
        let usage = visit_files(os, &session.path, |_| Ok(()))?;
        match state {
            Liveness::Alive => sessions.alive.add(usage),
            Liveness::Dead(_) => sessions.dead.add(usage),
            Liveness::WithoutLock if usage.files == 0 => {}
            Liveness::Unproven(_) | Liveness::WithoutLock => sessions.unproven.add(usage),
        }
        Ok(())
    })?;
    Ok(sessions)
}
