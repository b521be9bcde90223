//! The thread pools that the crates share.

use std::collections::HashSet;
use std::io::Write;
use std::sync::{Arc, Barrier, mpsc};
use std::time::{Duration, Instant};
use std::{fs, io, process, thread};

use custrata_driver::plumbing::{BlockingPool, ForkJoinPool};
use custrata_driver::{ErrorKind, Result};
use custrata_sim::Simulator;
use custrata_testkit::{child_process, child_role, in_own_process};

const PATIENCE: Duration = Duration::from_secs(60);

fn pool(name: &'static str, most_threads: usize) -> BlockingPool {
    BlockingPool::new(name, &Simulator::new().driver(), most_threads)
}

fn wait_for_no_thread_called(name: &str) {
    let is_called = |task: fs::DirEntry| {
        fs::read_to_string(task.path().join("comm")).is_ok_and(|comm| comm.trim() == name)
    };
    let start = Instant::now();
    while fs::read_dir("/proc/self/task").unwrap().flatten().any(is_called) {
        assert!(start.elapsed() < PATIENCE, "{name} still runs");
        thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn blocked_jobs_each_get_a_thread_up_to_the_limit_and_outlive_the_pool() -> Result<()> {
    let (pool, together) = (pool("limited", 12), Arc::new(Barrier::new(12)));
    let (sender, receiver) = mpsc::channel();
    for _ in 0..36 {
        let (together, sender) = (together.clone(), sender.clone());
        pool.spawn(move || {
            together.wait();
            sender.send(thread::current().id()).unwrap();
        })?;
    }
    drop(pool);
    let threads: HashSet<_> = (0..36).map(|_| receiver.recv_timeout(PATIENCE).unwrap()).collect();
    assert_eq!(threads.len(), 12);
    wait_for_no_thread_called("limited");
    Ok(())
}

#[test]
fn one_thread_runs_jobs_in_order_and_survives_a_panic() -> Result<()> {
    let (pool, (sender, receiver)) = (pool("ordered", 1), mpsc::channel());
    pool.spawn(|| panic!("a job fails"))?;
    for number in 0..100 {
        let sender = sender.clone();
        pool.spawn(move || sender.send(number).unwrap())?;
    }
    assert!((0..100).all(|number| receiver.recv_timeout(PATIENCE) == Ok(number)));
    Ok(())
}

#[test]
fn exit_waits_for_a_running_job() -> Result<()> {
    if child_role().is_some() {
        let (pool, (sender, receiver)) = (pool("exiting", 1), mpsc::channel());
        pool.spawn(move || {
            sender.send(()).unwrap();
            thread::sleep(Duration::from_millis(100));
            io::stderr().write_all(b"the job ended").unwrap();
        })?;
        receiver.recv().unwrap();
        process::exit(0);
    }
    let output = child_process("exits").output()?;
    assert!(output.status.success() && output.stderr.ends_with(b"the job ended"), "{output:?}");
    Ok(())
}

#[test]
fn callers_of_a_fork_join_pool_work_at_once_and_its_threads_end_with_it() {
    let (pool, together) = (ForkJoinPool::new("forked", 9), Barrier::new(12));
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| pool.run(4, &|| _ = together.wait()));
        }
    });
    drop(pool);
    wait_for_no_thread_called("forked");
}

#[test]
fn a_forked_child_waits_for_none_of_its_parents_threads() {
    in_own_process(|| {
        let (blocking, fork_join) = (pool("parent", 1), ForkJoinPool::new("parent", 1));
        let together = Barrier::new(2);
        blocking.spawn(|| ()).unwrap();
        fork_join.run(2, &|| _ = together.wait());

        // SAFETY: the child takes no lock but the allocator's, which `fork` resets, and then exits.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let refused = blocking.spawn(|| ()).is_err_and(|it| it.kind() == ErrorKind::ShutDown);
            fork_join.run(2, &|| ());
            drop((blocking, fork_join));
            // SAFETY: it takes no pointers.
            unsafe { libc::_exit(i32::from(!refused)) };
        }
        let mut status = -1;
        // SAFETY: the pointer is to a live local.
        assert_eq!((unsafe { libc::waitpid(child, &raw mut status, 0) }, status), (child, 0));
    });
}
