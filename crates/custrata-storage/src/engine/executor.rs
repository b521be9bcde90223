//! Runs the operations that plans start, on their owners' threads or on workers.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::task::{Poll, Waker};

use custrata_codec::Plan;
use custrata_driver::Result;
use custrata_driver::plumbing::{Pending, Point};

use super::data::{Data, Key};
use super::job::Job;
use super::job_result::JobResult;
use super::reentrancy::as_job;
use super::{Engine, EngineState, LockedState};
use crate::core::{
    Cost, Goal, Id, Members, Outcome, Purpose, Refusal, Source, Step, Ticket, TierId, WaitPolicy,
};

/// The most workers for each [`Cost`].
pub(super) const THREADS: [usize; 3] = [2, 4, 16];

/// Who a request is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Requester {
    /// A thread that blocks for it, and runs its jobs.
    Thread,
    /// A future. A future for host guards must also wait for the GPU.
    Future { waits_for_gpu: bool },
    /// Nobody: it is forgotten when it ends.
    Nobody,
}

/// The engine's side of a request.
pub(super) struct Task {
    pub(super) requester: Requester,
    pub(super) goal: Goal,
    /// The jobs that no thread has taken yet, the quickest first.
    jobs: VecDeque<Job>,
    waker: Option<Waker>,
    /// For a flush under new keys.
    pub(super) keys: BTreeMap<Id, Key>,
    /// The codec's plans for the members that are being packed.
    pub(super) plans: BTreeMap<Id, Plan>,
}

impl EngineState {
    /// Gives back capacity that `pending` still uses.
    pub(super) fn drain(&mut self, tier: TierId, bytes: usize, pending: Pending) {
        self.tiers[tier.index()].draining.give(&self.table.tiers[tier].stats, bytes, pending);
    }

    /// The work that what has just been added to the tier must follow.
    pub(super) fn take_draining(&mut self, tier: TierId) -> Pending {
        self.tiers[tier.index()].draining.take(&self.table.tiers[tier].stats)
    }

    pub(super) fn set_waker(&mut self, ticket: Ticket, waker: Waker) {
        let unused = match self.tasks.get_mut(&ticket) {
            Some(task) => task.waker.replace(waker),
            None => Some(waker),
        };
        self.wakers.extend(unused.map(|waker| (waker, false)));
    }

    /// Forgets a request that has no operation in flight.
    pub(super) fn end(&mut self, ticket: Ticket) {
        self.table.end(ticket);
        let Some(task) = self.tasks.remove(&ticket) else { return };
        self.table.changes += u64::from(!matches!(task.goal, Goal::Trim(_)));
        self.wakers.extend(task.waker.map(|waker| (waker, false)));
    }

    /// The owner has gone. Operations in flight are finished.
    pub(super) fn cancel(&mut self, ticket: Ticket) {
        match self.tasks.get_mut(&ticket).filter(|_| self.table.cancel(ticket)) {
            Some(task) => {
                task.requester = Requester::Nobody;
                self.wakers.extend(task.waker.take().map(|waker| (waker, false)));
            }
            None => self.end(ticket),
        }
    }

    /// The request's first job that no thread has taken, of those that `chosen` accepts.
    pub(super) fn take_job(
        &mut self,
        ticket: Ticket,
        chosen: impl Fn(Cost) -> bool,
    ) -> Option<Job> {
        let jobs = &mut self.tasks.get_mut(&ticket)?.jobs;
        jobs.remove(jobs.iter().position(|job| chosen(job.cost))?)
    }

    /// Updates the engine's own state for an outcome that is about to be committed.
    fn before_commit(
        &mut self,
        ticket: Ticket,
        outcome: &Outcome<Data>,
        bulk_upload: Option<&Point>,
    ) {
        let (transfer, made) = match outcome {
            Outcome::Copied(transfer, Ok(made)) => (transfer, made),
            Outcome::Uploaded(bulk, _) => {
                let Some(point) = bulk_upload else { return };
                return bulk.uploads.iter().for_each(|it| self.note_upload(it.id, bulk.to, point));
            }
            _ => return,
        };
        if (transfer.purpose, transfer.to) == (Purpose::Repack, TierId::PINNED)
            && self.table[transfer.id].current().any(|replica| replica.tier == TierId::PINNED)
        {
            self.replaced_pinned_bytes += self.table[transfer.id].bytes;
        }
        let entry = &mut self.table[transfer.id];
        if transfer.purpose == Purpose::Flush
            && let Some(key) = self.tasks.get(&ticket).and_then(|task| task.keys.get(&transfer.id))
        {
            entry.extras_mut().attributes.key = Some(key.clone());
        }
        // A graph may go on writing the object on another device, which a graph here must notice.
        let Some(made) = made.resource().filter(|_| transfer.to.is_device()) else { return };
        let is_elsewhere = |tier: TierId| tier.is_device() && tier != transfer.to;
        if !entry.current().any(|other| is_elsewhere(other.tier)) {
            return;
        }
        let is_current = entry.replica(transfer.target).is_some_and(|it| entry.is_current(it));
        let others = entry.current().filter(|other| is_elsewhere(other.tier));
        made.set_copy_of(others.filter_map(|other| {
            Some((&**other.memory.resource()?, is_current.then_some(entry.known_replays(other))))
        }));
    }
}

