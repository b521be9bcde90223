//! Cooperative launches, clusters and early starts.

use custrata_driver::sys::CUdevice_attribute as A;
use custrata_driver::{Device, ErrorKind, Function, GreenContext, LaunchConfig, Result, Stream};
use custrata_sim::{Fault, Launch, Simulator, ViolationKind};
use custrata_testkit::{Gpu, LATE, on_both_drivers, simulate};

use super::{BASIC, HOPPER, load, load_hopper, refused};

/// Launches a kernel that touches up to four zeroed words, and returns them.
fn run(stream: &Stream, function: &Function, config: LaunchConfig) -> Result<Vec<u32>> {
    let mut out = stream.zeros::<u32>(4)?;
    // SAFETY: each kernel given to this touches at most four words.
    unsafe { stream.launch(function, config, &mut out) }?;
    stream.download(&out)
}

fn cooperative(blocks: u32) -> LaunchConfig {
    LaunchConfig::new(blocks, 256).cooperative()
}

on_both_drivers!(a_cooperative_grid_fills_the_device_and_no_more);
fn a_cooperative_grid_fills_the_device_and_no_more(gpu: &Gpu) -> Result<()> {
    let (meet, stream) = (load(gpu, BASIC)?.function("meet")?, gpu.stream()?);
    let most = meet.resident_blocks(cooperative(1))?;
    let sms = gpu.device().raw_attribute(A::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
    assert_eq!(most, sms * meet.blocks_per_sm(256, 0)?);
    let too_many = run(&stream, &meet, cooperative(most + 1));
    refused(too_many, ErrorKind::InvalidLaunch, &format!("the {most} blocks"));
    assert_eq!(run(&stream, &meet, cooperative(most))?[0], most);
    Ok(())
}

on_both_drivers!(a_cooperative_grid_is_limited_by_its_green_context);
fn a_cooperative_grid_is_limited_by_its_green_context(gpu: &Gpu) -> Result<()> {
    let meet = load(gpu, BASIC)?.function("meet")?;
    let green = GreenContext::new(&gpu.device().split_sms(16)?.groups()[..1])?;
    let (most, stream) =
        (green.sm_count() as u32 * meet.blocks_per_sm(256, 0)?, green.new_stream()?);
    let too_many = run(&stream, &meet, cooperative(most + 1));
    refused(too_many, ErrorKind::InvalidLaunch, &format!("the {most} blocks"));
    assert_eq!(run(&stream, &meet, cooperative(most))?[0], most);
    Ok(())
}

on_both_drivers!(blocks_run_in_the_clusters_asked_for);
fn blocks_run_in_the_clusters_asked_for(gpu: &Gpu) -> Result<()> {
    let Some(module) = load_hopper(gpu)? else { return Ok(()) };
    let (any, stream) = (module.function("any_cluster")?, gpu.stream()?);
    let five_blocks = LaunchConfig::for_elements(5 * any.best_block_size() as usize);
    let launches = [
        (LaunchConfig::new(3, 32), [1, 1, 1, 3]),
        (LaunchConfig::new((4, 2, 2), 32).cluster((2, 2, 2)), [2, 2, 2, 4]),
        (five_blocks.cluster(4), [4, 1, 1, 8]),
        (LaunchConfig::new(32, 32).cluster(16), [16, 1, 1, 32]),
        (cooperative(4).cluster(2), [2, 1, 1, 4]),
    ];
    for (config, expected) in launches {
        assert_eq!(
            run(&stream, &any, config).map_err(|e| e.to_string()),
            Ok(expected.into()),
            "{config:?}"
        );
    }
    let clustered = any.resident_blocks(LaunchConfig::new(1, 256).cluster(8))?;
    let plain = any.resident_blocks(LaunchConfig::new(1, 256))?;
    assert!(clustered % 8 == 0 && (plain / 2..=plain).contains(&clustered), "{clustered}, {plain}");
    Ok(())
}

on_both_drivers!(a_bad_cluster_is_refused_beforehand);
fn a_bad_cluster_is_refused_beforehand(gpu: &Gpu) -> Result<()> {
    let Some(module) = load_hopper(gpu)? else { return Ok(()) };
    let (any, stream) = (module.function("any_cluster")?, gpu.stream()?);
    let launches = [
        (LaunchConfig::new(5, 32).cluster(2), "whole clusters"),
        (LaunchConfig::for_elements(9).cluster((1, 2)), "whole clusters"),
        (LaunchConfig::new(4, 32).cluster(0), "must have a block"),
        (LaunchConfig::new(32, 32).cluster(32), "cannot run a cluster"),
        (LaunchConfig::new([65_535; 3], 32).cluster([65_535; 3]), "cannot run a cluster"),
    ];
    for (config, words) in launches {
        refused(run(&stream, &any, config), ErrorKind::InvalidLaunch, words);
    }
    Ok(())
}

on_both_drivers!(a_compiled_cluster_needs_no_mention);
fn a_compiled_cluster_needs_no_mention(gpu: &Gpu) -> Result<()> {
    let Some(module) = load_hopper(gpu)? else { return Ok(()) };
    let (fixed, stream) = (module.function("fixed_cluster")?, gpu.stream()?);
    assert_eq!(fixed.attributes().cluster, Some([4, 1, 1]));
    for config in [LaunchConfig::for_elements(1), LaunchConfig::new(4, 1).cluster(4)] {
        assert_eq!(run(&stream, &fixed, config)?, [4, 1, 1, 4], "{config:?}");
    }
    let (ragged, other) = (LaunchConfig::new(6, 1), LaunchConfig::new(4, 1).cluster(2));
    refused(run(&stream, &fixed, ragged), ErrorKind::InvalidLaunch, "whole clusters");
    refused(run(&stream, &fixed, other), ErrorKind::InvalidLaunch, "compiled for clusters");

    let (mut builder, mut out) = (stream.graph_builder()?, stream.zeros::<u32>(4)?);
    // SAFETY: the kernel writes four words.
    unsafe { builder.launch(&[], &fixed, LaunchConfig::new(8, 1), &mut out) }?;
    stream.replay(&builder.build()?)?;
    assert_eq!(stream.download(&out)?, [4, 1, 1, 8]);
    Ok(())
}

on_both_drivers!(early_starts_keep_their_order_within_and_across_streams);
fn early_starts_keep_their_order_within_and_across_streams(gpu: &Gpu) -> Result<()> {
    let (kernels, Some(module)) = (gpu.kernels()?, load_hopper(gpu)?) else { return Ok(()) };
    let (chained, stream) = (module.function("chained")?, gpu.stream()?);
    let mut value = stream.zeros::<u32>(1)?;
    let mut append_digits = |first: &Stream| {
        let second = first.fork()?;
        kernels.delay(first, LATE)?;
        for (stream, digit) in [(first, 1_u32), (first, 2), (&second, 3), (first, 4)] {
            let config = LaunchConfig::new(1, 1).early_start();
            // SAFETY: the kernel waits, and then touches one word.
            unsafe { stream.launch(&chained, config, (&mut value, digit)) }?;
        }
        Ok(())
    };
    append_digits(&stream)?;
    stream.replay(&stream.capture(append_digits)?)?;
    assert_eq!(gpu.stream()?.download(&value)?, [12_341_234]);
    Ok(())
}

on_both_drivers!(a_capture_holds_what_an_explicit_node_refuses);
fn a_capture_holds_what_an_explicit_node_refuses(gpu: &Gpu) -> Result<()> {
    let Some(module) = load_hopper(gpu)? else { return Ok(()) };
    let (any, stream) = (module.function("any_cluster")?, gpu.stream()?);
    let (mut out, plain) = (stream.zeros::<u32>(4)?, LaunchConfig::new(16, 1));
    for (config, x) in [(plain.cooperative(), 1), (plain.cluster(2), 2), (plain.cluster(16), 16)] {
        // SAFETY: the kernel writes four words.
        let node = unsafe { stream.graph_builder()?.launch(&[], &any, config, &mut out) };
        refused(node, ErrorKind::Unsupported, "capture the launch");
        // SAFETY: as above.
        stream.replay(&stream.capture(|it| unsafe { it.launch(&any, config, &mut out) })?)?;
        assert_eq!(stream.download(&out)?, [x, 1, 1, 16], "{config:?}");
    }
    Ok(())
}

#[test]
fn what_the_device_lacks_is_unsupported() {
    let lacking = Simulator::builder()
        .attribute(A::CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH.0, 0)
        .attribute(A::CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH.0, 0);
    simulate(lacking, |gpu| {
        let (narrow, plain) = (load(gpu, BASIC)?.function("narrow")?, LaunchConfig::new(2, 1));
        for config in [plain.cooperative(), plain.cluster(2), plain.early_start()] {
            refused(run(&gpu.stream()?, &narrow, config), ErrorKind::Unsupported, "has no");
        }
        Ok(())
    });
}

#[test]
fn the_simulator_reports_a_kernel_that_does_not_wait_for_the_previous() -> Result<()> {
    type Early = fn(&mut Launch<'_>, u64) -> Result<(), Fault>;
    let read: Early = |k, at| k.read::<u32>(at, 1).map(|_| k.wait_for_previous());
    let write: Early = |k, at| k.write(at, &[1_u32]).map(|()| k.wait_for_previous());
    let end: Early = |_, _| Ok(());
    for (early, is_settled, races) in
        [(read, true, 0), (read, false, 1), (write, true, 1), (end, true, 1)]
    {
        let sim = Simulator::new();
        sim.register_kernel("any_cluster", move |k| k.arg(0).and_then(|at| early(k, at)));
        let stream = Device::new(&sim.driver(), 0)?.new_stream()?;
        // SAFETY: it is PTX.
        let function = unsafe { stream.context().load_module(HOPPER) }?.function("any_cluster")?;
        let mut word = stream.zeros::<u32>(1)?;
        if is_settled {
            stream.synchronize()?;
        }
        // SAFETY: the simulator checks every access.
        unsafe { stream.launch(&function, LaunchConfig::new(1, 1).early_start(), &mut word) }?;
        stream.synchronize()?;
        let kinds: Vec<_> = sim.take_violations().iter().map(|it| it.kind()).collect();
        assert_eq!(kinds, vec![ViolationKind::Race; races]);
    }
    Ok(())
}
