//! Queued work, and the order in which it runs.
//!
//! Each stream is a lane of numbered operations. A [`Clock`] names a point on several lanes, and
//! serves three ends: it is what an event holds, what an operation must wait for, and the proof
//! that two accesses are ordered. Work runs only when the host asks about it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::execution::{Execution, Fault};
use crate::state::{Call, State};

/// The real driver blocks a submission behind about this many.
const QUEUE_DEPTH: usize = 1022;

/// For each lane, the last operation included.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Clock(Vec<(u64, u64)>);

impl Clock {
    pub(crate) fn get(&self, lane: u64) -> u64 {
        self.0.iter().find(|(known, _)| *known == lane).map_or(0, |(_, tick)| *tick)
    }

    fn raise(&mut self, lane: u64, tick: u64) {
        match self.0.iter_mut().find(|(known, _)| *known == lane) {
            Some((_, known)) => *known = tick.max(*known),
            None => self.0.push((lane, tick)),
        }
    }

    pub(crate) fn join(&mut self, other: &Self) {
        other.0.iter().for_each(|&(lane, tick)| self.raise(lane, tick));
    }
}

/// Identifies an operation for as long as memory remembers its accesses.
#[derive(Debug)]
pub(crate) struct Stamp {
    pub(crate) lane: u64,
    pub(crate) tick: u64,
    pub(crate) label: Arc<str>,
    /// When it was submitted, in [`State::now`].
    pub(crate) submitted_at: u64,
    /// When the host learnt that it was done.
    pub(crate) observed_at: AtomicU64,
}

impl Stamp {
    pub(crate) fn is_observed(&self) -> bool {
        self.observed_at.load(Ordering::Relaxed) != u64::MAX
    }

    /// Whether stream order, an event or a wait on the host puts this before `later`.
    pub(crate) fn precedes(&self, later: &Operation) -> bool {
        later.clock.get(self.lane) >= self.tick
            || self.observed_at.load(Ordering::Relaxed) <= later.stamp.submitted_at
    }
}

