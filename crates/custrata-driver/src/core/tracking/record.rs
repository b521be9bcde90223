//! Which streams have read and written one resource.
//!
//! Most resources are used by one stream at a time. That stream, the *sole user*, neither waits nor
//! takes the record's lock. It stores its count in one of two plain counters, under a lock of its
//! timeline that it takes once for a whole submission.

use std::mem;
use std::sync::Arc;

use super::one_or_many::OneOrMany;
use super::{Pending, Point, Timeline};
use crate::base::sync::{AtomicU64, Mutex, MutexGuard, Ordering};

/// How work uses a resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    /// The work only needs the resource to stay alive, and waits for nothing.
    Hold,
    /// The work waits for earlier writes.
    Read,
    /// The work waits for every earlier use.
    Write,
}

const NO_STREAM: u64 = 0;
const SEVERAL_STREAMS: u64 = u64::MAX;

#[derive(Debug)]
struct StreamUses {
    last_use: Point,
    last_write: u64,
}

impl StreamUses {
    #[inline]
    fn raise(&mut self, last_use: u64, last_write: u64) {
        self.last_use.raise(last_use.max(last_write));
        self.last_write = self.last_write.max(last_write);
    }
}

type Entries = OneOrMany<StreamUses>;

#[derive(Debug)]
pub(super) struct UseRecord {
    /// The id of the only stream with an entry. It changes only under the lock of `entries`. To
    /// change it from a stream's id, hold that timeline's `uses_lock` too.
    sole_user: AtomicU64,
    /// The sole user's latest use that was not a write, and its latest write, which its entry may
    /// not show yet. Both are 0 without a sole user.
    latest: [AtomicU64; 2],
    entries: Mutex<Entries>,
}

#[inline]
fn sole_user(entries: &Entries) -> u64 {
    match &**entries {
        [] => NO_STREAM,
        [only] => only.last_use.timeline().id(),
        _ => SEVERAL_STREAMS,
    }
}

#[inline]
fn written_at(point: Point) -> StreamUses {
    StreamUses { last_write: point.count(), last_use: point }
}

/// Brings the sole user's entry up to date.
#[inline]
fn merge_latest(entries: &mut Entries, latest: &[AtomicU64; 2]) {
    if let [only] = &mut **entries {
        only.raise(latest[0].load(Ordering::Acquire), latest[1].load(Ordering::Acquire));
    }
}

impl UseRecord {
    /// Every use will wait for `inherited`.
    #[inline(always)]
    pub(super) fn new(inherited: Pending) -> Self {
        let entries = inherited.0.map(written_at);
        let sole_user = AtomicU64::new(sole_user(&entries));
        Self { sole_user, latest: Default::default(), entries: Mutex::new(entries) }
    }

    /// Whether no stream but `timeline` has any use on record.
    #[inline]
    pub(super) fn is_private_to(&self, timeline: &Timeline) -> bool {
        let sole_user = self.sole_user.load(Ordering::Acquire);
        sole_user == timeline.id() || sole_user == NO_STREAM
    }

    /// Adds the uses that `access` has to wait for to `found`.
    #[inline]
    pub(super) fn add_conflicts(&self, access: Access, found: &mut Pending) {
        let mut entries = self.entries.lock();
        merge_latest(&mut entries, &self.latest);
        for StreamUses { last_use, last_write } in entries.iter() {
            let count = match access {
                Access::Hold => 0,
                Access::Read => *last_write,
                Access::Write => last_use.count(),
            };
            found.add_count(last_use.timeline(), count);
        }
    }

    pub(super) fn without_event(&self) -> Pending {
        let mut entries = self.entries.lock();
        merge_latest(&mut entries, &self.latest);
        let mut found = Pending::new();
        for StreamUses { last_use, .. } in entries.iter() {
            if !last_use.timeline().has_event(last_use.count()) {
                found.add_count(last_use.timeline(), last_use.count());
            }
        }
        found
    }

