//! The pools of host memory, pinned and pageable.
//!
//! Both are a [`heap::Heap`], which takes segments from a [`heap::Source`] and accounts for
//! them in [`arenas::Arenas`].

mod arena;
mod arenas;
mod awaiting;
mod budget;
mod compaction;
mod handle;
mod heap;
mod pageable;
mod pinned;
mod request;

pub(crate) mod exports {
    #[doc(hidden)]
    pub use super::compaction::{Movable, Relocate};
    pub use super::pageable::{HostBuffer, HostPool, HostPoolBuilder};
    pub use super::pinned::{PinnedPool, PinnedPoolBuilder};
}