pub(crate) type DeviceWork = Arc<dyn Fn(&mut Execution<'_>) -> Result<(), Fault> + Send + Sync>;

#[derive(Clone)]
pub(crate) enum Work {
    Device(DeviceWork),
    /// Runs outside the lock, on the lane's own thread.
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
    pub(crate) stamp: Arc<Stamp>,
    /// All that precedes it, and itself.
    pub(crate) clock: Clock,
    pub(crate) work: Work,
}

#[derive(Default)]
pub(crate) struct Lane {
    /// The id of the context.
    pub(crate) context: u64,
    /// What the next operation follows.
    pub(crate) clock: Clock,
    pub(crate) queue: VecDeque<Operation>,
    pub(crate) has_host_thread: bool,
    /// Its stream is gone, and it goes too once its work has been seen to finish.
    pub(crate) closed: bool,
    submitted: u64,
    executed: u64,
    observed: u64,
    unobserved: VecDeque<Arc<Stamp>>,
}

#[derive(Default)]
pub(crate) struct Schedule {
    pub(crate) lanes: BTreeMap<u64, Lane>,
    pub(crate) seed: u64,
}

impl Schedule {
    /// SplitMix64.
    fn random(&mut self, bound: usize) -> usize {
        self.seed = self.seed.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mut bits = (self.seed ^ (self.seed >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((bits ^ (bits >> 31)) % bound as u64) as usize
    }

    fn has_run(&self, lane: u64, tick: u64) -> bool {
        self.lanes.get(&lane).is_none_or(|lane| lane.executed >= tick)
    }

    pub(crate) fn is_done(&self, clock: &Clock) -> bool {
        clock.0.iter().all(|&(lane, tick)| self.has_run(lane, tick))
    }

    /// The lanes whose next operation is device work with nothing left to wait for.
    fn ready(&self, mut wanted: impl FnMut(u64, u64) -> bool) -> Vec<u64> {
        let heads = self.lanes.values().filter_map(|lane| lane.queue.front());
        heads
            .filter(|head| matches!(head.work, Work::Device(_)))
            .filter(|head| wanted(head.stamp.lane, head.stamp.tick))
            .filter(|head| self.is_done(&head.prerequisites()))
            .map(|head| head.stamp.lane)
            .collect()
    }

    /// The end of all work so far on the lanes that `chosen` picks.
    pub(crate) fn end_of(&self, chosen: impl Fn(u64, &Lane) -> bool) -> Clock {
        let mut clock = Clock::default();
        let lanes = self.lanes.iter().filter(|(id, lane)| chosen(**id, lane));
        lanes.for_each(|(_, lane)| clock.join(&lane.clock));
        clock
    }
}

impl Operation {
    pub(crate) fn prerequisites(&self) -> Clock {
        let mut clock = self.clock.clone();
        let own = clock.0.iter_mut().filter(|(lane, _)| *lane == self.stamp.lane);
        own.for_each(|(_, tick)| *tick -= 1);
        clock
    }
}

impl State {
    pub(crate) fn open_lane(&mut self, context: u64) -> u64 {
        let id = self.fresh_id();
        self.schedule.lanes.insert(id, Lane { context, ..Lane::default() });
        id
    }

    /// Makes the lane's later work follow `clock`.
    pub(crate) fn follow(&mut self, lane: u64, clock: &Clock) {
        if let Some(lane) = self.schedule.lanes.get_mut(&lane) {
            lane.clock.join(clock);
        }
    }

    /// Queues work, and returns the point at which it is done.
    pub(crate) fn enqueue(&mut self, id: u64, label: Arc<str>, work: Work) -> Clock {
        let lanes = &mut self.schedule.lanes;
        let Some(mut clock) = lanes.get(&id).map(|lane| lane.clock.clone()) else {
            return Clock::default();
        };
        // What the host has seen finish is ordered by that, and would only make clocks grow.
        clock.0.retain(|(lane, tick)| lanes.get(lane).is_some_and(|lane| lane.observed < *tick));
        let lane = lanes.entry(id).or_default();
        lane.submitted += 1;
        clock.raise(id, lane.submitted);
        let observed_at = AtomicU64::new(u64::MAX);
        let stamp =
            Stamp { lane: id, tick: lane.submitted, label, submitted_at: self.now, observed_at };
        lane.clock = clock.clone();
        lane.queue.push_back(Operation { stamp: Arc::new(stamp), clock: clock.clone(), work });
        clock
    }

    /// Takes the operation at the head of a lane as done.
    pub(crate) fn retire_head(&mut self, lane: u64) -> Option<(Operation, u64)> {
        let lane = self.schedule.lanes.get_mut(&lane)?;
        let operation = lane.queue.pop_front()?;
        lane.executed = operation.stamp.tick;
        if lane.unobserved.len() == lane.unobserved.capacity() {
            lane.unobserved.retain(|stamp| Arc::strong_count(stamp) > 1);
            lane.unobserved.reserve(lane.unobserved.len());
        }
        lane.unobserved.push_back(operation.stamp.clone());
        Some((operation, lane.context))
    }

    /// Runs one operation, most often one that `target` needs. False if there was none.
    fn step(&mut self, target: &Clock) -> bool {
        let mut ready = self.schedule.ready(|lane, tick| target.get(lane) >= tick);
        if ready.is_empty() {
            return false;
        }
        if self.schedule.random(4) == 0 {
            ready = self.schedule.ready(|_, _| true);
        }
        let lane = ready[self.schedule.random(ready.len())];
        if let Some((operation, context)) = self.retire_head(lane) {
            Execution::run(self, &operation, context);
        }
        true
    }

    /// Notes that the host now knows `clock` to be done.
    pub(crate) fn observe(&mut self, clock: &Clock) {
        self.now += 1;
        for (id, tick) in &clock.0 {
            let Some(lane) = self.schedule.lanes.get_mut(id) else { continue };
            lane.observed = lane.observed.max(*tick);
            while let Some(stamp) = lane.unobserved.pop_front_if(|stamp| stamp.tick <= *tick) {
                stamp.observed_at.store(self.now, Ordering::Relaxed);
            }
        }
        self.schedule.lanes.retain(|_, lane| !lane.closed || lane.observed < lane.submitted);
    }

    /// Makes no progress, some, or all that it can, and says whether `clock` is done.
    pub(crate) fn poll(&mut self, clock: &Clock) -> bool {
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
        let everything = self.schedule.end_of(|_, _| true);
        while self.step(&everything) {}
    }
}

impl Call<'_> {
    /// Runs work until `clock` is done, without telling the host so.
    pub(crate) fn run_until(&mut self, clock: &Clock) {
        while !self.schedule.is_done(clock) {
            if !self.step(clock) {
                self.shared.progress.wait(&mut self.state);
            }
        }
    }

    /// Blocks the host until `clock` is done.
    pub(crate) fn wait_for(&mut self, clock: &Clock) {
        self.run_until(clock);
        self.observe(clock);
    }

    /// Blocks while a lane's queue is over-full.
    pub(crate) fn make_room(&mut self, lane: u64) {
        let queue = self.schedule.lanes.get(&lane).map(|lane| &lane.queue);
        if let Some(head) = queue.filter(|queue| queue.len() > QUEUE_DEPTH).and_then(|q| q.front())
        {
            self.run_until(&head.clock.clone());
        }
    }
}
