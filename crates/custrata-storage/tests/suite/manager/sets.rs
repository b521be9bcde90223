//! Scans whose steps are working sets, awaited scans, and acquires that overwrite.

use std::pin::pin;
use std::task::{Context, Waker};

use custrata_driver::{ErrorKind, Result};
use custrata_storage::{Stored, Tier};
use custrata_testkit::{Gpu, on_both_drivers};

use super::futures::drive;
use super::{LEN, PART, Rig, assert_patterns, eventually, pattern, refused};

on_both_drivers!(a_step_mixes_shared_and_unique_objects_and_shares_some_with_other_steps);
fn a_step_mixes_shared_and_unique_objects_and_shares_some_with_other_steps(
    gpu: &Gpu,
) -> Result<()> {
    for budgets in [[3, 40, 0], [9, 4, 4]] {
        let rig = Rig::tiered(gpu, budgets)?;
        let (inputs, outputs) = (rig.parts(12)?, rig.parts(12)?);
        let tied = rig.storage.insert(&[5; LEN])?;
        let steps =
            inputs.iter().zip(&outputs).map(|(a, sum)| ([a.shared(), tied.shared()], sum.unique()));
        for step in rig.storage.scan_sets(steps, &rig.stream).passes(2) {
            let ([a, b], mut sum) = step?;
            rig.kernels.add(&rig.stream, &a, &b, &mut sum)?;
        }
        assert_patterns(&outputs, 5)?;
        rig.assert_within_budgets();
    }
    Ok(())
}

on_both_drivers!(a_scan_goes_on_after_empty_steps_and_steps_that_are_refused);
fn a_scan_goes_on_after_empty_steps_and_steps_that_are_refused(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 2)?;
    let parts = rig.parts(3)?;
    let steps: [&[usize]; 5] = [&[], &[0, 0], &[0, 1, 2], &[], &[1, 2]];
    let sets = steps.map(|step| Vec::from_iter(step.iter().map(|&i| parts[i].unique())));
    let outcomes = rig.storage.scan_sets(sets.clone(), &rig.stream);
    let outcomes = Vec::from_iter(outcomes.map(|it| it.map(|it| it.len()).map_err(|it| it.kind())));
    assert_eq!(
        outcomes,
        [Ok(0), Err(ErrorKind::InvalidInput), Err(ErrorKind::OutOfMemory), Ok(0), Ok(2)]
    );
    assert_eq!(rig.storage.scan_sets(sets[..1].to_vec(), &rig.stream).passes(3).count(), 3);
    Ok(())
}

on_both_drivers!(a_scan_owns_its_objects_and_can_be_awaited);
fn a_scan_owns_its_objects_and_can_be_awaited(gpu: &Gpu) -> Result<()> {
    let rig = Rig::tiered(gpu, [6, 3, 3])?;
    let (mut scan, stream) = (rig.storage.scan(&rig.parts(20)?, &rig.stream), rig.stream.clone());
    // A future that is dropped skips nothing, whichever way the scan goes on.
    _ = pin!(scan.next_async())
        .poll(&mut Context::from_waker(Waker::noop()))
        .map(|_| panic!("it was on the disk"));
    assert!(stream.download(&scan.next().unwrap()?)? == pattern(0));
    let read_all = async move {
        let mut firsts = Vec::new();
        while let Some(part) = scan.next_async().await {
            firsts.push(stream.download(&part?)?[0]);
        }
        Result::<_>::Ok(firsts)
    };
    assert_eq!(drive(read_all, || {})?, Vec::from_iter(1..20));
    eventually(|| rig.storage.stats().objects == 0);
    Ok(())
}

on_both_drivers!(an_acquire_that_overwrites_moves_nothing_in);
fn an_acquire_that_overwrites_moves_nothing_in(gpu: &Gpu) -> Result<()> {
    let rig = Rig::tiered(gpu, [4, 2, 2])?;
    let mut parts = rig.parts(12)?;
    parts.push(rig.storage.lazy(LEN, |_| panic!("it is not needed"))?);
    let steps = parts.iter().map(|part| part.unique().overwriting());
    for (i, guard) in (3..).zip(rig.storage.scan_sets(steps, &rig.stream)) {
        let mut guard = guard?;
        assert!(rig.stream.download(&guard)? == [0; LEN]);
        rig.stream.copy_from_host(&pattern(i), &mut guard)?;
    }
    let stats = rig.storage.stats();
    assert_eq!((stats.uploaded_bytes, stats.disk.bytes_out), (0, 0));
    assert_patterns(&parts, 3)?;

    let part = rig.storage.adopt(rig.stream.upload(&pattern(0))?)?;
    rig.storage.acquire_on_host(part.unique().overwriting()).wait()?[0] = 9;
    assert_eq!(rig.download(&part)?[..2], [9, 0]);
    Ok(())
}

on_both_drivers!(an_overwrite_that_is_not_granted_leaves_the_value);
fn an_overwrite_that_is_not_granted_leaves_the_value(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 4)?;
    let parts = rig.parts(8)?;
    let overwriting = |part: &Stored<u32>| part.unique().overwriting();
    let mut future =
        Box::pin(rig.storage.acquire(overwriting(&parts[0]), &rig.stream).into_future());
    assert!(future.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    eventually(|| rig.storage.stats().device.misses == 1);
    drop(future);
    assert!(!parts[0].is_in(Tier::Device) && rig.download(&parts[0])? == pattern(0));

    // The scan has made room for the steps after the first.
    let steps = [rig.storage.zeros(LEN)?].iter().chain(&parts).map(overwriting).collect::<Vec<_>>();
    rig.storage.scan_sets(steps, &rig.stream).next().unwrap()?;
    assert_eq!(rig.storage.stats().uploaded_bytes, PART as u64);
    parts[1].freeze();
    refused(rig.storage.acquire(overwriting(&parts[1]), &rig.stream).wait(), ErrorKind::NotAllowed);
    (0..)
        .zip(&parts)
        .try_for_each(|(i, part)| rig.download(part).map(|it| assert!(it == pattern(i))))
}
