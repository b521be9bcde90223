//! What the two pools' handles and builders have in common.

use std::fmt;
use std::sync::Arc;

use custrata_driver::Result;
use custrata_driver::plumbing::{Block, Pending};

use super::heap::{Heap, Source};
use super::request::{Account, Options};
use crate::hooks::report_leaks;

/// No machine has this much memory, so a larger budget bounds nothing.
const LARGEST_BUDGET: usize = usize::MAX >> 16;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Settings {
    pub(super) limit: Option<usize>,
    pub(super) poison: bool,
    pub(super) report_leaks: bool,
}

/// A heap, and what to add to each request. Its blocks keep it alive.
pub(super) struct Client<S: Source> {
    pub(super) heap: Arc<Heap<S>>,
    pub(super) options: Options,
    share: Option<Arc<BudgetShare<S>>>,
}

impl<S: Source> Client<S> {
    #[inline]
    pub(super) fn allocate_block(&self, bytes: usize) -> Result<(Block, Pending)> {
        self.heap.allocate(bytes, self.options)
    }
}

/// One storage's part of a heap's budget, which counts for as long as this lives.
struct BudgetShare<S: Source> {
    heap: Arc<Heap<S>>,
    bytes: usize,
}

impl<S: Source> Drop for BudgetShare<S> {
    fn drop(&mut self) {
        self.heap.update_budget(|sum| sum.saturating_sub(self.bytes));
    }
}

/// A user's hold on a pool.
pub(super) struct Handle<S: Source> {
    pub(super) client: Arc<Client<S>>,
    leak_report: Option<Arc<LeakReport<S>>>,
}

impl<S: Source> Handle<S> {
    pub(super) fn new(source: S, settings: Settings) -> Self {
        let heap = Arc::new(Heap::new(source, settings));
        let leak_report = settings.report_leaks.then(|| Arc::new(LeakReport(heap.clone())));
        let client = Arc::new(Client { heap, options: Options::default(), share: None });
        Self { client, leak_report }
    }

    pub(super) fn heap(&self) -> &Heap<S> {
        &self.client.heap
    }

    pub(super) fn with(&self, options: Options) -> Self {
        self.with_share(options, self.client.share.clone())
    }

    pub(super) fn budgeted(&self, bytes: usize) -> Self {
        if !(1..=LARGEST_BUDGET).contains(&bytes) {
            return self.clone();
        }
        self.heap().update_budget(|sum| sum.saturating_add(bytes));
        let share = Arc::new(BudgetShare { heap: self.client.heap.clone(), bytes });
        self.with_share(Options { account: Account::Budgeted, ..self.client.options }, Some(share))
    }

    fn with_share(&self, options: Options, share: Option<Arc<BudgetShare<S>>>) -> Self {
        let client = Arc::new(Client { heap: self.client.heap.clone(), options, share });
        Self { client, leak_report: self.leak_report.clone() }
    }
}

impl<S: Source> Clone for Handle<S> {
    fn clone(&self) -> Self {
        Self { client: self.client.clone(), leak_report: self.leak_report.clone() }
    }
}

impl<S: Source> fmt::Debug for Handle<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.heap().stats().fmt(f)
    }
}

/// Shared by a pool's handles, so that it is dropped with the last.
struct LeakReport<S: Source>(Arc<Heap<S>>);

impl<S: Source> Drop for LeakReport<S> {
    fn drop(&mut self) {
        report_leaks(S::NAME, &self.0.labels());
    }
}

/// The methods of a builder that has `settings`.
macro_rules! builder_methods {
    () => {
        /// The most that the pool may reserve. By default only the system limits it.
        pub fn limit(mut self, bytes: impl Into<Option<usize>>) -> Self {
            self.settings.limit = bytes.into();
            self
        }

        /// Fills each freed block with `0xFF` bytes before it is used again, so that code that
        /// keeps a stale pointer shows. It is slow, and meant for debugging.
        pub fn poison(mut self, poison: bool) -> Self {
            self.settings.poison = poison;
            self
        }

        /// When the pool's last handle is dropped, lists the blocks that still live, by label, on
        /// standard error.
        pub fn report_leaks(mut self, report_leaks: bool) -> Self {
            self.settings.report_leaks = report_leaks;
            self
        }
    };
}

/// The methods of a pool that wraps a [`Handle`].
macro_rules! pool_methods {
    () => {
        /// The same pool, through a handle that labels its blocks. Labels show in errors and
        /// reports.
        #[must_use]
        pub fn labelled(&self, label: &str) -> Self {
            Self(self.0.with(self.0.client.options.labelled(self.0.heap().label_id(label))))
        }

        /// The same pool, through a handle that aligns its blocks to `bytes`: a power of two, up
        /// to 2 MiB. Every block is aligned to at least 256, and from 64 KiB up to 4,096.
        pub fn aligned(&self, bytes: usize) -> Result<Self> {
            Ok(Self(self.0.with(self.0.client.options.aligned(bytes)?)))
        }

        /// The pool's figures. It makes no driver call.
        pub fn stats(&self) -> $crate::Stats {
            self.0.heap().stats()
        }

        /// The live blocks, summed by label, largest first.
        pub fn labels(&self) -> Vec<$crate::LabelUsage> {
            self.0.heap().labels()
        }

        /// The most that the pool may reserve.
        pub fn limit(&self) -> Option<usize> {
            self.0.heap().limit()
        }

        /// Changes the limit. What is over it goes back to the system as it becomes free.
        pub fn set_limit(&self, bytes: impl Into<Option<usize>>) {
            self.0.heap().set_limit(bytes.into());
        }

        /// The same pool, through a handle for a storage tier with a budget of `bytes`. The pool
        /// reserves at most 9/8 of that and 16 MiB for the handle's blocks, as far as its
        /// relocators can move them. A budget of 0 or `usize::MAX` changes nothing.
        #[doc(hidden)]
        #[must_use]
        pub fn budgeted(&self, bytes: usize) -> Self {
            Self(self.0.budgeted(bytes))
        }

        /// The same pool, through the handle that a relocator takes new blocks from.
        #[doc(hidden)]
        #[must_use]
        pub fn relocating(&self) -> Self {
            Self(self.0.with(self.0.client.options.relocating()))
        }

        /// Adds an owner of budgeted blocks, which is asked to move them for as long as it lives.
        #[doc(hidden)]
        pub fn add_relocator(&self, relocator: std::sync::Weak<dyn $crate::Relocate>) {
            self.0.heap().add_relocator(relocator);
        }

        /// Adds a last resort, which is asked for as long as it lives.
        #[doc(hidden)]
        pub fn add_reclaimer(&self, reclaimer: std::sync::Weak<dyn $crate::Reclaim>) {
            self.0.heap().reclaimers.add(reclaimer);
        }
    };
}

pub(super) use {builder_methods, pool_methods};
