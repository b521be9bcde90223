//! A queue whose receiving thread starts on first need.

use std::sync::Arc;
use std::time::Duration;
use std::{mem, thread};

use crate::plumbing::sync::{Condvar, Mutex};

pub(super) struct Inbox<T> {
    state: Mutex<State<T>>,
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
        Arc::new(Self { state, changed: Condvar::new(), thread_name, receiver })
    }

    pub(super) fn send(self: &Arc<Self>, item: T) {
        self.state.lock().items.push(item);
        self.changed.notify_one();
        self.start();
    }

    /// False if the system has no thread to give. Items then wait for the next try.
    pub(super) fn start(self: &Arc<Self>) -> bool {
        let mut state = self.state.lock();
        if !state.started && !state.items.is_empty() {
            let inbox = self.clone();
            let builder = thread::Builder::new().name(self.thread_name.to_owned());
            match builder.spawn(move || (inbox.receiver)(&inbox)) {
                Ok(_) => state.started = true,
                Err(error) => tracing::warn!(%error, "cannot start {}", self.thread_name),
            }
            return state.started;
        }
        true
    }

    /// Takes all items, waiting for the first at most `patience`. `None` once there is nothing
    /// more to wait for without one.
    pub(super) fn receive(&self, patience: Option<Duration>) -> Option<Vec<T>> {
        let mut state = self.state.lock();
        match patience {
            Some(patience) if patience.is_zero() || !state.items.is_empty() => {}
            Some(patience) => _ = self.changed.wait_for(&mut state, patience),
            None => self.changed.wait_while(&mut state, |s| s.items.is_empty() && !s.closed),
        }
        (patience.is_some() || !state.items.is_empty()).then(|| mem::take(&mut state.items))
    }

    pub(super) fn close(&self) {
        self.state.lock().closed = true;
        self.changed.notify_one();
    }
}
