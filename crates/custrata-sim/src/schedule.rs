//! Queued work, and the order in which it runs.
//!
//! Each stream has a queue, whose operations are numbered by ticks from 1. An operation is
//! *submitted* by a driver call, *executed* only when the host waits for or queries work, and
//! *observed* once such a call has told the host that it is done. A [`VectorClock`] names a tick on
//! each of several queues. It is what an event holds, what an operation must wait for, and the proof
//! that two accesses are ordered. A seeded generator picks among the operations that are ready.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::clock::VectorClock;
use crate::execution::{Execution, Fault};
use crate::state::{Call, State};

/// The real driver blocks a submission when a stream holds about this many operations.
const QUEUE_DEPTH: usize = 1022;

/// Identifies an operation for as long as memory remembers its accesses.
#[derive(Debug)]
pub(crate) struct OperationInfo {
    pub(crate) queue: u64,
    pub(crate) tick: u64,
    pub(crate) label: Arc<str>,
    /// The [`State::now`] of its submission.
    pub(crate) submitted_at: u64,
    /// The [`State::now`] at which the host learnt that the operation was done, or `u64::MAX`.
    pub(crate) observed_at: AtomicU64,
}

impl PartialEq for OperationInfo {
    fn eq(&self, other: &Self) -> bool {
        (self.queue, self.tick) == (other.queue, other.tick)
    }
}

impl OperationInfo {
    pub(crate) fn is_observed(&self) -> bool {
        self.observed_at.load(Ordering::Relaxed) != u64::MAX
    }

    /// Whether stream order, an event or a wait on the host puts this before `later`.
    pub(crate) fn precedes(&self, later: &Operation) -> bool {
        later.clock.get(self.queue) >= self.tick
            || self.observed_at.load(Ordering::Relaxed) <= later.info.submitted_at
    }
}

