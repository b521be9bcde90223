//! The streams and the pool that serve one device.

use std::sync::{Arc, OnceLock};

use custrata_driver::plumbing::Resource;
use custrata_driver::{Context, ErrorKind, Result, Stream};
use custrata_pool::{DevicePool, OutOfMemory};

use super::data::Data;
use super::packer::Packer;

/// Uploads and downloads have a stream each, so that they overlap.
pub(crate) struct Link {
    pub(super) up: Stream,
    pub(super) down: Stream,
    pool: DevicePool,
    packer: OnceLock<Packer>,
}

impl Link {
    pub(crate) fn new(pool: &DevicePool) -> Result<Self> {
        let (up, down) = (pool.context().new_stream()?, pool.context().new_stream()?);
        let up = up.with_allocator(pool.reuse_first_allocator(&up)?);
        pool.context().prepare_batches();
        Ok(Self { up, down, pool: pool.without_leak_report(), packer: OnceLock::new() })
    }

    /// Loads the kernels on first need, which waits for running ones.
    pub(super) fn packer(&self) -> Result<&Packer> {
        match self.packer.get() {
            Some(packer) => Ok(packer),
            None => Packer::new(self.context()).map(|packer| self.packer.get_or_init(|| packer)),
        }
    }

    /// Loads the kernels now, at start-up. After a failure, the first packing tries again.
    pub(crate) fn prepare_packing(&self) {
        _ = self.packer();
    }

    /// An evicted replica's block, if the pool could have given that very block for `bytes`. Its
    /// record then orders the next transfer after its last uses.
    #[inline]
    pub(super) fn recycle(
        &self,
        evicted: Data,
        bytes: Option<usize>,
    ) -> Result<Arc<Resource>, Data> {
        match evicted {
            Data::Device(block)
                if Some(block.block().bytes) == bytes
                    && block.is_recyclable(self.up.allocator()) =>
            {
                Ok(block)
            }
            evicted => Err(evicted),
        }
    }

    /// Arrays come from the driver, which gets the memory of evicted buffers only by a trim.
    pub(super) fn retry_after_trim<T>(&self, allocate: impl Fn() -> Result<T>) -> Result<T> {
        allocate().or_else(|error| {
            let is_the_drivers =
                error.kind() == ErrorKind::OutOfMemory && error.detail::<OutOfMemory>().is_none();
            if is_the_drivers && self.pool.trim() > 0 { allocate() } else { Err(error) }
        })
    }

    #[inline]
    pub(crate) fn context(&self) -> &Context {
        self.up.context()
    }
}

/// Records an event after the stream's last copy. An event recorded on demand would also cover
/// later copies. A failure loses only overlap.
pub(super) fn record_event(stream: &Stream) {
    _ = stream.timeline().last_point().record_event();
}
