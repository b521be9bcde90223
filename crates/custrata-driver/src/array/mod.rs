//! CUDA arrays, textures and surfaces.

pub(crate) mod exports {}

pub(crate) mod plumbing {}