pub(crate) type DeviceWork = Arc<dyn Fn(&mut Execution<'_>) -> Result<(), Fault> + Send + Sync>;

#[derive(Clone)]
pub(crate) enum Work {
    Device(DeviceWork),
    /// Runs outside the lock, on the queue's own thread.
    Host(Arc<dyn Fn() + Send + Sync>),
}

impl Work {
    pub(crate) fn device(
        run: impl Fn(&mut Execution<'_>) -> Result<(), Fault> + Send + Sync + 'static,
    ) -> Self {
        Self::Device(Arc::new(run))
    }
}

pub(crate) struct Operation {
    pub(crate) info: Arc<OperationInfo>,
    /// Covers the operation and all that must run before it.
    pub(crate) clock: VectorClock,
    pub(crate) work: Work,
}

#[derive(Default)]
pub(crate) struct StreamQueue {
    /// The id of the context.
    pub(crate) context: u64,
    /// What the next operation must wait for.
    pub(crate) clock: VectorClock,
    pub(crate) operations: VecDeque<Operation>,
    pub(crate) has_host_thread: bool,
    /// Whether its stream has been destroyed.
    closed: bool,
    submitted: u64,
    executed: u64,
    observed: u64,
    unobserved: VecDeque<Arc<OperationInfo>>,
}

impl StreamQueue {
    pub(crate) fn is_closed(&self) -> bool {
        self.closed
    }

    fn is_finished(&self) -> bool {
        self.closed && self.observed >= self.submitted
    }
}

#[derive(Default)]
pub(crate) struct Schedule {
    pub(crate) queues: BTreeMap<u64, StreamQueue>,
    /// The ids of the queues that hold operations, so that idle streams cost a step nothing.
    busy: BTreeSet<u64>,
    pub(crate) seed: u64,
}

impl Schedule {
    /// A number below `bound`, by SplitMix64. Users record seeds, so the sequence must not change.
    fn random(&mut self, bound: usize) -> usize {
        self.seed = self.seed.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mut bits = (self.seed ^ (self.seed >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((bits ^ (bits >> 31)) % bound as u64) as usize
    }

    fn has_run(&self, queue: u64, tick: u64) -> bool {
        self.queues.get(&queue).is_none_or(|queue| queue.executed >= tick)
    }

    pub(crate) fn is_done(&self, clock: &VectorClock) -> bool {
        clock.entries().iter().all(|&(queue, tick)| self.has_run(queue, tick))
    }

    /// The queues whose next operation is device work with nothing left to wait for. `is_wanted`
    /// filters those operations by queue and tick.
    fn ready(&self, is_wanted: impl Fn(u64, u64) -> bool) -> Vec<u64> {
        let is_ready = |&id: &u64| {
            let Operation { info, clock, work } = &self.queues[&id].operations[0];
            let is_met = |&(queue, tick): &(u64, u64)| queue == id || self.has_run(queue, tick);
            matches!(work, Work::Device(_))
                && is_wanted(id, info.tick)
                && clock.entries().iter().all(is_met)
        };
        self.busy.iter().copied().filter(is_ready).collect()
    }

    /// The end of all work so far on these queues.
    pub(crate) fn end_of(&self, ids: impl IntoIterator<Item = u64>) -> VectorClock {
        let mut clock = VectorClock::default();
        let queues = ids.into_iter().filter_map(|id| self.queues.get(&id));
        queues.for_each(|queue| clock.join(&queue.clock));
        clock
    }

    /// The ids of the queues of the context with this id.
    pub(crate) fn queues_of(&self, context: u64) -> Vec<u64> {
        let owned = self.queues.iter().filter(|(_, queue)| queue.context == context);
        owned.map(|(id, _)| *id).collect()
    }

    /// The end of all work so far in the context with this id.
    pub(crate) fn end_of_context(&self, context: u64) -> VectorClock {
        self.end_of(self.queues_of(context))
    }

    /// Notes that a queue's stream is gone. The queue is removed once its work is observed.
    pub(crate) fn close(&mut self, id: u64) {
        let Some(queue) = self.queues.get_mut(&id) else { return };
        queue.closed = true;
        if queue.is_finished() {
            self.queues.remove(&id);
        }
    }
}

impl Operation {
    pub(crate) fn prerequisites(&self) -> VectorClock {
        let mut clock = self.clock.clone();
        clock.set(self.info.queue, self.info.tick - 1);
        clock
    }
}

impl State {
    pub(crate) fn open_queue(&mut self, context: u64) -> u64 {
        let id = self.next_id();
        self.schedule.queues.insert(id, StreamQueue { context, ..StreamQueue::default() });
        id
    }

    /// Makes the queue's later work wait for `clock`.
    pub(crate) fn add_dependency(&mut self, queue: u64, clock: &VectorClock) {
        if let Some(queue) = self.schedule.queues.get_mut(&queue) {
            queue.clock.join(clock);
        }
    }

    /// Queues work, and returns the point at which it is done.
    pub(crate) fn enqueue(&mut self, id: u64, label: Arc<str>, work: Work) -> VectorClock {
        let queues = &mut self.schedule.queues;
        let Some(mut clock) = queues.get(&id).map(|queue| queue.clock.clone()) else {
            return VectorClock::default();
        };
        // Observed work is already ordered before this operation, so its entries can be dropped.
        clock.retain(|queue, tick| queues.get(&queue).is_some_and(|queue| queue.observed < tick));
        let queue = queues.entry(id).or_default();
        queue.submitted += 1;
        clock.set(id, queue.submitted);
        let (tick, observed_at) = (queue.submitted, AtomicU64::new(u64::MAX));
        let info = OperationInfo { queue: id, tick, label, submitted_at: self.now, observed_at };
        queue.clock = clock.clone();
        queue.operations.push_back(Operation { info: Arc::new(info), clock: clock.clone(), work });
        self.schedule.busy.insert(id);
        clock
    }

    /// Marks the operation at the head of a queue as executed. Returns it, and its context's id.
    pub(crate) fn retire_head(&mut self, id: u64) -> Option<(Operation, u64)> {
        let queue = self.schedule.queues.get_mut(&id)?;
        let operation = queue.operations.pop_front()?;
        if queue.operations.is_empty() {
            self.schedule.busy.remove(&id);
        }
        queue.executed = operation.info.tick;
        // Before growing the list, drop the operations that no shadow memory refers to any more.
        if queue.unobserved.len() == queue.unobserved.capacity() {
            queue.unobserved.retain(|info| Arc::strong_count(info) > 1);
            queue.unobserved.reserve(queue.unobserved.len());
        }
        queue.unobserved.push_back(operation.info.clone());
        Some((operation, queue.context))
    }

    /// Runs an operation: usually one that `target` needs, and sometimes any that is ready. Returns
    /// false if nothing that `target` needs is ready.
    fn step(&mut self, target: &VectorClock) -> bool {
        let mut ready = self.schedule.ready(|queue, tick| target.get(queue) >= tick);
        if ready.is_empty() {
            return false;
        }
        if self.schedule.random(4) == 0 {
            ready = self.schedule.ready(|_, _| true);
        }
        let queue = ready[self.schedule.random(ready.len())];
        if let Some((operation, context)) = self.retire_head(queue) {
            Execution::run(self, &operation, context);
        }
        true
    }

    /// Notes that the host now knows `clock` to be done.
    pub(crate) fn observe(&mut self, clock: &VectorClock) {
        self.now += 1;
        for (id, tick) in clock.entries() {
            let Some(queue) = self.schedule.queues.get_mut(id) else { continue };
            queue.observed = queue.observed.max(*tick);
            while let Some(info) = queue.unobserved.pop_front_if(|info| info.tick <= *tick) {
                info.observed_at.store(self.now, Ordering::Relaxed);
            }
            if queue.is_finished() {
                self.schedule.queues.remove(id);
            }
        }
    }

    /// Runs no work, some, or all that `clock` needs, and says whether `clock` is then done.
    pub(crate) fn poll(&mut self, clock: &VectorClock) -> bool {
        let steps = [0, 0, 1 + self.schedule.random(4), usize::MAX][self.schedule.random(4)];
        _ = (0..steps).find(|_| !self.step(clock));
        let done = self.schedule.is_done(clock);
        if done {
            self.observe(clock);
        }
        done
    }

    /// Runs all device work that no host function holds up.
    pub(crate) fn run_what_is_ready(&mut self) {
        let everything = self.schedule.end_of(self.schedule.busy.iter().copied());
        while self.step(&everything) {}
    }
}

impl Call<'_> {
    /// Runs work until `clock` is done, without telling the host so.
    pub(crate) fn run_until(&mut self, clock: &VectorClock) {
        // Executed work stays executed, so each entry is waited for once.
        for &(queue, tick) in clock.entries() {
            while !self.schedule.has_run(queue, tick) {
                if !self.step(clock) {
                    self.shared.progress.wait(&mut self.state);
                }
            }
        }
    }

    /// Blocks the host until `clock` is done.
    pub(crate) fn wait_for(&mut self, clock: &VectorClock) {
        self.run_until(clock);
        self.observe(clock);
    }

    /// Blocks while a queue is over-full.
    pub(crate) fn wait_for_queue_capacity(&mut self, id: u64) {
        let operations = self.schedule.queues.get(&id).map(|queue| &queue.operations);
        if let Some(operations) = operations.filter(|operations| operations.len() > QUEUE_DEPTH) {
            self.run_until(&operations[0].clock.clone());
        }
    }
}
