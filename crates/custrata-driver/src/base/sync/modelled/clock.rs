//! Time, which loom lacks. It passes while a thread spins, and jumps to the next deadline when
//! all threads sleep. So a timeout never hides a lost wake-up without showing on the clock.

use std::cell::RefCell;
use std::time::Duration;

use loom::thread::{self, Thread};

/// Long enough that one spin ends any spin loop.
const SPIN: Duration = Duration::from_micros(500);
/// A jump goes this far past the deadline, so that threads with close deadlines wake together.
const OVERSHOOT: Duration = Duration::from_millis(2);

#[derive(Default)]
struct World {
    execution: u64,
    now: Duration,
    spawned: usize,
    awake: usize,
    sleepers: Vec<Sleeper>,
}

struct Sleeper {
    thread: Thread,
    /// What the thread waits for.
    key: usize,
    deadline: Option<Instant>,
}

impl Sleeper {
    fn is_caller(&self) -> bool {
        self.thread.id() == thread::current().id()
    }
}

thread_local!(static WORLD: RefCell<World> = RefCell::default());

pub(super) fn begin_execution() {
    WORLD.set(World { execution: execution() + 1, awake: 1, ..World::default() });
}

pub(super) fn execution() -> u64 {
    WORLD.with_borrow(|world| world.execution)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Instant(Duration);

impl Instant {
    pub fn now() -> Self {
        Self(WORLD.with_borrow(|world| world.now))
    }

    pub fn elapsed(&self) -> Duration {
        Self::now().0 - self.0
    }

    /// A timeout of a day or more counts as no timeout.
    pub fn checked_add(&self, time: Duration) -> Option<Self> {
        (time < Duration::from_hours(24)).then(|| Self(self.0 + time))
    }
}

impl World {
    fn wake(&mut self, most: usize, chosen: impl Fn(&Sleeper) -> bool) -> bool {
        let woken = self.sleepers.extract_if(.., |sleeper| chosen(sleeper)).take(most);
        let woken: Vec<_> = woken.collect();
        woken.iter().filter(|it| !it.is_caller()).for_each(|it| it.thread.unpark());
        self.awake += woken.len();
        !woken.is_empty()
    }

    /// With no deadline to jump to, loom reports the deadlock.
    fn stop_running(&mut self) {
        self.awake -= 1;
        let next = self.sleepers.iter().filter_map(|sleeper| sleeper.deadline).min();
        if let (0, Some(Instant(next))) = (self.awake, next) {
            self.now = self.now.max(next) + OVERSHOOT;
            let now = Instant(self.now);
            self.wake(usize::MAX, |sleeper| sleeper.deadline.is_some_and(|due| due <= now));
        }
    }
}

pub(super) fn spin() {
    WORLD.with_borrow_mut(|world| world.now += SPIN);
    thread::yield_now();
}

/// False if loom has no more threads to give.
pub(super) fn start_thread() -> bool {
    WORLD.with_borrow_mut(|world| {
        let has_room = world.spawned + 1 < loom::MAX_THREADS;
        world.spawned += usize::from(has_room);
        world.awake += usize::from(has_room);
        has_room
    })
}

pub(super) fn end_thread() {
    WORLD.with_borrow_mut(World::stop_running);
}

/// Sleeps until [`wake`] is called with this key, or until the deadline.
pub(super) fn sleep(key: usize, deadline: Option<Instant>) {
    let is_asleep = WORLD.with_borrow_mut(|world| {
        world.sleepers.push(Sleeper { thread: thread::current(), key, deadline });
        world.stop_running();
        world.sleepers.last().is_some_and(Sleeper::is_caller)
    });
    if is_asleep {
        thread::park();
    }
}

/// Wakes the threads that have slept longest, and says whether there were any.
pub(super) fn wake(key: usize, most: usize) -> bool {
    WORLD.with_borrow_mut(|world| world.wake(most, |sleeper| sleeper.key == key))
}
