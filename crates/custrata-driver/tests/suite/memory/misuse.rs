//! Misuses of memory: those that do not compile, and those that the simulator catches.

use custrata_driver::sys::{CUdevice_attribute as Attribute, CUmemAttach_flags, CUresult};
use custrata_driver::{Attachment, DeviceBuffer, ErrorKind, PinnedFlags, Result};
use custrata_sim::{Simulator, ViolationKind};
use custrata_testkit::{Gpu, MIB, on_both_drivers, simulate};

use super::{kind_of, lacking, violations};

#[test]
fn compile_fail_for_what_types_rule_out() {
    trybuild::TestCases::new().compile_fail("tests/compile_fail/*.rs");
}

on_both_drivers!(the_driver_attaches_no_part_of_an_allocation);
fn the_driver_attaches_no_part_of_an_allocation(gpu: &Gpu) -> Result<()> {
    let (stream, mut buffer) = (gpu.stream()?, gpu.context.alloc_managed::<u8>(4 * MIB)?);
    let (address, global) = (buffer.address(), CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL.0);
    // SAFETY: the range is within the buffer.
    let attach = |raw| unsafe { gpu.driver().cuStreamAttachMemAsync(raw, address, MIB, global) };
    let refused = stream.with_raw(&mut buffer, attach)?.unwrap_err();
    assert_eq!(refused.status(), CUresult::CUDA_ERROR_INVALID_VALUE);
    Ok(())
}

#[test]
fn the_simulator_catches_work_on_memory_attached_to_another_stream() {
    simulate(lacking(Attribute::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS), |gpu| {
        let (owner, other) = (gpu.stream()?, gpu.stream()?);
        let mut buffer = gpu.context.alloc_managed::<u32>(4)?;
        // SAFETY: the broken promise is only simulated.
        unsafe { owner.attach_managed(&mut buffer, Attachment::Stream) }?;
        other.fill(&mut buffer, 1)?;
        assert_eq!(kind_of(other.synchronize()), ErrorKind::DeviceFault);
        assert_eq!(violations(gpu), [ViolationKind::IllegalAddress]);
        Ok(())
    });
}

#[test]
fn the_simulator_catches_a_kernel_given_the_host_address_of_write_combined_memory() {
    simulate(Simulator::builder(), |gpu| {
        let (stream, pinned) =
            (gpu.stream()?, gpu.context.alloc_pinned_with::<u32>(4, PinnedFlags::all())?);
        let on_host = pinned.read()?.as_ptr().addr() as u64;
        // SAFETY: the broken promise is only simulated.
        let mut wrong = unsafe { DeviceBuffer::from_raw(&gpu.context, on_host, 4, pinned) }?;
        gpu.kernels()?.increase(&stream, &mut wrong, 1)?;
        assert_eq!(kind_of(stream.synchronize()), ErrorKind::DeviceFault);
        assert_eq!(violations(gpu), [ViolationKind::IllegalAddress]);
        Ok(())
    });
}

#[test]
fn the_simulator_catches_pooled_memory_used_out_of_stream_order() {
    simulate(Simulator::builder(), |gpu| {
        let (driver, owner, other) = (gpu.driver(), gpu.stream()?, gpu.stream()?);
        let mut address = 0;
        // SAFETY: the missing wait is only simulated.
        unsafe {
            owner.with_raw((), |raw| driver.cuMemAllocAsync(&raw mut address, 8, raw))??;
            other.with_raw((), |raw| driver.cuMemsetD8Async(address, 1, 8, raw))??;
            gpu.context.synchronize()?;
            assert_eq!(violations(gpu), [ViolationKind::Race]);
            owner.with_raw((), |raw| driver.cuMemFreeAsync(address, raw))??;
            assert!(owner.with_raw((), |raw| driver.cuMemFreeAsync(address, raw))?.is_err());
        }
        assert_eq!(violations(gpu), [ViolationKind::StaleHandle]);
        Ok(())
    });
}
