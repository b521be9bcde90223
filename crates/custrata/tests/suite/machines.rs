//! A runtime on machines unlike an H100 under Linux.

use custrata::sim::Simulator;
use custrata::storage::Tier;
use custrata::sys::{CUdevice_attribute, CUresult};
use custrata::{ErrorKind, MIB, Result, Runtime};
use custrata_testkit::{Gpu, in_own_environment, simulate};

fn maps_memory(gpu: &Gpu, setting: Option<bool>) -> Result<bool> {
    let runtime = Runtime::builder().context(&gpu.context).virtual_memory(setting).build()?;
    let plain_allocations = || gpu.sim.as_ref().unwrap().calls_to("cuMemAlloc");
    let before = plain_allocations();
    runtime.stream().alloc::<u8>(MIB)?;
    Ok(plain_allocations() == before)
}

#[test]
fn the_program_or_else_the_environment_turns_virtual_memory_off() {
    for (text, by_default) in [
        ("", Some(true)),
        ("1", Some(true)),
        ("0", Some(false)),
        ("Off", Some(false)),
        ("of", None),
    ] {
        in_own_environment(&[("CUSTRATA_VIRTUAL_MEMORY", text)], || {
            simulate(Simulator::builder(), |gpu| {
                assert!(maps_memory(gpu, Some(true))? && !maps_memory(gpu, Some(false))?);
                match maps_memory(gpu, None) {
                    Ok(maps) => assert_eq!(Some(maps), by_default),
                    Err(error) => assert!(
                        by_default.is_none()
                            && error.to_string().contains("CUSTRATA_VIRTUAL_MEMORY")
                    ),
                }
                Ok(())
            });
        });
    }
}

#[test]
fn a_full_device_under_wsl_spills() {
    for virtual_memory in [true, false] {
        simulate(Simulator::builder().wsl().device_memory(16 * MIB), |gpu| {
            let builder = Runtime::builder().context(&gpu.context).virtual_memory(virtual_memory);
            let runtime = builder.device_budget(64 * MIB).build()?;
            let (storage, stream) = (runtime.storage(), runtime.stream());
            let parts = (0..6).map(|n| storage.insert(&vec![n; 4 * MIB]));
            let parts = parts.collect::<Result<Vec<_>>>()?;
            for (part, n) in parts.iter().zip(0_u8..) {
                assert!(stream.download(&part.read(&stream)?)? == vec![n; 4 * MIB]);
            }
            let _all = stream.alloc::<u8>(16 * MIB)?;
            assert!(!parts.iter().any(|part| part.is_in(Tier::Device)));
            let error = gpu.context.alloc::<u8>(MIB).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
            Ok(())
        });
    }
}

#[test]
fn the_built_in_kernels_run_on_compute_capability_6_0() {
    let major = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
    simulate(Simulator::builder().attribute(major.0, 6), |gpu| {
        let instance = Runtime::builder().context(&gpu.context).build()?.instance()?;
        assert_eq!(instance.sum(&instance.stream().upload(&[1_u32, 2, 3])?)?, 6);
        Ok(())
    });
}

#[test]
fn only_a_kernels_own_fault_advises_the_sanitizer() {
    for (status, advice) in [
        (CUresult::CUDA_ERROR_ILLEGAL_ADDRESS, "compute-sanitizer"),
        (CUresult::CUDA_ERROR_LAUNCH_TIMEOUT, "watchdog"),
        (CUresult::CUDA_ERROR_ECC_UNCORRECTABLE, "nvidia-smi"),
        (CUresult::CUDA_ERROR_NVLINK_UNCORRECTABLE, "nvidia-smi"),
        (CUresult::CUDA_ERROR_MPS_CLIENT_TERMINATED, "MPS server"),
    ] {
        simulate(Simulator::builder(), |gpu| {
            gpu.sim.as_ref().unwrap().fail_call(0, status);
            let error = gpu.context.synchronize().unwrap_err();
            let text = error.to_string();
            assert!(error.kind() == ErrorKind::DeviceFault && text.contains(advice), "{text}");
            assert_eq!(text.contains("sanitizer"), advice.contains("sanitizer"), "{text}");
            Ok(())
        });
    }
}
