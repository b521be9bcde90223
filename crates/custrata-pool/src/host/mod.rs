//! The pinned and the pageable pool.

pub(crate) mod exports {}
