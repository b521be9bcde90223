//! Modules, functions and launches.

use std::ffi::CStr;

use super::harness::pointers_to;
use super::*;

const DYNAMIC_SHARED: CUfunction_attribute =
    CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;

/// Launches a kernel whose arguments are three ignored pointers.
#[allow(non_snake_case)]
fn launch(
    t: &Harness,
    kernel: CUfunction,
    [grid, block]: [[u32; 3]; 2],
    shared: u32,
    mut attribute: CUlaunchAttribute,
) -> CUresult {
    let ([gridDimX, gridDimY, gridDimZ], [blockDimX, blockDimY, blockDimZ]) = (grid, block);
    let config = CUlaunchConfig {
        gridDimX,
        gridDimY,
        gridDimZ,
        blockDimX,
        blockDimY,
        blockDimZ,
        sharedMemBytes: shared,
        hStream: LEGACY,
        attrs: &mut attribute,
        numAttrs: 1,
    };
    let mut arguments = pointers_to(&[0; 3]);
    status!(t; cuLaunchKernelEx(&config, kernel, arguments.as_mut_ptr(), null_mut()))
}

ask_both_drivers! {
    fn a_module_is_checked_as_it_loads(t) {
        let load =
            |text: &CStr| status!(t; cuModuleLoadData(&mut null_mut(), text.as_ptr().cast()));
        let (module, mut function) = (t.module(), null_mut());
        t.check("no code", load(c".version 8.0\n.target sm_70\n.address_size 64\n"), SUCCESS);
        t.check("no text", load(c""), INVALID_IMAGE);
        t.check("other text", load(c"this is not a module"), INVALID_IMAGE);
        t.check("cut text", load(c".version 8.0\n.target sm_70\n.entry k(.param"), INVALID_PTX);
        let ahead = c".version 8.7\n.target sm_120\n.address_size 64\n";
        t.check("a newer GPU", load(ahead), INVALID_PTX);
        let newer = c".version 99.0\n.target sm_70\n.address_size 64\n";
        t.check("a newer version", load(newer), UNSUPPORTED_PTX_VERSION);
        let wrong = c".version 8.0\n.target sm_70\n.address_size 64\n.entry k() { nonsense; }";
        t.check("an unknown instruction", load(wrong), INVALID_PTX);
        rules! { t;
            cuModuleLoadData(&mut null_mut(), null()) => INVALID_VALUE;
            cuModuleGetFunction(&mut function, module, c"absent".as_ptr()) => NOT_FOUND;
            cuModuleGetFunction(&mut function, module, c"".as_ptr()) => INVALID_VALUE;
            cuModuleGetFunction(&mut function, module, null()) => INVALID_VALUE;
            cuModuleGetGlobal(&mut 0, &mut 0, module, c"absent".as_ptr()) => NOT_FOUND;
            cuModuleUnload(null_mut()) => INVALID_HANDLE;
        }
    }

    fn a_function_tells_its_parameters_and_limits(t) {
        use CUfunction_attribute as A;
        let (module, mut offset, mut size, mut blocks) = (t.module(), 0, 0, 0);
        let (increase, shared) =
            (t.function(module, c"increase"), t.function(module, c"through_shared"));
        rules! { t;
            cuFuncGetParamInfo(increase, 3, &mut offset, &mut size) => INVALID_VALUE;
            cuFuncGetParamInfo(increase, 2, &mut offset, &mut size);
            cuFuncGetAttribute(&mut 0, CUfunction_attribute(99), increase) => INVALID_VALUE;
            cuFuncSetAttribute(increase, A::CU_FUNC_ATTRIBUTE_NUM_REGS, 8) => INVALID_VALUE;
            cuFuncSetAttribute(increase, A::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 101)
                => INVALID_VALUE;
            cuFuncSetAttribute(shared, DYNAMIC_SHARED, -1) => INVALID_VALUE;
            cuFuncSetAttribute(shared, DYNAMIC_SHARED, 227 << 10) => INVALID_VALUE;
            cuFuncSetCacheConfig(increase, CUfunc_cache(9)) => INVALID_VALUE;
            cuOccupancyMaxActiveBlocksPerMultiprocessor(&mut blocks, increase, 0, 0)
                => INVALID_VALUE;
        }
        t.check("the last parameter", (offset, size) == (16, 4), true);
        for (which, expected) in [
            (A::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1024),
            (A::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, 16),
            (DYNAMIC_SHARED, (48 << 10) - 16),
            (A::CU_FUNC_ATTRIBUTE_PTX_VERSION, 60),
            (A::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, -1),
        ] {
            let mut value = 0;
            rules!(t; cuFuncGetAttribute(&mut value, which, shared););
            t.check(&format!("{which:?}"), value, expected);
        }
        let occupancies = [(32, 0, 32), (1024, 0, 2), (1025, 0, 0), (32, 48 << 10, 4)];
        for (threads, bytes, expected) in occupancies {
            rules! { t;
                cuOccupancyMaxActiveBlocksPerMultiprocessor(&mut blocks, increase, threads, bytes);
            }
            t.check(&format!("blocks of {threads} threads and {bytes} bytes"), blocks, expected);
        }
    }

    fn a_launch_must_fit_the_device_and_the_kernel(t) {
        let (kernel, one) = (t.function(t.module(), c"empty"), [1; 3]);
        let plain = |shape, shared| launch(t, kernel, shape, shared, CUlaunchAttribute::default());
        for shape in [
            [[0, 1, 1], one],
            [one, [1, 0, 1]],
            [[1 << 31, 1, 1], one],
            [[1, 65536, 1], one],
            [one, [1025, 1, 1]],
            [one, [1, 1, 65]],
            [one, [32, 32, 2]],
        ] {
            t.check(&format!("{shape:?}"), plain(shape, 0), INVALID_VALUE);
        }
        t.check("48 KiB", plain([one; 2], 48 << 10), SUCCESS);
        t.check("more", plain([one; 2], (48 << 10) + 1), INVALID_VALUE);
        rules!(t; cuFuncSetAttribute(kernel, DYNAMIC_SHARED, 227 << 10););
        t.check("more, after opting in", plain([one; 2], 227 << 10), SUCCESS);
        rules!(t; cuFuncSetAttribute(kernel, DYNAMIC_SHARED, 1024););
        t.check("after lowering the limit", plain([one; 2], 1025), INVALID_VALUE);

        let (mut arguments, packed, len) = (pointers_to(&[0; 3]), [0_u64; 3], 24_usize);
        let mut extra = [1, &raw const packed as usize, 2, &raw const len as usize, 0];
        let (arguments, extra) = (arguments.as_mut_ptr(), extra.as_mut_ptr().cast());
        rules! { t;
            cuLaunchKernel(null_mut(), 1, 1, 1, 1, 1, 1, 0, LEGACY, arguments, null_mut())
                => INVALID_HANDLE;
            cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, LEGACY, null_mut(), null_mut())
                => INVALID_VALUE;
            cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, LEGACY, arguments, extra) => INVALID_VALUE;
            cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, LEGACY, null_mut(), extra);
            cuCtxSynchronize();
        }
    }

    fn packed_arguments_reach_the_kernel(t) {
        let (increase, buffer) = (t.function(t.module(), c"increase"), t.zeros(4));
        let (packed, len) = ([buffer, 1, 7], 20_usize);
        let mut extra = [1, &raw const packed as usize, 2, &raw const len as usize, 0];
        let extra = extra.as_mut_ptr().cast();
        rules!(t; cuLaunchKernel(increase, 1, 1, 1, 1, 1, 1, 0, LEGACY, null_mut(), extra););
        t.check("the word", t.word(buffer), 7);
    }

    fn cooperative_launches_and_clusters_have_their_limits(t) {
        let (kernel, mut sms) = (t.function(t.module(), c"empty"), 0);
        let count = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
        rules!(t; cuDeviceGetAttribute(&mut sms, count, 0););
        let with = |id| CUlaunchAttribute { id, ..Default::default() };
        let cooperative = |blocks: i32| {
            let mut attribute = with(CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_COOPERATIVE);
            attribute.value.cooperative = 1;
            launch(t, kernel, [[blocks as u32, 1, 1], [1024, 1, 1]], 0, attribute)
        };
        t.check("all blocks resident", cooperative(2 * sms), SUCCESS);
        t.check("one more", cooperative(2 * sms + 1), COOPERATIVE_LAUNCH_TOO_LARGE);

        let clustered = |blocks, size| {
            let mut attribute = with(CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
            let cluster = &mut attribute.value;
            (cluster.clusterDim.x, cluster.clusterDim.y, cluster.clusterDim.z) = (size, 1, 1);
            launch(t, kernel, [[blocks, 1, 1], [32, 1, 1]], 0, attribute)
        };
        t.check("clusters of 8", clustered(32, 8), SUCCESS);
        t.check("clusters of 0", clustered(32, 0), INVALID_CLUSTER_SIZE);
        t.check("a remainder", clustered(9, 2), INVALID_CLUSTER_SIZE);
        t.check("clusters of 16", clustered(32, 16), INVALID_CLUSTER_SIZE);
        let large = CUfunction_attribute::CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED;
        rules!(t; cuFuncSetAttribute(kernel, large, 1););
        t.check("16, after opting in", clustered(32, 16), SUCCESS);
        t.check("32, after opting in", clustered(32, 32), INVALID_CLUSTER_SIZE);
        rules!(t; cuCtxSynchronize(););
    }
}
