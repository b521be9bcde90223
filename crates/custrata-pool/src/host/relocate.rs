//! What [compaction](super::compaction) asks of the owners of blocks.

use std::sync::Weak;

/// A block that its owner could move.
#[derive(Clone, Copy, Debug)]
pub struct Movable {
    /// Where the block starts.
    pub address: u64,
    /// The size that was asked for.
    pub bytes: usize,
    /// For the owner's own use.
    pub id: u32,
}

/// Owns budgeted blocks, and can replace them with copies.
pub trait Relocate: Send + Sync {
    /// The blocks that nothing holds now.
    fn movable(&self) -> Vec<Movable>;

    /// Replaces a block with a copy from a `relocating` handle, and returns what owns the old one.
    /// `None` if the block is now in use, or has been freed.
    fn relocate(&self, block: Movable) -> Option<Box<dyn Send>>;
}

/// The state that one compaction leaves for the next.
#[derive(Default)]
pub(super) struct Compactor {
    pub(super) relocators: Vec<Weak<dyn Relocate>>,
    /// The bytes to be asked for before the next scan.
    pub(super) backoff_bytes: usize,
}
