//! Many copies in one call.

use std::sync::Arc;

use custrata_sys::{CUmemcpyAttributes, CUmemcpySrcAccessOrder, CUstream, CallError};

use crate::observe::Work;
use crate::tracking::Use;
use crate::{Driver, LengthMismatch, Pod, Result, Slice, SliceMut, Stream};

/// The driver prepares a whole call before it starts any of it. With several calls, the link
/// carries one while the next is prepared.
const COPIES_PER_CALL: usize = 256;

/// One copy of a batch, in the unified address space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawCopy {
    /// The source.
    pub from: u64,
    /// The destination.
    pub to: u64,
    /// It may be 0.
    pub bytes: usize,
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
        let (mut copies, mut reads, mut writes) = (Vec::new(), Vec::new(), Vec::new());
        for (from, to) in pairs {
            LengthMismatch::check(from.len(), to.len())?;
            reads.push(from.as_use());
            writes.push(to.as_use());
            let bytes = from.bytes();
            copies.push(RawCopy { from: from.unified_address(), to: to.unified_address(), bytes });
        }
        let mut uses = [reads, writes].concat();
        uses.dedup_by_key(|used| (Arc::as_ptr(used.resource), used.access));
        // SAFETY: each range lies in one of the uses, and no destination is borrowed twice.
        unsafe { self.copy_raw_batch(&uses, &copies) }
    }

    /// As [`Stream::copy_batch`], on addresses.
    ///
    /// # Safety
    /// Each source is in a resource that `uses` reads or writes, and each destination in one that
    /// it writes. No destination overlaps another range, or is in use by the host.
    #[doc(hidden)]
    pub unsafe fn copy_raw_batch(&self, uses: &[Use<'_>], copies: &[RawCopy]) -> Result<()> {
        let copies: Vec<_> = copies.iter().filter(|copy| copy.bytes > 0).collect();
        let batch =
            || Work::Copy { name: "copy batch", bytes: copies.iter().map(|c| c.bytes).sum() };
        self.submit_as(batch, uses, |driver, stream| {
            let batches = driver.prototypes().cuMemcpyBatchAsync.is_some()
                && !self.is_capturing()
                && !self.is_default();
            let per_call = if batches { COPIES_PER_CALL } else { 1 };
            // SAFETY: by the caller's promise.
            copies.chunks(per_call).try_for_each(|copies| unsafe {
                match copies {
                    [only] => driver.cuMemcpyAsync(only.to, only.from, only.bytes, stream),
                    _ => submit_batch(driver, stream, copies),
                }
            })
        })
    }
}

/// # Safety
/// The ranges are valid until the copies are done, and no copy depends on another.
unsafe fn submit_batch(
    driver: &Driver,
    stream: CUstream,
    copies: &[&RawCopy],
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
