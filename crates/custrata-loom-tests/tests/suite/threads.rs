//! The thread pools. A thread that outlived its pool would show as a deadlock.

use std::sync::Arc;

use custrata_driver::Result;
use custrata_driver::plumbing::sync::{AtomicBool, AtomicUsize, Ordering, UnsafeCell, hint};
use custrata_driver::plumbing::{BlockingPool, ForkJoinPool, Promise};

use crate::harness::{block_on, explore, model};

#[test]
fn a_blocking_pool_runs_each_job_within_its_limit_and_ends_when_dropped() {
    model(2, |gpu| {
        let pool = BlockingPool::new("model", gpu.context.driver(), 2);
        let running = Arc::new(AtomicUsize::new(0));
        explore(|| {
            let spawn = |_| {
                let ((promise, completion), running) = (Promise::new(), running.clone());
                pool.spawn(move || {
                    assert!(running.fetch_add(1, Ordering::Relaxed) < 2);
                    running.fetch_sub(1, Ordering::Relaxed);
                    promise.settle(Ok(()));
                })
                .map(|()| completion)
            };
            let jobs = (0..3).map(spawn).collect::<Result<Vec<_>>>()?;
            drop(pool);
            jobs.into_iter().try_for_each(block_on)
        })
    });
}

#[test]
fn a_blocked_job_holds_up_no_other_and_may_drop_its_pool() {
    model(2, |gpu| {
        let pool = Arc::new(BlockingPool::new("model", gpu.context.driver(), 2));
        let ((first, first_done), (second, second_done)) = (Promise::new(), Promise::new());
        explore(|| {
            let own = pool.clone();
            pool.spawn(move || {
                let outcome = block_on(second_done);
                drop(own);
                first.settle(outcome);
            })?;
            pool.spawn(move || second.settle(Ok(())))?;
            drop(pool);
            block_on(first_done)
        })
    });
}

#[test]
fn a_fork_join_returns_only_after_its_helpers() {
    struct Slot(UnsafeCell<()>);
    // SAFETY: nothing is read or written through it; loom only checks that its uses are ordered.
    unsafe impl Sync for Slot {}

    model(3, |_| {
        let pool = ForkJoinPool::new("model", 1);
        let (slot, is_claimed) = (&Slot(UnsafeCell::new(())), AtomicBool::new(false));
        explore(|| {
            pool.run(2, &|| {
                hint::spin_loop();
                if !is_claimed.swap(true, Ordering::Relaxed) {
                    slot.0.get();
                }
            });
            slot.0.get();
            drop(pool);
        });
        Ok(())
    });
}
