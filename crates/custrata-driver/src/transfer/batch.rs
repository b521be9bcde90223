//! Many copies in one call.

use std::sync::Arc;

use custrata_sys::{CUmemcpyAttributes, CUmemcpySrcAccessOrder, CUstream, CallError};

use super::gather::{
    FEWEST_COPIES, GatherKernel, Side, SideLookup, WORDS_PER_COPY, kernel_is_faster,
};
use super::table_upload::WORDS_PER_UPLOAD;
use crate::core::observe::Work;
use crate::core::tracking::{Block, Resource, Use};
use crate::{Driver, LengthMismatch, Pod, Result, Slice, SliceMut, Stream, ViewMut};

/// The driver prepares a whole call before it starts any of it. With several calls, the link
/// carries one while the next is prepared.
const COPIES_PER_CALL: usize = 256;

/// The most copies to reserve space for. An iterator's length is only a hint, and its copies may
/// all be empty.
const MOST_RESERVED: usize = 4096;

/// One copy of a batch, in the unified address space.
#[derive(Clone, Copy)]
struct RawCopy<'a> {
    from: u64,
    to: u64,
    bytes: usize,
    /// The resources of the source and of the destination.
    resources: [&'a Arc<Resource>; 2],
}

impl Stream {
    /// Copies each source to its destination, which must be equally long. For many small copies
    /// this is much faster than a [`Stream::copy`] each.
    ///
    /// The copies run in any order; the borrows make sure that none depends on another. If one
    /// pair is refused, none is copied.
    pub fn copy_batch<'a, T: Pod>(
        &self,
        pairs: impl IntoIterator<Item = (Slice<'a, T>, SliceMut<'a, T>)>,
    ) -> Result<()> {
        let pairs = pairs.into_iter();
        let mut batch = Batch::with_capacity(pairs.size_hint().0.min(MOST_RESERVED));
        for (from, to) in pairs {
            LengthMismatch::check(from.len(), to.len())?;
            batch.push(from, to);
        }
        batch.submit(self)
    }
}

/// Copies, and the buffers that they use.
struct Batch<'a> {
    copies: Vec<RawCopy<'a>>,
    uses: Vec<Use<'a>>,
}

impl<'a> Batch<'a> {
    fn with_capacity(pairs: usize) -> Self {
        Self { copies: Vec::with_capacity(pairs), uses: Vec::with_capacity(2 * pairs) }
    }

    #[inline]
    fn push<T: Pod>(&mut self, from: Slice<'a, T>, to: SliceMut<'a, T>) {
        let (read, write, bytes) = (from.as_use(), to.as_use(), from.bytes());
        // The parts of one buffer usually follow each other, and need only one use.
        let last = self.copies.last().map(|last| last.resources);
        for (end, used) in [read, write].into_iter().enumerate() {
            if !last.is_some_and(|last| Arc::ptr_eq(last[end], used.resource)) {
                self.uses.push(used);
            }
        }
        if bytes > 0 {
            let (from, to) = (from.unified_address(), to.unified_address());
            self.copies.push(RawCopy {
                from,
                to,
                bytes,
                resources: [read.resource, write.resource],
            });
        }
    }

    fn submit(self, stream: &Stream) -> Result<()> {
        let Self { copies, uses } = self;
        // Enter the context once, or each call below would push and pop it.
        let _entered = stream.context().enter()?;
        let describe =
            || Work::Copy { name: "copy batch", bytes: copies.iter().map(|c| c.bytes).sum() };
        if let Some((kernel, words, rest)) = divide(stream, &copies)
            && let Ok(outcome) = stream.with_own_memory(WORDS_PER_UPLOAD, |table| {
                let (table, mut uses) = (table.as_slice_mut(), uses.clone());
                uses.push(table.as_use());
                stream.with_upload_source(words, |words| {
                    // SAFETY: each range lies in one of the uses, and no destination is borrowed
                    // twice. `divide` gives the kernel only copies that it is faster for.
                    stream.submit_as(describe, &uses, |driver, raw| unsafe {
                        kernel.submit(driver, raw, words, table.address())?;
                        submit_to_driver(stream, raw, &rest)
                    })
                })
            })
        {
            return outcome;
        }
        // SAFETY: each range lies in one of the uses, and no destination is borrowed twice.
        stream
            .submit_as(describe, &uses, |_, raw| unsafe { submit_to_driver(stream, raw, &copies) })
    }
}

