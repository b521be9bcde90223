//! The pools of host memory, pinned and pageable.
//!
//! Both are a [`heap::Heap`], which takes segments from a [`heap::Source`] and keeps its books in
//! an [`arena::Arena`].

mod arena;
mod awaiting;
mod handle;
mod heap;
mod pageable;
mod pinned;
mod request;

pub(crate) mod exports {
    pub use super::pageable::{HostBuffer, HostPool, HostPoolBuilder};
    pub use super::pinned::{PinnedPool, PinnedPoolBuilder};
}
