//! Which streams have read and written one resource.

use std::mem;
use std::sync::Arc;

use smallvec::SmallVec;

use super::{Pending, Point, Timeline};
use crate::plumbing::sync::{AtomicU64, Mutex, Ordering};

/// How work uses a resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    /// Only needs it to stay alive, and waits for nothing.
    Hold,
    /// Waits for writes.
    Read,
    /// Waits for every use.
    Write,
}

const NO_STREAM: u64 = 0;
const SEVERAL_STREAMS: u64 = u64::MAX;

#[derive(Debug)]
struct Entry {
    last_use: Point,
    last_write: u64,
}

type Entries = SmallVec<[Entry; 1]>;

#[derive(Debug)]
pub(super) struct Record {
    /// The id of the only stream with an entry, which lets that stream skip the lock.
    sole_user: AtomicU64,
    entries: Mutex<Entries>,
}

#[inline]
fn sole_user(entries: &Entries) -> u64 {
    match entries.as_slice() {
        [] => NO_STREAM,
        [only] => only.last_use.timeline().id(),
        _ => SEVERAL_STREAMS,
    }
}

#[inline]
fn written_at(point: Point) -> Entry {
    Entry { last_write: point.count(), last_use: point }
}

impl Record {
    /// Every use will wait for `inherited`.
    #[inline]
    pub(super) fn new(inherited: Pending) -> Self {
        let mut entries = Entries::new();
        inherited.into_iter().for_each(|point| entries.push(written_at(point)));
        Self { sole_user: AtomicU64::new(sole_user(&entries)), entries: Mutex::new(entries) }
    }

    /// Whether no stream but `timeline` has any use on record.
    #[inline]
    pub(super) fn is_private_to(&self, timeline: &Timeline) -> bool {
        let sole_user = self.sole_user.load(Ordering::Acquire);
        sole_user == timeline.id() || sole_user == NO_STREAM
    }

    pub(super) fn conflicts(&self, access: Access) -> Pending {
        let entries = self.entries.lock();
        let conflict = |entry: &Entry| match access {
            Access::Hold => None,
            Access::Read => Some(Point::new(entry.last_use.timeline().clone(), entry.last_write)),
            Access::Write => Some(entry.last_use.clone()),
        };
        entries.iter().filter_map(conflict).collect()
    }

    #[inline]
    pub(super) fn stamp(&self, timeline: &Arc<Timeline>, count: u64, access: Access) {
        let written = if access == Access::Write { count } else { 0 };
        let mut entries = self.entries.lock();
        if let [only] = entries.as_mut_slice()
            && Arc::ptr_eq(only.last_use.timeline(), timeline)
        {
            only.last_use.raise(count);
            only.last_write = only.last_write.max(written);
            return;
        }
        self.stamp_among_others(&mut entries, timeline, count, written);
    }

    fn stamp_among_others(
        &self,
        entries: &mut Entries,
        timeline: &Arc<Timeline>,
        count: u64,
        written: u64,
    ) {
        let is_own = |entry: &Entry| Arc::ptr_eq(entry.last_use.timeline(), timeline);
        entries.retain(|entry| is_own(entry) || !entry.last_use.is_known_done());
        match entries.iter_mut().find(|entry| is_own(entry)) {
            Some(own) => {
                own.last_use.raise(count);
                own.last_write = own.last_write.max(written);
            }
            None => {
                let last_use = Point::new(timeline.clone(), count);
                entries.push(Entry { last_use, last_write: written });
            }
        }
        self.sole_user.store(sole_user(entries), Ordering::Release);
    }

    /// After a write has been stamped, drops the uses that it waited for and now stands for.
    /// Newer ones, by the holder of another sub-slice, stay.
    pub(super) fn clear(&self, timeline: &Timeline, waited: &Pending) {
        let mut entries = self.entries.lock();
        entries.retain(|Entry { last_use, .. }| {
            let covers = |point: &Point| {
                Arc::ptr_eq(point.timeline(), last_use.timeline())
                    && point.count() >= last_use.count()
            };
            last_use.timeline().id() == timeline.id() || !waited.points().iter().any(covers)
        });
        self.sole_user.store(sole_user(&entries), Ordering::Release);
    }

    /// Makes every later use wait for `pending` too.
    pub(super) fn inherit(&self, pending: Pending) {
        for point in pending {
            self.stamp(point.timeline(), point.count(), Access::Write);
        }
    }

    /// Every use, for a resource that is going away.
    #[inline]
    pub(super) fn take(&mut self) -> Pending {
        let entries = self.entries.get_mut();
        let mut pending = Pending::new();
        if !entries.is_empty() {
            pending.extend(mem::take(entries).into_iter().map(|entry| entry.last_use));
        }
        pending
    }
}
