//! The pinned and the pageable pool.

mod model;
mod pageable;
mod pinned;
