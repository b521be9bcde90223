//! Green contexts.

use std::collections::HashSet;
use std::thread;

use custrata_driver::sys::{CUdevice_attribute, Version};
use custrata_driver::{ErrorKind, EventFlags, GreenContext, LaunchConfig, Result, SmGroup};
use custrata_sim::Simulator;
use custrata_testkit::{Gpu, LATE, on_both_drivers, simulate};

on_both_drivers!(a_split_accounts_for_every_sm);
fn a_split_accounts_for_every_sm(gpu: &Gpu) -> Result<()> {
    let count = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
    let total = gpu.device().raw_attribute(count)? as usize;
    for least in [0, 1, 16, 30, total] {
        let split = gpu.device().split_sms(least)?;
        let sizes: Vec<_> = split.groups().iter().map(SmGroup::sm_count).collect();
        let rest = split.remainder().map_or(0, SmGroup::sm_count);
        println!("{total} SMs by {least}: {sizes:?} and {rest}");
        assert!(sizes[0] >= least && sizes.iter().all(|&size| size == sizes[0]));
        assert_eq!(sizes.iter().sum::<usize>() + rest, total);
        if (total, least) == (132, 30) {
            assert_eq!((sizes, rest), (vec![32; 4], 4));
        }
    }
    for least in [total + 1, usize::MAX] {
        assert_eq!(gpu.device().split_sms(least).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    Ok(())
}

on_both_drivers!(isolated only_different_groups_of_one_split_can_be_joined);
fn only_different_groups_of_one_split_can_be_joined(gpu: &Gpu) -> Result<()> {
    let (split, other) = (gpu.device().split_sms(8)?, gpu.device().split_sms(8)?);
    let (a, b) = (&split.groups()[0], &split.groups()[1]);
    for groups in [vec![], vec![a, b, a], vec![a, &other.groups()[1]]] {
        assert_eq!(GreenContext::new(groups).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    let joined = GreenContext::new([a, b].into_iter().chain(split.remainder()))?;
    assert_eq!(
        joined.sm_count(),
        2 * a.sm_count() + split.remainder().map_or(0, SmGroup::sm_count)
    );
    assert_eq!(joined.new_stream_with_priority(-1)?.priority()?, -1);
    Ok(())
}

on_both_drivers!(isolated green_streams_share_the_primary_contexts_resources);
fn green_streams_share_the_primary_contexts_resources(gpu: &Gpu) -> Result<()> {
    let (kernels, plain, split) = (gpu.kernels()?, gpu.stream()?, gpu.device().split_sms(8)?);
    let mut values = plain.upload(&[1_u32; 500])?;
    let event = || gpu.context.new_event(EventFlags::empty());
    let (start, end) = (event()?, event()?);
    for group in &split.groups()[..2] {
        // The green context and its stream are dropped with the work still queued.
        let stream = GreenContext::new([group])?.new_stream()?;
        assert_eq!(*stream.context(), gpu.context);
        // SAFETY: the stream outlives the result.
        drop(unsafe { gpu.context.borrow_stream(stream.with_raw((), |raw| raw)?) }?);
        stream.record(&start)?;
        kernels.delay(&stream, LATE)?;
        kernels.increase(&stream, &mut values, 10)?;
        stream.record(&end)?;
    }
    assert_eq!(plain.download(&values)?, [21; 500]);
    end.elapsed_since(&start).map(drop)
}

on_both_drivers!(isolated a_green_stream_captures_and_replays);
fn a_green_stream_captures_and_replays(gpu: &Gpu) -> Result<()> {
    let (kernels, split) = (gpu.kernels()?, gpu.device().split_sms(8)?);
    let stream = GreenContext::new(&split.groups()[..1])?.new_stream()?;
    let mut values = stream.zeros::<u32>(8)?;
    let graph = stream.capture(|stream| {
        assert_eq!(stream.share_raw().unwrap_err().kind(), ErrorKind::NotAllowed);
        kernels.increase(stream, &mut values, 2)
    })?;
    (0..3).try_for_each(|_| stream.replay(&graph))?;
    assert_eq!(stream.download(&values)?, [6; 8]);
    Ok(())
}

on_both_drivers!(isolated many_threads_use_one_green_context_at_once);
fn many_threads_use_one_green_context_at_once(gpu: &Gpu) -> Result<()> {
    let (kernels, split) = (gpu.kernels()?, gpu.device().split_sms(8)?);
    let green = GreenContext::new(&split.groups()[..1])?;
    let common = green.new_stream()?;
    let work = || {
        let own = green.new_stream()?;
        let mut values = own.zeros::<u32>(32)?;
        for stream in [&own, &common].repeat(10) {
            kernels.increase(stream, &mut values, 1)?;
        }
        assert_eq!(own.download(&values)?, [20; 32]);
        Ok(())
    };
    thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(work)).into_iter().try_for_each(|t| t.join().unwrap())
    })
}

#[test]
fn an_old_driver_has_no_green_contexts() {
    simulate(Simulator::builder().version(Version::new(12, 4)), |gpu| {
        let refusal = gpu.device().split_sms(8).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Unsupported);
        assert!(["12.5", "12.4"].iter().all(|version| refusal.to_string().contains(version)));
        Ok(())
    });
}

/// The simulator has no SMs to tell apart.
#[test]
#[ignore = "needs a GPU"]
fn kernels_stay_on_their_groups_sms_real() {
    super::run_real(|device, _| {
        const BLOCKS: u32 = 4096;
        let shape = LaunchConfig::new(BLOCKS, 1);
        let split = device.split_sms(16)?;
        // SAFETY: it is PTX.
        let module = unsafe { device.primary_context()?.load_module(include_str!("sm_ids.ptx")) }?;
        let (sm_ids, mut taken) = (module.function("sm_ids")?, HashSet::new());
        for groups in [&split.groups()[..1], &split.groups()[1..3]] {
            let green = GreenContext::new(groups)?;
            let stream = green.new_stream()?;
            let mut ids = stream.alloc::<u32>(BLOCKS as usize)?;
            // SAFETY: each block writes one element.
            unsafe { stream.launch(&sm_ids, shape, &mut ids) }?;
            let used: HashSet<u32> = stream.download(&ids)?.into_iter().collect();
            assert_eq!(used.len(), green.sm_count());
            assert!(used.is_disjoint(&taken));

            stream.fill(&mut ids, u32::MAX)?;
            // SAFETY: as above.
            let graph = stream.capture(|s| unsafe { s.launch(&sm_ids, shape, &mut ids) })?;
            stream.replay(&graph)?;
            assert_eq!(HashSet::from_iter(stream.download(&ids)?), used, "in a graph");
            taken.extend(used);
        }
        Ok(())
    });
}
