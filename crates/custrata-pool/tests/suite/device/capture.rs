//! The pool beside graph capture.

use std::thread;

use custrata_driver::Result;
use custrata_pool::DevicePool;
use custrata_testkit::{Gpu, on_both_drivers};

use super::{WORDS, filled, holds};

on_both_drivers!(a_graphs_temporary_is_not_handed_out_while_the_graph_lives);
fn a_graphs_temporary_is_not_handed_out_while_the_graph_lives(gpu: &Gpu) -> Result<()> {
    let pool = DevicePool::new(&gpu.context)?;
    let stream = pool.new_stream()?;
    let graph = stream.capture(|captured| filled(captured, WORDS, 1).map(drop))?;
    let pattern = filled(&stream, WORDS, 2)?;
    (0..10).try_for_each(|_| stream.replay(&graph))?;
    assert!(holds(&stream, &pattern, 2)?);
    drop((graph, pattern));
    gpu.device().wait_for_cleanup();
    assert_eq!(pool.stats().live_blocks, 0);
    Ok(())
}

on_both_drivers!(looking_for_finished_blocks_does_not_harm_a_capture);
fn looking_for_finished_blocks_does_not_harm_a_capture(gpu: &Gpu) -> Result<()> {
    let (kernels, pool) = (gpu.kernels()?, DevicePool::new(&gpu.context)?);
    let (a, b) = (pool.new_stream()?, pool.new_stream()?);
    let (older, mut total) = (filled(&a, 2 * WORDS, 1)?, filled(&a, 8, 0)?);
    let graph = a.capture(|captured| {
        kernels.increase(captured, &mut total, 1)?;
        drop(older);
        let _here = b.alloc::<u32>(2 * WORDS)?;
        thread::scope(|scope| scope.spawn(|| b.alloc::<u32>(4 * WORDS)).join().unwrap())?;
        pool.trim();
        kernels.increase(captured, &mut total, 2)
    })?;
    a.replay(&graph)?;
    assert!(holds(&a, &total, 3)?);
    Ok(())
}
