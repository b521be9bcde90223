//! Whichever driver call fails, nothing is wrong or leaked.

use custrata_driver::{Device, Result};
use custrata_pool::DevicePool;
use custrata_sim::{CUresult, Simulator};
use custrata_testkit::MIB;

/// Grows, takes from another stream, stitches and trims. A step may fail, and the rest go on.
fn program(sim: &Simulator, virtual_memory: bool, failure: (u64, CUresult)) -> Result<()> {
    let context = Device::new(&sim.driver(), 0)?.primary_context()?;
    let (a, b) = (context.new_stream()?, context.new_stream()?);
    sim.fail_call(failure.0, failure.1);
    let pool =
        DevicePool::builder(&context).limit(8 * MIB).virtual_memory(virtual_memory).build()?;
    let touched = |stream, mib: usize| {
        let mut buffer = pool.attach(stream)?.alloc::<u8>(mib * MIB)?;
        stream.fill(&mut buffer.slice_mut(..8)?, 1).map(|()| buffer)
    };
    let [low, middle, high] = [2, 2, 4].map(|mib| touched(&a, mib));
    drop((low, high));
    drop(touched(&b, 6));
    drop(middle);
    pool.trim();
    assert_eq!(pool.stats().requested_bytes, 0);
    touched(&a, 8).map(drop)
}

fn fail_each_call(status: CUresult) {
    for virtual_memory in [true, false] {
        for skip in 0.. {
            let sim = Simulator::builder().seed(skip).build();
            let outcome = program(&sim, virtual_memory, (skip, status));
            assert_eq!(sim.finish(), [], "call {skip} failing gave {outcome:?}");
            if sim.cancel_failures() > 0 {
                assert!(outcome.is_ok() && skip > 100, "{outcome:?} after {skip} calls");
                break;
            }
        }
    }
}

#[test]
fn any_call_may_fail() {
    fail_each_call(CUresult::CUDA_ERROR_UNKNOWN);
}

#[test]
fn any_call_may_lack_memory() {
    fail_each_call(CUresult::CUDA_ERROR_OUT_OF_MEMORY);
}

#[test]
fn any_call_may_report_a_fault() {
    fail_each_call(CUresult::CUDA_ERROR_ILLEGAL_ADDRESS);
}
