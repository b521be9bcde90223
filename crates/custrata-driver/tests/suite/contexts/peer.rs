//! Peer access and copies between contexts.

use std::thread;
use std::time::{Duration, Instant};

use custrata_driver::{Context, ContextFlags, Device, ErrorKind, Result};
use custrata_sim::Simulator;
use custrata_testkit::{Gpu, Kernels, LATE, Stall, on_both_drivers, simulate};

/// The second device's context, if the two devices are peers.
fn peer(gpu: &Gpu) -> Result<Option<Context>> {
    let Some(peer) = gpu.second_context()? else { return Ok(None) };
    if !gpu.device().can_access_both_ways(peer.device())? {
        eprintln!("skipped: the GPUs are no peers");
        return Ok(None);
    }
    Ok(Some(peer))
}

/// Asks the driver, once our cleanup is over. The only way to ask is to switch it on.
fn is_on(from: &Context, to: &Context) -> Result<bool> {
    from.device().wait_for_cleanup();
    // SAFETY: both contexts are alive, and the access is left as it was.
    from.call(|driver| unsafe {
        match driver.cuCtxEnablePeerAccess(to.as_raw(), 0) {
            Ok(()) => driver.cuCtxDisablePeerAccess(to.as_raw()).map(|()| false),
            Err(error) if error.status().0 == 704 => Ok(true),
            Err(error) => Err(error),
        }
    })
}

on_both_drivers!(a_device_is_not_its_own_peer);
fn a_device_is_not_its_own_peer(gpu: &Gpu) -> Result<()> {
    let (context, device) = (&gpu.context, gpu.device());
    let alien = Device::new(&Simulator::new().driver(), 0)?.primary_context()?;
    for other in [context, &alien] {
        assert!(!device.can_access(other.device())? && !context.has_peer_access(other));
        assert_eq!(device.link_to(other.device()).unwrap_err().kind(), ErrorKind::InvalidInput);
        assert_eq!(context.enable_peer_access(other).unwrap_err().kind(), ErrorKind::Unsupported);
    }
    Ok(())
}

on_both_drivers!(isolated access_is_one_way_and_lasts_until_the_last_guard);
fn access_is_one_way_and_lasts_until_the_last_guard(gpu: &Gpu) -> Result<()> {
    let Some(peer) = peer(gpu)? else { return Ok(()) };
    assert!(gpu.device().link_to(peer.device())?.access);
    let (kernels, here, there) = (gpu.kernels()?, gpu.stream()?, peer.new_stream()?);
    let (mut near, mut far) = (here.zeros::<u32>(16)?, there.zeros::<u32>(16)?);
    let mut reach_far = || kernels.increase(&here, &mut far, 1).map_err(|error| error.kind());
    let mut reach_near = || there.fill(&mut near, 1).map_err(|error| error.kind());
    assert_eq!(reach_far(), Err(ErrorKind::ContextMismatch));

    let one_way = gpu.context.enable_peer_access(&peer)?;
    assert_eq!((reach_far(), reach_near()), (Ok(()), Err(ErrorKind::ContextMismatch)));
    let both_ways = peer.enable_peer_access_both_ways(&gpu.context)?;
    drop(one_way);
    assert!(is_on(&gpu.context, &peer)?);
    assert_eq!((reach_far(), reach_near()), (Ok(()), Ok(())));
    drop(both_ways);
    assert_eq!([reach_far(), reach_near()], [Err(ErrorKind::ContextMismatch); 2]);
    assert!(!is_on(&gpu.context, &peer)? && !is_on(&peer, &gpu.context)?);
    assert_eq!(there.download(&far)?, [2; 16]);
    Ok(())
}

on_both_drivers!(isolated access_outlasts_its_guard_while_work_relies_on_it);
fn access_outlasts_its_guard_while_work_relies_on_it(gpu: &Gpu) -> Result<()> {
    let Some(peer) = peer(gpu)? else { return Ok(()) };
    let (kernels, here, there) = (gpu.kernels()?, gpu.stream()?, peer.new_stream()?);
    let (mut far, access) = (there.zeros::<u32>(16)?, gpu.context.enable_peer_access(&peer)?);
    let stall = Stall::new(&here)?;
    kernels.increase(&here, &mut far, 1)?;
    drop(access);
    // A guard that comes and goes meanwhile does not end it either.
    drop(gpu.context.enable_peer_access(&peer)?);
    thread::sleep(LATE);
    drop(stall);
    assert_eq!(there.download(&far)?, [1; 16]);
    assert!(!is_on(&gpu.context, &peer)?);
    Ok(())
}

