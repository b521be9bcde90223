//! Points on timelines, and sets of them.

use std::sync::Arc;

use super::Timeline;
use super::one_or_many::{Items, OneOrMany};
use crate::Result;

/// The point at which a stream's first `count` submissions are done.
#[derive(Clone, Debug)]
pub struct Point {
    timeline: Arc<Timeline>,
    count: u64,
}

impl Point {
    /// `count` is at most what the timeline has submitted.
    #[inline]
    pub fn new(timeline: Arc<Timeline>, count: u64) -> Self {
        debug_assert!(count <= timeline.submitted());
        Self { timeline, count }
    }

    /// The timeline of the point's stream.
    #[inline]
    pub fn timeline(&self) -> &Arc<Timeline> {
        &self.timeline
    }

    /// The number of submissions before the point.
    #[inline]
    pub fn count(&self) -> u64 {
        self.count
    }

    /// Another point on the same stream, without touching the timeline's reference count.
    #[inline]
    #[must_use]
    pub fn at(self, count: u64) -> Self {
        Self::new(self.timeline, count)
    }

    #[inline]
    pub(super) fn raise(&mut self, count: u64) {
        self.count = self.count.max(count);
    }

    /// Whether the point was already seen to be done. This makes no driver call.
    #[inline]
    pub fn is_known_done(&self) -> bool {
        self.timeline.completed() >= self.count
    }

    /// Asks the driver whether the point is done. This may have to record an event, which blocks on
    /// a full queue.
    pub fn is_done(&self) -> Result<bool> {
        Ok(self.is_known_done() || self.timeline.is_done(self.count)?)
    }

    /// Blocks the calling thread until the point is done.
    pub fn wait(&self) -> Result<()> {
        if self.is_known_done() { Ok(()) } else { self.timeline.wait(self.count) }
    }

    /// Records an event for the point now, unless one covers it. An event recorded later also
    /// covers whatever is submitted meanwhile, which would stall a pipeline.
    pub fn record_event(&self) -> Result<()> {
        if self.is_known_done() { Ok(()) } else { self.timeline.record_event(self.count) }
    }
}

impl Timeline {
    /// The point after all counted submissions. It makes no driver call.
    #[inline]
    pub fn last_point(self: &Arc<Self>) -> Point {
        Point::new(self.clone(), self.submitted())
    }

    /// Makes this stream's later work wait for `point`. The caller can submit to this stream, which
    /// is not captured.
    pub(crate) fn wait_for(&self, point: &Point) -> Result<()> {
        self.wait_for_count(&point.timeline, point.count)
    }
}

/// Work that may still be running: at most one point for each stream.
#[derive(Clone, Debug, Default)]
pub struct Pending(pub(super) OneOrMany<Point>);

impl Pending {
    /// No work.
    #[inline]
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a point, unless it is known to be done.
    #[inline]
    pub fn add(&mut self, point: Point) {
        if point.is_known_done() {
            return;
        }
        match self.0.iter_mut().find(|known| Arc::ptr_eq(&known.timeline, &point.timeline)) {
            Some(known) => known.raise(point.count),
            None => self.0.push(point),
        }
    }

    /// As [`Pending::add`], touching the timeline's reference count only if the set has no point on
    /// it.
    #[inline]
    pub(super) fn add_count(&mut self, timeline: &Arc<Timeline>, count: u64) {
        match self.0.iter_mut().find(|known| Arc::ptr_eq(&known.timeline, timeline)) {
            Some(known) => known.raise(count),
            None if timeline.completed() < count => {
                self.0.push(Point::new(timeline.clone(), count))
            }
            None => {}
        }
    }

    /// Whether `point` is done once all these points are.
    #[inline]
    pub(super) fn covers(&self, point: &Point) -> bool {
        self.0
            .iter()
            .any(|it| Arc::ptr_eq(&it.timeline, &point.timeline) && it.count >= point.count)
    }

    /// The points.
    #[inline]
    pub fn points(&self) -> &[Point] {
        &self.0
    }

    /// Removes and returns the only point, if the set has never held more.
    #[inline]
    pub fn take_only(&mut self) -> Option<Point> {
        let OneOrMany::One(_) = self.0 else { return None };
        let OneOrMany::One(only) = std::mem::take(&mut self.0) else { return None };
        Some(only)
    }

    /// Whether there are no points.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Drops the points known to be done. It makes no driver call.
    pub fn prune(&mut self) {
        self.0.retain(|point| !point.is_known_done());
    }

    /// Asks the driver whether all the points are done.
    pub fn is_done(&self) -> Result<bool> {
        self.0.iter().try_fold(true, |done, point| Ok(done && point.is_done()?))
    }

    /// Blocks the calling thread until all the points are done.
    pub fn wait(&self) -> Result<()> {
        self.0.iter().try_for_each(Point::wait)
    }

    /// [`Point::record_event`] for each point.
    pub fn record_events(&self) -> Result<()> {
        self.0.iter().try_for_each(Point::record_event)
    }
}

impl From<Point> for Pending {
    #[inline]
    fn from(point: Point) -> Self {
        Self(if point.is_known_done() { OneOrMany::None } else { OneOrMany::One(point) })
    }
}

impl Extend<Point> for Pending {
    #[inline]
    fn extend<I: IntoIterator<Item = Point>>(&mut self, points: I) {
        points.into_iter().for_each(|point| self.add(point));
    }
}

impl FromIterator<Point> for Pending {
    #[inline]
    fn from_iter<I: IntoIterator<Item = Point>>(points: I) -> Self {
        let mut pending = Self::new();
        pending.extend(points);
        pending
    }
}

impl IntoIterator for Pending {
    type Item = Point;
    type IntoIter = Items<Point>;

    #[inline]
    fn into_iter(self) -> Self::IntoIter {
        self.0.into_items()
    }
}
