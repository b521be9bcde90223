//! What a launch is given, and what it reports.

use std::ops::Range;

/// One launch of a kernel.
#[derive(Clone, Copy, Debug)]
pub struct Launch<'a> {
    /// Blocks in x, y and z.
    pub grid: [u32; 3],
    /// Threads of a block in x, y and z: at most 1,024 in all.
    pub block: [u32; 3],
    /// Blocks of a cluster in x, y and z.
    pub cluster: [u32; 3],
    /// Dynamic shared memory of each block.
    pub shared_bytes: u32,
    /// The bytes of each parameter.
    pub arguments: &'a [Vec<u8>],
    /// The declared buffers. If a parameter points to the start of a buffer, addresses computed
    /// from that parameter must stay in the buffer.
    pub buffers: &'a [Range<u64>],
    /// For a cooperative launch, the address of 8 zero bytes in which its grid synchronises; else 0.
    pub workspace: u64,
    /// The device's multiprocessors.
    pub multiprocessors: u32,
    /// The most blocks that run at once.
    pub resident_blocks: usize,
    /// The most instructions that warps may run with no block finishing.
    pub step_limit: u64,
    /// Chooses the order in which warps and blocks take turns.
    pub seed: u64,
}

/// A read or a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Access {
    Read,
    Write,
}

/// What a launch declared about some memory. Going beyond it is reported, and the kernel goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Permission {
    Undeclared,
    Read,
    ReadWrite,
}

/// A range of global memory. The regions of one launch must not overlap.
#[derive(Clone, Debug)]
pub struct Region {
    /// The host's name for it.
    pub id: usize,
    /// Where the kernel finds it.
    pub addresses: Range<u64>,
    /// What the kernel may do there.
    pub permission: Permission,
}

/// The device around a kernel. Offsets count from the start of a [`Region`], and lie within it.
pub trait Host {
    /// The region that holds an address. A launch asks for each region once. An error's message
    /// completes a sentence such as "the thread reads 4 bytes at 0x10, ".
    fn map(&mut self, address: u64) -> Result<Region, Finding>;
    /// Copies bytes out of a region.
    fn read(&mut self, region: usize, offset: usize, into: &mut [u8]);
    /// Copies bytes into a region.
    fn write(&mut self, region: usize, offset: usize, from: &[u8]);
    /// The parts of a range that nothing wrote before the launch.
    fn unwritten(&mut self, region: usize, offsets: Range<usize>) -> Vec<Range<usize>>;
    /// Says at the end of the launch what it touched: merged ranges, a region's reads first.
    fn touched(&mut self, region: usize, offsets: Range<usize>, access: Access);
    /// The address of a variable, by its index in [`Module::variables`](crate::Module::variables).
    fn variable(&mut self, index: usize) -> Result<u64, Finding>;
    /// The four channels of a texture at a mipmap level. The layer, if any, is the last coordinate.
    fn sample(&mut self, texture: u64, at: &[f64], level: f32) -> Result<[u32; 4], Finding>;
    /// The address of `bytes` bytes of a surface, or `None` outside it, unless `clamps`. The first
    /// coordinate counts bytes, and the layer, if any, is the last.
    fn surface(
        &mut self,
        surface: u64,
        at: &[i32],
        bytes: usize,
        clamps: bool,
    ) -> Result<Option<u64>, Finding>;
    /// A thread ran `griddepcontrol.wait`.
    fn wait_for_previous(&mut self);
    /// Output of `printf`.
    fn print(&mut self, text: &str);
    /// A mistake after which the kernel goes on.
    fn report(&mut self, finding: Finding);
}

/// A mistake in a kernel, or the reason that it stopped.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Finding {
    /// What sort it is.
    pub kind: FindingKind,
    /// The thread, the line and what happened.
    pub message: String,
}

impl Finding {
    /// A finding with this message.
    pub fn new(kind: FindingKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }
}

/// The sorts of [`Finding`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FindingKind {
    /// An access outside its memory, or a stack that is too deep.
    OutOfBounds,
    /// An address that is not a multiple of the access's size.
    Misaligned,
    /// An access to freed memory.
    UseAfterFree,
    /// A texture or a surface that does not exist.
    StaleHandle,
    /// A read of global or shared memory that nothing wrote.
    UnwrittenRead,
    /// Two threads' accesses to the same bytes, at least one a write, that nothing orders.
    Race,
    /// An access beyond what the launch declared.
    BrokenContract,
    /// A barrier, or an instruction of a whole warp, that only some of its threads reach.
    DivergentBarrier,
    /// An instruction or a function that is not implemented, or is used wrongly.
    Unsupported,
    /// The kernel reached [`Launch::step_limit`].
    StepLimit,
    /// The kernel ran `trap`.
    Trap,
    /// An `assert` failed.
    Assert,
}
