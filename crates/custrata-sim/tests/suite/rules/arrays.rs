//! Arrays, textures and surfaces.

use super::differences::{BLENDED_INTEGERS, CUBEMAP, PART_OF_AN_ELEMENT, UNFLAGGED_SURFACE};
use super::*;

const WORDS: CUarray_format = CUarray_format::CU_AD_FORMAT_UNSIGNED_INT32;

fn shape([width, height, depth]: [usize; 3], channels: u32, flags: u32) -> CUDA_ARRAY3D_DESCRIPTOR {
    CUDA_ARRAY3D_DESCRIPTOR {
        Width: width,
        Height: height,
        Depth: depth,
        Format: WORDS,
        NumChannels: channels,
        Flags: flags,
    }
}

/// An array of 4 by 2 words.
pub fn array(t: &Harness, flags: u32) -> CUarray {
    let mut array = null_mut();
    rules!(t; cuArray3DCreate(&mut array, &shape([4, 2, 0], 1, flags)););
    array
}

fn over(array: CUarray) -> CUDA_RESOURCE_DESC {
    let mut memory = CUDA_RESOURCE_DESC::default();
    memory.res.array.hArray = array;
    memory
}

ask_both_drivers! {
    fn an_array_has_one_of_a_few_shapes(t) {
        let (mut mipmapped, mut level, mut found) = (null_mut(), null_mut(), shape([0; 3], 0, 0));
        let formless =
            CUDA_ARRAY3D_DESCRIPTOR { Format: CUarray_format(0), ..shape([4, 0, 0], 1, 0) };
        let layered = CUDA_ARRAY3D_LAYERED;
        rules! { t;
            cuArray3DCreate(&mut null_mut(), &formless) => INVALID_VALUE;
            cuArray3DCreate(&mut null_mut(), &shape([4, 4, 0], 3, 0)) => INVALID_VALUE;
            cuArray3DCreate(&mut null_mut(), &shape([0, 0, 0], 1, 0)) => INVALID_VALUE;
            cuArray3DCreate(&mut null_mut(), &shape([4, 0, 4], 1, 0)) => INVALID_VALUE;
            cuArray3DCreate(&mut null_mut(), &shape([4, 0, 4], 1, layered));
            cuArray3DCreate(&mut null_mut(), &shape([4, 4, 0], 1, layered)) => INVALID_VALUE;
            cuArray3DCreate(&mut null_mut(), &shape([1 << 20, 1, 0], 1, 0)) => INVALID_VALUE;
            cuArray3DCreate(&mut null_mut(), &shape([6, 6, 6], 1, CUDA_ARRAY3D_CUBEMAP)) => CUBEMAP;
            cuArrayGetMemoryRequirements(&mut Default::default(), array(t, 0), 0) => INVALID_VALUE;
            cuArrayDestroy(null_mut()) => INVALID_HANDLE;
            cuMipmappedArrayCreate(&mut mipmapped, &shape([13, 5, 0], 1, 0), 99);
            cuMipmappedArrayGetLevel(&mut level, mipmapped, 4) => INVALID_VALUE;
            cuMipmappedArrayGetLevel(&mut level, mipmapped, 3);
            cuArray3DGetDescriptor(&mut found, level);
            cuMipmappedArrayDestroy(mipmapped);
        }
        t.check("the last level is one element", [found.Width, found.Height] == [1, 1], true);
    }

    fn a_copy_counts_bytes_and_stays_within_its_array(t) {
        let (target, source) = (array(t, 0), t.pinned(64));
        let copy = |x_bytes, y, width, pitch| CUDA_MEMCPY2D {
            srcMemoryType: CUmemorytype::CU_MEMORYTYPE_HOST,
            srcHost: source,
            srcPitch: pitch,
            dstMemoryType: CUmemorytype::CU_MEMORYTYPE_ARRAY,
            dstArray: target,
            dstXInBytes: x_bytes,
            dstY: y,
            WidthInBytes: width,
            Height: 2,
            ..Default::default()
        };
        rules! { t;
            cuMemcpy2DAsync(&copy(8, 0, 8, 8), LEGACY);
            cuMemcpy2DAsync(&copy(0, 0, 0, 8), LEGACY);
            cuMemcpy2DAsync(&copy(12, 0, 8, 8), LEGACY) => INVALID_VALUE;
            cuMemcpy2DAsync(&copy(0, 1, 8, 8), LEGACY) => INVALID_VALUE;
            cuMemcpy2DAsync(&copy(2, 0, 8, 8), LEGACY) => PART_OF_AN_ELEMENT;
            cuMemcpy2DAsync(&copy(0, 0, 6, 8), LEGACY) => PART_OF_AN_ELEMENT;
            cuMemcpy2DAsync(&copy(0, 0, 8, 4), LEGACY) => INVALID_VALUE;
            cuMemcpy2DAsync(&copy(0, 0, 8, 60), LEGACY) => INVALID_VALUE;
            cuCtxSynchronize();
        }
    }

    fn textures_need_alignment_and_surfaces_a_flag(t) {
        let buffer = t.zeros(PAGE);
        let integers = CUDA_TEXTURE_DESC { flags: CU_TRSF_READ_AS_INTEGER, ..Default::default() };
        let blended = CUDA_TEXTURE_DESC { filterMode: CUfilter_mode(1), ..integers };
        let pitched = |offset, pitch| {
            let kind = CUresourcetype::CU_RESOURCE_TYPE_PITCH2D;
            let mut memory = CUDA_RESOURCE_DESC { resType: kind, ..Default::default() };
            let rows = unsafe { &mut memory.res.pitch2D };
            (rows.devPtr, rows.format, rows.numChannels) = (buffer + offset, WORDS, 1);
            (rows.width, rows.height, rows.pitchInBytes) = (4, 4, pitch);
            memory
        };
        rules! { t;
            cuTexObjectCreate(&mut 0, &pitched(512, 64), &integers, null());
            cuTexObjectCreate(&mut 0, &pitched(256, 64), &integers, null()) => INVALID_VALUE;
            cuTexObjectCreate(&mut 0, &pitched(0, 48), &integers, null()) => INVALID_VALUE;
            cuTexObjectCreate(&mut 0, &over(array(t, 0)), &blended, null()) => BLENDED_INTEGERS;
            cuSurfObjectCreate(&mut 0, &pitched(0, 64)) => INVALID_VALUE;
            cuSurfObjectCreate(&mut 0, &over(array(t, 0))) => UNFLAGGED_SURFACE;
            cuSurfObjectCreate(&mut 0, &over(array(t, CUDA_ARRAY3D_SURFACE_LDST)));
        }
    }
}
