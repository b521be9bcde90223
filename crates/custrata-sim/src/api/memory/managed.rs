//! Managed memory. It never moves, but its hints can be read back.

use std::collections::HashMap;
use std::ffi::{c_int, c_uint, c_void};
use std::ops::Range;
use std::sync::Arc;

use custrata_sys::{
    CUdevice, CUdevice_attribute, CUdeviceptr, CUmem_advise, CUmem_range_attribute,
    CUmemAttach_flags, CUresult, CUstream,
};
use rangemap::RangeMap;

use crate::entry::Out;
use crate::execution::Execution;
use crate::memory::{Physical, RegionKind};
use crate::schedule::Work;
use crate::state::{Call, State, Status, require};

const CPU: CUdevice = -1;
const NO_DEVICE: CUdevice = -2;
/// Hints apply to whole pages.
const PAGE: u64 = 4096;

/// Who may touch managed memory, on a device without concurrent access.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Attachment {
    Global,
    Host,
    Stream(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Hint {
    ReadMostly,
    Preferred,
    AccessedBy(CUdevice),
    Prefetched,
}

/// For each hint, the pages that have it and their values.
#[derive(Debug, Default)]
pub(crate) struct Hints(HashMap<Hint, RangeMap<u64, c_int>>);

impl Hints {
    fn set(&mut self, hint: Hint, range: Range<u64>, value: Option<c_int>) {
        let values = self.0.entry(hint).or_default();
        match value {
            Some(value) => values.insert(range, value),
            None => values.remove(range),
        }
    }

    /// The hint's value, if it is the same over the whole range.
    fn get(&self, hint: Hint, range: &Range<u64>) -> Option<c_int> {
        let (run, value) = self.0.get(&hint)?.get_key_value(&range.start)?;
        (range.end <= run.end).then_some(*value)
    }
}

impl State {
    fn has_concurrent_access(&self, device: usize) -> bool {
        let concurrent = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS;
        self.devices[device].attribute(concurrent) != 0
    }
}

impl Execution<'_> {
    /// Whether this operation may touch managed memory with this attachment.
    pub(crate) fn may_touch(&self, attached: Attachment) -> bool {
        let admitted = match attached {
            Attachment::Global => true,
            // Copies of host-attached memory are made by the host, so only kernels are refused.
            Attachment::Host => !self.is_kernel,
            // An attachment ends with its stream.
            Attachment::Stream(queue) => {
                queue == self.operation.info.queue
                    || self.state.schedule.queues.get(&queue).is_none_or(|queue| queue.is_closed())
            }
        };
        let context = self.state.context_by_id(self.context);
        admitted || context.is_some_and(|context| self.state.has_concurrent_access(context.device))
    }
}

