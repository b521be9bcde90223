//! The one place that locks, atomics, background threads and their clock come from, so that
//! `--cfg custrata_loom` can hand them all to the model checker.

#[cfg(custrata_loom)]
mod modelled;

#[cfg(not(custrata_loom))]
mod native {
    pub use std::cell::UnsafeCell;
    pub use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering, fence};
    pub use std::time::Instant;
    pub use std::{hint, thread, thread_local};

    pub(crate) use crossbeam_channel as channel;
    pub use parking_lot::{Condvar, Mutex, MutexGuard, RwLock, RwLockReadGuard, RwLockWriteGuard};
}

#[cfg(custrata_loom)]
pub use self::modelled::*;
#[cfg(not(custrata_loom))]
pub use self::native::*;
