//! What the two pools' handles and builders have in common.

use std::fmt;
use std::sync::Arc;

use custrata_driver::Result;
use custrata_driver::plumbing::{Block, Pending};

use super::pool::{Core, Settings, Source};
use super::request::{ArenaKind, Options};
use crate::hooks::report_leaks;

/// No machine has this much memory, so a larger budget bounds nothing.
const LARGEST_BUDGET: usize = usize::MAX >> 16;

/// A pool, and what to add to each request. Its blocks keep it alive.
pub(super) struct HostClient<S: Source> {
    pub(super) core: Arc<Core<S>>,
    pub(super) options: Options,
    share: Option<Arc<BudgetShare<S>>>,
}

impl<S: Source> HostClient<S> {
    #[inline]
    pub(super) fn allocate_block(&self, bytes: usize) -> Result<(Block, Pending)> {
        self.core.allocate(bytes, self.options)
    }
}

/// One storage's part of a pool's budget, which counts for as long as this lives.
struct BudgetShare<S: Source> {
    core: Arc<Core<S>>,
    bytes: usize,
}

impl<S: Source> Drop for BudgetShare<S> {
    fn drop(&mut self) {
        self.core.update_budget(|sum| sum.saturating_sub(self.bytes));
    }
}

/// What a public pool type wraps.
pub(super) struct PoolHandle<S: Source> {
    pub(super) client: Arc<HostClient<S>>,
    leak_report: Option<Arc<HostLeakReport<S>>>,
}

impl<S: Source> PoolHandle<S> {
    pub(super) fn new(source: S, settings: Settings) -> Self {
        let core = Arc::new(Core::new(source, settings));
        let leak_report = settings.report_leaks.then(|| Arc::new(HostLeakReport(core.clone())));
        let client = Arc::new(HostClient { core, options: Options::default(), share: None });
        Self { client, leak_report }
    }

    pub(super) fn core(&self) -> &Core<S> {
        &self.client.core
    }

    pub(super) fn with(&self, options: Options) -> Self {
        self.with_share(options, self.client.share.clone())
    }

    pub(super) fn budgeted(&self, bytes: usize) -> Self {
        if !(1..=LARGEST_BUDGET).contains(&bytes) {
            return self.clone();
        }
        self.core().update_budget(|sum| sum.saturating_add(bytes));
        let share = Arc::new(BudgetShare { core: self.client.core.clone(), bytes });
        self.with_share(Options { kind: ArenaKind::Budgeted, ..self.client.options }, Some(share))
    }

    fn with_share(&self, options: Options, share: Option<Arc<BudgetShare<S>>>) -> Self {
        let client = Arc::new(HostClient { core: self.client.core.clone(), options, share });
        Self { client, leak_report: self.leak_report.clone() }
    }
}

impl<S: Source> Clone for PoolHandle<S> {
    fn clone(&self) -> Self {
        Self { client: self.client.clone(), leak_report: self.leak_report.clone() }
    }
}

impl<S: Source> fmt::Debug for PoolHandle<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.core().stats().fmt(f)
    }
}

/// Shared by a pool's handles, so that it is dropped with the last.
struct HostLeakReport<S: Source>(Arc<Core<S>>);

impl<S: Source> Drop for HostLeakReport<S> {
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

/// The methods of a pool that wraps a [`PoolHandle`].
macro_rules! pool_methods {
    () => {
        /// The same pool, through a handle that labels its blocks. Labels show in errors and
        /// reports.
        #[must_use]
        pub fn labelled(&self, label: &str) -> Self {
            Self(self.0.with(self.0.client.options.labelled(self.0.core().label_id(label))))
        }

        /// The same pool, through a handle that aligns its blocks to `bytes`: a power of two, up
        /// to 2 MiB. Every block is aligned to at least 256, and from 64 KiB up to 4,096.
        pub fn aligned(&self, bytes: usize) -> Result<Self> {
            Ok(Self(self.0.with(self.0.client.options.aligned(bytes)?)))
        }

        /// The pool's figures. It makes no driver call.
        pub fn stats(&self) -> $crate::Stats {
            self.0.core().stats()
        }

        /// The live blocks, summed by label, largest first.
        pub fn labels(&self) -> Vec<$crate::LabelUsage> {
            self.0.core().labels()
        }

        /// The most that the pool may reserve.
        pub fn limit(&self) -> Option<usize> {
            self.0.core().limit()
        }

        /// Changes the limit. What is over it goes back to the system as it becomes free.
        pub fn set_limit(&self, bytes: impl Into<Option<usize>>) {
            self.0.core().set_limit(bytes.into());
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

        /// Adds an owner of budgeted blocks, which compaction asks to move them.
        #[doc(hidden)]
        pub fn add_relocator(&self, relocator: std::sync::Weak<dyn $crate::Relocate>) {
            self.0.core().add_relocator(relocator);
        }

        /// Adds a reclaimer, which the pool asks to free memory before it fails.
        #[doc(hidden)]
        pub fn add_reclaimer(&self, reclaimer: std::sync::Weak<dyn $crate::Reclaim>) {
            self.0.core().reclaimers.add(reclaimer);
        }
    };
}

pub(super) use {builder_methods, pool_methods};
