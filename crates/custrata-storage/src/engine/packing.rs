//! Starts the requests that pack objects.

use custrata_driver::Result;
use custrata_driver::plumbing::sync::thread;

use super::executor::Requester;
use super::packer::{PAUSE, SLOW_POLLS};
use super::{EngineState, LockedState, Timeout};
use crate::core::{
    Goal, Members, Outlook, Place, Refusal, Shortage, Ticket, TierId, Wait, WaitPolicy,
};

/// How many pauses `try_now` waits for a packing that is in its way.
const PAUSES_FOR_PACKING: u32 = 10 * SLOW_POLLS;

impl LockedState<'_> {
    /// Packs the objects that have just been granted, if they are due. That is left to workers
    /// unless the caller `may_block`, and no failure concerns the caller.
    #[inline]
    pub(super) fn pack_due(&mut self, place: Place, may_block: bool) {
        if let (Some(due), Place::Device(tier)) = (self.table.take_due(), place) {
            self.pack(due, tier, may_block);
        }
    }

    /// As [`Self::block_to_acquire`] with [`Timeout::Now`]. The program did not ask for packing and
    /// cannot see it, so packing alone must not make the acquire fail.
    pub(super) fn try_to_acquire(&mut self, goal: Goal, members: Members) -> Result<Ticket> {
        let is_packing = |state: &EngineState| {
            state.tasks.values().any(|task| matches!(task.goal, Goal::Pack(_)))
        };
        let ticket = self.submit(goal, members.clone(), WaitPolicy::Nothing, Requester::Thread);
        match self.block(ticket, None) {
            Ok(()) => Ok(ticket),
            Err(Refusal::Blocked(
                Wait::Moving(_) | Wait::Capacity(Shortage { outlook: Outlook::InTransit, .. }),
            )) if is_packing(self) => {
                let mut pauses = 0..PAUSES_FOR_PACKING;
                while is_packing(self) && pauses.next().is_some() {
                    self.unlocked(|| thread::sleep(PAUSE));
                }
                self.block_to_acquire(goal, members, Timeout::Now)
            }
            Err(refusal) => Err(self.explain(refusal, false)),
        }
    }

    #[cold]
    fn pack(&mut self, mut due: Members, tier: TierId, may_block: bool) {
        due.sort_unstable();
        due.dedup();
        let requester = if may_block { Requester::Thread } else { Requester::Nobody };
        let ticket = self.submit(Goal::Pack(tier), due, WaitPolicy::Nothing, requester);
        if !may_block {
            self.drive(ticket);
        } else if self.block(ticket, None).is_ok() {
            self.end(ticket);
        }
    }
}
