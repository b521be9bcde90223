//! Linear copies and fills.

use std::ffi::{c_uchar, c_uint, c_ushort, c_void};
use std::{ptr, slice};

use custrata_sys::{CUdeviceptr, CUresult, CUstream};

use crate::ViolationKind;
use crate::memory::{AddressSpace, RegionKind};
use crate::schedule::Work;
use crate::state::{Call, Status, require};

const DEFAULT_STREAM: CUstream = ptr::null_mut();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MemoryType {
    Device,
    Pinned,
    Pageable,
}

impl Call<'_> {
    /// The type of memory at a range. The range must lie in one allocation or in adjacent mappings;
    /// if it starts in no allocation, it is pageable.
    pub(crate) fn memory_type(&mut self, base: u64, len: usize) -> Status<MemoryType> {
        require(base != 0 && base.checked_add(len as u64).is_some())?;
        let Some(region) = self.memory.region_at(base) else {
            if !AddressSpace::is_device_address(base) {
                return Ok(MemoryType::Pageable);
            }
            let kind = match self.memory.was_freed(base) {
                true => ViolationKind::UseAfterFree,
                false => ViolationKind::IllegalAddress,
            };
            let why = format!("was given {base:#x}, which is not allocated");
            return Err(self.refuse(kind, &why, CUresult::CUDA_ERROR_INVALID_VALUE));
        };
        require(base + len as u64 <= region.end() || self.memory.is_mapped(base, len))?;
        let memory_type = if region.is_pinned() { MemoryType::Pinned } else { MemoryType::Device };
        if self.memory.overlapping(base, len).any(|it| it.kind == RegionKind::Mapped { access: 0 })
        {
            let why = format!("was given {base:#x}, to which no device has access");
            let status = CUresult::CUDA_ERROR_INVALID_VALUE;
            return Err(self.refuse(ViolationKind::IllegalAddress, &why, status));
        }
        Ok(memory_type)
    }

    /// Submits a linear copy. `blocking` is for the calls without `Async`.
    ///
    /// # Safety
    /// A range in pageable memory is valid during the call.
    pub(crate) unsafe fn copy(
        &mut self,
        to: u64,
        from: u64,
        len: usize,
        stream: CUstream,
        blocking: bool,
    ) -> Status {
        let stream = self.current_stream(stream)?;
        if len == 0 {
            return Ok(());
        }
        let (source, target) = (self.memory_type(from, len)?, self.memory_type(to, len)?);
        let pageable = move |address: u64| {
            ptr::slice_from_raw_parts_mut(ptr::with_exposed_provenance_mut(address as usize), len)
        };
        let work = match (source, target) {
            (MemoryType::Pageable, MemoryType::Pageable) => Work::device(move |_| {
                // SAFETY: this call blocks until the copy has run.
                unsafe { ptr::copy::<u8>(pageable(from).cast(), pageable(to).cast(), len) };
                Ok(())
            }),
            (MemoryType::Pageable, _) => {
                // SAFETY: by the caller's promise.
                let staged = unsafe { slice::from_raw_parts(pageable(from).cast(), len) }.to_vec();
                Work::device(move |execution| execution.write(to, &staged))
            }
            (_, MemoryType::Pageable) => {
                // SAFETY: this call blocks until the copy has run.
                Work::device(move |e| e.read(from, unsafe { &mut *pageable(to) }))
            }
            _ => Work::device(move |execution| execution.copy(from, to, len)),
        };
        let waits = match (source, target) {
            (MemoryType::Device | MemoryType::Pageable, MemoryType::Device) => false,
            (MemoryType::Device, MemoryType::Pinned) | (MemoryType::Pinned, MemoryType::Device) => {
                blocking
            }
            _ => true,
        };
        let done = self.submit(stream, work)?;
        if waits {
            self.wait_for(&done);
        }
        self.check_fault(stream.context)
    }

    /// A side that a function's name puts on the device cannot be pageable.
    fn check_device_sides(&self, sides: [u64; 2], on_device: [bool; 2], len: usize) -> Status {
        let is_known =
            |at| AddressSpace::is_device_address(at) || self.memory.region_at(at).is_some();
        require(len == 0 || (0..2).all(|side| !on_device[side] || is_known(sides[side])))
    }

    /// A copy that names no contexts cannot take mapped memory between devices that are not peers.
    fn check_route(&self, sides: [u64; 2]) -> Status {
        let [Some(a), Some(b)] = sides.map(|at| self.memory.region_at(at)) else { return Ok(()) };
        let (Some(x), Some(y)) = (a.physical.device, b.physical.device) else { return Ok(()) };
        let is_mapped = [a, b].iter().any(|side| matches!(side.kind, RegionKind::Mapped { .. }));
        require(!is_mapped || x == y || self.can_access(x, y) && self.can_access(y, x))
    }

    fn fill(&mut self, to: u64, pattern: Vec<u8>, count: usize, stream: CUstream) -> Status {
        let stream = self.current_stream(stream)?;
        if count == 0 {
            return Ok(());
        }
        let len = count.saturating_mul(pattern.len());
        require(
            to.is_multiple_of(pattern.len() as u64)
                && self.memory_type(to, len)? != MemoryType::Pageable,
        )?;
        self.submit(stream, Work::device(move |e| e.fill(to, len, &pattern))).map(drop)
    }

    pub(crate) fn cuMemsetD8(&mut self, to: CUdeviceptr, value: c_uchar, count: usize) -> Status {
        self.fill(to, vec![value], count, DEFAULT_STREAM)
    }
}