/// The gather kernel, its table, and the copies that are left, if enough of them suit it.
fn divide<'a, 'b>(
    stream: &'a Stream,
    copies: &[RawCopy<'b>],
) -> Option<(&'a GatherKernel, Vec<u64>, Vec<RawCopy<'b>>)> {
    // A graph could not keep the table, which the stream's next batch overwrites.
    if copies.len() < FEWEST_COPIES || stream.is_capturing() {
        return None;
    }
    let [mut sources, mut targets] = [(); 2].map(|()| SideLookup::new(stream.context()));
    let (mut words, mut rest) = (Vec::with_capacity(copies.len() * WORDS_PER_COPY), Vec::new());
    for &copy in copies {
        let RawCopy { from, to, bytes, resources: [source, target] } = copy;
        let mut sides = || sources.side_of(source).zip(targets.side_of(target));
        let crosses =
            |(source, target)| source != target && kernel_is_faster(from, to, bytes, target);
        // Test the length first, since looking up the sides can cost a driver call.
        if kernel_is_faster(from, to, bytes, Side::Device) && sides().is_some_and(crosses) {
            let for_kernels = |at: u64, it: &Block| at - it.address + it.device_address;
            let (from, to) = (for_kernels(from, source.block()), for_kernels(to, target.block()));
            words.extend([from, to, bytes as u64]);
        } else {
            rest.push(copy);
        }
    }
    let is_worthwhile = copies.len() - rest.len() >= FEWEST_COPIES;
    Some((is_worthwhile.then(|| stream.gather_kernel())??, words, rest))
}

/// # Safety
/// As for [`submit_batch`], within a submission to `stream`, whose handle is `raw`.
unsafe fn submit_to_driver(
    stream: &Stream,
    raw: CUstream,
    copies: &[RawCopy<'_>],
) -> Result<(), CallError> {
    let driver = stream.context().driver();
    let batches = driver.prototypes().cuMemcpyBatchAsync.is_some()
        && !stream.is_capturing()
        && !stream.is_default();
    let per_call = if batches { COPIES_PER_CALL } else { 1 };
    // SAFETY: by the caller's promise.
    copies.chunks(per_call).try_for_each(|copies| unsafe {
        match copies {
            [only] => driver.cuMemcpyAsync(only.to, only.from, only.bytes, raw),
            _ => submit_batch(driver, raw, copies),
        }
    })
}

/// # Safety
/// The ranges are valid until the copies are done, and no copy depends on another.
unsafe fn submit_batch(
    driver: &Driver,
    stream: CUstream,
    copies: &[RawCopy<'_>],
) -> Result<(), CallError> {
    let (mut targets, mut sources, mut sizes): (Vec<_>, Vec<_>, Vec<_>) =
        copies.iter().map(|copy| (copy.to, copy.from, copy.bytes)).collect();
    let mut attributes = CUmemcpyAttributes {
        srcAccessOrder: CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
        ..Default::default()
    };
    let (mut first_copy, mut failed_copy) = (0, 0);
    // SAFETY: the three arrays are equally long, and the one attribute covers them all.
    unsafe {
        driver.cuMemcpyBatchAsync(
            targets.as_mut_ptr(),
            sources.as_mut_ptr(),
            sizes.as_mut_ptr(),
            sizes.len(),
            &raw mut attributes,
            &raw mut first_copy,
            1,
            &raw mut failed_copy,
            stream,
        )
    }
}
