//! Handles. None is ever reused, so a stale handle is always refused.

use std::any::Any;
use std::collections::BTreeMap;
use std::ptr;
use std::sync::{Arc, OnceLock};

use custrata::Driver;
use custrata::plumbing::sync::{AtomicUsize, Ordering, RwLock};

use crate::status::{CUSTRATA_ERROR_INVALID_HANDLE, CUSTRATA_ERROR_SHUT_DOWN, Outcome, fail};

/// A device's streams, pools and storage.
pub enum custrata_runtime {}
/// A queue of GPU work, which runs in order. It belongs to its runtime.
pub enum custrata_stream {}
/// Bytes that a runtime keeps in whichever tier has room.
pub enum custrata_object {}

/// Ties a C handle type to the Rust value that it stands for.
pub(crate) trait HandleType {
    type Value: Any + Send + Sync;
    const NAME: &str;
}

struct Entry {
    value: Arc<dyn Any + Send + Sync>,
    /// The runtime's handle. Destroying the runtime removes this entry too.
    parent: Option<usize>,
}

static TABLE: RwLock<BTreeMap<usize, Entry>> = RwLock::new(BTreeMap::new());
/// Handles start far from every address and every small number, so that neither passes for one.
static NEXT: AtomicUsize = AtomicUsize::new(0xC057 << 48);
static DRIVER: OnceLock<Driver> = OnceLock::new();

/// Refuses a forked child, where our locks may be held for ever.
fn check_process() -> Outcome {
    if DRIVER.get().is_none_or(Driver::is_usable) {
        return Ok(());
    }
    let message = "the process is exiting, or was forked after it had used CUDA; fork first";
    fail(CUSTRATA_ERROR_SHUT_DOWN, message)
}

pub(crate) fn driver() -> Outcome<&'static Driver> {
    check_process()?;
    let driver = DRIVER.get().cloned().map_or_else(Driver::load, Ok);
    let driver = driver.map_err(custrata::Error::from)?;
    Ok(DRIVER.get_or_init(|| driver))
}

pub(crate) fn add<H: HandleType>(value: H::Value, parent: Option<usize>) -> *mut H {
    let number = NEXT.fetch_add(1, Ordering::Relaxed);
    TABLE.write().insert(number, Entry { value: Arc::new(value), parent });
    ptr::without_provenance_mut(number)
}

pub(crate) fn get<H: HandleType>(handle: *mut H) -> Outcome<Arc<H::Value>> {
    check_process()?;
    let found = TABLE.read().get(&handle.addr()).map(|entry| entry.value.clone());
    match found.map(Arc::downcast) {
        Some(Ok(value)) => Ok(value),
        Some(Err(_)) => refuse::<H, _>("is a handle of another type"),
        None if handle.is_null() => refuse::<H, _>("is null"),
        None => refuse::<H, _>("was destroyed, or is not a handle"),
    }
}

/// Takes a handle that [`get`] has accepted out of the table.
pub(crate) fn remove<H: HandleType>(handle: *mut H) -> Outcome {
    let removed = TABLE.write().remove(&handle.addr());
    removed.map_or_else(|| refuse::<H, _>("was destroyed by another thread"), |_| Ok(()))
}

pub(crate) fn remove_children(parent: usize) {
    let is_child = |_: &usize, entry: &mut Entry| entry.parent == Some(parent);
    // The values are dropped only after the table is unlocked.
    let _children: Vec<_> = TABLE.write().extract_if(.., is_child).collect();
}

fn refuse<H: HandleType, T>(reason: &str) -> Outcome<T> {
    fail(CUSTRATA_ERROR_INVALID_HANDLE, format!("the {} {reason}", H::NAME))
}
