//! A device pool's settings.

use std::sync::Arc;

use custrata_driver::plumbing::sync::{Mutex, RwLock};
use custrata_driver::{Context, Result};

use super::chunk_allocator::ChunkAllocator;
use super::heaps::Heaps;
use super::hooks::Hooks;
use super::memory::Memory;
use super::report::LeakReport;
use super::{DevicePool, Pool, recording};
use crate::placement::UNIT;

/// The settings of a [`DevicePool`].
#[derive(Clone, Debug)]
#[must_use]
pub struct DevicePoolBuilder {
    context: Context,
    limit: Option<usize>,
    virtual_memory: Option<bool>,
    poison: bool,
    report_leaks: bool,
}

impl DevicePool {
    /// The byte that [poisoning](DevicePoolBuilder::poison) writes. Floats read it as NaN.
    pub const POISON: u8 = crate::hooks::POISON;

    /// Starts from no limit, and no checks.
    pub fn builder(context: &Context) -> DevicePoolBuilder {
        DevicePoolBuilder {
            context: context.clone(),
            limit: None,
            virtual_memory: None,
            poison: false,
            report_leaks: false,
        }
    }
}

impl DevicePoolBuilder {
    /// The most that the pool may reserve. See [`DevicePool::set_limit`].
    pub fn limit(self, bytes: impl Into<Option<usize>>) -> Self {
        Self { limit: bytes.into(), ..self }
    }

    /// Whether to map pages into one address range, where that works. Without it the pool is cut
    /// from plain allocations, and packs less tightly.
    ///
    /// The default is `CUSTRATA_VIRTUAL_MEMORY`, which is 0 or 1. If that is not set, it is on
    /// unless a visible device is no peer of this one.
    pub fn virtual_memory(self, virtual_memory: impl Into<Option<bool>>) -> Self {
        Self { virtual_memory: virtual_memory.into(), ..self }
    }

    /// Fills each freed block with [`DevicePool::POISON`] before it is used again, so that a
    /// kernel that keeps a stale pointer shows. It is slow, and meant for debugging.
    pub fn poison(self, poison: bool) -> Self {
        Self { poison, ..self }
    }

    /// When the last [`DevicePool`] handle is dropped, lists the blocks that still live, by label,
    /// on standard error.
    pub fn report_leaks(self, report_leaks: bool) -> Self {
        Self { report_leaks, ..self }
    }

    /// Makes the pool, which reserves nothing until it is first used.
    ///
    /// If `CUSTRATA_TRACE` names a file, the pool [records](DevicePool::record_trace) into it.
    pub fn build(self) -> Result<DevicePool> {
        let Self { context, limit, .. } = self;
        let memory = Arc::new(Memory::new(&context, self.virtual_memory, limit)?);
        let chunks = ChunkAllocator::new(memory.clone(), limit);
        let heaps = Heaps { ceiling: chunks.ceiling(), ..Heaps::default() };
        let pool = Arc::new(Pool {
            hooks: Hooks::new(self.poison.then(|| context.new_stream()).transpose()?),
            chunks: Mutex::new(chunks),
            trimming: RwLock::default(),
            heaps: Mutex::new(heaps),
            labels: Mutex::default(),
            memory,
            context,
        });
        if let Some(recorder) = recording::from_environment()? {
            pool.hooks.add_recorder(recorder);
        }
        let _leak_report = self.report_leaks.then(|| Arc::new(LeakReport(pool.clone())));
        Ok(DevicePool { _leak_report, pool, label: 0, alignment: UNIT })
    }
}
