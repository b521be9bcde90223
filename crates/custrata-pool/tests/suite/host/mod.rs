//! The pinned and the pageable pool.

mod budgeted;
mod model;
mod pageable;
mod pinned;
