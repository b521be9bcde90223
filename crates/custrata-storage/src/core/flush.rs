//! The plan of a flush.

use super::planner::{Obstacle, Planned, Planner};
use super::{ANY_DISTANCE, Member, Memory, Purpose, TierId, Wait};

impl<M: Memory> Planner<'_, M> {
    pub(super) fn flush(&mut self, member: Member, is_forced: bool) -> Planned {
        let (entry, id) = (&mut self.table[member.id], member.id);
        if self.request.is_done {
            return Ok(());
        }
        if entry.has_lost_write {
            return Err(self.table.report_lost_write(id).into());
        }
        entry.observe();
        let accesses = self.table.accesses;
        let wait = match &self.table[id] {
            entry if entry.has_writer => Some(Wait::Held(member)),
            entry if entry.is_busy() => Some(Wait::Moving(member)),
            _ => self
                .table
                .queues
                .is_behind(member, self.ticket, accesses)
                .then_some(Wait::Behind(member)),
        };
        wait.map_or(Ok(()), |wait| Err(Obstacle::Wait(wait)))?;
        self.check_member(id)?;
        if self.verify(id) || (!is_forced && self.table[id].flushed().is_some()) {
            return Ok(());
        }
        self.drop_outdated(id);
        Ok(self.copy_to_first(id, (TierId::DISK, ANY_DISTANCE), [], Purpose::Flush)?)
    }
}
