//! Deletes files in the background, since removing or closing one can wait for the disk.
//!
//! Deletions start in the order asked for, and one background job works through them. A thread that
//! has to wait for them takes the next one itself, so they finish even if no thread can start.

use std::collections::VecDeque;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock, PoisonError, Weak};
use std::time::Duration;
use std::{fmt, io};

use custrata_driver::plumbing::sync::{Condvar, Instant, Mutex, MutexGuard, thread};
use custrata_driver::plumbing::{BlockingPool, catch_panic};
use custrata_driver::sys::process;

use super::holes::Holes;
use super::os::{File, Os};
use super::quota::Charge;
use super::session::Session;

/// A hole is punched only after this long, so that neighbours can join it. Each punch holds up the
/// file's reads and writes.
const HOLE_DELAY: Duration = Duration::from_millis(20);

/// Writers help once more deletions than this are waiting.
const MAX_BACKLOG: usize = 16;
/// More than a write adds to the backlog, so that the backlog shrinks.
const DELETIONS_PER_WRITE: usize = 2;

pub(super) enum Deletion {
    /// A name to remove and a descriptor to close. The file counts against the quota until then.
    File { path: Option<PathBuf>, descriptor: Option<File>, _charge: Arc<Charge> },
    /// Ranges of a segment to punch out: those queued in `holes`, and those that have `failed`.
    Holes { holes: Arc<Holes>, failed: Vec<Range<u64>>, asked: Instant },
}

/// One folder's deletions. Dropping it finishes them. So does a normal exit, which also ends the
/// session, as the folder's handles may never be dropped.
pub(super) struct Deleter {
    queue: Arc<Queue>,
    threads: BlockingPool,
    /// Differs in a forked child, which deletes nothing.
    epoch: u64,
}

struct Queue {
    os: Os,
    session: Weak<Session>,
    state: Mutex<QueueState>,
    finished_one: Condvar,
}

#[derive(Default)]
struct QueueState {
    waiting: VecDeque<Deletion>,
    /// How many deletions have started, which is also the number of the first in `waiting`.
    started: u64,
    /// The numbers of the deletions in progress.
    running: Vec<u64>,
    /// Failed deletions, whose files still take space. A thread that waits tries them again.
    failed: VecDeque<Deletion>,
    has_job: bool,
    is_exiting: bool,
}

impl Deleter {
    pub(super) fn new(os: &Os, session: &Arc<Session>) -> Self {
        let (state, finished_one) = Default::default();
        let session = Arc::downgrade(session);
        let queue = Arc::new(Queue { os: os.clone(), session, state, finished_one });
        let mut open = OpenQueues::of_this_process();
        open.retain(|queue| queue.strong_count() > 0);
        open.push(Arc::downgrade(&queue));
        Self { queue, threads: BlockingPool::elastic("custrata-delete"), epoch: process::watch() }
    }

    /// Does no I/O, unless the process is exiting.
    pub(super) fn push(&self, deletion: Deletion) {
        self.push_with(|| Some(deletion));
    }

    /// As [`push`](Self::push), for a range of a segment. A segment's queued ranges are
    /// punched out together.
    pub(super) fn push_hole(&self, holes: &Arc<Holes>, range: Range<u64>) {
        self.push_with(|| {
            (!range.is_empty() && holes.add(range)).then(|| Deletion::Holes {
                holes: holes.clone(),
                failed: Vec::new(),
                asked: Instant::now(),
            })
        });
    }

    fn push_with(&self, deletion: impl FnOnce() -> Option<Deletion>) {
        if self.epoch != process::watch() {
            return;
        }
        let mut state = self.queue.state.lock();
        state.waiting.extend(deletion());
        if state.is_exiting {
            self.queue.finish_until(&mut state, || false);
        } else if !state.has_job {
            let queue = self.queue.clone();
            state.has_job = self.threads.spawn(move || queue.drain()).is_ok();
        }
    }

    /// Whether any file is yet to be deleted.
    pub(super) fn is_behind(&self) -> bool {
        let state = self.queue.state.lock();
        !(state.waiting.is_empty() && state.running.is_empty() && state.failed.is_empty())
    }

    /// Call it before each write. Many writers could otherwise outrun the one background job, and
    /// dropped objects would fill the disk.
    pub(super) fn help_if_behind(&self) {
        let mut state = self.queue.state.lock();
        for _ in 0..DELETIONS_PER_WRITE {
            if state.waiting.len() > MAX_BACKLOG {
                self.queue.delete_next(&mut state);
            }
        }
    }

