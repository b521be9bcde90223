//! Guards of the current context that are dropped out of order, forgotten or smuggled out.

use std::{mem, thread};

use custrata_driver::{Context, ContextFlags, Device, Result};
use custrata_sim::Simulator;
use custrata_testkit::{Gpu, on_both_drivers};

fn new_context(gpu: &Gpu) -> Result<Context> {
    gpu.device().new_context(ContextFlags::empty())
}

#[track_caller]
fn assert_current(gpu: &Gpu, expected: Option<&Context>) {
    assert_eq!(Context::current_raw(gpu.driver()).unwrap(), expected.map(Context::as_raw));
}

on_both_drivers!(isolated the_latest_living_guard_decides_in_any_order_of_drops);
fn the_latest_living_guard_decides_in_any_order_of_drops(gpu: &Gpu) -> Result<()> {
    let contexts = [gpu.context.clone(), new_context(gpu)?, new_context(gpu)?];
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        let mut guards = contexts.each_ref().map(|context| Some(context.make_current().unwrap()));
        for dropped in order {
            guards[dropped] = None;
            let latest = guards.iter().rposition(Option::is_some);
            assert_current(gpu, latest.map(|latest| &contexts[latest]));
        }
    }
    Ok(())
}

on_both_drivers!(isolated a_guard_may_outlive_the_closure_that_made_it);
fn a_guard_may_outlive_the_closure_that_made_it(gpu: &Gpu) -> Result<()> {
    let stream = new_context(gpu)?.new_stream()?;
    let guard = stream.with_raw((0,), |_| gpu.context.make_current())??;
    drop(stream);
    gpu.device().wait_for_cleanup();
    assert_current(gpu, Some(&gpu.context));
    drop(guard);
    assert_current(gpu, None);
    Ok(())
}

on_both_drivers!(isolated a_guard_may_end_within_a_closure_that_needs_another_context);
fn a_guard_may_end_within_a_closure_that_needs_another_context(gpu: &Gpu) -> Result<()> {
    let (stream, guard) = (new_context(gpu)?.new_stream()?, gpu.context.make_current()?);
    stream.with_raw((0,), |_| {
        drop(guard);
        assert_current(gpu, Some(stream.context()));
    })?;
    assert_current(gpu, None);
    Ok(())
}

#[test]
fn a_forgotten_guard_leaves_only_its_own_context_and_keeps_it_alive() {
    let forget = || {
        let device = Device::new(&Simulator::new().driver(), 0)?;
        let [outer, inner] = [(); 2].map(|()| device.new_context(ContextFlags::empty()).unwrap());
        let (guard, raw) = (outer.make_current()?, inner.as_raw());
        mem::forget(inner.make_current()?);
        drop(guard);
        drop((outer, inner));
        device.wait_for_cleanup();
        let current = Context::current(device.driver())?.expect("a context");
        assert_eq!(current.as_raw(), raw);
        current.synchronize()
    };
    thread::spawn(forget).join().unwrap().unwrap();
}

#[test]
fn guards_of_two_drivers_leave_each_other_alone() -> Result<()> {
    let context = || Device::new(&Simulator::new().driver(), 0)?.primary_context();
    let (first, second) = (context()?, context()?);
    let (earlier, _later) = (first.make_current()?, second.make_current()?);
    drop(earlier);
    assert_eq!(Context::current(first.driver())?, None);
    assert_eq!(Context::current(second.driver())?.as_ref(), Some(&second));
    Ok(())
}
