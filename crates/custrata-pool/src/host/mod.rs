//! The pools of host memory, pinned and pageable.
//!
//! Both are a [`heap::Heap`], which takes segments from a [`heap::Source`] and keeps its books in
//! an [`arena::Arena`].

mod arena;
mod heap;
mod pageable;
mod pinned;
mod request;

pub(crate) mod exports {
    pub use super::pageable::{HostBuffer, HostPool, HostPoolBuilder};
    pub use super::pinned::{PinnedPool, PinnedPoolBuilder};
}

/// The methods that both pools have. Each is a handle with a `heap` and `options`.
macro_rules! pool_methods {
    () => {
        /// A handle to the same pool, whose blocks are counted under `label`.
        pub fn labelled(&self, label: &str) -> Self {
            self.with_options(Options { label: self.heap().label_id(label), ..self.options() })
        }

        /// A handle to the same pool, whose blocks start at a multiple of `alignment`, which must
        /// be a power of two. Blocks are aligned to 256 bytes anyway, and from 64 KiB to 4,096.
        pub fn aligned(&self, alignment: usize) -> Result<Self> {
            Ok(self.with_options(self.options().aligned(alignment)?))
        }

        /// The pool's figures.
        pub fn stats(&self) -> Stats {
            self.heap().stats()
        }

        /// The live blocks by label, largest first.
        pub fn labels(&self) -> Vec<LabelUsage> {
            self.heap().labels()
        }

        /// The most that the pool may reserve.
        pub fn limit(&self) -> Option<usize> {
            self.heap().limit()
        }

        /// Changes the limit. What is over it goes back to the system as it becomes free.
        pub fn set_limit(&self, bytes: impl Into<Option<usize>>) {
            self.heap().set_limit(bytes.into());
        }
    };
}
use pool_methods;