    /// Waits for the deletions that were asked for before this call.
    pub(super) fn finish(&self) {
        self.finish_until(|| false);
    }

    /// As [`finish`](Self::finish), but stops early once `is_enough`.
    pub(super) fn finish_until(&self, is_enough: impl FnMut() -> bool) {
        if self.epoch == process::watch() {
            self.queue.finish_until(&mut self.queue.state.lock(), is_enough);
        }
    }
}

impl Drop for Deleter {
    fn drop(&mut self) {
        self.finish();
    }
}

impl fmt::Debug for Deleter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Deleter").finish_non_exhaustive()
    }
}

impl Queue {
    fn drain(&self) {
        let mut state = self.state.lock();
        while let Some(next) = state.waiting.front() {
            let pause = match next {
                Deletion::Holes { asked, .. } => HOLE_DELAY.saturating_sub(asked.elapsed()),
                Deletion::File { .. } => Duration::ZERO,
            };
            if !pause.is_zero() {
                MutexGuard::unlocked(&mut state, || thread::sleep(pause));
            }
            self.delete_next(&mut state);
        }
        state.has_job = false;
    }

    fn finish_until(
        &self,
        state: &mut MutexGuard<'_, QueueState>,
        mut is_enough: impl FnMut() -> bool,
    ) {
        let end = state.started + state.waiting.len() as u64;
        while !is_enough() {
            if state.started < end {
                self.delete_next(state);
            } else if state.running.iter().any(|&number| number < end) {
                self.finished_one.wait(state);
            } else if !state.failed.pop_front().is_some_and(|failed| self.delete(state, failed)) {
                // Nothing is left, or a deletion has failed again, as the rest would.
                return;
            }
        }
    }

    fn delete_next(&self, state: &mut MutexGuard<'_, QueueState>) {
        let Some(deletion) = state.waiting.pop_front() else { return };
        let number = state.started;
        state.started += 1;
        state.running.push(number);
        self.delete(state, deletion);
        state.running.retain(|&running| running != number);
        self.finished_one.notify_all();
    }

    /// Says whether the file is gone.
    fn delete(&self, state: &mut MutexGuard<'_, QueueState>, mut deletion: Deletion) -> bool {
        let failed = MutexGuard::unlocked(state, || {
            let remove = || match &mut deletion {
                Deletion::File { path, descriptor, .. } => {
                    // Close first, as NFS only renames a file that is removed while it is open.
                    *descriptor = None;
                    path.as_ref().is_none_or(|path| self.remove(path))
                }
                Deletion::Holes { holes, failed, .. } => {
                    holes.punch(&self.os, failed);
                    failed.is_empty()
                }
            };
            (!catch_panic("a fault hook", remove).unwrap_or(false)).then_some(deletion)
        });
        let is_gone = failed.is_none();
        state.failed.extend(failed);
        is_gone
    }

    /// Says whether the file is gone. A read-only file system refuses to remove even a missing
    /// file.
    fn remove(&self, path: &Path) -> bool {
        let is_absent = || match self.os.status(path) {
            Ok(status) => status.is_none(),
            Err(error) => error.kind() == io::ErrorKind::NotADirectory,
        };
        self.os.remove(path).is_ok() || is_absent()
    }
}

/// The queues to finish when the process exits. A forked child starts a list of its own, since its
/// parent's may be locked for ever.
struct OpenQueues {
    epoch: u64,
    queues: std::sync::Mutex<Vec<Weak<Queue>>>,
    of_child: OnceLock<Box<Self>>,
}

impl OpenQueues {
    fn of_this_process() -> std::sync::MutexGuard<'static, Vec<Weak<Queue>>> {
        static FIRST: OnceLock<OpenQueues> = OnceLock::new();
        let epoch = process::watch();
        let new = || Self { epoch, queues: Default::default(), of_child: OnceLock::new() };
        let mut open = FIRST.get_or_init(|| {
            process::at_exit(finish_at_exit);
            new()
        });
        while open.epoch != epoch {
            open = open.of_child.get_or_init(|| Box::new(new()));
        }
        open.queues.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

extern "C" fn finish_at_exit() {
    let open = OpenQueues::of_this_process().clone();
    for queue in open.iter().filter_map(Weak::upgrade) {
        let mut state = queue.state.lock();
        state.is_exiting = true;
        queue.finish_until(&mut state, || false);
        drop(state);
        queue.session.upgrade().inspect(|session| session.end());
    }
}
