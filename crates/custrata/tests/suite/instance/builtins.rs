//! Fill, add and sum.

use std::fmt::Debug;
use std::ops::Add;
use std::thread;

use custrata::sim::{DriverChoice, Simulator};
use custrata::{ErrorKind, Instance, Number, Result, Runtime};
use custrata_testkit::{Gpu, on_both_drivers, run_real, simulate};

use super::runtime;

/// Checks a range of every alignment, with the inputs shifted against it, and its surroundings.
fn check<T>(instance: &Instance, len: usize) -> Result<()>
where
    T: Number + From<u8> + Add<Output = T> + PartialEq + Debug,
{
    let stream = instance.stream();
    let values: Vec<T> = (0..len + 8).map(|i| T::from((i % 7) as u8 + 1)).collect();
    let (inputs, mut out) = (stream.upload(&values)?, stream.alloc::<T>(values.len())?);
    for [at, a, b] in [[0, 0, 4], [1, 1, 1], [2, 2, 3], [3, 0, 3], [0, 1, 2]] {
        let case = format!("{len} of {} at {at}, from {a} and {b}", std::any::type_name::<T>());
        let expect = |out: &_, what, value: &dyn Fn(usize) -> T| -> Result<()> {
            let wanted = |i| if (at..at + len).contains(&i) { value(i - at) } else { values[i] };
            let wrong =
                stream.download(out)?.into_iter().enumerate().find(|&(i, v)| v != wanted(i));
            assert_eq!(wrong, None, "{what}: {case}");
            Ok(())
        };
        let (left, right) = (inputs.slice(a..a + len)?, inputs.slice(b..b + len)?);
        stream.copy(&inputs, &mut out)?;
        instance.fill(&mut out.slice_mut(at..at + len)?, T::from(99))?;
        expect(&out, "fill", &|_| T::from(99))?;
        instance.add_assign(&mut out.slice_mut(at..at + len)?, &right)?;
        expect(&out, "add_assign", &|i| T::from(99) + values[b + i])?;
        instance.add(&left, &right, &mut out.slice_mut(at..at + len)?)?;
        expect(&out, "add", &|i| values[a + i] + values[b + i])?;
        let total = values[b..b + len].iter().fold(T::from(0), |total, &value| total + value);
        assert_eq!(instance.sum(&right)?, total, "sum: {case}");
    }
    Ok(())
}

on_both_drivers!(every_type_length_and_alignment_is_exact);
fn every_type_length_and_alignment_is_exact(gpu: &Gpu) -> Result<()> {
    let instance = runtime(gpu)?.instance()?;
    // Only the real kernels have packs, blocks and loops to get wrong.
    let lengths: &[usize] = match gpu.sim {
        Some(_) => &[0, 1, 70],
        None => &[0, 1, 2, 3, 4, 5, 6, 7, 9, 1023, 1025, 2047, 2048, 2054, 70_001, 2_500_003],
    };
    for &len in lengths {
        check::<i32>(&instance, len)?;
        check::<u32>(&instance, len)?;
        check::<f32>(&instance, len)?;
        check::<f64>(&instance, len)?;
    }
    Ok(())
}

on_both_drivers!(integers_wrap_and_floats_add_up_in_double_precision);
fn integers_wrap_and_floats_add_up_in_double_precision(gpu: &Gpu) -> Result<()> {
    let instance = runtime(gpu)?.instance()?;
    let stream = instance.stream();
    let mut integers = stream.upload(&[i32::MAX, -5])?;
    instance.add_assign(&mut integers, &stream.upload(&[1, -6])?)?;
    assert_eq!(stream.download(&integers)?, [i32::MIN, -11]);
    assert_eq!(instance.sum(&integers)?, i32::MAX - 10);

    let mut floats = vec![1.0_f32; 5000];
    (floats[0], floats[4999]) = (1e12, -1e12);
    assert_eq!(instance.sum(&stream.upload(&floats)?)?, 4998.0);
    assert!(instance.sum(&stream.upload(&[1.0, f64::NAN])?)?.is_nan());
    Ok(())
}

on_both_drivers!(unequal_lengths_are_refused);
fn unequal_lengths_are_refused(gpu: &Gpu) -> Result<()> {
    let instance = runtime(gpu)?.instance()?;
    let zeros = |len| instance.stream().zeros::<f32>(len);
    let (short, long, mut out) = (zeros(3)?, zeros(4)?, zeros(4)?);
    for refused in [
        instance.add(&short, &long, &mut out),
        instance.add(&long, &short, &mut out),
        instance.add_assign(&mut out, &short),
        instance.sum_into(&long, &mut out),
        instance.sum_into(&long, &mut zeros(0)?),
    ] {
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::LengthMismatch);
    }
    Ok(())
}

