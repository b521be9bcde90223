//! The thread that finds out when work is done.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use custrata_sys::process::delaying_exit;

use super::inbox::Inbox;
use super::{IS_POLLER, SPIN, contain_panic};
use crate::Result;
use crate::event::Record;
use crate::plumbing::sync::{Instant, hint, thread};
use crate::tracking::{Pending, Point};

/// After news the poller spins for `SPIN`. While a watch is awaited it stays awake this long, but
/// lets other threads go first.
const VIGIL: Duration = Duration::from_millis(1);
/// Then it sleeps for this fraction of the time that it has waited, up to the longest nap.
const NAP_FRACTION: u32 = 8;
const AWAITED_NAP_FRACTION: u32 = 64;
const LONGEST_NAP: Duration = Duration::from_millis(1);
/// A query that keeps failing, for a reason other than a fault, fails its watch.
const MOST_FAILURES: u32 = 8;

/// Something that the GPU will reach.
pub(crate) enum Goal {
    Point(Point),
    Record(Arc<Record>),
}

impl Goal {
    /// The id of a line of goals that are reached in order, and this one's place in it.
    fn place(&self) -> (u64, u64) {
        match self {
            Self::Point(point) => (point.timeline().id(), point.count()),
            Self::Record(record) => (record.id, 0),
        }
    }

    fn is_reached(&self) -> Result<bool> {
        match self {
            Self::Point(point) => point.is_done(),
            Self::Record(record) => record.is_done(),
        }
    }
}

pub(super) struct Watch {
    /// Waited for one after another.
    goals: Vec<Goal>,
    is_awaited: bool,
    outcome: Result<()>,
    failures: u32,
    notify: Box<dyn FnOnce(Result<()>) + Send>,
}

impl Watch {
    pub(super) fn new(pending: Pending, notify: impl FnOnce(Result<()>) + Send + 'static) -> Self {
        let goals = pending.into_iter().map(Goal::Point).collect();
        Self { is_awaited: false, ..Self::awaited(goals, notify) }
    }

    pub(super) fn awaited(
        goals: Vec<Goal>,
        notify: impl FnOnce(Result<()>) + Send + 'static,
    ) -> Self {
        Self { goals, is_awaited: true, outcome: Ok(()), failures: 0, notify: Box::new(notify) }
    }

    /// Whether the last goal needs no more waiting for.
    fn poll(&mut self) -> bool {
        match self.goals.last().map_or(Ok(true), Goal::is_reached) {
            Ok(done) => done,
            Err(error) if !error.ends_all_work() && self.failures < MOST_FAILURES => {
                self.failures += 1;
                false
            }
            Err(error) => {
                // Work in an unknown state matters more than work known to be dead.
                if self.outcome.as_ref().err().is_none_or(crate::Error::ends_all_work) {
                    self.outcome = Err(error);
                }
                true
            }
        }
    }
}

/// For each line of goals, watches by the place that they wait for. Only the first is ever queried, so
/// a round costs the same however many there are.
#[derive(Default)]
struct Watches {
    by_line: BTreeMap<u64, BTreeMap<(u64, u64), Watch>>,
    arrivals: u64,
    awaited: usize,
}

impl Watches {
    fn add(&mut self, watch: Watch) {
        self.awaited += usize::from(watch.is_awaited);
        self.file(watch);
    }

    fn file(&mut self, watch: Watch) {
        let Some((line, place)) = watch.goals.last().map(Goal::place) else {
            self.awaited -= usize::from(watch.is_awaited);
            return contain_panic(|| (watch.notify)(watch.outcome));
        };
        self.arrivals += 1;
        self.by_line.entry(line).or_default().insert((place, self.arrivals), watch);
    }

    /// Whether any watch moved on.
    fn poll(&mut self) -> bool {
        let mut advanced = Vec::new();
        self.by_line.retain(|_, watches| {
            while let Some(mut first) = watches.first_entry()
                && first.get_mut().poll()
            {
                advanced.push(first.remove());
            }
            !watches.is_empty()
        });
        let any = !advanced.is_empty();
        for mut watch in advanced {
            watch.goals.pop();
            self.file(watch);
        }
        any
    }
}

pub(super) fn run(inbox: &Inbox<Watch>) {
    IS_POLLER.set(true);
    let mut watches = Watches::default();
    let mut last_news = Instant::now();
    loop {
        let patience = match last_news.elapsed() {
            quiet if quiet < SPIN => Some(Duration::ZERO),
            _ if watches.by_line.is_empty() => None,
            quiet if quiet < VIGIL && watches.awaited > 0 => {
                thread::yield_now();
                Some(Duration::ZERO)
            }
            quiet if watches.awaited > 0 => Some((quiet / AWAITED_NAP_FRACTION).min(LONGEST_NAP)),
            quiet => Some((quiet / NAP_FRACTION).min(LONGEST_NAP)),
        };
        let Some(arrived) = inbox.receive(patience) else { return };
        let news = !arrived.is_empty();
        arrived.into_iter().for_each(|watch| watches.add(watch));
        if delaying_exit(|| watches.poll()) || news {
            last_news = Instant::now();
        } else {
            hint::spin_loop();
        }
    }
}
