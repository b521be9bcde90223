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

/// The grid, the block and the shared memory of a launch. A `usize` converts to
/// [`for_elements`](Self::for_elements).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct LaunchConfig {
    pub(crate) shape: Shape,
    pub(crate) shared_bytes: usize,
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
        Self { shape: Shape::Exact { grid: grid.into(), block: block.into() }, shared_bytes: 0 }
    }

    /// At least one thread in x for each element, with a block size that suits the kernel. The
    /// kernel must check its index, as the last block may overhang.
    #[inline]
    pub fn for_elements(count: usize) -> Self {
        Self { shape: Shape::Elements(count), shared_bytes: 0 }
    }

    /// Dynamic shared memory for each block. The opt-in above 48 KiB is automatic.
    #[inline]
    pub fn shared_bytes(self, bytes: usize) -> Self {
        Self { shared_bytes: bytes, ..self }
    }
}

impl From<usize> for LaunchConfig {
    #[inline]
    fn from(count: usize) -> Self {
        Self::for_elements(count)
    }
}
