//! Futures, closures, instances and the profiler.

use custrata::profile::Profiler;
use custrata::{EventFlags, KIB, LaunchConfig, Result, Runtime, StateModule, StateRoute};

use super::{Fixture, kernels};

fn runtime(fixture: &Fixture) -> Result<Runtime> {
    let builder = Runtime::builder().context(&fixture.context).streams(1);
    Ok(ok!(builder.clone().device_pool_limit(64 * KIB).pinned_pool_limit(64 * KIB).build()))
}

pub fn futures(fixture: &Fixture) -> Result<()> {
    let runtime = runtime(fixture)?;
    let (stream, pool) = (runtime.stream(), runtime.device_pool());
    let executor = tokio::runtime::Builder::new_current_thread().build()?;
    executor.block_on(async {
        let mut staged = ok!(runtime.pinned_pool().alloc_async::<u32>(2).await);
        ok!(staged.write()).fill(6);
        let mut all = ok!(pool.alloc_async::<u32>(&stream, 16 * KIB).await);
        ok!(stream.copy(&staged, &mut all.slice_mut(..2)?));
        ok!(staged.writable().await);
        let mut waiting = Some(pool.alloc_async::<u32>(&stream, 2));
        drop((all, stream.done()));
        let mut values = ok!(waiting.take().unwrap_or_else(|| pool.alloc_async(&stream, 2)).await);

        ok!(stream.copy(&staged, &mut values));
        assert_eq!(ok!(stream.download_async(&values).await), [6, 6]);
        assert_eq!(ok!(ok!(stream.then(|| 7)).await), 7);
        let event = ok!(fixture.context.new_event(EventFlags::empty()));
        ok!(stream.record(&event));
        ok!(event.done().await);
        Ok(())
    })
}

pub fn instances(fixture: &Fixture) -> Result<()> {
    let runtime = runtime(fixture)?;
    let instance = ok!(runtime.partition(&[1, 1])).remove(0);
    let mut values = ok!(instance.stream().upload(&[1_u32, 2, 3]));
    let mut ones = ok!(instance.scratch(3));
    let timing = ok!(instance.stream().time(|_| instance.fill(&mut ones, 1)));
    ok!(instance.add_assign(&mut values, &ones));
    assert_eq!(ok!(instance.sum(&values)), 9);
    ok!(timing.elapsed());
    ok!(instance.fence("end"));
    Ok(())
}

pub fn kernel_state(fixture: &Fixture) -> Result<()> {
    let runtime = ok!(Runtime::builder().context(&fixture.context).streams(1).build());
    let instance = ok!(runtime.instance());
    // SAFETY: it is PTX.
    let module = ok!(unsafe { fixture.context.load_module(kernels::PTX) });
    let kernel = ok!(ok!(StateModule::new(&module)).kernel("first_word"));
    let mut words = ok!(instance.stream().alloc::<u32>(3));
    let routes = [StateRoute::Argument, StateRoute::Constant, StateRoute::Global];
    for (i, kernel) in routes.map(|route| kernel.with_hint(route)).iter().enumerate() {
        let (one, state) = (LaunchConfig::new(1, 1), [i as u32 + 1]);
        // SAFETY: the kernel writes one word.
        ok!(unsafe { instance.launch_with_state(kernel, one, &state, words.slice_mut(i..)?) });
    }
    assert_eq!(ok!(instance.stream().download(&words)), [1, 2, 3]);
    let mut team = ok!(instance.team_scratch(2, 32, KIB));
    ok!(team.resize(2 * KIB));
    Ok(())
}

pub fn profiler(fixture: &Fixture) -> Result<()> {
    let (kernels, stream) = (ok!(fixture.kernels()), ok!(fixture.stream()));
    let mut values = ok!(stream.alloc::<u32>(2));
    let profiler = ok!(Profiler::start(&fixture.context));
    ok!(stream.fill(&mut values, 1));
    ok!(kernels.increase(&stream, &mut values, 1));
    assert_eq!(ok!(stream.download(&values)), [2, 2]);
    let report = profiler.finish();
    let counted: u64 = report.rows().iter().map(|row| row.count).sum();
    assert!(counted + report.lost() >= 3, "{report}");
    assert!(counted == 3 || fixture.injector.failed().is_some(), "{report}");

    // A launch that waits can fail after it has run, so this one must bear repeating.
    fixture.context.set_debug_mode(true);
    ok!(kernels.increase(&stream, &mut values, 0));
    fixture.context.set_debug_mode(false);
    Ok(())
}