impl Call<'_> {
    pub(crate) fn cuMemAllocManaged(
        &mut self,
        out: Out<CUdeviceptr>,
        len: usize,
        flags: c_uint,
    ) -> Status {
        let (context, device) = self.current().map(|context| (context.id, context.device))?;
        self.require_feature(device, CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY)?;
        let attached = match CUmemAttach_flags(flags) {
            CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL => Attachment::Global,
            CUmemAttach_flags::CU_MEM_ATTACH_HOST => Attachment::Host,
            _ => return Err(CUresult::CUDA_ERROR_INVALID_VALUE),
        };
        require(len > 0)?;
        let physical = Physical::dirty_on_host(len)?;
        let base = physical.host_address as u64;
        out.set(base)?;
        self.add_region(base, RegionKind::Managed { attached }, Arc::new(physical), Some(context));
        Ok(())
    }

    /// The hints of the allocation that holds a range, and the range in whole pages.
    fn hints(&mut self, start: u64, len: usize) -> Status<(&mut Hints, Range<u64>)> {
        let end = start.saturating_add(len as u64);
        let region = self.memory.region_at(start).filter(|region| {
            matches!(region.kind, RegionKind::Managed { .. }) && len > 0 && end <= region.end()
        });
        let base = region.ok_or(CUresult::CUDA_ERROR_INVALID_VALUE)?.base;
        let pages = start - start % PAGE..end.next_multiple_of(PAGE);
        Ok((self.memory.hints.entry(base).or_default(), pages))
    }

    /// A hint or a prefetch may name a device only if that has concurrent managed access.
    fn check_location(&self, device: CUdevice) -> Status {
        if device == CPU || self.has_concurrent_access(self.ordinal(device)?) {
            return Ok(());
        }
        Err(CUresult::CUDA_ERROR_INVALID_DEVICE)
    }

    pub(crate) fn cuMemAdvise(
        &mut self,
        start: CUdeviceptr,
        len: usize,
        advice: CUmem_advise,
        device: CUdevice,
    ) -> Status {
        use CUmem_advise as A;
        self.current()?;
        let (hint, value) = match advice {
            A::CU_MEM_ADVISE_SET_READ_MOSTLY => (Hint::ReadMostly, Some(1)),
            A::CU_MEM_ADVISE_UNSET_READ_MOSTLY => (Hint::ReadMostly, None),
            A::CU_MEM_ADVISE_SET_PREFERRED_LOCATION => (Hint::Preferred, Some(device)),
            A::CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION => (Hint::Preferred, None),
            A::CU_MEM_ADVISE_SET_ACCESSED_BY => (Hint::AccessedBy(device), Some(device)),
            A::CU_MEM_ADVISE_UNSET_ACCESSED_BY => (Hint::AccessedBy(device), None),
            _ => return Err(CUresult::CUDA_ERROR_INVALID_VALUE),
        };
        if matches!((hint, value), (Hint::AccessedBy(_), _) | (Hint::Preferred, Some(_))) {
            self.check_location(device)?;
        }
        self.hints(start, len).map(|(hints, pages)| hints.set(hint, pages, value))
    }

    pub(crate) fn cuMemPrefetchAsync(
        &mut self,
        start: CUdeviceptr,
        len: usize,
        device: CUdevice,
        stream: CUstream,
    ) -> Status {
        let stream = self.current_stream(stream)?;
        self.refuse_capturing(stream)?;
        let own = self.current()?.device;
        self.check_location(device).and(self.check_location(own as CUdevice))?;
        let (hints, pages) = self.hints(start, len)?;
        hints.set(Hint::Prefetched, pages, Some(device));
        self.submit(stream, Work::device(move |e| e.resolve(start, len).map(drop))).map(drop)
    }

    pub(crate) unsafe fn cuMemRangeGetAttribute(
        &mut self,
        out: *mut c_void,
        out_len: usize,
        attribute: CUmem_range_attribute,
        start: CUdeviceptr,
        len: usize,
    ) -> Status {
        use CUmem_range_attribute as A;
        let (devices, slots) = (self.devices.len() as CUdevice, out_len / size_of::<c_int>());
        require(!out.is_null() && slots > 0 && out_len.is_multiple_of(size_of::<c_int>()))?;
        require(slots == 1 || attribute == A::CU_MEM_RANGE_ATTRIBUTE_ACCESSED_BY)?;
        let (hints, pages) = self.hints(start, len)?;
        let (asked, otherwise) = match attribute {
            A::CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY => (vec![Hint::ReadMostly], 0),
            A::CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION => (vec![Hint::Preferred], NO_DEVICE),
            A::CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION => (vec![Hint::Prefetched], NO_DEVICE),
            A::CU_MEM_RANGE_ATTRIBUTE_ACCESSED_BY => {
                ((CPU..devices).map(Hint::AccessedBy).collect(), NO_DEVICE)
            }
            _ => return Err(CUresult::CUDA_ERROR_NOT_SUPPORTED),
        };
        let mut values = asked.into_iter().filter_map(|hint| hints.get(hint, &pages));
        for slot in 0..slots {
            let value = values.next().unwrap_or(otherwise);
            // SAFETY: the caller gives `out_len` bytes.
            unsafe { out.cast::<c_int>().add(slot).write_unaligned(value) };
        }
        Ok(())
    }

    pub(crate) fn cuStreamAttachMemAsync(
        &mut self,
        handle: CUstream,
        base: CUdeviceptr,
        len: usize,
        flags: c_uint,
    ) -> Status {
        let stream = self.current_stream(handle)?;
        self.refuse_capturing(stream)?;
        let is_legacy = self.is_legacy(stream);
        let wanted = match CUmemAttach_flags(flags) {
            CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL => Attachment::Global,
            CUmemAttach_flags::CU_MEM_ATTACH_HOST => Attachment::Host,
            CUmemAttach_flags::CU_MEM_ATTACH_SINGLE if !is_legacy => {
                Attachment::Stream(stream.queue)
            }
            _ => return Err(CUresult::CUDA_ERROR_INVALID_VALUE),
        };
        require(self.memory.regions.get(&base).is_some_and(|region| {
            matches!(region.kind, RegionKind::Managed { .. }) && (len == 0 || len == region.len)
        }))?;
        let work = Work::device(move |execution| {
            let kind = execution.state.memory.regions.get_mut(&base).map(|region| &mut region.kind);
            if let Some(RegionKind::Managed { attached }) = kind {
                *attached = wanted;
            }
            Ok(())
        });
        self.submit(stream, work).map(drop)
    }
}
