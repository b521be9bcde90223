//! Occupancy beside the driver's own answers.

use std::collections::BTreeSet;

use custrata_driver::sys::CUfunction_attribute as Attribute;
use custrata_driver::{Function, Result};
use custrata_info::{Architecture, KernelUsage, attribute};
use custrata_testkit::{Gpu, on_both_drivers, run_real};

on_both_drivers!(the_architecture_has_the_limits_that_the_device_reports);
fn the_architecture_has_the_limits_that_the_device_reports(gpu: &Gpu) -> Result<()> {
    let info = gpu.device().info()?;
    let sm = info.architecture()?;
    let limits = [
        (attribute::MAX_THREADS_PER_MULTIPROCESSOR, sm.warps_per_sm() * info.warp_size),
        (attribute::MAX_BLOCKS_PER_MULTIPROCESSOR, sm.blocks_per_sm()),
        (attribute::MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, sm.shared_bytes_per_sm() as u32),
        (attribute::MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, sm.shared_bytes_per_block() as u32),
    ];
    for (attribute, ours) in limits {
        assert_eq!(info.attribute(attribute)?, ours, "{}", attribute.name());
    }
    Ok(())
}

/// A kernel that takes about `live` registers. Volatile accesses keep their order, so it holds that
/// many values at once, and `.maxnreg` stops the compiler from rounding the count up.
fn hungry_kernel(live: usize) -> String {
    let each = |line: fn(usize) -> String| (0..live).map(line).collect::<String>();
    let loads = each(|i| format!("ld.volatile.global.u32 %r{i}, [%at+{}];\n", 4 * i));
    let stores = each(|i| format!("st.volatile.global.u32 [%at+{}], %r{i};\n", 4 * i));
    let shared = match live % 3 {
        0 => String::new(),
        _ => format!(".shared .u32 tile[{}];\nst.volatile.shared.u32 [tile], %r0;\n", live * 11),
    };
    format!(
        ".visible .entry hungry{live}(.param .u64 values) .maxnreg {live} {{\n\
         .reg .u64 %at;\n.reg .u32 %r<{live}>;\nld.param.u64 %at, [values];\n\
         {loads}{shared}bar.sync 0;\n{stores}ret;\n}}\n"
    )
}

/// Compares one kernel at many sizes, and returns its registers.
fn compare(gpu: &Gpu, sm: Architecture, function: &Function) -> Result<u32> {
    let (context, raw) = (&gpu.context, function.as_raw());
    let get = |attribute| {
        let mut value = 0;
        // SAFETY: the function is loaded, and the pointer is to a live local.
        context.call(|d| unsafe { d.cuFuncGetAttribute(&raw mut value, attribute, raw) })?;
        Result::<u32>::Ok(value as u32)
    };
    let registers = get(Attribute::CU_FUNC_ATTRIBUTE_NUM_REGS)?;
    let fixed = get(Attribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)? as usize;
    let most = sm.shared_bytes_per_block() - fixed;
    let opt_in = Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
    // SAFETY: the function is loaded.
    context.call(|driver| unsafe { driver.cuFuncSetAttribute(raw, opt_in, most as i32) })?;

    for dynamic in (0..most).step_by(3001).chain([1, 127, 128, 129, most]) {
        let kernel = KernelUsage::new().registers(registers).shared_bytes(fixed + dynamic);
        let (mut blocks, mut grid, mut best) = (0, 0, 0);
        for threads in (0..32).flat_map(|warps| [warps * 32 + 1, warps * 32 + 32]) {
            // SAFETY: the function is loaded, and the pointer is to a live local.
            context.call(|driver| unsafe {
                let out = &raw mut blocks;
                driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(out, raw, threads, dynamic)
            })?;
            let ours = sm.occupancy(kernel, threads as u32)?;
            assert_eq!(ours.blocks_per_sm, blocks as u32, "{kernel:?}, {fixed} static: {ours:?}");
        }
        // SAFETY: the function is loaded, and the pointers are to live locals.
        context.call(|driver| unsafe {
            let (grid, best) = (&raw mut grid, &raw mut best);
            driver.cuOccupancyMaxPotentialBlockSize(grid, best, raw, None, dynamic, 0)
        })?;
        assert_eq!(
            sm.best_block_size(kernel).map(|it| it.threads),
            Some(best as u32),
            "{kernel:?}"
        );
    }
    Ok(registers)
}

/// Only a real driver compiles PTX, and so gives kernels different numbers of registers.
#[test]
#[ignore = "needs a GPU"]
fn it_agrees_with_the_driver_on_a_sweep_of_kernels() {
    run_real(|gpu| {
        let sm = gpu.device().info()?.architecture()?;
        let sizes = || (1..256).step_by(7);
        let kernels: String = sizes().map(hungry_kernel).collect();
        let ptx = format!(".version 7.0\n.target sm_70\n.address_size 64\n{kernels}");
        // SAFETY: it is PTX.
        let module = unsafe { gpu.context.load_module(ptx) }?;
        let registers = sizes()
            .map(|live| compare(gpu, sm, &module.function(&format!("hungry{live}"))?))
            .collect::<Result<BTreeSet<_>>>()?;
        assert!(registers.len() >= 30 && registers.last() > Some(&200), "only {registers:?}");
        Ok(())
    });
}
