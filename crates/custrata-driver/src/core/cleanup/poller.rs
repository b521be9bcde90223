//! The thread that finds out when work is done.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use custrata_sys::process::delaying_exit;

use crate::Result;
use crate::base::panics::contain_panic;
use crate::base::sync::channel::{self, Receiver, RecvTimeoutError, Sender};
use crate::base::sync::{Instant, Mutex, hint, thread};
use crate::base::thread_role::IS_POLLER;
use crate::base::threads::SPIN;

/// After news the poller spins for `SPIN`. While a watch is awaited it stays awake this long, but
/// lets other threads go first.
const VIGIL: Duration = Duration::from_millis(1);
/// Then it sleeps for this fraction of the time that it has waited, up to the longest nap.
const NAP_FRACTION: u32 = 8;
const AWAITED_NAP_FRACTION: u32 = 64;
const LONGEST_NAP: Duration = Duration::from_millis(1);
/// A query that keeps failing, for a reason other than a fault, fails its watch.
const MOST_FAILURES: u32 = 8;

/// A place in the GPU's work that the poller can wait for.
pub(crate) trait Fence: Send + 'static {
    /// The id of a sequence of fences that are reached in order, and this fence's place in it.
    fn position(&self) -> (u64, u64);

    /// Does beforehand whatever could make [`Fence::is_reached`] block.
    fn prepare(&self) -> Result<()> {
        Ok(())
    }

    fn is_reached(&self) -> Result<bool>;
}

pub(crate) type Fences = Vec<Box<dyn Fence>>;

pub(crate) fn boxed(fences: impl IntoIterator<Item: Fence>) -> Fences {
    fences.into_iter().map(|fence| Box::new(fence) as _).collect()
}

/// Fences, and a callback for when all of them are reached.
pub(super) struct Watch {
    /// Waited for one after another.
    fences: Fences,
    is_awaited: bool,
    outcome: Result<()>,
    failures: u32,
    notify: Box<dyn FnOnce(Result<()>) + Send>,
}

impl Watch {
    pub(super) fn new(fences: Fences, notify: impl FnOnce(Result<()>) + Send + 'static) -> Self {
        Self { is_awaited: false, ..Self::awaited(fences, notify) }
    }

    pub(super) fn awaited(
        fences: Fences,
        notify: impl FnOnce(Result<()>) + Send + 'static,
    ) -> Self {
        Self { fences, is_awaited: true, outcome: Ok(()), failures: 0, notify: Box::new(notify) }
    }

    /// Whether the last fence needs no more waiting for.
    fn poll(&mut self) -> bool {
        match self.fences.last().map_or(Ok(true), |fence| fence.is_reached()) {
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

/// For each line of fences, watches by the place that they wait for. Only the first is ever queried, so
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
        let Some((line, place)) = watch.fences.last().map(|fence| fence.position()) else {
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
            watch.fences.pop();
            self.file(watch);
        }
        any
    }
}

/// The way to the poller's thread. Once this is dropped, the thread ends with its last watch.
pub(super) struct Poller {
    sender: Sender<Watch>,
    /// Here until the thread has started.
    receiver: Mutex<Option<Arc<Receiver<Watch>>>>,
}

impl Poller {
    pub(super) fn new() -> Self {
        let (sender, receiver) = channel::unbounded();
        Self { sender, receiver: Mutex::new(Some(Arc::new(receiver))) }
    }

    /// If the system has no thread to give, the watch waits for the next try.
    pub(super) fn send(&self, watch: Watch) {
        // It cannot fail: the receiver outlives the sender.
        _ = self.sender.send(watch);
        self.resume();
    }

    /// Whether every watch that was sent will be polled, as there is a thread now.
    pub(super) fn resume(&self) -> bool {
        let warn = |error: &_| tracing::warn!(%error, "cannot start the poller");
        self.sender.is_empty() || self.start().inspect_err(warn).is_ok()
    }

    pub(super) fn start(&self) -> io::Result<()> {
        let mut unstarted = self.receiver.lock();
        if let Some(receiver) = unstarted.clone() {
            thread::Builder::new().name("custrata-poller".into()).spawn(move || run(&receiver))?;
            *unstarted = None;
        }
        Ok(())
    }
}

/// The next watch, if one comes within `limit`.
fn receive_within(receiver: &Receiver<Watch>, limit: Duration) -> Option<Watch> {
    if limit.is_zero() {
        return receiver.try_recv().ok();
    }
    let received = receiver.recv_timeout(limit);
    if let Err(RecvTimeoutError::Disconnected) = received {
        thread::sleep(limit);
    }
    received.ok()
}

fn run(receiver: &Receiver<Watch>) {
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
        let first = match patience.map(|limit| receive_within(receiver, limit)) {
            Some(first) => first,
            None => match receiver.recv() {
                Ok(first) => Some(first),
                Err(_closed) => return,
            },
        };
        let news = first.is_some();
        // Only those that are here now, so that a flood of watches cannot put polling off.
        let rest = (0..receiver.len()).map_while(|_| receiver.try_recv().ok());
        first.into_iter().chain(rest).for_each(|watch| watches.add(watch));
        if delaying_exit(|| watches.poll()) || news {
            last_news = Instant::now();
        } else {
            hint::spin_loop();
        }
    }
}
