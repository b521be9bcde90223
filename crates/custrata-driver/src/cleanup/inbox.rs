//! A queue whose receiving thread starts on first need.

use std::sync::Arc;
use std::time::Duration;
use std::{io, mem};

use crate::plumbing::sync::{AtomicBool, Condvar, Mutex, Ordering, thread};

pub(super) struct Inbox<T> {
    state: Mutex<State<T>>,
    /// Lets the receiver spin without the lock, which would hold senders up.
    has_items: AtomicBool,
    changed: Condvar,
    thread_name: &'static str,
    receiver: fn(&Self),
}

struct State<T> {
    items: Vec<T>,
    started: bool,
    closed: bool,
}

impl<T: Send + 'static> Inbox<T> {
    pub(super) fn new(thread_name: &'static str, receiver: fn(&Self)) -> Arc<Self> {
        let state = Mutex::new(State { items: Vec::new(), started: false, closed: false });
        let has_items = AtomicBool::new(false);
        Arc::new(Self { state, has_items, changed: Condvar::new(), thread_name, receiver })
    }

    pub(super) fn send(self: &Arc<Self>, item: T) {
        let mut state = self.state.lock();
        state.items.push(item);
        let started = state.started;
        drop(state);
        self.has_items.store(true, Ordering::Release);
        self.changed.notify_one();
        if !started {
            self.start_if_needed();
        }
    }

    /// False if the system has no thread to give. Items then wait for the next try.
    pub(super) fn start_if_needed(self: &Arc<Self>) -> bool {
        let is_needed = !self.state.lock().items.is_empty();
        let warn = |error: &_| tracing::warn!(%error, "cannot start {}", self.thread_name);
        !is_needed || self.start().inspect_err(warn).is_ok()
    }

    pub(super) fn start(self: &Arc<Self>) -> io::Result<()> {
        let mut state = self.state.lock();
        if !state.started {
            let inbox = self.clone();
            let builder = thread::Builder::new().name(self.thread_name.to_owned());
            builder.spawn(move || (inbox.receiver)(&inbox))?;
            state.started = true;
        }
        Ok(())
    }

    /// Takes all items, waiting for the first at most `patience`. `None` once there is nothing
    /// more to wait for without one.
    pub(super) fn receive(&self, patience: Option<Duration>) -> Option<Vec<T>> {
        if patience == Some(Duration::ZERO) && !self.has_items.load(Ordering::Acquire) {
            return Some(Vec::new());
        }
        let mut state = self.state.lock();
        match patience {
            Some(patience) if patience.is_zero() || !state.items.is_empty() => {}
            Some(patience) => _ = self.changed.wait_for(&mut state, patience),
            None => self.changed.wait_while(&mut state, |s| s.items.is_empty() && !s.closed),
        }
        self.has_items.store(false, Ordering::Release);
        (patience.is_some() || !state.items.is_empty()).then(|| mem::take(&mut state.items))
    }

    pub(super) fn close(&self) {
        self.state.lock().closed = true;
        self.changed.notify_one();
    }
}