/// The object whose pinned replica the operation has read or made, if any.
fn pinned_copy(outcome: &Outcome<Data>) -> Option<Id> {
    let Outcome::Copied(it, _) = outcome else { return None };
    (it.to == TierId::PINNED || it.from == Source::Tier(TierId::PINNED)).then_some(it.id)
}

impl LockedState<'_> {
    pub(super) fn submit(
        &mut self,
        goal: Goal,
        members: Members,
        wait_policy: WaitPolicy,
        requester: Requester,
    ) -> Ticket {
        self.read_clock();
        let ticket = self.table.submit(goal, members, wait_policy);
        self.tasks.insert(
            ticket,
            Task {
                requester,
                goal,
                jobs: VecDeque::new(),
                waker: None,
                keys: BTreeMap::new(),
                plans: BTreeMap::new(),
            },
        );
        ticket
    }

    /// Advances a request on behalf of its owner. A goal that is ready holds until the lock is
    /// released.
    pub(super) fn advance(&mut self, ticket: Ticket) -> Poll<Result<(), Refusal>> {
        let step = self.table.advance(ticket);
        self.take_step(ticket, step)
    }

    fn take_step(&mut self, ticket: Ticket, step: Step<Data>) -> Poll<Result<(), Refusal>> {
        match step {
            Step::Ready if self.wait_for_gpu(ticket) => Poll::Pending,
            Step::Ready => Poll::Ready(Ok(())),
            Step::Refused(refusal) => Poll::Ready(Err(refusal)),
            Step::Pending => Poll::Pending,
            Step::Start(ops) => {
                let jobs = self.group(ticket, ops);
                self.tasks.entry(ticket).and_modify(|task| task.jobs = jobs);
                self.spawn_jobs(ticket);
                Poll::Pending
            }
        }
    }

    /// Takes a step for a request whose owner is elsewhere, and wakes the owner if it has to act.
    pub(super) fn dispatch(&mut self, ticket: Ticket, step: Step<Data>) {
        let outcome = self.take_step(ticket, step);
        let state = &mut *self.state;
        let Some(task) = state.tasks.get_mut(&ticket) else { return };
        match (outcome, task.requester) {
            (Poll::Ready(outcome), Requester::Nobody) => self.end_in_background(ticket, outcome),
            (Poll::Pending, requester)
                if requester != Requester::Thread || task.jobs.is_empty() => {}
            _ => state.wakers.extend(task.waker.take().map(|waker| (waker, true))),
        }
    }

    /// Advances a request whose owner is elsewhere.
    pub(super) fn drive(&mut self, ticket: Ticket) {
        let step = self.table.advance(ticket);
        self.dispatch(ticket, step);
    }

    /// Starts a worker for each job that the owner's own thread would not get to at once.
    pub(super) fn spawn_jobs(&mut self, ticket: Ticket) {
        let state = &mut *self.state;
        let Some(task) = state.tasks.get(&ticket) else { return };
        let has_thread = task.requester == Requester::Thread;
        let costs = task.jobs.iter().map(|job| job.cost);
        for cost in costs.filter(|&it| !has_thread || it != Cost::Queued).skip(has_thread.into()) {
            let engine = Arc::downgrade(self.engine);
            let work = move || Engine::visit(&engine, |state| state.work(ticket, cost));
            if self.engine.pools[cost as usize].spawn(work).is_err() && !has_thread {
                state.jobs_without_thread.push((ticket, cost));
            }
        }
    }

    /// Runs one job of a request whose owner is elsewhere, unless the owner has taken the job.
    pub(super) fn work(&mut self, ticket: Ticket, cost: Cost) {
        if let Some(job) = self.take_job(ticket, |it| it == cost) {
            self.run(ticket, job);
            self.drive(ticket);
        }
    }

    /// Runs a job outside the lock, and commits it. The request must be advanced next.
    pub(super) fn run(&mut self, ticket: Ticket, mut job: Job) {
        while !job.is_empty() {
            let (engine, user_jobs) = (self.engine, usize::from(job.runs_user_code));
            self.user_jobs += user_jobs;
            let JobResult { outcomes, drained, plans, bulk_upload } =
                self.unlocked(|| as_job(|| job.run(&engine.copier)));
            self.user_jobs -= user_jobs;
            job = Job::new(Cost::Queued);
            self.tasks.entry(ticket).and_modify(|task| task.plans.extend(plans));
            outcomes
                .iter()
                .for_each(|outcome| self.before_commit(ticket, outcome, bulk_upload.as_ref()));
            let copied = Vec::from_iter(outcomes.iter().filter_map(pinned_copy));
            for garbage in self.table.commit(ticket, outcomes) {
                job.add_garbage(self.inflated_garbage(garbage));
            }
            copied.into_iter().for_each(|id| self.deflate(id));
            drained.into_iter().for_each(|(tier, bytes, pending)| self.drain(tier, bytes, pending));
        }
    }
}
