//! The kernels of `kernels.cu`.

pub const PTX: &str = include_str!("kernels.ptx");
