//! Copies between regions, and of whole arrays.

use std::ptr;

use custrata_sys::{CUDA_MEMCPY3D, CUarray, CUmemorytype, CUresult, CUstream, CallError};
use smallvec::SmallVec;

use super::area::{Area, AreaMemory, Rows, mismatch};
use super::raw::RawArray;
use super::region::over_host;
use super::volume;
use crate::core::observe::Work;
use crate::core::tracking::Access;
use crate::transfer::filled_by;
use crate::{
    Array, ArrayShape, ArrayView, ArrayViewMut, Driver, LengthMismatch, Pod, Region, RegionMut,
    RegionView, RegionViewMut, Result, Slice, SliceMut, Stream, Texel, View, ViewMut,
};

impl Stream {
    /// Copies between arrays, pitched buffers and [regions](Region) of one extent. If either is
    /// in a Rust slice, it blocks until the copy is done.
    pub fn copy_region<T: Pod>(
        &self,
        from: &impl RegionView<Element = T>,
        to: &mut impl RegionViewMut<Element = T>,
    ) -> Result<()> {
        let (from, to) = (from.as_region().area, to.as_region_mut().area);
        if from.extent != to.extent {
            let (from, to) = (from.extent, to.extent);
            let message = format!("cannot copy {from:?} elements into {to:?}; take equal parts");
            return Err(mismatch(message, volume(from), volume(to)));
        }
        // SAFETY: the extents are equal, and the borrows allow the accesses and keep them apart.
        unsafe { self.copy_areas(&[(from, to)]) }
    }

    /// Copies a region into a new vector, row after row, blocking until it is there.
    pub fn download_region<T: Pod>(&self, from: &impl RegionView<Element = T>) -> Result<Vec<T>> {
        let from = from.as_region().area;
        // SAFETY: the vector is new, has the region's extent, and is written whole.
        unsafe {
            filled_by(volume(from.extent), |room| {
                self.copy_areas(&[(from, over_host(&raw mut *room, from.extent)?)])
            })
        }
    }

    /// Copies a slice into a new array: level after level, each row after row. It blocks until
    /// the copy is done.
    pub fn upload_array<T: Texel>(
        &self,
        from: &[T],
        shape: impl Into<ArrayShape>,
    ) -> Result<Array<T>> {
        let shape = shape.into();
        LengthMismatch::check(from.len(), shape.elements())?;
        let array = self.context().alloc_array(shape)?;
        let from = Region::in_host(from, [from.len()])?.area;
        // SAFETY: the array is new, and the slice is as large.
        unsafe { self.copy_areas(&packed_levels(array.as_array().raw, from, Access::Write)) }?;
        Ok(array)
    }

    /// Copies a whole array into a new vector, in the order of [`Stream::upload_array`]. It blocks
    /// until the copy is done.
    pub fn download_array<T: Texel>(&self, from: &impl ArrayView<Texel = T>) -> Result<Vec<T>> {
        let from = from.as_array();
        let len = from.shape().elements();
        // SAFETY: the vector is new, as large as the array, and written whole.
        unsafe {
            filled_by(len, |room| {
                let to = over_host(&raw mut *room, [len, 1, 1])?;
                self.copy_areas(&packed_levels(from.raw, to, Access::Read))
            })
        }
    }

    /// Fills a whole array from a buffer of any kind, in the order of [`Stream::upload_array`].
    pub fn copy_to_array<T: Texel>(
        &self,
        from: &impl View<Element = T>,
        to: &mut impl ArrayViewMut<Texel = T>,
    ) -> Result<()> {
        let (from, to) = (from.as_slice(), to.as_array_mut());
        LengthMismatch::check(from.len(), to.shape().elements())?;
        // SAFETY: the array is borrowed uniquely.
        unsafe { self.copy_to_raw_array(from.cast()?, to.0.raw) }
    }

    /// Copies a whole array into a buffer of any kind, in the order of [`Stream::upload_array`].
    pub fn copy_from_array<T: Texel>(
        &self,
        from: &impl ArrayView<Texel = T>,
        to: &mut impl ViewMut<Element = T>,
    ) -> Result<()> {
        let (from, to) = (from.as_array(), to.as_slice_mut());
        LengthMismatch::check(from.shape().elements(), to.len())?;
        self.copy_from_raw_array(from.raw, to.cast()?)
    }

    /// As [`Stream::copy_to_array`], from the packed bytes.
    ///
    /// # Safety
    /// No [`ArrayRef`](crate::ArrayRef) relies on the array staying as it is.
    #[doc(hidden)]
    pub unsafe fn copy_to_raw_array(&self, from: Slice<'_, u8>, to: &RawArray) -> Result<()> {
        LengthMismatch::check(from.len(), to.descriptor().packed_bytes())?;
        let from = Region::in_buffer(&from, [from.len()])?.area;
        // SAFETY: the sizes are equal, and the caller may write the array.
        unsafe { self.copy_areas(&packed_levels(to, from, Access::Write)) }
    }

    /// As [`Stream::copy_from_array`], into the packed bytes.
    #[doc(hidden)]
    pub fn copy_from_raw_array(&self, from: &RawArray, mut to: SliceMut<'_, u8>) -> Result<()> {
        let len = to.len();
        LengthMismatch::check(from.descriptor().packed_bytes(), len)?;
        let to = RegionMut::in_buffer(&mut to, [len])?.area;
        // SAFETY: the sizes are equal, and the target is borrowed uniquely.
        unsafe { self.copy_areas(&packed_levels(from, to, Access::Read)) }
    }

