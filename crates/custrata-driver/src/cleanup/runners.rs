//! The threads that run users' closures: as many as it takes for none to hold up another.
//!
//! While jobs are queued, some runner is *looking* for one, or is on its way to. A runner that
//! takes a job and leaves others behind summons the next.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use custrata_sys::process::delaying_exit;

use super::{Job, contain_panic, no_thread, spin_until};
use crate::Result;
use crate::plumbing::sync::{AtomicBool, Condvar, Mutex, MutexGuard, Ordering, thread};

/// Beyond this many busy runners, another joins only if the queue stands still for `PATIENCE`.
/// So a flood of quick closures takes few threads, and blocked ones each get their own.
const READILY_BUSY: usize = 8;
const PATIENCE: Duration = Duration::from_micros(500);
/// A runner that has slept this long ends.
const LINGER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Runners {
    state: Mutex<State>,
    /// Lets a runner spin without the lock.
    has_jobs: AtomicBool,
    summoned: Condvar,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    taken: u64,
    reservations: usize,
    busy: usize,
    /// With those that are starting, or have been summoned and not yet woken.
    looking: usize,
    sleeping: usize,
    summonses: usize,
}

/// The right to run one job. While any exists, so does a runner.
pub(crate) struct Reservation {
    runners: Arc<Runners>,
    /// Queued as the reservation ends.
    job: Option<Job>,
}

impl Runners {
    /// Wakes a runner now, so that it is already spinning when short work ends.
    pub(crate) fn reserve(self: &Arc<Self>) -> Result<Reservation> {
        let mut state = self.state.lock();
        match self.summon(&mut state) {
            Err(error) if state.busy == 0 => Err(no_thread(error)),
            _ => {
                state.reservations += 1;
                Ok(Reservation { runners: self.clone(), job: None })
            }
        }
    }

    fn summon(self: &Arc<Self>, state: &mut State) -> io::Result<()> {
        if state.looking > 0 {
            return Ok(());
        }
        if state.sleeping > 0 {
            state.sleeping -= 1;
            state.summonses += 1;
            self.summoned.notify_one();
        } else {
            let runners = self.clone();
            thread::Builder::new().name("custrata-runner".into()).spawn(move || runners.serve())?;
        }
        state.looking += 1;
        Ok(())
    }

    /// If the system has no thread to give, the jobs wait for a busy runner.
    fn attend_to_jobs(self: &Arc<Self>, state: &mut State) {
        self.has_jobs.store(!state.jobs.is_empty(), Ordering::Release);
        if !state.jobs.is_empty()
            && let Err(error) = self.summon(state)
        {
            tracing::warn!(%error, "cannot start another thread for closures");
        }
    }

    fn serve(self: Arc<Self>) {
        let mut state = self.state.lock();
        loop {
            self.hold_back(&mut state);
            while let Some(job) = self.look(&mut state) {
                state.busy += 1;
                MutexGuard::unlocked(&mut state, || delaying_exit(|| contain_panic(job)));
                state.busy -= 1;
                state.looking += 1;
            }
            if !self.sleep(&mut state) {
                return;
            }
        }
    }

    fn hold_back(&self, state: &mut MutexGuard<'_, State>) {
        let mut seen = None;
        while state.busy >= READILY_BUSY && seen.replace(state.taken) != Some(state.taken) {
            MutexGuard::unlocked(state, || thread::sleep(PATIENCE));
        }
    }

    /// Ends this runner's looking. Only a runner that looks alone spins.
    fn look(self: &Arc<Self>, state: &mut MutexGuard<'_, State>) -> Option<Job> {
        if state.jobs.is_empty() && state.looking == 1 {
            // The lock too, since waiting for it can give up the processor.
            let found = || self.has_jobs.load(Ordering::Acquire) && !self.state.is_locked();
            MutexGuard::unlocked(state, || spin_until(found));
        }
        state.looking -= 1;
        let job = state.jobs.pop_front()?;
        state.taken += 1;
        self.attend_to_jobs(state);
        Some(job)
    }

    /// True when summoned, and false when it is time to end.
    fn sleep(&self, state: &mut MutexGuard<'_, State>) -> bool {
        state.sleeping += 1;
        loop {
            let timed_out = self.summoned.wait_for(state, LINGER).timed_out();
            if state.summonses > 0 {
                state.summonses -= 1;
                return true;
            }
            if timed_out && (state.reservations == 0 || state.sleeping > 1) {
                state.sleeping -= 1;
                return false;
            }
        }
    }
}

impl Reservation {
    /// Queues the job. It never waits for it, so the poller may call it.
    pub(crate) fn run(mut self, job: impl FnOnce() + Send + 'static) {
        self.job = Some(Box::new(job));
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut state = self.runners.state.lock();
        state.reservations -= 1;
        state.jobs.extend(self.job.take());
        self.runners.attend_to_jobs(&mut state);
    }
}
