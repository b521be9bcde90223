//! The shape of a launch.

/// Extents in x, y and z. It converts from a number, a pair or a triple.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Dim3(pub(crate) [u32; 3]);

impl From<u32> for Dim3 {
    fn from(x: u32) -> Self {
        Self([x, 1, 1])
    }
}

impl From<(u32, u32)> for Dim3 {
    fn from((x, y): (u32, u32)) -> Self {
        Self([x, y, 1])
    }
}

impl From<(u32, u32, u32)> for Dim3 {
    fn from((x, y, z): (u32, u32, u32)) -> Self {
        Self([x, y, z])
    }
}

impl From<[u32; 3]> for Dim3 {
    fn from(extents: [u32; 3]) -> Self {
        Self(extents)
    }
}

impl From<Dim3> for [u32; 3] {
    fn from(extents: Dim3) -> Self {
        extents.0
    }
}

/// The grid, the block, the shared memory and the scheduling of a launch. A `usize` converts to
/// [`for_elements`](Self::for_elements).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct LaunchConfig {
    pub(crate) shape: Shape,
    pub(crate) shared_bytes: usize,
    pub(crate) scheduling: Scheduling,
}

/// How blocks are placed and when they start, beyond what a plain launch says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Scheduling {
    pub(crate) cooperative: bool,
    pub(crate) early_start: bool,
    pub(crate) cluster: Option<[u32; 3]>,
}

impl Scheduling {
    pub(crate) const PLAIN: Self = Self { cooperative: false, early_start: false, cluster: None };

    #[inline]
    pub(crate) fn is_plain(&self) -> bool {
        !(self.cooperative | self.early_start | self.cluster.is_some())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shape {
    Exact { grid: Dim3, block: Dim3 },
    Elements(usize),
}

impl LaunchConfig {
    /// `grid` blocks of `block` threads each.
    #[inline]
    pub fn new(grid: impl Into<Dim3>, block: impl Into<Dim3>) -> Self {
        Self::of(Shape::Exact { grid: grid.into(), block: block.into() })
    }

    /// At least one thread in x for each element, in blocks of the kernel's best
    /// [size](crate::Function::best_block_size). The kernel must check its index, as the last block
    /// or cluster may overhang.
    #[inline]
    pub fn for_elements(count: usize) -> Self {
        Self::of(Shape::Elements(count))
    }

    #[inline]
    fn of(shape: Shape) -> Self {
        Self { shape, shared_bytes: 0, scheduling: Scheduling::PLAIN }
    }

    /// Dynamic shared memory for each block. The opt-in above 48 KiB is automatic.
    #[inline]
    pub fn shared_bytes(self, bytes: usize) -> Self {
        Self { shared_bytes: bytes, ..self }
    }

    /// Runs all blocks at once, so that they can wait for each other. The grid has at most
    /// [`resident_blocks`](crate::Function::resident_blocks), or fewer in a green context.
    pub fn cooperative(mut self) -> Self {
        self.scheduling.cooperative = true;
        self
    }

    /// Groups the blocks into clusters, which must divide the grid. The opt-in above 8 blocks is
    /// automatic. It needs compute capability 9.0.
    pub fn cluster(mut self, blocks: impl Into<Dim3>) -> Self {
        self.scheduling.cluster = Some(blocks.into().0);
        self
    }

    /// Makes it a programmatic dependent launch: the kernel may start while the kernel before it
    /// still runs. It needs compute capability 9.0.
    ///
    /// This adds a safety condition to the launch. The kernel calls
    /// `cudaGridDependencySynchronize()` before it ends, and until then it only reads buffers that
    /// no unfinished work writes. Even a new buffer is not exempt: a pool may have handed out
    /// memory that the earlier kernel still uses.
    ///
    /// Before CUDA 12.3, a captured early start is a plain launch.
    pub fn early_start(mut self) -> Self {
        self.scheduling.early_start = true;
        self
    }
}

impl From<usize> for LaunchConfig {
    #[inline]
    fn from(count: usize) -> Self {
        Self::for_elements(count)
    }
}
