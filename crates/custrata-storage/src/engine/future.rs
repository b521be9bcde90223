//! Requests that are awaited. Workers do all that blocks, and a poll only takes what is ready.
//!
//! Nothing is locked between two polls, so a future that is set aside holds nobody up for long.

use std::sync::Arc;
use std::task::{Poll, Waker};

use custrata_driver::plumbing::Pending;
use custrata_driver::{Context, Result};

use super::executor::Requester;
use super::lease::{access, goal};
use super::reentrancy::check_may_wait;
use super::{AccessRequest, Engine, EngineState, Leases, LockedState};
use crate::core::{Cost, Member, NO_TICKET, Place, Ticket, WaitPolicy};

/// An awaited request. Its objects must outlive it.
pub(crate) struct Acquisition {
    engine: Arc<Engine>,
    /// `None` for the host.
    pub(crate) device: Option<Context>,
    ticket: Option<Ticket>,
}

impl Acquisition {
    pub(crate) fn new(engine: Arc<Engine>, device: Option<Context>) -> Self {
        Self { engine, device, ticket: None }
    }

    /// `wanted` is the same each time.
    pub(crate) fn poll(&mut self, wanted: &[AccessRequest], waker: &Waker) -> Poll<Result<Leases>> {
        let waker = waker.clone();
        let mut state = self.engine.lock()?;
        let place = state.place_of(self.device.as_ref())?;
        check_may_wait()?;
        let ticket = match self.ticket {
            Some(ticket) => ticket,
            None => {
                let (members, waits_for_gpu) = (self.engine.members(wanted)?, place == Place::Host);
                let is_hit = state.table.is_hit(&members, place)?
                    && (!waits_for_gpu || state.gpu_work(&members, NO_TICKET).is_empty());
                let (goal, requester) = (goal(wanted, place), Requester::Future { waits_for_gpu });
                if is_hit {
                    NO_TICKET
                } else {
                    state.submit(goal, members, WaitPolicy::Capacity, requester)
                }
            }
        };
        self.ticket = None;
        match if ticket == NO_TICKET { Poll::Ready(Ok(())) } else { state.advance(ticket) } {
            Poll::Pending => {
                self.ticket = Some(ticket);
                state.set_waker(ticket, waker);
                Poll::Pending
            }
            Poll::Ready(Err(refusal)) => {
                state.end(ticket);
                Poll::Ready(Err(state.explain(refusal, false)))
            }
            Poll::Ready(Ok(())) => {
                let leases = state.lend(wanted, place, ticket);
                state.pack_due(place, false);
                drop(state);
                Poll::Ready(match place {
                    Place::Device(_) => Ok(leases),
                    Place::Host => self.engine.open_on_host(leases),
                })
            }
        }
    }

    /// Gives up the request's turn. The next poll starts anew.
    #[inline]
    pub(crate) fn cancel(&mut self) {
        if let Some(ticket) = self.ticket.take() {
            _ = self.engine.lock().map(|mut state| state.cancel(ticket));
        }
    }
}

impl Drop for Acquisition {
    fn drop(&mut self) {
        self.cancel();
    }
}

impl EngineState {
    /// What the host would have to wait for before it used these members.
    fn gpu_work(&self, members: &[Member], ticket: Ticket) -> Pending {
        let mut work = Pending::new();
        for &member in members {
            if let Some(replica) = self.table.lendable(member, Place::Host, ticket) {
                self.add_conflicts(&replica.memory, access(member.is_unique), &mut work);
            }
        }
        work
    }
}

impl LockedState<'_> {
    /// Whether the request, which is otherwise ready, now waits for the GPU. It keeps its turn.
    pub(super) fn wait_for_gpu(&mut self, ticket: Ticket) -> bool {
        let waiting = Requester::Future { waits_for_gpu: true };
        if self.tasks.get(&ticket).is_none_or(|task| task.requester != waiting) {
            return false;
        }
        let pending = self.gpu_work(self.table.members_of(ticket), ticket);
        let Some(point) = pending.points().first() else { return false };
        let device = point.timeline().context().device().clone();
        let engine = Arc::downgrade(self.engine);
        let resume = move |has_failed: bool| {
            Engine::visit(&engine, |state| {
                // The failure shows again when the guards are opened, if it matters.
                let task =
                    state.tasks.get_mut(&ticket).filter(|it| has_failed && it.requester == waiting);
                task.into_iter()
                    .for_each(|it| it.requester = Requester::Future { waits_for_gpu: false });
                state.table.resume(ticket);
                state.drive(ticket);
            });
        };
        let pool = self.engine.pools[Cost::Queued as usize].clone();
        let watch = move || {
            _ = pending.record_events();
            // The thread that polls events must not be the one to free anything.
            device.cleanup().when_done(pending, move |outcome| {
                let (on_worker, has_failed) = (resume.clone(), outcome.is_err());
                pool.spawn(move || on_worker(has_failed)).unwrap_or_else(|_| resume(has_failed));
            });
        };
        // If no thread can start, the poll blocks instead.
        let is_watched = self.engine.pools[Cost::Queued as usize].spawn(watch).is_ok();
        if is_watched {
            self.table.suspend(ticket);
        }
        is_watched
    }
}
