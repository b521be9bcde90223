//! The pool in a forked child, and at exit.

use std::cell::RefCell;
use std::fs;
use std::sync::Mutex;

use custrata_driver::{Device, DeviceBuffer, Driver, ErrorKind, Result, Stream};
use custrata_pool::DevicePool;
use custrata_sim::Simulator;
use custrata_testkit::{Gpu, MIB, child_process, child_role, in_own_process, run_real, simulate};

use super::{WORDS, checkerboard, filled, holds, limited};

fn a_forked_child_drops_the_pool_and_harms_nothing(gpu: &Gpu) -> Result<()> {
    let (pool, file) = (limited(gpu, 12)?, tempfile::NamedTempFile::new()?);
    let (recording, stream) = (pool.record_trace(&file)?, pool.new_stream()?);
    let (kept, stitched) = (checkerboard(&stream)?, filled(&stream, 5 * WORDS, 2)?);
    let allocator = pool.raw_allocator(&stream)?;
    stream.synchronize()?;
    gpu.device().wait_for_cleanup();
    let calls = gpu.sim.as_ref().map(Simulator::calls);

    // SAFETY: the child only drops handles, which takes no lock, and ends with `_exit`.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let refused = allocator.allocate(1).is_err_and(|error| error.kind() == ErrorKind::ShutDown);
        drop((recording, kept, stitched, allocator, stream, pool));
        let quiet = gpu.sim.as_ref().map(Simulator::calls) == calls;
        // SAFETY: it takes no pointers.
        unsafe { libc::_exit(i32::from(!(refused && quiet))) };
    }
    let mut status = -1;
    // SAFETY: the pointer is to a live local.
    assert_eq!((unsafe { libc::waitpid(child, &raw mut status, 0) }, status), (child, 0));
    assert!(holds(&stream, &stitched, 2)?);
    recording.finish()?;
    assert_eq!(fs::read_to_string(file)?.lines().count(), 10);
    Ok(())
}

#[test]
fn a_forked_child_drops_the_pool_and_harms_nothing_simulated() {
    in_own_process(|| {
        simulate(Simulator::builder(), a_forked_child_drops_the_pool_and_harms_nothing)
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_forked_child_drops_the_pool_and_harms_nothing_real() {
    in_own_process(|| run_real(a_forked_child_drops_the_pool_and_harms_nothing));
}

#[test]
fn a_warm_pool_holds_off_a_reset_simulated() -> Result<()> {
    let sim = Simulator::new();
    a_warm_pool_holds_off_a_reset(&sim.driver()).map(|()| assert_eq!(sim.finish(), []))
}

#[test]
#[ignore = "needs a GPU"]
fn a_warm_pool_holds_off_a_reset_real() {
    in_own_process(|| a_warm_pool_holds_off_a_reset(&Driver::load().unwrap()).unwrap());
}

fn a_warm_pool_holds_off_a_reset(driver: &Driver) -> Result<()> {
    let device = Device::new(driver, 0)?;
    // SAFETY: no other library uses the device.
    let reset = || unsafe { device.reset_primary_context() }.map_err(|error| error.kind());
    let work = |pool: &DevicePool| {
        let stream = pool.new_stream()?;
        holds(&stream, &filled(&stream, 10, 3)?, 3).map(|holds| assert!(holds))
    };
    for _ in 0..2 {
        let pool = DevicePool::new(&device.primary_context()?)?;
        work(&pool)?;
        assert_eq!(reset(), Err(ErrorKind::Busy));
        work(&pool)?;
        drop(pool);
        assert_eq!(reset(), Ok(()));
    }
    Ok(())
}

type Held = (DevicePool, Stream, DeviceBuffer<u32>);

static GLOBAL: Mutex<Option<Held>> = Mutex::new(None);
thread_local!(static LOCAL: RefCell<Option<Held>> = const { RefCell::new(None) });

/// A pool of 64 MiB with work and events outstanding.
fn busy_pool(driver: &Driver) -> Result<Held> {
    let pool = DevicePool::new(&Device::new(driver, 0)?.primary_context()?)?;
    let (a, b) = (pool.new_stream()?, pool.new_stream()?);
    drop(a.alloc::<u8>(64 * MIB)?);
    let mut values = filled(&a, 64, 1)?;
    b.fill(&mut values, 2)?;
    Ok((pool, b, values))
}

fn exit_with_pools(rounds: usize, driver: impl Fn() -> Driver) {
    extern "C" fn drop_the_global() {
        drop(GLOBAL.lock().map(|mut held| held.take()));
    }
    if child_role().is_none() {
        return (0..rounds).for_each(|_| {
            let output = child_process("exiting").output().unwrap();
            assert_eq!(output.status.code(), Some(0), "{output:?}");
        });
    }
    // SAFETY: the handler takes nothing and does not unwind. Registered first, it runs last.
    unsafe { libc::atexit(drop_the_global) };
    let driver = driver();
    *GLOBAL.lock().unwrap() = Some(busy_pool(&driver).unwrap());
    LOCAL.set(Some(busy_pool(&driver).unwrap()));
    std::process::exit(0);
}

#[test]
fn pools_may_outlive_the_driver_simulated() {
    exit_with_pools(100, || Simulator::new().driver());
}

#[test]
#[ignore = "needs a GPU"]
fn pools_may_outlive_the_driver_real() {
    exit_with_pools(2, || Driver::load().unwrap());
}

#[test]
fn no_call_reaches_a_driver_that_has_shut_down() -> Result<()> {
    let sim = Simulator::new();
    let (pool, stream, values) = busy_pool(&sim.driver())?;
    let device = pool.context().device().clone();
    device.wait_for_cleanup();
    sim.shut_down();
    assert_eq!(stream.synchronize().unwrap_err().kind(), ErrorKind::ShutDown);
    let calls = sim.calls();
    assert_eq!(stream.alloc::<u8>(1).unwrap_err().kind(), ErrorKind::ShutDown);
    assert_eq!(pool.trim(), 0);
    drop((values, stream, pool));
    device.wait_for_cleanup();
    assert_eq!(sim.calls(), calls);
    Ok(())
}
