//! A kernel's state, by each route.

use std::thread;

use custrata::StateRoute::{Argument, Constant, Global};
use custrata::{
    DeviceBuffer, ErrorKind, Indirect, Instance, KIB, LaunchConfig, Result, StateKernel,
    StateModule,
};
use custrata_testkit::{Gpu, LATE, on_both_drivers};

use super::{module, runtime};

/// A `Table` of `kernels.cu`, in words.
const TABLE: usize = 256;

fn kernels(gpu: &Gpu) -> Result<StateModule> {
    StateModule::new(&module(gpu)?)
}

fn echo(instance: &Instance, kernel: &StateKernel, state: &[u32]) -> Result<DeviceBuffer<u32>> {
    let (len, mut out) = (state.len(), instance.stream().alloc(state.len())?);
    // SAFETY: the kernel copies `len` words of its state to `out`.
    unsafe { instance.launch_with_state(kernel, len, state, (&mut out, len)) }?;
    Ok(out)
}

on_both_drivers!(the_size_and_the_hint_choose_the_route);
fn the_size_and_the_hint_choose_the_route(gpu: &Gpu) -> Result<()> {
    let (instance, plain) = (runtime(gpu)?.instance()?, kernels(gpu)?.kernel("echo")?);
    let cases = [
        (None, 0, Argument),
        (None, 4, Argument),
        (None, 508, Argument),
        (None, 512, Constant),
        (None, 32 * KIB, Constant),
        (None, 32 * KIB + 4, Global),
        (None, 200 * KIB, Global),
        (Some(Argument), 512, Argument),
        (Some(Argument), 3 * KIB + 4, Constant),
        (Some(Constant), 4, Constant),
        (Some(Constant), 32 * KIB + 4, Global),
        (Some(Global), 0, Global),
        (Some(Global), 4, Global),
    ];
    for ((hint, bytes, route), first) in cases.into_iter().zip(1_u32..) {
        let kernel = hint.map_or(plain.clone(), |hint| plain.with_hint(hint));
        assert_eq!(kernel.route(bytes), route, "{bytes} bytes, {hint:?}");
        let state: Vec<_> = (first..).take(bytes / 4).collect();
        let seen = instance.stream().download(&echo(&instance, &kernel, &state)?)?;
        assert!(seen == state, "{bytes} bytes by {route:?} start with {:?}", seen.first());
    }
    Ok(())
}

on_both_drivers!(a_struct_with_a_pointer_takes_any_route_and_a_graph_keeps_it);
fn a_struct_with_a_pointer_takes_any_route_and_a_graph_keeps_it(gpu: &Gpu) -> Result<()> {
    let (runtime, kernels) = (runtime(gpu)?, kernels(gpu)?);
    let (instance, mut out) = (runtime.instance()?, runtime.stream().alloc::<u32>(TABLE - 2)?);
    let stream = instance.stream();
    for route in [Argument, Constant, Global] {
        let kernel = kernels.kernel("echo_table")?.with_hint(route);
        assert_eq!(kernel.route(4 * TABLE), route);
        let launch = |instance: &Instance, out: &mut DeviceBuffer<u32>, word| {
            let mut table = [word; TABLE];
            (table[0], table[1]) = (out.address() as u32, (out.address() >> 32) as u32);
            let shape = LaunchConfig::new(1, out.len() as u32);
            // SAFETY: each thread writes its element of `out`.
            unsafe { instance.launch_with_state(&kernel, shape, &table, Indirect(out)) }
        };
        let graph = stream.capture(|stream| launch(&runtime.instance_on(stream)?, &mut out, 1))?;
        launch(&instance, &mut out, 2)?;
        assert_eq!(stream.download(&out)?, [2; TABLE - 2], "{route:?}");
        stream.replay(&graph)?;
        assert_eq!(stream.download(&out)?, [1; TABLE - 2], "{route:?} in a graph");
    }
    Ok(())
}

on_both_drivers!(instances_never_see_each_others_constant_state);
fn instances_never_see_each_others_constant_state(gpu: &Gpu) -> Result<()> {
    let (runtime, kernels, delays) = (runtime(gpu)?, kernels(gpu)?, gpu.kernels()?);
    let work = |instance: Instance, id: u32| {
        let kernel = kernels.kernel("echo")?;
        delays.delay(instance.stream(), LATE)?;
        let states = (0..20).map(|round| [100 * id + round; 300]);
        let echoes = states.clone().map(|state| echo(&instance, &kernel, &state));
        for (out, state) in echoes.collect::<Result<Vec<_>>>()?.iter().zip(states) {
            assert_eq!(instance.stream().download(out)?, state);
        }
        Ok(())
    };
    let instances = [runtime.partition(&[1, 1])?, vec![runtime.instance()?]].concat();
    thread::scope(|scope| {
        let start = |(instance, id)| scope.spawn(move || work(instance, id));
        let threads: Vec<_> = instances.into_iter().zip(0..).map(start).collect();
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}

on_both_drivers!(a_module_needs_the_header_and_has_one_owner_of_its_state);
fn a_module_needs_the_header_and_has_one_owner_of_its_state(gpu: &Gpu) -> Result<()> {
    let refusal = StateModule::new(&gpu.kernels()?.module).unwrap_err();
    assert!(refusal.to_string().contains("custrata.cuh"), "{refusal}");
    let module = module(gpu)?;
    let first = StateModule::new(&module)?;
    assert_eq!(first.kernel("stamp_regions").unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(StateModule::new(&module).unwrap_err().kind(), ErrorKind::Busy);
    drop(first);
    StateModule::new(&module).map(drop)
}

// Another thread can replay between the copy of a state and its launch.
on_both_drivers!(a_replay_leaves_the_constant_state_of_other_launches_alone);
fn a_replay_leaves_the_constant_state_of_other_launches_alone(gpu: &Gpu) -> Result<()> {
    let (runtime, module) = (runtime(gpu)?, module(gpu)?);
    let (instance, kernel) = (runtime.instance()?, StateModule::new(&module)?.kernel("echo")?);
    let (stream, mut out) = (instance.stream(), runtime.stream().alloc::<u32>(300)?);
    let graph = stream.capture(|stream| {
        let (instance, arguments) = (runtime.instance_on(stream)?, (&mut out, 300_usize));
        // SAFETY: as in `echo`.
        unsafe { instance.launch_with_state(&kernel, 300_usize, &[1_u32; 300], arguments) }
    })?;
    echo(&instance, &kernel, &[2; 300])?;
    stream.replay(&graph)?;
    assert_eq!(stream.download(&out)?, [1; 300]);
    drop(kernel);
    assert_eq!(stream.download(&module.global::<u32>("custrata_state")?)?[..300], [2; 300]);
    Ok(())
}
