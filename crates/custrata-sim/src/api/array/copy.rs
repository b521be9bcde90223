//! 2D and 3D copies, and 2D fills.

use std::ffi::{c_uchar, c_uint, c_ushort};
use std::{ptr, slice};

use custrata_sys::{
    CUDA_MEMCPY2D, CUDA_MEMCPY3D, CUarray, CUdevice_attribute, CUdeviceptr, CUmemorytype, CUresult,
    CUstream,
};

use crate::api::copy::MemoryType;
use crate::entry::In;
use crate::schedule::Work;
use crate::state::{Call, Status, require};

/// One end of a copy, as the program describes it. Sizes along x are in bytes.
struct CopySide {
    kind: CUmemorytype,
    host: usize,
    device: u64,
    array: CUarray,
    origin: [usize; 3],
    pitch: usize,
    height: usize,
}

/// Rows that were found to lie within their memory.
#[derive(Clone, Copy)]
struct Rows {
    memory_type: MemoryType,
    start: u64,
    pitch: usize,
    plane: usize,
    size: [usize; 3],
}

impl Rows {
    fn starts(self) -> impl Iterator<Item = u64> {
        let [_, height, depth] = self.size;
        let offsets =
            (0..depth).flat_map(move |z| (0..height).map(move |y| z * self.plane + y * self.pitch));
        offsets.map(move |offset| self.start + offset as u64)
    }
}

