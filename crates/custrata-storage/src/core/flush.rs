//! The plan of a flush.

use super::planner::{Obstacle, Planned, Planner};
use super::{ANY_DISTANCE, Member, Memory, Purpose, TierId, Wait};

impl<M: Memory> Planner<'_, M> {
    /// Waits until all the members can be read, so that they are written in one batch.
    pub(super) fn flush(&mut self, is_forced: bool) -> Planned {
        let is_left = |member: &Member| !self.request.flushed.contains(&member.id);
        let left = Vec::from_iter(self.request.members.iter().copied().filter(is_left));
        let mut wait = None;
        for &member in &left {
            if self.table[member.id].has_lost_write() {
                return Err(self.table.report_lost_write(member.id).into());
            }
            self.table[member.id].observe();
            // A guard is the longer wait, and the one that has a limit.
            if !matches!(wait, Some(Wait::Held(_))) {
                wait = self.wait_to_flush(member).or(wait);
            }
        }
        wait.map_or(Ok(()), |wait| Err(Obstacle::Wait(wait)))?;
        left.iter().try_for_each(|member| self.check_member(member.id))?;
        for Member { id, .. } in left {
            if !self.verify(id) && (is_forced || self.table[id].flushed().is_none()) {
                self.drop_outdated(id);
                self.copy_to_first(id, (TierId::DISK, ANY_DISTANCE), [], Purpose::Flush)?;
            }
        }
        Ok(())
    }

    fn wait_to_flush(&mut self, member: Member) -> Option<Wait> {
        let accesses = self.table.accesses;
        match &self.table[member.id] {
            entry if entry.has_writer => Some(Wait::Held(member)),
            entry if entry.is_busy() => Some(Wait::Moving(member)),
            _ => self
                .table
                .queues
                .is_behind(member, self.ticket, accesses)
                .then_some(Wait::Behind(member)),
        }
    }
}
