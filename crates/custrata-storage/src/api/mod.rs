//! What users call.

pub(crate) mod acquire;
pub(crate) mod builder;
pub(crate) mod objects;
pub(crate) mod storage;
#[cfg(any(feature = "npy", feature = "safetensors"))]
pub(crate) mod tensors;