impl Call<'_> {
    fn rows(&mut self, end: CopySide, size: [usize; 3]) -> Status<Rows> {
        let fits = |i: usize, most: usize| end.origin[i].saturating_add(size[i]) <= most;
        let base = match end.kind {
            CUmemorytype::CU_MEMORYTYPE_HOST => end.host as u64,
            CUmemorytype::CU_MEMORYTYPE_DEVICE | CUmemorytype::CU_MEMORYTYPE_UNIFIED => end.device,
            CUmemorytype::CU_MEMORYTYPE_ARRAY => {
                let level = self.mapped_level(end.array.addr())?;
                let ([x, y, z], element) = (end.origin, level.format.bytes());
                require(x.is_multiple_of(element) && size[0].is_multiple_of(element))?;
                require(fits(0, level.pitch) && fits(1, level.extent[1]))?;
                require(fits(2, level.extent[2]))?;
                let (start, pitch) = (level.address_of([x / element, y, z]), level.pitch);
                let plane = pitch * level.extent[1];
                return Ok(Rows { memory_type: MemoryType::Device, start, pitch, plane, size });
            }
            _ => return Err(CUresult::CUDA_ERROR_INVALID_VALUE),
        };
        let (one_plane, one_row) = (fits(2, 1), fits(2, 1) && fits(1, 1));
        let device = self.current()?.device;
        let most =
            self.devices[device].attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_PITCH);
        require(one_row || fits(0, end.pitch) && end.pitch <= most)?;
        require(one_plane || fits(1, end.height))?;
        let plane = end.pitch.saturating_mul(end.height);
        // Saturating gives a range that `memory_type` refuses.
        let offset = |[x, y, z]: [usize; 3]| {
            z.saturating_mul(plane).saturating_add(y.saturating_mul(end.pitch)).saturating_add(x)
        };
        require(base != 0)?;
        let start = base.saturating_add(offset(end.origin) as u64);
        let memory_type = self.memory_type(start, offset([size[0], size[1] - 1, size[2] - 1]))?;
        require(
            memory_type != MemoryType::Pageable || end.kind != CUmemorytype::CU_MEMORYTYPE_DEVICE,
        )?;
        Ok(Rows { memory_type, start, pitch: end.pitch, plane, size })
    }

    /// Checks a copy. Returns the work, and whether the call has to wait for the work.
    ///
    /// # Safety
    /// Pageable memory is valid during the call, and until the work is done if it has to be
    /// waited for.
    pub(crate) unsafe fn copy_3d_work(&mut self, copy: &CUDA_MEMCPY3D) -> Status<(Work, bool)> {
        let size @ [width, ..] = [copy.WidthInBytes, copy.Height, copy.Depth];
        require(copy.srcLOD == 0 && copy.dstLOD == 0)?;
        if size.contains(&0) {
            return Ok((Work::device(|_| Ok(())), false));
        }
        let source = CopySide {
            kind: copy.srcMemoryType,
            host: copy.srcHost.expose_provenance(),
            device: copy.srcDevice,
            array: copy.srcArray,
            origin: [copy.srcXInBytes, copy.srcY, copy.srcZ],
            pitch: copy.srcPitch,
            height: copy.srcHeight,
        };
        let target = CopySide {
            kind: copy.dstMemoryType,
            host: copy.dstHost.expose_provenance(),
            device: copy.dstDevice,
            array: copy.dstArray,
            origin: [copy.dstXInBytes, copy.dstY, copy.dstZ],
            pitch: copy.dstPitch,
            height: copy.dstHeight,
        };
        let (from, to) = (self.rows(source, size)?, self.rows(target, size)?);
        let pointer = |address: u64| ptr::with_exposed_provenance_mut::<u8>(address as usize);
        // SAFETY: by the caller's promise.
        let stage = |at| unsafe { slice::from_raw_parts(pointer(at), width) }.to_vec();
        let staged: Option<Vec<_>> =
            (from.memory_type == MemoryType::Pageable).then(|| from.starts().map(stage).collect());
        let work = Work::device(move |execution| {
            from.starts().zip(to.starts()).enumerate().try_for_each(|(row, (source, target))| {
                // SAFETY: the call waits for a copy to pageable memory.
                let pageable = || unsafe { slice::from_raw_parts_mut(pointer(target), width) };
                match (&staged, to.memory_type) {
                    (Some(rows), MemoryType::Pageable) => pageable().copy_from_slice(&rows[row]),
                    (Some(rows), _) => execution.write(target, &rows[row])?,
                    (None, MemoryType::Pageable) => execution.read(source, pageable())?,
                    (None, _) => execution.copy(source, target, width)?,
                }
                Ok(())
            })
        });
        let on_host =
            from.memory_type != MemoryType::Device && to.memory_type != MemoryType::Device;
        Ok((work, to.memory_type == MemoryType::Pageable || on_host))
    }

    /// # Safety
    /// Pageable memory is valid during the call.
    unsafe fn copy_3d(&mut self, copy: &CUDA_MEMCPY3D, stream: CUstream) -> Status {
        let stream = self.current_stream(stream)?;
        // SAFETY: by the caller's promise, and the wait below.
        let (work, waits) = unsafe { self.copy_3d_work(copy) }?;
        let done = self.submit(stream, work)?;
        if waits {
            self.wait_for(&done);
        }
        self.check_fault(stream.context)
    }

    pub(crate) unsafe fn cuMemcpy3DAsync(
        &mut self,
        copy: In<CUDA_MEMCPY3D>,
        stream: CUstream,
    ) -> Status {
        // SAFETY: the caller gives valid memory.
        unsafe { self.copy_3d(&copy.get()?, stream) }
    }

    pub(crate) unsafe fn cuMemcpy2DAsync(
        &mut self,
        copy: In<CUDA_MEMCPY2D>,
        stream: CUstream,
    ) -> Status {
        let flat = copy.get()?;
        let mut copy = CUDA_MEMCPY3D { Depth: 1, ..Default::default() };
        macro_rules! carry {
            ($($field:ident)*) => { $(copy.$field = flat.$field;)* };
        }
        carry!(srcXInBytes srcY srcMemoryType srcHost srcDevice srcArray srcPitch WidthInBytes);
        carry!(dstXInBytes dstY dstMemoryType dstHost dstDevice dstArray dstPitch Height);
        // SAFETY: the caller gives valid memory.
        unsafe { self.copy_3d(&copy, stream) }
    }

    /// Checks a fill of `height` rows, each `width` patterns long, and gives the work.
    pub(crate) fn fill_2d_work(
        &mut self,
        (start, pitch): (u64, usize),
        pattern: Vec<u8>,
        [width, height]: [usize; 2],
    ) -> Status<Work> {
        if width == 0 || height == 0 {
            return Ok(Work::device(|_| Ok(())));
        }
        let row = width.saturating_mul(pattern.len());
        require(start.is_multiple_of(pattern.len() as u64))?;
        require(height == 1 || pitch >= row && pitch.is_multiple_of(pattern.len()))?;
        let memory_type =
            self.memory_type(start, pitch.saturating_mul(height - 1).saturating_add(row))?;
        require(memory_type != MemoryType::Pageable)?;
        let rows = Rows { memory_type, start, pitch, plane: 0, size: [row, height, 1] };
        Ok(Work::device(move |e| rows.starts().try_for_each(|at| e.fill(at, row, &pattern))))
    }
}

macro_rules! fills_2d {
    ($($name:ident $value:ty;)*) => {
        impl Call<'_> {$(
            pub(crate) fn $name(
                &mut self,
                to: CUdeviceptr,
                pitch: usize,
                value: $value,
                width: usize,
                height: usize,
                stream: CUstream,
            ) -> Status {
                let stream = self.current_stream(stream)?;
                let work = self.fill_2d_work((to, pitch), value.to_ne_bytes().into(), [width, height])?;
                self.submit(stream, work).map(drop)
            }
        )*}
    };
}

fills_2d! {
    cuMemsetD2D8Async c_uchar;
    cuMemsetD2D16Async c_ushort;
    cuMemsetD2D32Async c_uint;
}
