//! Tells living sessions from dead ones, and removes the dead.

use std::io;
use std::path::Path;

use super::catalog::{self, Found};
use super::names::{LOCK, SESSION, SPILL};
use super::os::{Lock, Os, if_present};
use super::scope::LockScope;

/// A count of temporary files.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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
fn spills(os: &Os, folder: &Path, visit: impl Fn(&Path) -> io::Result<()>) -> io::Result<Usage> {
    let mut usage = Usage { sessions: 1, ..Usage::default() };
    for found in if_present(catalog::find(os, folder, SPILL))?.into_iter().flatten() {
        let Found { path, status, .. } = found?;
        if status.is_own_file() {
            visit(&path)?;
            usage.files += 1;
            usage.bytes += if status.links == 1 { status.size.min(status.allocated) } else { 0 };
        }
    }
    Ok(usage)
}

/// The lock file goes last, so that a sweep can finish what a crash here leaves.
pub(super) fn erase(os: &Os, folder: &Path, number: u128) -> io::Result<Usage> {
    let removed = spills(os, folder, |path| os.remove(path).map(drop))?;
    os.remove(&folder.join(LOCK.name(number)))?;
    os.remove_folder(folder)?;
    Ok(removed)
}

/// With the session's lock if that was free, which keeps it from starting meanwhile.
#[expect(dead_code, reason = "the locks are held, not read")]
enum State {
    Alive,
    Dead(Lock),
    /// Its lock is free, but its process may be on a machine whose locks do not show here.
    Unproven(Lock),
    /// It is just starting or just ending, it died doing so, or someone removed its lock file.
    WithoutLock,
}

fn state(os: &Os, scope: &LockScope, session: &Found) -> io::Result<State> {
    let path = session.path.join(LOCK.name(session.number));
    if !os.status(&path)?.is_some_and(|status| status.is_own_file()) {
        return Ok(State::WithoutLock);
    }
    let Some(file) = if_present(os.open_to_lock(&path))? else { return Ok(State::WithoutLock) };
    Ok(match file.try_lock(&path)? {
        None => State::Alive,
        Some(lock) if scope.covers(session.number) => State::Dead(lock),
        Some(lock) => State::Unproven(lock),
    })
}

/// Calls `visit` on each session in `root`. One that fails does not keep the rest from their turn.
fn for_each(
    os: &Os,
    root: &Path,
    mut visit: impl FnMut(&Found, &State) -> io::Result<()>,
) -> io::Result<()> {
    let scope = LockScope::of(os, root)?;
    let mut outcome = Ok(());
    for session in catalog::find(os, root, SESSION)? {
        let session = session?;
        if session.status.is_own_folder() {
            let visited = state(os, &scope, &session).and_then(|state| visit(&session, &state));
            outcome = outcome.and(visited);
        }
    }
    outcome
}

/// Which sessions a sweep removes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reach {
    ProvenDead,
    Unlocked,
}

/// Removes what dead processes left in `root`.
pub(super) fn sweep(os: &Os, root: &Path, reach: Reach) -> io::Result<Usage> {
    let mut removed = Usage::default();
    for_each(os, root, |session, state| match (state, reach) {
        (State::Alive, _) => Ok(()),
        (State::Unproven(_), Reach::ProvenDead) => {
            let advice = "if no other machine uses it, run `custrata store gc --force`";
            tracing::info!(session = ?session.path, "cannot tell whether a session is dead; {advice}");
            Ok(())
        }
        // Only if it is empty. A session that is starting then starts again.
        (State::WithoutLock, Reach::ProvenDead) => os.remove_folder(&session.path),
        _ => erase(os, &session.path, session.number).map(|usage| removed.add(usage)),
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
        let usage = spills(os, &session.path, |_| Ok(()))?;
        match state {
            State::Alive => sessions.alive.add(usage),
            State::Dead(_) => sessions.dead.add(usage),
            State::WithoutLock if usage.files == 0 => {}
            State::Unproven(_) | State::WithoutLock => sessions.unproven.add(usage),
        }
        Ok(())
    })?;
    Ok(sessions)
}
