//! Writes by code that the storage cannot see.

/// Tells whether another library has changed a replica that it was lent for reading.
pub trait WriteCheck: Send + Sync {
    /// The answer if it is known already. It never blocks.
    fn poll(&self) -> Option<bool>;

    /// The answer; true if it cannot be found. It runs on any thread, outside the storage's lock,
    /// perhaps more than once, and may neither acquire stored objects nor allocate from their pools.
    fn wait(&self) -> bool;
}
