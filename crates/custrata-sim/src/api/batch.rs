//! Batched copies.
