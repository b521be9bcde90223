//! Calls `libcuda` through `cuda-driver-sys`, so it needs one to link to and to run on: NVIDIA's,
//! or the simulator's library under that name. `cargo xtask test` runs it on the simulator's.

use std::ptr;

use cuda_driver_sys as raw;
use custrata::interop::cuda_driver_sys::{checked, convert, status_of};
use custrata::{Context, DeviceBuffer, ErrorKind, EventFlags, Result};
use custrata_testkit::{Stall, run_real};

const LEN: usize = 256;

#[test]
fn their_calls_take_our_handles_and_pointers() {
    run_real(|gpu| {
        let (stream, other) = (gpu.stream()?, gpu.stream()?);
        let (mut values, event) =
            (other.zeros::<u32>(LEN)?, gpu.context.new_event(EventFlags::empty())?);
        let (address, mut current, stall) =
            (values.address(), ptr::null_mut(), Stall::new(&stream)?);
        // SAFETY: the handles are alive, and the buffer has `LEN` elements.
        stream.with_raw(&mut values, |stream| unsafe {
            checked!(raw::cuCtxGetCurrent(&mut current))?;
            checked!(raw::cuMemsetD32Async(address, 7, LEN, convert(stream)))?;
            checked!(raw::cuEventRecord(convert(event.as_raw()), convert(stream)))
        })??;
        assert!(!event.is_done()?);
        drop(stall);
        assert_eq!(other.download(&values)?, [7; LEN]);
        assert_eq!(convert(current), gpu.context.as_raw());
        Ok(())
    });
}

#[test]
fn we_work_with_their_handles_and_pointers() {
    run_real(|gpu| {
        let (mut context, mut stream, mut address) = (ptr::null_mut(), ptr::null_mut(), 0);
        let mut found = [0_u32; LEN];
        // SAFETY: the outputs are live locals, and our handles are gone before theirs.
        unsafe {
            checked!(raw::cuCtxCreate_v2(&mut context, 0, gpu.device().as_raw()))?;
            checked!(raw::cuStreamCreate(&mut stream, 0))?;
            checked!(raw::cuMemAlloc_v2(&mut address, size_of_val(&found)))?;
            {
                let context = Context::borrow_raw(gpu.driver(), convert(context))?;
                let mut values = DeviceBuffer::from_raw(&context, address, LEN, ())?;
                context.borrow_stream(convert(stream))?.fill(&mut values, 9_u32)?;
            }
            gpu.device().wait_for_cleanup();
            checked!(raw::cuMemcpyDtoH_v2(
                found.as_mut_ptr().cast(),
                address,
                size_of_val(&found)
            ))?;
            checked!(raw::cuMemFree_v2(address))?;
            checked!(raw::cuStreamDestroy_v2(stream))?;
            checked!(raw::cuCtxDestroy_v2(context))?;
        }
        assert_eq!(found, [9; LEN]);
        Ok(())
    });
}

#[test]
fn a_failure_is_the_same_in_both_crates() {
    run_real(|gpu| -> Result<()> {
        let (_current, too_much) = (gpu.context.make_current()?, 1 << 42);
        // SAFETY: the output is a live local.
        let theirs = unsafe { checked!(raw::cuMemAlloc_v2(&mut 0, too_much)) }.unwrap_err();
        assert_eq!(theirs.kind(), ErrorKind::OutOfMemory);
        assert!(theirs.to_string().contains("cuMemAlloc_v2"), "{theirs}");
        let ours = gpu.context.alloc::<u8>(too_much).unwrap_err();
        assert_eq!(status_of(&ours), raw::CUresult::CUDA_ERROR_OUT_OF_MEMORY);
        Ok(())
    });
}
