//! The thread that finds out when work is done. It keeps a list of *watches*, each some fences and
//! a callback, and queries the oldest fence of each stream in a loop. It spins just after a watch
//! arrives or advances, and then sleeps for ever longer between rounds.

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

/// While a future or a closure waits for a watch, the poller yields instead of sleeping for this
/// long after the last activity.
const STAY_AWAKE: Duration = Duration::from_millis(1);
/// A sleep lasts the time since the last activity divided by this, up to `LONGEST_SLEEP`.
const SLEEP_DIVISOR: u32 = 8;
const AWAITED_SLEEP_DIVISOR: u32 = 64;
const LONGEST_SLEEP: Duration = Duration::from_millis(1);
/// After this many failed queries that are not faults, a watch ends with the error.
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
    /// Waited for one after another, from the last to the first.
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
                // Keep an error that leaves the work's state unknown over one that ends all work.
                if self.outcome.as_ref().err().is_none_or(crate::Error::ends_all_work) {
                    self.outcome = Err(error);
                }
                true
            }
        }
    }
}

/// For each sequence of fences, the watches by the position that they wait for. Only the first is
/// queried, so a round costs the same however many watches there are.
#[derive(Default)]
struct Watches {
    by_sequence: BTreeMap<u64, BTreeMap<(u64, u64), Watch>>,
    arrivals: u64,
    awaited: usize,
}

impl Watches {
    fn add(&mut self, watch: Watch) {
        self.awaited += usize::from(watch.is_awaited);
        self.enqueue(watch);
    }

    fn enqueue(&mut self, watch: Watch) {
        let Some((sequence, position)) = watch.fences.last().map(|fence| fence.position()) else {
            self.awaited -= usize::from(watch.is_awaited);
            return contain_panic(|| (watch.notify)(watch.outcome));
        };
        self.arrivals += 1;
        self.by_sequence.entry(sequence).or_default().insert((position, self.arrivals), watch);
    }

    /// Returns whether any watch advanced.
    fn poll(&mut self) -> bool {
        let mut advanced = Vec::new();
        self.by_sequence.retain(|_, watches| {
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
            self.enqueue(watch);
        }
        any
    }
}

/// The handle to the poller's thread. Once the handle is dropped, the thread ends with its last
/// watch.
pub(super) struct Poller {
    sender: Sender<Watch>,
    /// `None` once the thread has started.
    receiver: Mutex<Option<Arc<Receiver<Watch>>>>,
}

impl Poller {
    pub(super) fn new() -> Self {
        let (sender, receiver) = channel::unbounded();
        Self { sender, receiver: Mutex::new(Some(Arc::new(receiver))) }
    }

    /// If the thread cannot be started, the watch stays queued until a later call starts it.
    pub(super) fn send(&self, watch: Watch) {
        // Sending cannot fail: the receiver outlives the sender.
        _ = self.sender.send(watch);
        self.resume();
    }

    /// Starts the thread if watches are queued, and returns whether they will all be polled.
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
    let mut last_activity = Instant::now();
    loop {
        let timeout = match last_activity.elapsed() {
            idle if idle < SPIN => Some(Duration::ZERO),
            _ if watches.by_sequence.is_empty() => None,
            idle if idle < STAY_AWAKE && watches.awaited > 0 => {
                thread::yield_now();
                Some(Duration::ZERO)
            }
            idle if watches.awaited > 0 => Some((idle / AWAITED_SLEEP_DIVISOR).min(LONGEST_SLEEP)),
            idle => Some((idle / SLEEP_DIVISOR).min(LONGEST_SLEEP)),
        };
        let first = match timeout.map(|limit| receive_within(receiver, limit)) {
            Some(first) => first,
            None => match receiver.recv() {
                Ok(first) => Some(first),
                Err(_closed) => return,
            },
        };
        let has_new_watch = first.is_some();
        // Take only the watches that are queued now, so that a flood cannot delay polling.
        let rest = (0..receiver.len()).map_while(|_| receiver.try_recv().ok());
        first.into_iter().chain(rest).for_each(|watch| watches.add(watch));
        if delaying_exit(|| watches.poll()) || has_new_watch {
            last_activity = Instant::now();
        } else {
            hint::spin_loop();
        }
    }
}