on_both_drivers!(isolated a_launch_that_races_a_guard_runs_or_is_refused);
fn a_launch_that_races_a_guard_runs_or_is_refused(gpu: &Gpu) -> Result<()> {
    let Some(peer) = peer(gpu)? else { return Ok(()) };
    let (kernels, here, there) = (gpu.kernels()?, gpu.stream()?, peer.new_stream()?);
    let (mut far, mut launched) = (there.zeros::<u32>(1)?, 0);
    thread::scope(|scope| {
        let launcher = scope.spawn(|| {
            let start = Instant::now();
            while launched < 20 && start.elapsed() < Duration::from_secs(10) {
                match kernels.increase(&here, &mut far, 1) {
                    Ok(()) => launched += 1,
                    Err(error) => assert_eq!(error.kind(), ErrorKind::ContextMismatch),
                }
                thread::yield_now();
            }
        });
        while !launcher.is_finished() {
            let _access = gpu.context.enable_peer_access(&peer)?;
            thread::yield_now();
        }
        Result::<()>::Ok(())
    })?;
    assert_eq!(there.download(&far)?, [20]);
    Ok(())
}

on_both_drivers!(isolated a_graph_on_a_peers_buffer_replays_only_with_access);
fn a_graph_on_a_peers_buffer_replays_only_with_access(gpu: &Gpu) -> Result<()> {
    let Some(peer) = peer(gpu)? else { return Ok(()) };
    let (kernels, here, there) = (gpu.kernels()?, gpu.stream()?, peer.new_stream()?);
    let (mut near, mut far) = (here.alloc::<u32>(16)?, there.zeros::<u32>(16)?);
    let refusal = here.capture(|stream| stream.copy_peer(&far, &mut near)).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::NotAllowed);

    let access = gpu.context.enable_peer_access(&peer)?;
    let graph = here.capture(|stream| kernels.increase(stream, &mut far, 1))?;
    let stall = Stall::new(&here)?;
    here.replay(&graph)?;
    drop(access);
    let refusal = here.replay(&graph).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::ContextMismatch);
    assert!(refusal.to_string().contains("`Context::enable_peer_access`"), "{refusal}");
    thread::sleep(LATE);
    drop(stall);
    assert!(!is_on(&gpu.context, &peer)?);
    assert_eq!(there.download(&far)?, [1; 16]);
    Ok(())
}

on_both_drivers!(isolated access_that_another_library_enabled_stays_on);
fn access_that_another_library_enabled_stays_on(gpu: &Gpu) -> Result<()> {
    let Some(peer) = peer(gpu)? else { return Ok(()) };
    // SAFETY: the peer is alive.
    gpu.context.call(|driver| unsafe { driver.cuCtxEnablePeerAccess(peer.as_raw(), 0) })?;
    drop(gpu.context.enable_peer_access(&peer)?);
    assert!(is_on(&gpu.context, &peer)?);
    Ok(())
}

#[test]
fn a_link_that_goes_one_way_enables_neither_of_both() {
    simulate(Simulator::builder().devices(3).without_peer_access(2, 0), |gpu| {
        let far = Device::new(gpu.driver(), 2)?.primary_context()?;
        assert!(
            gpu.device().can_access(far.device())? && !far.device().link_to(gpu.device())?.access
        );
        assert!(!gpu.device().can_access_both_ways(far.device())?);
        let refusal = gpu.context.enable_peer_access_both_ways(&far).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Unsupported);
        assert!(!gpu.context.has_peer_access(&far) && !is_on(&gpu.context, &far)?);
        Ok(())
    });
}

on_both_drivers!(isolated copies_between_contexts_are_ordered_with_or_without_access);
fn copies_between_contexts_are_ordered_with_or_without_access(gpu: &Gpu) -> Result<()> {
    let round_trip = |other: &Context| {
        let (kernels, here, there) = (Kernels::load(other)?, gpu.stream()?, other.new_stream()?);
        let (mut near, mut far) = (here.zeros::<u32>(1000)?, there.zeros::<u32>(1000)?);
        let mut pinned = gpu.context.alloc_pinned::<u32>(1000)?;
        kernels.delay(&there, LATE)?;
        kernels.increase(&there, &mut far, 1)?;
        here.copy_peer(&far, &mut near)?;
        kernels.increase(&there, &mut far, 1)?;
        here.copy_peer(&near.slice(..500)?, &mut far.slice_mut(500..)?)?;
        here.copy_peer(&far, &mut pinned)?;
        let uneven = here.copy_peer(&far.slice(1..)?, &mut near).unwrap_err();
        assert_eq!(uneven.kind(), ErrorKind::LengthMismatch);
        here.copy_peer(&far.slice(..0)?, &mut near.slice_mut(..0)?)?;
        drop(far);
        assert_eq!(*pinned.read()?, [[2; 500], [1; 500]].concat());
        Result::<()>::Ok(())
    };
    round_trip(&gpu.device().new_context(ContextFlags::empty())?)?;
    gpu.second_context()?.as_ref().map_or(Ok(()), round_trip)?;
    let Some(peer) = peer(gpu)? else { return Ok(()) };
    let _access = gpu.context.enable_peer_access(&peer)?;
    round_trip(&peer)
}

on_both_drivers!(a_copy_between_drivers_is_refused);
fn a_copy_between_drivers_is_refused(gpu: &Gpu) -> Result<()> {
    let alien = Device::new(&Simulator::new().driver(), 0)?.new_stream()?.zeros::<u8>(4)?;
    let stream = gpu.stream()?;
    let refusal = stream.copy_peer(&alien, &mut stream.alloc(4)?).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::ContextMismatch);
    Ok(())
}
