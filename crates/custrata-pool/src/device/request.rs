//! What a caller asks the pool for.

/// A block's size, alignment and label.
#[derive(Clone, Copy, Debug)]
pub(super) struct Request {
    pub(super) bytes: usize,
    /// The bytes, rounded up for placement.
    pub(super) len: u64,
    pub(super) alignment: u64,
    pub(super) label: u32,
}