/// An address, whichever type a prototype gives it.
trait Address {
    fn bits(self) -> u64;
}

impl Address for CUdeviceptr {
    fn bits(self) -> u64 {
        self
    }
}

impl Address for *const c_void {
    fn bits(self) -> u64 {
        self.expose_provenance() as u64
    }
}

impl Address for *mut c_void {
    fn bits(self) -> u64 {
        self.cast_const().bits()
    }
}

macro_rules! copies {
    ($($blocking:ident $queued:ident ($to:ty, $from:ty) $on_device:expr;)*) => {
        impl Call<'_> {$(
            pub(crate) unsafe fn $blocking(&mut self, to: $to, from: $from, len: usize) -> Status {
                self.check_device_sides([to.bits(), from.bits()], $on_device, len)?;
                self.check_route([to.bits(), from.bits()])?;
                // SAFETY: the caller gives valid ranges.
                unsafe { self.copy(to.bits(), from.bits(), len, DEFAULT_STREAM, true) }
            }

            pub(crate) unsafe fn $queued(
                &mut self,
                to: $to,
                from: $from,
                len: usize,
                stream: CUstream,
            ) -> Status {
                self.check_device_sides([to.bits(), from.bits()], $on_device, len)?;
                self.check_route([to.bits(), from.bits()])?;
                // SAFETY: the caller gives valid ranges.
                unsafe { self.copy(to.bits(), from.bits(), len, stream, false) }
            }
        )*}
    };
}

copies! {
    cuMemcpy cuMemcpyAsync (CUdeviceptr, CUdeviceptr) [false, false];
    cuMemcpyDtoD cuMemcpyDtoDAsync (CUdeviceptr, CUdeviceptr) [true, true];
    cuMemcpyHtoD cuMemcpyHtoDAsync (CUdeviceptr, *const c_void) [true, false];
    cuMemcpyDtoH cuMemcpyDtoHAsync (*mut c_void, CUdeviceptr) [false, true];
}

macro_rules! fills {
    ($($name:ident $value:ty;)*) => {
        impl Call<'_> {$(
            pub(crate) fn $name(
                &mut self,
                to: CUdeviceptr,
                value: $value,
                count: usize,
                stream: CUstream,
            ) -> Status {
                self.fill(to, value.to_ne_bytes().to_vec(), count, stream)
            }
        )*}
    };
}

fills! {
    cuMemsetD8Async c_uchar;
    cuMemsetD16Async c_ushort;
    cuMemsetD32Async c_uint;
}