    /// Copies each pair's first area to its second, in one submission.
    ///
    /// # Safety
    /// A pair has one extent and element size. All sources are in one memory, which may be read,
    /// and all targets in one, which may be written; they do not overlap.
    pub(super) unsafe fn copy_areas(&self, pairs: &[(Area<'_>, Area<'_>)]) -> Result<()> {
        let Some((from, to)) = pairs.first().filter(|(from, _)| !from.is_empty()) else {
            return Ok(());
        };
        let uses = [from.as_use(Access::Read), to.as_use(Access::Write)];
        let borrows_host = uses.iter().any(Option::is_none);
        if borrows_host {
            self.forbid_in_capture("a copy with a borrowed slice", "use a pinned buffer")?;
        }
        let uses: SmallVec<[_; 2]> = uses.into_iter().flatten().collect();
        let mut started = false;
        let bytes = || pairs.iter().map(|(from, _)| from.bytes()).sum();
        let region = || Work::Copy { name: "copy region", bytes: bytes() };
        let submitted = self.submit_as(region, &uses, |driver, stream| {
            started = true;
            // SAFETY: by the caller's promise; the uses or the wait below keep the memory alive.
            pairs.iter().try_for_each(|(from, to)| unsafe { copy(driver, stream, from, to) })
        });
        // Even a failed submission may have queued some copies of the slice.
        if borrows_host && started {
            self.end_borrow()?;
        }
        submitted
    }
}

/// Pairs each level with its place in `packed`, which is one row with the array's packed size.
/// The level is the target if `access` is a write.
fn packed_levels<'a>(
    array: &'a RawArray,
    packed: Area<'a>,
    access: Access,
) -> SmallVec<[(Area<'a>, Area<'a>); 1]> {
    let mut address = packed.contiguous().unwrap_or_default();
    let pair = |level: Area<'a>| {
        let rows = Rows { address, pitch: level.row_bytes(), per_plane: level.extent[1] };
        address = rows.address_of(0, level.extent[2]);
        let linear = Area { resource: packed.resource, memory: AreaMemory::Rows(rows), ..level };
        if access == Access::Write { (linear, level) } else { (level, linear) }
    };
    array.levels().map(pair).collect()
}

/// # Safety
/// The areas have one extent, do not overlap, and stay valid until the copy is done.
unsafe fn copy(
    driver: &Driver,
    stream: CUstream,
    from: &Area<'_>,
    to: &Area<'_>,
) -> Result<(), CallError> {
    let [width, height, depth] = from.extent;
    if let (Some(source), Some(target)) = (from.contiguous(), to.contiguous()) {
        // SAFETY: by the caller's promise.
        return unsafe {
            driver.cuMemcpyAsync(target, source, from.row_bytes() * height * depth, stream)
        };
    }
    // SAFETY: by the caller's promise.
    match unsafe { driver.cuMemcpy3DAsync(&describe(from, to), stream) } {
        // The driver may refuse a pitch that it did not choose, and a single row has none.
        Err(error)
            if error.status() == CUresult::CUDA_ERROR_INVALID_VALUE && height * depth > 1 =>
        {
            from.tiles([width, 1, 1]).try_for_each(|(origin, row)| {
                // SAFETY: the rows are parts of the areas.
                unsafe { copy(driver, stream, &row, &to.known_part(origin, row.extent)) }
            })
        }
        outcome => outcome,
    }
}

/// One end of a copy, as the driver takes it.
struct CopyEndpoint {
    kind: CUmemorytype,
    host: usize,
    device: u64,
    array: CUarray,
    origin: [usize; 3],
    pitch: usize,
    height: usize,
}

impl CopyEndpoint {
    fn of(area: &Area<'_>) -> Self {
        let kind = CUmemorytype::CU_MEMORYTYPE_ARRAY;
        let (array, origin) = (ptr::null_mut(), [0; 3]);
        let mut end = Self { kind, host: 0, device: 0, array, origin, pitch: 0, height: 0 };
        match area.memory {
            AreaMemory::Array { handle, origin: [x, y, z] } => {
                (end.array, end.origin) = (handle.get(), [x * area.element_bytes, y, z]);
            }
            AreaMemory::Rows(rows) => {
                let [_, height, depth] = area.extent;
                end.pitch = if height * depth > 1 { rows.pitch } else { area.row_bytes() };
                end.height = if depth > 1 { rows.per_plane } else { height };
                if area.resource.is_some() {
                    (end.kind, end.device) = (CUmemorytype::CU_MEMORYTYPE_UNIFIED, rows.address);
                } else {
                    (end.kind, end.host) =
                        (CUmemorytype::CU_MEMORYTYPE_HOST, rows.address as usize);
                }
            }
        }
        end
    }
}

fn describe(from: &Area<'_>, to: &Area<'_>) -> CUDA_MEMCPY3D {
    let (source, target) = (CopyEndpoint::of(from), CopyEndpoint::of(to));
    CUDA_MEMCPY3D {
        srcXInBytes: source.origin[0],
        srcY: source.origin[1],
        srcZ: source.origin[2],
        srcMemoryType: source.kind,
        srcHost: ptr::with_exposed_provenance(source.host),
        srcDevice: source.device,
        srcArray: source.array,
        srcPitch: source.pitch,
        srcHeight: source.height,
        dstXInBytes: target.origin[0],
        dstY: target.origin[1],
        dstZ: target.origin[2],
        dstMemoryType: target.kind,
        dstHost: ptr::with_exposed_provenance_mut(target.host),
        dstDevice: target.device,
        dstArray: target.array,
        dstPitch: target.pitch,
        dstHeight: target.height,
        WidthInBytes: from.row_bytes(),
        Height: from.extent[1],
        Depth: from.extent[2],
        ..Default::default()
    }
}
