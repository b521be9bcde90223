//! The pools of host memory, pinned and pageable.
//!
//! Both are a [`pool::Core`], which takes segments from a [`pool::Source`] and cuts blocks from
//! them in [`arenas::Arenas`]. One lock guards all blocks of a pool. A freed block that GPU work
//! still uses is *pending*: it becomes free once a miss finds its work done, or is handed out
//! together with that work.

mod arena;
mod arenas;
mod awaiting;
mod budget;
mod compaction;
mod handle;
mod pageable;
mod pinned;
mod pool;
mod relocate;
mod request;

pub(crate) mod exports {
    pub use super::pageable::{HostBuffer, HostPool, HostPoolBuilder};
    pub use super::pinned::{PinnedPool, PinnedPoolBuilder};
    #[doc(hidden)]
    pub use super::relocate::{Movable, Relocate};
}
