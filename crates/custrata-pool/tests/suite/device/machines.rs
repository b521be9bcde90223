//! Machines whose drivers differ from an H100's under Linux.

use custrata_driver::sys::{CUdevice_attribute, CUpointer_attribute};
use custrata_driver::{DeviceBuffer, ErrorKind, Result};
use custrata_pool::DevicePool;
use custrata_sim::{CUresult, Simulator};
use custrata_testkit::{Gpu, MIB, on_both_drivers, simulate};

use super::{WORDS, address, filled, holds};

const RDMA: CUdevice_attribute =
    CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED;

fn is_rdma_capable(gpu: &Gpu, buffer: &DeviceBuffer<u32>) -> Result<bool> {
    let mut attribute = CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE;
    let mut is_capable = 0_u32;
    let mut out = (&raw mut is_capable).cast();
    // SAFETY: the pointers are to live locals, and the attribute is a boolean.
    gpu.context.call(|driver| unsafe {
        driver.cuPointerGetAttributes(1, &raw mut attribute, &raw mut out, address(buffer))
    })?;
    Ok(is_capable != 0)
}

fn used_buffer(pool: &DevicePool) -> Result<DeviceBuffer<u32>> {
    let stream = pool.new_stream()?;
    let buffer = filled(&stream, WORDS, 7)?;
    assert!(holds(&stream, &buffer, 7)?);
    Ok(buffer)
}

fn plain_allocations(gpu: &Gpu) -> u64 {
    gpu.sim.as_ref().unwrap().calls_to("cuMemAlloc")
}

on_both_drivers!(network_cards_can_register_the_pool_where_the_device_allows);
fn network_cards_can_register_the_pool_where_the_device_allows(gpu: &Gpu) -> Result<()> {
    let buffer = used_buffer(&DevicePool::new(&gpu.context)?)?;
    assert_eq!(is_rdma_capable(gpu, &buffer)?, gpu.context.device().raw_attribute(RDMA)? != 0);
    Ok(())
}

#[test]
fn memory_is_still_mapped_where_rdma_is_missing_or_only_advertised() {
    for machine in [Simulator::builder().attribute(RDMA.0, 0), Simulator::builder().wsl()] {
        simulate(machine, |gpu| {
            let buffer = used_buffer(&DevicePool::new(&gpu.context)?)?;
            assert_eq!((is_rdma_capable(gpu, &buffer)?, plain_allocations(gpu)), (false, 0));
            Ok(())
        });
    }
}

#[test]
fn a_driver_that_cannot_map_gets_a_pool_of_plain_allocations() {
    let steps = "cuMemGetAllocationGranularity cuMemAddressReserve cuMemCreate cuMemMap";
    for broken in steps.split(' ').chain(["cuMemSetAccess"]) {
        for status in [CUresult::CUDA_ERROR_NOT_SUPPORTED, CUresult::CUDA_ERROR_UNKNOWN] {
            simulate(Simulator::builder(), |gpu| {
                let sim = gpu.sim.as_ref().unwrap();
                sim.fail_when(move |name| (name == broken).then_some(status));
                used_buffer(&DevicePool::new(&gpu.context)?)?;
                assert_eq!(plain_allocations(gpu), 1);
                Ok(())
            });
        }
    }
}

#[test]
fn a_pool_that_is_made_on_a_full_device_maps_memory_later() {
    simulate(Simulator::builder().wsl().device_memory(8 * MIB), |gpu| {
        let all = gpu.context.alloc::<u8>(8 * MIB)?;
        let pool = DevicePool::new(&gpu.context)?;
        drop(all);
        used_buffer(&pool)?;
        assert_eq!(plain_allocations(gpu), 1);
        Ok(())
    });
}

#[test]
fn not_ready_is_a_shortage_at_every_step_of_growing() {
    for step in ["cuMemCreate", "cuMemMap", "cuMemSetAccess", "cuMemAlloc"] {
        simulate(Simulator::builder(), |gpu| {
            let pool = DevicePool::builder(&gpu.context).virtual_memory(step != "cuMemAlloc");
            let (pool, sim) = (pool.build()?, gpu.sim.as_ref().unwrap());
            sim.fail_when(move |name| (name == step).then_some(CUresult::CUDA_ERROR_NOT_READY));
            assert_eq!(used_buffer(&pool).unwrap_err().kind(), ErrorKind::OutOfMemory);
            sim.fail_when(|_| None);
            used_buffer(&pool).map(drop)
        });
    }
}

#[test]
fn a_framework_can_copy_between_devices_that_are_not_peers() {
    for virtual_memory in [None, Some(true)] {
        let machine = Simulator::builder().devices(2);
        simulate(machine.without_peer_access(0, 1).without_peer_access(1, 0), |gpu| {
            let pool =
                |context| DevicePool::builder(context).virtual_memory(virtual_memory).build();
            let other = gpu.second_context()?.unwrap();
            let (from, to) = (used_buffer(&pool(&gpu.context)?)?, used_buffer(&pool(&other)?)?);
            // SAFETY: both buffers have that size, and outlive the wait below.
            let copied = gpu.context.call(|driver| unsafe {
                driver.cuMemcpyAsync(address(&to), address(&from), MIB, std::ptr::null_mut())
            });
            assert_eq!(copied.is_ok(), virtual_memory.is_none());
            gpu.context.synchronize()
        });
    }
}
