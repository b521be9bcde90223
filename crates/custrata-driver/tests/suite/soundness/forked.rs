//! A forked child does not have the pages of pinned and managed memory.

use custrata_driver::{ErrorKind, Result};
use custrata_testkit::{Gpu, in_own_process, run_real, run_simulated};

fn a_forked_child_gets_no_host_view(gpu: &Gpu) -> Result<()> {
    let mut pinned = gpu.context.alloc_pinned::<u32>(4)?;
    let mut managed = gpu.context.alloc_managed::<u32>(4)?;

    // SAFETY: the child only makes calls that are refused, and ends with `_exit`.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let outcomes =
            [pinned.read().map(drop), pinned.write().map(drop), managed.with_host(|_| ())];
        let refused = outcomes.map(|o| o.map_err(|e| e.kind())) == [Err(ErrorKind::ShutDown); 3];
        // SAFETY: it takes no pointers.
        unsafe { libc::_exit(i32::from(!refused)) };
    }
    let mut status = -1;
    // SAFETY: the pointer is to a live local.
    assert_eq!((unsafe { libc::waitpid(child, &raw mut status, 0) }, status), (child, 0));
    assert_eq!(*pinned.read()?, [0; 4]);
    Ok(())
}

#[test]
fn a_forked_child_gets_no_host_view_simulated() {
    in_own_process(|| run_simulated(a_forked_child_gets_no_host_view));
}

#[test]
#[ignore = "needs a GPU"]
fn a_forked_child_gets_no_host_view_real() {
    in_own_process(|| run_real(a_forked_child_gets_no_host_view));
}
