//! Uploads of the tables that kernels read, which do not wait for the stream.

use std::sync::Arc;

use custrata_sys::{CUstream, CallError};

use crate::base::sync::Mutex;
use crate::core::extensions::{Extension, Teardown};
use crate::core::plain_allocator::PlainDevice;
use crate::core::tracking::{Block, Owner, Pending, Resource};
use crate::{Context, DeviceBuffer, Driver, ErrorKind, Result, Stream};

/// The driver queues an upload of up to 64 KiB of pageable memory without waiting for the stream,
/// until 4 MiB of them are queued.
pub(super) const WORDS_PER_UPLOAD: usize = (48 << 10) / size_of::<u64>();

/// A stream's memory for tables. Stream order lets each launch overwrite the table of the launch
/// before, so there is one buffer, or one for each thread that submits at the same time.
#[derive(Default)]
struct TableMemory(Mutex<Vec<DeviceBuffer<u64>>>);

impl Extension for TableMemory {}

/// The table memory of a context's default stream, which outlives that stream's handles. These are
/// bare blocks from `cuMemAlloc`, since a buffer would keep the context alive.
#[derive(Default)]
struct DefaultTableMemory(Mutex<Vec<Block>>);

impl Extension for DefaultTableMemory {
    unsafe fn free(&mut self, teardown: &Teardown<'_>) {
        for block in self.0.get_mut() {
            // SAFETY: the context is current, and by the caller's promise no work uses the block.
            teardown(&|driver| unsafe { driver.cuMemFree(block.address) });
        }
    }
}

/// Returns the default stream's table memory to its context.
struct DefaultStreamTables(Context);

// SAFETY: a released block is used again only on the default stream, and so after its earlier uses.
// The context frees it, and lives until that stream's work is done.
unsafe impl Owner for DefaultStreamTables {
    fn context(&self) -> &Context {
        &self.0
    }

    unsafe fn release(&self, block: Block, _: Pending) {
        self.0.extension::<DefaultTableMemory>().0.lock().push(block);
    }
}

/// # Safety
/// `owner` can release `block`, which is aligned device memory that only `pending` uses.
unsafe fn words_of(owner: impl Owner, block: Block, pending: Pending) -> DeviceBuffer<u64> {
    // SAFETY: by the caller's promise.
    unsafe {
        let resource = Resource::new(Arc::new(owner), block, pending);
        DeviceBuffer::from_resource(resource, block.bytes / size_of::<u64>())
    }
}

impl Stream {
    /// Lends at least `len` words of the stream's table memory, which comes from the driver and so
    /// counts against no pool's limit.
    pub(super) fn with_own_memory<R>(
        &self,
        len: usize,
        work: impl FnOnce(&mut DeviceBuffer<u64>) -> R,
    ) -> Result<R> {
        let _entered = self.context().enter()?;
        let bytes = len.max(WORDS_PER_UPLOAD).next_power_of_two().saturating_mul(size_of::<u64>());
        if self.is_default() {
            return Ok(work(&mut self.default_stream_memory(bytes)?));
        }
        let spares = &self.extension::<TableMemory>().0;
        let spare = spares.lock().pop().filter(|spare| spare.len() >= len);
        let allocate = || -> Result<_> {
            let block = self.context().alloc_without_waiting(bytes)?;
            // SAFETY: the block is new, and from `cuMemAlloc`.
            Ok(unsafe { words_of(PlainDevice(self.context().clone()), block, Pending::new()) })
        };
        let mut memory = spare.map_or_else(allocate, Ok)?;
        let outcome = work(&mut memory);
        spares.lock().push(memory);
        Ok(outcome)
    }

    /// At least `bytes` of table memory for this stream, which is the default stream.
    fn default_stream_memory(&self, bytes: usize) -> Result<DeviceBuffer<u64>> {
        let context = self.context();
        let mut spare = context.extension::<DefaultTableMemory>().0.lock().pop();
        if let Some(outgrown) = spare.take_if(|spare| spare.bytes < bytes) {
            // SAFETY: it is from `cuMemAlloc`, and only this stream's work so far has used it.
            drop(unsafe { words_of(PlainDevice(context.clone()), outgrown, self.now().into()) });
        }
        let block = spare.map_or_else(|| context.alloc_without_waiting(bytes), Ok)?;
        // SAFETY: the block is new, or its uses are earlier on this stream.
        Ok(unsafe { words_of(DefaultStreamTables(context.clone()), block, Pending::new()) })
    }

    /// Lends at least `len` words of device memory, for one submission and its upload.
    pub(crate) fn with_table_memory<R>(
        &self,
        len: usize,
        mut work: impl FnMut(&mut DeviceBuffer<u64>) -> Result<R>,
    ) -> Result<R> {
        match self.with_own_memory(len, &mut work) {
            // The stream's pool may hold all of the device's memory.
            Err(error) if error.kind() == ErrorKind::OutOfMemory => work(&mut self.alloc(len)?),
            outcome => outcome?,
        }
    }

    /// Lets `upload` queue copies from `words`, and keeps them for as long as the copies need them.
    pub(crate) fn with_upload_source(
        &self,
        words: Vec<u64>,
        upload: impl FnOnce(&[u64]) -> Result<()>,
    ) -> Result<()> {
        let outcome = upload(&words);
        if self.context().reads_in_place(words.as_ptr().addr() as u64) {
            self.context().device().cleanup().defer(self.now().into(), move || drop(words));
        }
        outcome
    }
}

/// # Safety
/// `words` are from [`Stream::with_upload_source`], and `to` has room for them until the copy is
/// done.
pub(crate) unsafe fn write_words(
    driver: &Driver,
    stream: CUstream,
    words: &[u64],
    mut to: u64,
) -> Result<(), CallError> {
    for piece in words.chunks(WORDS_PER_UPLOAD) {
        let (from, bytes) = (piece.as_ptr().expose_provenance() as u64, size_of_val(piece));
        // SAFETY: by the caller's promise.
        unsafe { driver.cuMemcpyAsync(to, from, bytes, stream) }?;
        to += bytes as u64;
    }
    Ok(())
}
