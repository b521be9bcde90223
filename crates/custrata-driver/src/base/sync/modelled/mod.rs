//! Stand-ins that loom schedules. Each has the name and the meaning of the real item.
//!
//! loom runs a model's threads in turn on one thread of the system, and switches only within its
//! own operations. A process runs one model, since statics are shared.

#![allow(missing_docs, missing_debug_implementations)]

pub(crate) mod channel;
mod clock;
mod locks;
pub mod thread;

use std::cell::Cell;
use std::ops::Deref;

pub use loom;
pub use loom::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering, fence};

pub use self::clock::Instant;
pub use self::locks::{Condvar, Mutex, MutexGuard, RwLock, RwLockReadGuard, RwLockWriteGuard};
pub use crate::modelled_thread_local as thread_local;

pub mod hint {
    pub use super::thread::yield_now as spin_loop;
}

#[derive(Debug, Default)]
pub struct AtomicBool(loom::sync::atomic::AtomicBool);

impl AtomicBool {
    pub fn new(value: bool) -> Self {
        Self(value.into())
    }

    /// Writes only if the value changes. loom would leave a needless write unordered against the
    /// next store, and let a waiter for a lock read it for ever.
    pub fn swap(&self, value: bool, order: Ordering) -> bool {
        self.0.compare_exchange(!value, value, order, Ordering::Relaxed).unwrap_or_else(|same| same)
    }
}

impl From<bool> for AtomicBool {
    fn from(value: bool) -> Self {
        Self::new(value)
    }
}

impl Deref for AtomicBool {
    type Target = loom::sync::atomic::AtomicBool;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

/// Each `get` counts as a write, so loom reports two that nothing orders.
pub struct UnsafeCell<T>(std::cell::UnsafeCell<T>, loom::cell::UnsafeCell<()>);

impl<T> UnsafeCell<T> {
    pub fn new(value: T) -> Self {
        Self(value.into(), loom::cell::UnsafeCell::new(()))
    }

    pub fn get(&self) -> *mut T {
        self.1.with_mut(|_| self.0.get())
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.0.get_mut()
    }
}

pub struct LocalKey<T: 'static>(pub &'static loom::thread::LocalKey<T>);

impl<T: Copy> LocalKey<Cell<T>> {
    pub fn get(&self) -> T {
        self.0.with(Cell::get)
    }

    pub fn set(&self, value: T) {
        self.replace(value);
    }

    pub fn replace(&self, value: T) -> T {
        self.0.with(|cell| cell.replace(value))
    }
}

#[doc(hidden)]
#[macro_export]
macro_rules! modelled_thread_local {
    ($($(#[$docs:meta])* $vis:vis static $name:ident: $type:ty = const $value:block;)*) => {$(
        $vis static $name: $crate::plumbing::sync::LocalKey<$type> = {
            $crate::plumbing::sync::loom::thread_local!(static KEY: $type = $value);
            $crate::plumbing::sync::LocalKey(&KEY)
        };
    )*};
}
