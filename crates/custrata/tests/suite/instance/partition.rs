//! Partitioning a device by weights.

use custrata::sim::Simulator;
use custrata::sys::Version;
use custrata::{ContextFlags, ErrorKind, Instance, Placement, Result, Runtime};
use custrata_testkit::{Gpu, on_both_drivers, simulate};

use super::runtime;

/// Checks the placement, and that work passes from each instance to the next.
fn check(instances: &[Instance], placement: Placement) -> Result<()> {
    let stream = instances[0].stream();
    let (ones, mut values) = (stream.upload(&[1_u32; 3000])?, stream.zeros(3000)?);
    for (instance, n) in instances.iter().zip(1..) {
        assert_eq!(instance.placement(), placement);
        instance.add_assign(&mut values, &ones)?;
        assert_eq!(instance.sum(&values)?, 3000 * n);
    }
    Ok(())
}

on_both_drivers!(isolated weights_divide_all_the_sms);
fn weights_divide_all_the_sms(gpu: &Gpu) -> Result<()> {
    let runtime = runtime(gpu)?;
    let whole = runtime.instance()?.limits().clone();
    let group = gpu.device().split_sms(1)?.groups()[0].sm_count();
    for weights in [&[3.0, 1.0][..], &[1.0], &[0.2, 0.5, 0.3], &[f64::MAX, 1e-300]] {
        let parts = runtime.partition(weights)?;
        let sms: Vec<_> = parts.iter().map(|part| part.limits().sm_count).collect();
        println!("{weights:?} gives {sms:?}");
        assert_eq!(sms.iter().sum::<usize>(), whole.sm_count, "{sms:?}");
        let concurrency = parts.iter().map(|part| part.limits().concurrency).sum::<usize>();
        assert_eq!(concurrency, whole.concurrency);
        for (weight, &got) in weights.iter().zip(&sms) {
            let due = weight / weights.iter().sum::<f64>() * whole.sm_count as f64;
            assert!(got >= group && (got as f64 - due).abs() <= group as f64, "{due} of {sms:?}");
        }
        check(&parts, Placement::GreenContext)?;
    }
    Ok(())
}

on_both_drivers!(isolated too_many_parts_or_a_created_context_give_plain_streams);
fn too_many_parts_or_a_created_context_give_plain_streams(gpu: &Gpu) -> Result<()> {
    let (runtime, groups) = (runtime(gpu)?, gpu.device().split_sms(1)?.groups().len());
    let parts = runtime.partition(&vec![1; groups + 1])?;
    assert_eq!((parts.len(), parts[0].limits()), (groups + 1, runtime.instance()?.limits()));
    check(&parts[..2], Placement::WholeDevice)?;
    let created = gpu.device().new_context(ContextFlags::default())?;
    check(
        &Runtime::builder().context(&created).build()?.partition(&[3, 1])?,
        Placement::WholeDevice,
    )
}

#[test]
fn an_old_driver_gives_plain_streams() {
    simulate(Simulator::builder().version(Version::new(12, 0)), |gpu| {
        check(&runtime(gpu)?.partition(&[3, 1])?, Placement::WholeDevice)
    });
}

on_both_drivers!(weights_that_mean_nothing_are_refused);
fn weights_that_mean_nothing_are_refused(gpu: &Gpu) -> Result<()> {
    let runtime = runtime(gpu)?;
    for weights in [&[][..], &[1.0, 0.0], &[-1.0], &[f64::NAN], &[f64::INFINITY], &[1.0; 1025]] {
        assert_eq!(runtime.partition(weights).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    Ok(())
}
