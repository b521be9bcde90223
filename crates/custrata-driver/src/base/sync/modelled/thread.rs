//! Threads that the clock knows of.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::clock::{self, Instant};
use super::{Condvar, Mutex};

/// loom's default is too small for unoptimised code. The size is in words.
const STACK: usize = 64 << 10;

type Code = Box<dyn FnOnce() + Send>;

/// loom has five threads in all. A later one starts late, in the place of one that has ended.
struct Backlog {
    waiting: VecDeque<Code>,
    is_closed: bool,
}

static BACKLOG: Mutex<Backlog> = Mutex::new(Backlog { waiting: VecDeque::new(), is_closed: false });
static BACKLOG_CHANGED: Condvar = Condvar::new();

#[derive(Default)]
pub struct Builder;

impl Builder {
    pub fn new() -> Self {
        Self
    }

    pub fn name(self, _: String) -> Self {
        self
    }

    pub fn spawn(self, code: impl FnOnce() + Send + 'static) -> io::Result<()> {
        if !clock::start_thread() {
            BACKLOG.lock().waiting.push_back(Box::new(code));
            BACKLOG_CHANGED.notify_one();
            return Ok(());
        }
        let thread = loom::thread::Builder::new().stack_size(STACK).spawn(|| {
            code();
            while let Some(code) = next_in_backlog() {
                code();
            }
            clock::end_thread();
        });
        thread.map(drop)
    }
}

fn next_in_backlog() -> Option<Code> {
    let mut backlog = BACKLOG.lock();
    BACKLOG_CHANGED.wait_while(&mut backlog, |it| it.waiting.is_empty() && !it.is_closed);
    backlog.waiting.pop_front()
}

/// Runs one execution of a model, as its first thread.
pub fn run_main(code: impl FnOnce()) {
    clock::begin_execution();
    BACKLOG.lock().is_closed = false;
    code();
    BACKLOG.lock().is_closed = true;
    BACKLOG_CHANGED.notify_all();
    clock::end_thread();
}

pub fn yield_now() {
    clock::spin();
}

pub fn sleep(time: Duration) {
    clock::sleep(0, Instant::now().checked_add(time));
}

#[derive(Clone, Default)]
pub struct Thread(Arc<(Mutex<bool>, Condvar)>);

impl Thread {
    pub fn unpark(&self) {
        let (is_unparked, changed) = &*self.0;
        *is_unparked.lock() = true;
        changed.notify_one();
    }
}

pub fn current() -> Thread {
    loom::thread_local!(static CURRENT: Thread = Thread::default());
    CURRENT.with(Thread::clone)
}

pub fn park_timeout(limit: Duration) {
    let (is_unparked, changed) = &*current().0;
    let mut is_unparked = is_unparked.lock();
    changed.wait_while_for(&mut is_unparked, |is_unparked| !*is_unparked, limit);
    *is_unparked = false;
}
