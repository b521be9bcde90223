//! Streams that record an event at each submission, used by several threads.

use std::thread;

use custrata_driver::{EventFlags, Result};
use custrata_testkit::{Gpu, on_both_drivers};

on_both_drivers!(threads_share_a_borrowed_stream);
fn threads_share_a_borrowed_stream(gpu: &Gpu) -> Result<()> {
    let (owner, event) = (gpu.stream()?, gpu.context.new_event(EventFlags::empty())?);
    // SAFETY: `owner` outlives the borrowed stream.
    let borrowed = unsafe { gpu.context.borrow_stream(owner.share_raw()?) }?;
    for stream in [borrowed, gpu.context.default_stream()] {
        // Each wait first records an event for the latest submission, which may be another
        // thread's.
        let submit = || (0..200).try_for_each(|_| stream.wait_for_event(&event));
        thread::scope(|scope| {
            let threads = [(); 4].map(|()| scope.spawn(submit));
            threads.into_iter().try_for_each(|thread| thread.join().expect("no panic"))
        })?;
        stream.synchronize()?;
    }
    Ok(())
}
