//! Sets of small objects, which the gather kernel moves.

use custrata_driver::{Result, Table};
use custrata_storage::Stored;
use custrata_testkit::{Gpu, on_both_drivers};

use super::{LEN, Rig, assert_patterns};

on_both_drivers!(a_set_crosses_the_link_in_one_launch_from_the_start);
fn a_set_crosses_the_link_in_one_launch_from_the_start(gpu: &Gpu) -> Result<()> {
    const SET: usize = 20;
    let rig = Rig::new(gpu, SET + 1)?;
    let (parts, ones) = (rig.parts(2 * SET as u32)?, rig.stream.upload(&[1_u32; LEN])?);
    let (kernel, terms) = (rig.kernels.module.function("add_pages")?, [ones.slice(..)?; SET]);
    for set in parts.chunks(SET) {
        let wanted = Vec::from_iter(set.iter().map(Stored::unique));
        let mut sums = rig.storage.acquire(wanted, &rig.stream).wait()?;
        // SAFETY: both tables have `SET` pages of `LEN` values.
        unsafe {
            rig.stream.launch(&kernel, SET * LEN, (Table(&terms), Table(&mut sums), SET, LEN))
        }?;
    }
    if let Some(sim) = &gpu.sim {
        // Two sets went up, and one came down.
        assert_eq!((sim.calls_to("cuLaunchKernelEx"), sim.calls_to("cuMemcpyBatchAsync")), (3, 0));
    }
    assert_patterns(&parts, 1)
}
