//! The built-in kernels against a device-to-device copy, and partitions against their weights.

use std::any::type_name;
use std::cell::RefCell;
use std::time::Duration;

use custrata::{GIB, Instance, LaunchConfig, Number, Result, Runtime};

use crate::bench::{Bench, Goal, gb_s};

pub fn run(bench: &mut Bench) -> Result<()> {
    if let Some(sim) = &bench.sim {
        sim.register_kernel("churn", |_| Ok(()));
    }
    let runtime = Runtime::builder().context(&bench.context).build()?;
    let instance = runtime.instance()?;
    bandwidth(bench, &instance, 3_u32, 0)?;
    bandwidth(bench, &instance, 1.5_f32, 0)?;
    bandwidth(bench, &instance, 1.5_f64, 0)?;
    bandwidth(bench, &instance, 1.5_f32, 1)?;
    partition(bench, &runtime)
}

fn gpu_time(
    instance: &Instance,
    rounds: u64,
    mut work: impl FnMut() -> Result<()>,
) -> Result<Duration> {
    instance.stream().time(|_| (0..rounds).try_for_each(|_| work()))?.elapsed()
}

/// With a `skew`, the output and each input start at different offsets from an aligned address.
fn bandwidth<T: Number>(
    bench: &mut Bench,
    instance: &Instance,
    value: T,
    skew: usize,
) -> Result<()> {
    let (stream, bytes) = (instance.stream(), bench.scaled(GIB));
    let len = bytes / size_of::<T>();
    let (mut a, mut b) = (stream.alloc(len + 3 * skew)?, stream.alloc(len + 2 * skew)?);
    instance.fill(&mut a, value)?;
    instance.fill(&mut b, value)?;
    let (aligned, a, b) = (a.slice(..len)?, a.slice(3 * skew..)?, b.slice(2 * skew..)?);
    let out = RefCell::new(stream.alloc(len + skew)?);
    let mut total = stream.alloc(1)?;

    let name = format!("{}{}", type_name::<T>(), if skew > 0 { ", misaligned" } else { "" });
    let fill = || instance.fill(&mut out.borrow_mut().slice_mut(skew..)?, value);
    let add = || instance.add(&a, &b, &mut out.borrow_mut().slice_mut(skew..)?);
    let copy = || stream.copy(&aligned, &mut out.borrow_mut().slice_mut(..len)?);
    let [add, fill, sum, copy] = bench.race(
        &format!("add {name}"),
        [
            &mut |rounds| gpu_time(instance, rounds, add),
            &mut |rounds| gpu_time(instance, rounds, fill),
            &mut |rounds| gpu_time(instance, rounds, || instance.sum_into(&a, &mut total)),
            &mut |rounds| gpu_time(instance, rounds, copy),
        ],
    )?;
    let baseline = format!("device-to-device copy: {}", gb_s(2 * bytes, copy));
    let target = Goal::AtLeast(0.9);
    for (kernel, passes, seconds, goal) in
        [("Fill", 1, fill, target), ("Add", 3, add, target), ("Sum", 1, sum, Goal::None)]
    {
        let (work, ours) = (format!("{kernel} 1 GiB of {name}"), gb_s(passes * bytes, seconds));
        bench.report(&work, &ours, &baseline, passes as f64 / seconds / (2.0 / copy), goal);
    }
    Ok(())
}

/// Both parts run at once. Each gets work in proportion to its weight, so that neither has the
/// device to itself for long.
fn partition(bench: &mut Bench, runtime: &Runtime) -> Result<()> {
    const WEIGHTS: [u32; 2] = [3, 1];
    const BLOCKS: u32 = 8192;
    // SAFETY: it is PTX.
    let churn = unsafe { bench.context.load_module(include_str!("instance.ptx")) }?;
    let (churn, parts) = (churn.function("churn")?, runtime.partition(&WEIGHTS)?);
    let start = |part: usize, rounds: u64| {
        let (instance, shape) = (&parts[part], LaunchConfig::new(WEIGHTS[part] * BLOCKS, 256));
        let mut out = instance.scratch::<f32>(1)?;
        instance.stream().time(|stream| {
            // SAFETY: the kernel writes at most one element.
            (0..rounds)
                .try_for_each(|_| unsafe { stream.launch(&churn, shape, (&mut out, 4096_u32)) })
        })
    };
    let both = |rounds| {
        let (large, small) = (start(0, rounds)?, start(1, rounds)?);
        Ok([large.elapsed()?, small.elapsed()?])
    };
    let time_of = |part: usize, rounds| both(rounds).map(|times| times[part]);
    let seconds = bench.race("weights 3:1", [&mut |n| time_of(0, n), &mut |n| time_of(1, n)])?;

    let rates = [0, 1].map(|part| f64::from(WEIGHTS[part] * BLOCKS) / seconds[part]);
    let [large, small] = [0, 1].map(|part| {
        let (sms, placement) = (parts[part].limits().sm_count, parts[part].placement());
        format!("{:.2} M blocks/s on {sms} SMs ({placement:?})", rates[part] / 1e6)
    });
    let ratio = rates[0] / rates[1];
    for goal in [Goal::AtLeast(2.55), Goal::AtMost(3.45)] {
        bench.report("Throughput at weights of 3:1", &large, &small, ratio, goal);
    }
    Ok(())
}