    /// Records the use if the stream with this id is the sole user, and returns whether it is. The
    /// caller holds that timeline's `uses_lock`.
    #[inline]
    pub(super) fn record_use_as_sole_user(
        &self,
        (id, _uses_lock): (u64, &MutexGuard<'_, ()>),
        count: u64,
        access: Access,
    ) -> bool {
        let is_sole_user = self.sole_user.load(Ordering::Acquire) == id;
        if is_sole_user {
            let latest = &self.latest[usize::from(access == Access::Write)];
            latest.store(latest.load(Ordering::Relaxed).max(count), Ordering::Release);
        }
        is_sole_user
    }

    /// Adds or removes entries, and keeps the sole user from recording uses meanwhile.
    fn rearrange(&self, entries: &mut Entries, change: impl FnOnce(&mut Entries)) {
        if let [only] = &**entries {
            let _uses_lock = only.last_use.timeline().lock_uses();
            self.sole_user.store(SEVERAL_STREAMS, Ordering::Release);
        }
        merge_latest(entries, &self.latest);
        self.latest.iter().for_each(|latest| latest.store(0, Ordering::Relaxed));
        change(entries);
        self.sole_user.store(sole_user(entries), Ordering::Release);
    }

    /// Records a use. A write replaces the entries that its stream `waited` for. Newer entries,
    /// from the holder of another sub-slice, stay.
    pub(super) fn record_use(
        &self,
        timeline: &Arc<Timeline>,
        count: u64,
        access: Access,
        waited: &Pending,
    ) {
        let written = if access == Access::Write { count } else { 0 };
        let is_own = |entry: &StreamUses| Arc::ptr_eq(entry.last_use.timeline(), timeline);
        let is_over = |StreamUses { last_use, .. }: &StreamUses| {
            last_use.is_known_done() || (access == Access::Write && waited.covers(last_use))
        };
        let mut entries = self.entries.lock();
        if entries.iter().all(|entry| is_own(entry) || !is_over(entry))
            && let Some(own) = entries.iter_mut().find(|entry| is_own(entry))
        {
            return own.raise(count, written);
        }
        self.rearrange(&mut entries, |entries| {
            entries.retain(|entry| is_own(entry) || !is_over(entry));
            match entries.iter_mut().find(|entry| is_own(entry)) {
                Some(own) => own.raise(count, written),
                None => {
                    let last_use = Point::new(timeline.clone(), count);
                    entries.push(StreamUses { last_use, last_write: written });
                }
            }
        });
    }

    /// As [`Self::record_use`], but a stream that has an entry leaves the others' as they are. That
    /// is cheaper where streams take turns.
    #[inline]
    pub(super) fn add_use(&self, point: &Point, access: Access) {
        let (timeline, count) = (point.timeline(), point.count());
        let is_own = |entry: &&mut StreamUses| Arc::ptr_eq(entry.last_use.timeline(), timeline);
        if let Some(own) = self.entries.lock().iter_mut().find(is_own) {
            return own.raise(count, if access == Access::Write { count } else { 0 });
        }
        self.record_use(timeline, count, access, &Pending::new());
    }

    /// Makes every later use wait for `pending` too.
    pub(super) fn inherit(&self, pending: Pending) {
        for point in pending {
            self.record_use(point.timeline(), point.count(), Access::Write, &Pending::new());
        }
    }

    /// Takes every use, for a resource that is being dropped.
    #[inline(always)]
    pub(super) fn take(&mut self) -> Pending {
        match mem::replace(self.entries.get_mut(), OneOrMany::None) {
            OneOrMany::None => Pending::new(),
            // Updating the entry in place, and then moving it, would stall store forwarding.
            OneOrMany::One(StreamUses { mut last_use, .. }) => {
                self.latest.iter().for_each(|count| last_use.raise(count.load(Ordering::Acquire)));
                last_use.into()
            }
            mut many => {
                merge_latest(&mut many, &self.latest);
                // Mapping reuses the entries' heap block.
                let mut pending = Pending(many.map(|entry| entry.last_use));
                pending.prune();
                pending
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;
    use crate::core::tracking::Use;
    use crate::{Device, Result};

    #[test]
    fn no_use_is_lost_while_streams_take_a_resource_from_each_other() -> Result<()> {
        let context =
            Device::new(&custrata_sim::Simulator::new().driver(), 0)?.primary_context()?;
        let streams = [context.new_stream()?, context.new_stream()?];
        let buffer = streams[0].alloc::<u8>(1)?;
        let uses = [Use { resource: buffer.resource(), access: Access::Read }];
        let use_repeatedly = |timeline: &Arc<Timeline>, synchronize_every| {
            for round in 0..5000 {
                let count = timeline.count();
                Use::record_all(&uses, timeline, count, &Pending::new());
                let conflicts = buffer.resource().conflicts(Access::Write);
                let own = conflicts.points().iter().find(|p| p.timeline().id() == timeline.id());
                assert!(own.map_or(0, Point::count).max(timeline.completed()) >= count);
                // A finished entry is dropped, which leaves the other stream as the sole user.
                if round % synchronize_every == 0 {
                    timeline.synchronize().unwrap();
                }
            }
        };
        thread::scope(|scope| {
            for (stream, synchronize_every) in [(0, 7), (0, 11), (1, 1)] {
                let timeline = streams[stream].timeline();
                scope.spawn(move || use_repeatedly(timeline, synchronize_every));
            }
        });
        Ok(())
    }
}
