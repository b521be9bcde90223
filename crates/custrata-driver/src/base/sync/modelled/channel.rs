//! crossbeam's unbounded channel with one sender and one receiver, on loom's locks.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

pub use crossbeam_channel::RecvTimeoutError;
use crossbeam_channel::{RecvError, SendError, TryRecvError};

use super::{Condvar, Mutex};

struct Channel<T> {
    /// The items, and whether the sender is gone.
    state: Mutex<(VecDeque<T>, bool)>,
    changed: Condvar,
}

pub struct Sender<T>(Arc<Channel<T>>);
pub struct Receiver<T>(Arc<Channel<T>>);

pub fn unbounded<T>() -> (Sender<T>, Receiver<T>) {
    let channel = Arc::new(Channel { state: Mutex::default(), changed: Condvar::new() });
    (Sender(channel.clone()), Receiver(channel))
}

impl<T> Sender<T> {
    pub fn send(&self, item: T) -> Result<(), SendError<T>> {
        self.0.state.lock().0.push_back(item);
        self.0.changed.notify_one();
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.0.state.lock().0.is_empty()
    }
}

impl<T> Drop for Sender<T> {
    fn drop(&mut self) {
        self.0.state.lock().1 = true;
        self.0.changed.notify_one();
    }
}

impl<T> Receiver<T> {
    pub fn len(&self) -> usize {
        self.0.state.lock().0.len()
    }

    pub fn try_recv(&self) -> Result<T, TryRecvError> {
        let (items, is_closed) = &mut *self.0.state.lock();
        let error = if *is_closed { TryRecvError::Disconnected } else { TryRecvError::Empty };
        items.pop_front().ok_or(error)
    }

    pub fn recv(&self) -> Result<T, RecvError> {
        self.recv_timeout(Duration::MAX).map_err(|_| RecvError)
    }

    pub fn recv_timeout(&self, limit: Duration) -> Result<T, RecvTimeoutError> {
        let mut state = self.0.state.lock();
        let is_quiet =
            |(items, is_closed): &mut (VecDeque<T>, bool)| items.is_empty() && !*is_closed;
        self.0.changed.wait_while_for(&mut state, is_quiet, limit);
        let error =
            if state.1 { RecvTimeoutError::Disconnected } else { RecvTimeoutError::Timeout };
        state.0.pop_front().ok_or(error)
    }
}
