//! A context's bounded ring of pinned buffers, through which slices are copied.

use std::ptr;
use std::sync::{Arc, Weak};

use crate::base::os::HUGE_PAGE;
use crate::base::sync::Mutex;
use crate::core::extensions::{Extension, Teardown};
use crate::core::tracking::{Point, Timeline};
use crate::memory::plumbing::PinnedPages;
use crate::{Context, Result, Stream};

pub(super) const SLOT_BYTES: usize = HUGE_PAGE;
/// Two slots for each copy thread.
const MOST_SLOTS: usize = 32;

/// The ring grows a slot at a time, and leasing never blocks: one stalled stream must not hold up
/// another.
#[derive(Default)]
pub(super) struct Ring(Mutex<RingState>);

#[derive(Default)]
struct RingState {
    /// The slots that are not leased, in the order of their return.
    returned: Vec<Slot>,
    /// All slots, including those that are leased or being made.
    count: usize,
}

struct Slot {
    pages: PinnedPages,
    /// Weak, or the context would own itself. A timeline lives until its work is done.
    last_use: Option<(Weak<Timeline>, u64)>,
}

impl Slot {
    fn pending(&mut self) -> Option<Point> {
        let (timeline, count) = self.last_use.as_ref()?;
        let point = timeline.upgrade().map(|timeline| Point::new(timeline, *count));
        let point = point.filter(|point| !point.is_known_done());
        if point.is_none() {
            self.last_use = None;
        }
        point
    }
}

impl Ring {
    /// A slot that no work uses, if there is one or room for one.
    pub(super) fn lease<'a>(&'a self, stream: &'a Stream) -> Result<Option<SlotLease<'a>>> {
        let slot = loop {
            if let Some(slot) = self.take_idle() {
                break Some(slot);
            }
            if !self.poll()? {
                break self.grow(stream.context());
            }
        };
        Ok(slot.map(|slot| SlotLease { ring: self, stream, slot: Some(slot) }))
    }

    fn take_idle(&self) -> Option<Slot> {
        let returned = &mut self.0.lock().returned;
        let latest = returned.iter_mut().rposition(|slot| slot.pending().is_none())?;
        Some(returned.remove(latest))
    }

    /// Queries each stream's oldest copy, and returns whether that freed a slot.
    fn poll(&self) -> Result<bool> {
        let mut oldest = self.pending();
        oldest.dedup_by_key(|point| point.timeline().id());
        oldest.iter().try_fold(false, |freed, point| Ok(freed || point.is_done()?))
    }

    /// The slots' unfinished copies, sorted by stream and then oldest first.
    fn pending(&self) -> Vec<Point> {
        let mut points: Vec<_> =
            self.0.lock().returned.iter_mut().filter_map(Slot::pending).collect();
        points.sort_by_key(|point| (point.timeline().id(), point.count()));
        points
    }

    /// A failure is only logged, since the driver can copy without us.
    fn grow(&self, context: &Context) -> Option<Slot> {
        let mut slots = self.0.lock();
        if slots.count == MOST_SLOTS {
            return None;
        }
        slots.count += 1;
        drop(slots);
        let pages = PinnedPages::new(context, SLOT_BYTES).inspect_err(|error| {
            tracing::debug!(%error, "the staging ring cannot grow");
            self.0.lock().count -= 1;
        });
        Some(Slot { pages: pages.ok()?, last_use: None })
    }

    /// Blocks until half of the slots that `stream` is using are free. Returns false if the stream
    /// uses none.
    pub(super) fn wait_for_own(&self, stream: &Stream) -> Result<bool> {
        let mut own = self.pending();
        own.retain(|point| point.timeline().id() == stream.id());
        own.get(own.len() / 2).map_or(Ok(false), |point| point.wait().map(|()| true))
    }
}

impl Extension for Ring {
    unsafe fn free(&mut self, teardown: &Teardown<'_>) {
        for slot in &self.0.get_mut().returned {
            // SAFETY: the context is current, and by the caller's promise no work uses the slot.
            teardown(&|driver| unsafe { slot.pages.free(driver) });
        }
    }
}

/// One thread's hold on a slot, for copies on one stream. Dropping it returns the slot, which
/// stays busy until the copies are done.
pub(super) struct SlotLease<'a> {
    ring: &'a Ring,
    stream: &'a Stream,
    /// `None` only while dropping.
    slot: Option<Slot>,
}

impl SlotLease<'_> {
    pub(super) fn address(&self) -> u64 {
        self.slot.as_ref().map_or(0, |slot| slot.pages.address())
    }

    pub(super) fn as_ptr(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.address() as usize)
    }

    /// Lets `submit` queue a copy from or to the slot, and returns the point at which it is done.
    pub(super) fn queue(&mut self, submit: impl FnOnce(u64) -> Result<()>) -> Result<Point> {
        // A failed call may have queued its copy all the same.
        let outcome = submit(self.address());
        let done = self.stream.timeline().last_point();
        if let Some(slot) = &mut self.slot {
            slot.last_use = Some((Arc::downgrade(done.timeline()), done.count()));
        }
        outcome.and_then(|()| done.record_event()).map(|()| done)
    }
}

impl Drop for SlotLease<'_> {
    fn drop(&mut self) {
        self.ring.0.lock().returned.extend(self.slot.take());
    }
}
