//! Waiting, and taking turns at moving objects.
//!
//! A thread waits only while it has claimed nothing, and a thread that moves objects never waits
//! for another, so no two can wait for each other. The price is that a mover may find no room
//! merely because others are half way. It then tries again alone, and that answer is final.

use std::cell::Cell;

use custrata_driver::plumbing::in_host_function;
use custrata_driver::plumbing::sync::{Instant, thread_local};
use custrata_driver::{Error, ErrorKind, Result};

use super::{LevelId, Locked, State};
use crate::policy::Id;

thread_local! {
    static IS_MOVING: Cell<bool> = const { Cell::new(false) };
}

/// Whether the caller is code that a move has called: a loader, a value's `Drop`, a reclaimer.
#[inline]
pub(super) fn is_within_a_move() -> bool {
    IS_MOVING.get()
}

/// `code` does not unwind.
pub(super) fn within_a_move<R>(code: impl FnOnce() -> R) -> R {
    let outer = IS_MOVING.replace(true);
    let outcome = code();
    IS_MOVING.set(outer);
    outcome
}

#[derive(Default)]
pub(super) struct Turns {
    movers: usize,
    started: u64,
    /// Threads that move alone or wait to. No other mover starts meanwhile.
    loners: usize,
    pub(super) discarding: usize,
}

impl Turns {
    pub(super) fn is_open(&self) -> bool {
        self.loners == 0
    }
}

/// What a request is willing to wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Patience {
    /// Nothing. It fails instead.
    None,
    /// Transfers and holders, but not room.
    Blocking,
    /// Everything, until then; `None` is for ever.
    Until(Option<Instant>),
    /// Nothing, not even its own transfers. It is put off instead.
    Polling,
    /// Transfers. For holders and room it is put off.
    Worker,
}

pub(crate) enum Outcome<T> {
    Done(T),
    /// To be tried again once the count of releases is no longer this.
    PutOff(u64),
}

/// How a request stands.
pub(super) enum Standing {
    Met,
    NeedsMoves,
    /// Another thread is moving one of its objects.
    InTransit,
    Held(Id),
}

enum Obstacle {
    Transfer,
    Turn,
    Holder(Id),
    Room(Error),
}

impl Locked<'_> {
    /// Runs `work` as a mover, and says too whether others moved meanwhile.
    pub(super) fn take_turn<R>(&mut self, work: impl FnOnce(&mut Self) -> R) -> (R, bool) {
        let had_company = self.turns.movers > 0;
        self.turns.movers += 1;
        self.turns.started += 1;
        let started = self.turns.started;
        let outcome = within_a_move(|| work(self));
        self.turns.movers -= 1;
        self.manager.changed.notify_all();
        (outcome, had_company || self.turns.started != started || self.turns.discarding > 0)
    }

    /// Waits until the request is met, or `work` has met it. The lock is held from then on. A wait
    /// is counted on `level`.
    #[inline]
    pub(super) fn pursue(
        &mut self,
        level: LevelId,
        patience: Patience,
        standing: impl Fn(&State) -> Result<Standing>,
        mut work: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<Outcome<()>> {
        if is_within_a_move() || in_host_function() {
            let message = "a loader, `save`, `load` or host function cannot use stored objects; \
                           acquire them beforehand";
            return Err(Error::new(ErrorKind::NotAllowed, message));
        }
        let (mut alone, mut has_waited) = (false, false);
        loop {
            let releases = self.releases;
            let may_move = match alone {
                true => self.turns.movers + self.turns.discarding == 0,
                false => self.turns.is_open(),
            };
            let obstacle = match standing(self)? {
                Standing::Met => return Ok(Outcome::Done(())),
                _ if patience == Patience::Polling => return Ok(Outcome::PutOff(releases)),
                Standing::Held(id) => Obstacle::Holder(id),
                Standing::InTransit => Obstacle::Transfer,
                Standing::NeedsMoves if !may_move => Obstacle::Turn,
                Standing::NeedsMoves => {
                    self.turns.loners += usize::from(alone);
                    let (outcome, had_company) = self.take_turn(&mut work);
                    self.turns.loners -= usize::from(alone);
                    self.trim_in_background();
                    match outcome {
                        Ok(()) => return Ok(Outcome::Done(())),
                        // A fault in pinned memory may hide that pageable memory was only busy.
                        Err(error)
                            if matches!(
                                error.kind(),
                                ErrorKind::OutOfMemory | ErrorKind::DeviceFault
                            ) && had_company
                                && (!alone || self.turns.discarding > 0) =>
                        {
                            alone = true;
                            continue;
                        }
                        Err(error) if error.kind() != ErrorKind::OutOfMemory => return Err(error),
                        Err(error) => Obstacle::Room(error),
                    }
                }
            };
            if let Obstacle::Room(error) = &obstacle {
                let may_pass = self.may_pass(error, level, self.releases != releases);
                if !may_pass || matches!(patience, Patience::None | Patience::Blocking) {
                    return Err(error.clone());
                }
            }
            let deadline = match (patience, &obstacle) {
                (Patience::None, _) => return Err(self.give_up(ErrorKind::Busy, obstacle)),
                (Patience::Until(Some(end)), _) if Instant::now() >= end => {
                    return Err(self.give_up(ErrorKind::TimedOut, obstacle));
                }
                (Patience::Until(deadline), _) => deadline,
                _ => None,
            };
            if !std::mem::replace(&mut has_waited, true) {
                self.levels[level].stats.waits += 1;
            }
            match obstacle {
                Obstacle::Holder(_) | Obstacle::Room(_) if patience == Patience::Worker => {
                    return Ok(Outcome::PutOff(releases));
                }
                Obstacle::Room(_) => while self.releases == releases && self.sleep(deadline) {},
                Obstacle::Turn if alone => {
                    self.turns.loners += 1;
                    while self.turns.movers + self.turns.discarding > 0 && self.sleep(deadline) {}
                    self.turns.loners -= 1;
                    self.manager.changed.notify_all();
                }
                _ => _ = self.sleep(deadline),
            }
        }
    }

    /// As [`Self::pursue`], for work that any holder's state allows.
    pub(super) fn move_now(
        &mut self,
        level: LevelId,
        work: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.pursue(level, Patience::Blocking, |_| Ok(Standing::NeedsMoves), work).map(drop)
    }

    /// Until something changes; false if the deadline came first.
    fn sleep(&mut self, deadline: Option<Instant>) -> bool {
        let changed = &self.manager.changed;
        match deadline {
            Some(deadline) => !changed.wait_until(&mut self.state, deadline).timed_out(),
            None => {
                changed.wait(&mut self.state);
                true
            }
        }
    }

    #[cold]
    fn give_up(&self, kind: ErrorKind, obstacle: Obstacle) -> Error {
        match obstacle {
            Obstacle::Room(error) => Error::new(kind, Cause(error)),
            Obstacle::Holder(id) => {
                let number = self[id].number;
                Error::new(kind, format!("object {number} is held by a guard; drop that, or wait"))
            }
            Obstacle::Transfer | Obstacle::Turn => {
                Error::new(kind, "another thread is moving stored objects; try again, or wait")
            }
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("no guard made room in time: {0}")]
struct Cause(#[source] Error);
