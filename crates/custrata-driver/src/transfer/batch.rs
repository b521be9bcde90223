//! Many copies in one call.

use std::sync::Arc;

use custrata_sys::{CUmemcpyAttributes, CUmemcpySrcAccessOrder, CUstream, CallError};

use crate::observe::Work;
use crate::{Driver, LengthMismatch, Pod, Result, Slice, SliceMut, Stream};

/// The driver prepares a whole call before it starts any of it. With several calls, the link
/// carries one while the next is prepared.
const COPIES_PER_CALL: usize = 256;

/// One copy of a batch, in the unified address space.
struct RawCopy {
    from: u64,
    to: u64,
    bytes: usize,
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
            if bytes > 0 {
                let (from, to) = (from.unified_address(), to.unified_address());
                copies.push(RawCopy { from, to, bytes });
            }
        }
        let mut uses = [reads, writes].concat();
        uses.dedup_by_key(|used| (Arc::as_ptr(used.resource), used.access));
        let batch =
            || Work::Copy { name: "copy batch", bytes: copies.iter().map(|c| c.bytes).sum() };
        self.submit_as(batch, &uses, |driver, stream| {
            let batches = driver.prototypes().cuMemcpyBatchAsync.is_some()
                && !self.is_capturing()
                && !self.is_default();
            let per_call = if batches { COPIES_PER_CALL } else { 1 };
            // SAFETY: each range lies in one of the uses, and no destination is borrowed twice.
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
    copies: &[RawCopy],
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
