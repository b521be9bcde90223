//! Batched copies.

use std::slice;

use custrata_sys::{CUdeviceptr, CUmemcpyAttributes, CUmemcpySrcAccessOrder, CUresult, CUstream};

use super::copy::MemoryType;
use crate::ViolationKind;
use crate::entry::Out;
use crate::schedule::Work;
use crate::state::{Call, Status, require};

const IN_STREAM_ORDER: CUmemcpySrcAccessOrder =
    CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
const DURING_THE_CALL: CUmemcpySrcAccessOrder =
    CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_DURING_API_CALL;
const AT_ANY_TIME: CUmemcpySrcAccessOrder = CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_ANY;

#[derive(Clone, Copy)]
struct Entry {
    to: u64,
    from: u64,
    len: usize,
}

/// # Safety
/// `start` is null, or has `len` values while the result lives.
unsafe fn array<'a, T>(start: *mut T, len: usize) -> Status<&'a [T]> {
    require(!start.is_null() && len > 0)?;
    // SAFETY: by the caller's promise.
    Ok(unsafe { slice::from_raw_parts(start, len) })
}

/// An address that one entry writes, and that some entry also reads or writes.
fn dependency(entries: &[Entry]) -> Option<u64> {
    let ranges = entries.iter().flat_map(|e| [(e.from, e.len, false), (e.to, e.len, true)]);
    let mut ranges: Vec<_> = ranges.collect();
    ranges.sort_unstable();
    let (mut used_until, mut written_until) = (0, 0);
    ranges.into_iter().find_map(|(start, len, writes)| {
        let clashes = start < if writes { used_until } else { written_until };
        used_until = used_until.max(start + len as u64);
        if writes {
            written_until = start + len as u64;
        }
        clashes.then_some(start)
    })
}

impl Call<'_> {
    #[allow(clippy::too_many_arguments)]
    pub(crate) unsafe fn cuMemcpyBatchAsync(
        &mut self,
        targets: *mut CUdeviceptr,
        sources: *mut CUdeviceptr,
        sizes: *mut usize,
        count: usize,
        attributes: *mut CUmemcpyAttributes,
        firsts: *mut usize,
        attribute_count: usize,
        failed: Out<usize>,
        handle: CUstream,
    ) -> Status {
        failed.set_if_wanted(usize::MAX);
        let stream = self.current_stream(handle)?;
        require(!self.is_legacy(stream))?;
        // SAFETY: the caller gives arrays of these lengths.
        let (targets, sources, sizes, attributes, firsts) = unsafe {
            (
                array(targets, count)?,
                array(sources, count)?,
                array(sizes, count)?,
                array(attributes, attribute_count)?,
                array(firsts, attribute_count)?,
            )
        };
        let orders = [IN_STREAM_ORDER, DURING_THE_CALL, AT_ANY_TIME];
        require(attributes.iter().all(|attribute| orders.contains(&attribute.srcAccessOrder)))?;
        require(firsts[0] == 0 && firsts.is_sorted_by(|a, b| a < b))?;
        require(firsts[attribute_count - 1] < count)?;

        let (mut queued, mut at_once) = (Vec::new(), Vec::new());
        for index in 0..count {
            let entry = Entry { to: targets[index], from: sources[index], len: sizes[index] };
            let is_pageable =
                self.is_pageable(entry).inspect_err(|_| failed.set_if_wanted(index))?;
            let attribute = attributes[firsts.partition_point(|&first| first <= index) - 1];
            match is_pageable || attribute.srcAccessOrder == DURING_THE_CALL {
                true => at_once.push(entry),
                false => queued.push(entry),
            }
        }
        if let Some(address) = dependency(&[&queued[..], &at_once[..]].concat()) {
            let why = format!("was given copies that depend on each other at {address:#x}");
            return Err(self.refuse(ViolationKind::Race, &why, CUresult::CUDA_ERROR_INVALID_VALUE));
        }
        for Entry { to, from, len } in at_once {
            let earlier = self.end_of_stream(stream);
            self.run_until(&earlier);
            // SAFETY: the caller gives valid ranges.
            unsafe { self.copy(to, from, len, handle, true) }?;
        }
        let copies = Work::device(move |execution| {
            queued.iter().try_for_each(|entry| execution.copy(entry.from, entry.to, entry.len))
        });
        self.submit(stream, copies).map(drop)
    }

    /// Checks an entry, and says whether either side is in pageable memory.
    fn is_pageable(&mut self, Entry { to, from, len }: Entry) -> Status<bool> {
        require(len > 0)?;
        Ok([self.memory_type(from, len)?, self.memory_type(to, len)?]
            .contains(&MemoryType::Pageable))
    }
}
