//! The thread that finds out when work is done.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use custrata_sys::process::delaying_exit;

use super::contain_panic;
use super::inbox::Inbox;
use crate::Result;
use crate::tracking::{Pending, Point};

/// After news the poller spins this long, since the shortest sleep takes about as long.
const SPIN: Duration = Duration::from_micros(100);
/// Then it sleeps for this fraction of the time that it has waited, up to the longest nap.
const NAP_FRACTION: u32 = 8;
const LONGEST_NAP: Duration = Duration::from_millis(1);
/// A query that keeps failing, for a reason other than a fault, fails its watch.
const MOST_FAILURES: u32 = 8;

pub(super) struct Watch {
    /// Waited for one after another.
    points: Vec<Point>,
    outcome: Result<()>,
    failures: u32,
    notify: Box<dyn FnOnce(Result<()>) + Send>,
}

impl Watch {
    pub(super) fn new(pending: Pending, notify: impl FnOnce(Result<()>) + Send + 'static) -> Self {
        let points = pending.into_iter().collect();
        Self { points, outcome: Ok(()), failures: 0, notify: Box::new(notify) }
    }

    /// Whether the last point needs no more waiting for.
    fn poll(&mut self) -> bool {
        match self.points.last().map_or(Ok(true), Point::is_done) {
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

/// For each stream, watches by the count that they wait for. Only the first is ever queried, so
/// a round costs the same however many there are.
#[derive(Default)]
struct Watches {
    by_stream: BTreeMap<u64, BTreeMap<(u64, u64), Watch>>,
    arrivals: u64,
}

impl Watches {
    fn file(&mut self, watch: Watch) {
        let Some(point) = watch.points.last() else {
            return contain_panic(|| (watch.notify)(watch.outcome));
        };
        self.arrivals += 1;
        let key = (point.count(), self.arrivals);
        self.by_stream.entry(point.timeline().id()).or_default().insert(key, watch);
    }

    /// Whether any watch moved on.
    fn poll(&mut self) -> bool {
        let mut advanced = Vec::new();
        self.by_stream.retain(|_, watches| {
            while let Some(mut first) = watches.first_entry()
                && first.get_mut().poll()
            {
                advanced.push(first.remove());
            }
            !watches.is_empty()
        });
        let any = !advanced.is_empty();
        for mut watch in advanced {
            watch.points.pop();
            self.file(watch);
        }
        any
    }
}

pub(super) fn run(inbox: &Inbox<Watch>) {
    let mut watches = Watches::default();
    let mut last_news = Instant::now();
    loop {
        let patience = match last_news.elapsed() {
            quiet if quiet < SPIN => Some(Duration::ZERO),
            _ if watches.by_stream.is_empty() => None,
            quiet => Some((quiet / NAP_FRACTION).min(LONGEST_NAP)),
        };
        let Some(arrived) = inbox.receive(patience) else { return };
        let news = !arrived.is_empty();
        arrived.into_iter().for_each(|watch| watches.file(watch));
        if delaying_exit(|| watches.poll()) || news {
            last_news = Instant::now();
        } else {
            std::hint::spin_loop();
        }
    }
}