on_both_drivers!(threads_sum_on_one_instance_at_once);
fn threads_sum_on_one_instance_at_once(gpu: &Gpu) -> Result<()> {
    let instance = &runtime(gpu)?.instance()?;
    let work = |n: u32| {
        let values = instance.stream().upload(&vec![n; 3000])?;
        (0..10).try_for_each(|_| instance.sum(&values).map(|sum| assert_eq!(sum, 3000 * n)))
    };
    thread::scope(|scope| {
        let threads = [1, 2, 3, 4].map(|n| scope.spawn(move || work(n)));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}

on_both_drivers!(a_graph_replays_the_built_in_kernels);
fn a_graph_replays_the_built_in_kernels(gpu: &Gpu) -> Result<()> {
    let runtime = runtime(gpu)?;
    let (instance, stream) = (runtime.instance()?, runtime.stream());
    let (mut values, mut ones) = (stream.zeros::<u32>(5000)?, stream.alloc(5000)?);
    let mut total = stream.alloc(1)?;
    instance.fill(&mut ones, 1)?;
    let graph = stream.capture(|stream| {
        let instance = runtime.instance_on(stream)?;
        assert_eq!(instance.sum(&ones).unwrap_err().kind(), ErrorKind::NotAllowed);
        instance.add_assign(&mut values, &ones)?;
        instance.sum_into(&values, &mut total)
    })?;
    (0..3).try_for_each(|_| stream.replay(&graph))?;
    assert_eq!(stream.download(&total)?, [15_000]);
    Ok(())
}

#[test]
fn a_runtime_loads_the_kernels_once_on_first_use_and_a_warm_sum_clears_nothing() {
    simulate(Simulator::builder(), |gpu| {
        let (runtime, sim) = (runtime(gpu)?, gpu.sim.as_ref().unwrap());
        let loads = || sim.calls_to("cuModuleLoadData") + sim.calls_to("cuModuleLoadDataEx");
        let (first, second) = (runtime.instance()?, runtime.instance()?);
        let mut values = first.stream().alloc(10)?;
        assert_eq!(loads(), 1, "only the storage's copying kernel");
        first.fill(&mut values, 0.5)?;
        assert_eq!((second.sum(&values)?, second.sum(&values)?), (5.0, 5.0));
        assert_eq!((loads(), sim.calls_to("cuMemsetD8Async")), (2, 1));
        Ok(())
    });
}

#[test]
fn the_simulator_that_a_driver_choice_opens_has_the_kernels() -> Result<()> {
    let backend = DriverChoice::Sim.open()?;
    let instance = Runtime::builder().driver(backend.driver()).build()?.instance()?;
    assert_eq!(instance.sum(&instance.stream().upload(&[1, 2, 3])?)?, 6);
    Ok(())
}

/// The simulator would need 32 GiB of the host's memory.
#[test]
#[ignore = "needs a GPU"]
fn lengths_past_two_to_the_32_work_real() {
    const LEN: usize = (1 << 32) + 1003;
    run_real(|gpu| {
        if gpu.context.memory_info()?.free_bytes < 9 * LEN {
            eprintln!("skipped: lengths past 2^32 need 36 GiB of free device memory");
            return Ok(());
        }
        let instance = runtime(gpu)?.instance()?;
        let stream = instance.stream();
        let (mut a, mut b) = (gpu.context.alloc::<f32>(LEN)?, gpu.context.alloc::<f32>(LEN)?);
        instance.fill(&mut a, 1.0)?;
        instance.fill(&mut b, -1.0)?;
        instance.fill(&mut b.slice_mut(LEN - 3..)?, 7.0)?;
        instance.add_assign(&mut a.slice_mut(1..)?, &b.slice(1..)?)?;
        assert_eq!(stream.download(&a.slice(LEN - 5..)?)?, [0.0, 0.0, 8.0, 8.0, 8.0]);
        assert_eq!(instance.sum(&a)?, 25.0);

        let mut integers = b.slice_mut(..)?.cast::<u32>()?;
        instance.fill(&mut integers, 3)?;
        instance.fill(&mut integers.slice_mut(..1003)?, 0)?;
        instance.fill(&mut integers.slice_mut(LEN - 1..)?, 10)?;
        assert_eq!(instance.sum(&integers)?, 7);
        Ok(())
    });
}
