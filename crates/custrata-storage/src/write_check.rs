//! Writes by code that the storage cannot see.

/// Tells the storage whether outside code has written an object's memory, for
/// [`PinGuard::mark_dirty_if`](crate::PinGuard::mark_dirty_if). It might compare two checksums.
///
/// Both methods run on any thread, perhaps more than once. They may neither acquire stored objects
/// nor allocate from the storage's pools.
pub trait WriteCheck: Send + Sync {
    /// Whether the memory was written, or `None` if that is not known yet. It must not block.
    fn poll(&self) -> Option<bool>;

    /// Whether the memory was written, blocking until that is known. If it cannot be known, return
    /// true, which costs only a write-back. A panic counts as true.
    fn wait(&self) -> bool;
}
