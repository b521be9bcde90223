//! Runs data larger than the GPU, through device, pinned, pageable and disk tiers.

#[doc(hidden)]
pub mod disk;
mod policy;
