//! Pins, prefetches, hints, priorities and lowest tiers.

use custrata_driver::{ErrorKind, Result};
use custrata_storage::{Priority, Stored, Tier};
use custrata_testkit::{Gpu, on_both_drivers};

use super::{Rig, assert_patterns, eventually, pattern, refused};

impl Rig {
    fn touch(&self, parts: &[Stored<u32>]) -> Result<()> {
        parts.iter().try_for_each(|part| part.read(&self.stream).map(drop))
    }
}

fn on_device(parts: &[Stored<u32>]) -> Vec<usize> {
    (0..parts.len()).filter(|&i| parts[i].is_in(Tier::Device)).collect()
}

on_both_drivers!(a_pinned_object_stays_and_can_still_be_written);
fn a_pinned_object_stays_and_can_still_be_written(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 1)?;
    let parts = rig.parts(2)?;
    let pin = parts[0].pin(&rig.stream)?;
    rig.increase(&parts[0], 1)?;
    refused(parts[1].read(&rig.stream), ErrorKind::OutOfMemory);
    refused(parts[0].evict(), ErrorKind::Busy);
    drop(pin);
    rig.increase(&parts[1], 1)?;
    assert_patterns(&parts, 1)
}

on_both_drivers!(an_object_is_evicted_to_the_tier_that_is_named);
fn an_object_is_evicted_to_the_tier_that_is_named(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 1)?;
    let part = rig.storage.insert(&pattern(0))?;
    for (increased, tier) in (1..).zip([Tier::Device, Tier::Pinned, Tier::Host, Tier::Disk]) {
        rig.increase(&part, 1)?;
        part.evict_to(tier)?;
        assert_eq!(part.tier(), Some(tier));
        assert!(rig.download(&part)? == pattern(increased));
    }
    let guard = part.read(&rig.stream)?;
    refused(part.evict(), ErrorKind::Busy);
    drop(guard);
    part.evict()?;
    assert!(!part.is_in(Tier::Device));
    Ok(())
}

on_both_drivers!(a_prefetch_brings_an_object_from_any_tier);
fn a_prefetch_brings_an_object_from_any_tier(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 3)?;
    let parts = rig.parts(4)?;
    for (part, tier) in parts.iter().zip([Tier::Pinned, Tier::Host, Tier::Disk]) {
        part.evict_to(tier)?;
        part.prefetch(&rig.stream)?;
        eventually(|| part.is_in(Tier::Device));
    }
    rig.touch(&parts[..3])?;
    let device = rig.storage.stats().device;
    assert_eq!((device.misses, device.hits), (3, 0));
    Ok(())
}

on_both_drivers!(a_prefetch_does_not_undo_an_earlier_one);
fn a_prefetch_does_not_undo_an_earlier_one(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 2)?;
    let parts = rig.parts(4)?;
    parts.iter().try_for_each(|part| part.prefetch(&rig.stream))?;
    assert_eq!(on_device(&parts), [0, 1]);
    Ok(())
}

on_both_drivers!(a_prefetch_replaces_an_object_that_was_just_used);
fn a_prefetch_replaces_an_object_that_was_just_used(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 1)?;
    let parts = rig.parts(2)?;
    rig.touch(&parts[..1])?;
    parts[1].prefetch(&rig.stream)?;
    assert_eq!(on_device(&parts), [1]);
    Ok(())
}

on_both_drivers!(the_object_that_is_needed_last_goes_first);
fn the_object_that_is_needed_last_goes_first(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 3)?;
    let parts = rig.parts(5)?;
    rig.touch(&parts[..3])?;
    parts.iter().zip([10, u64::MAX, 500]).for_each(|(part, next)| part.set_next_use(next));
    rig.touch(&parts[3..4])?;
    assert_eq!(on_device(&parts), [0, 2, 3]);
    rig.touch(&parts[4..])?;
    assert_eq!(on_device(&parts), [0, 3, 4]);
    Ok(())
}

on_both_drivers!(low_priority_goes_first_and_high_priority_last);
fn low_priority_goes_first_and_high_priority_last(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 3)?;
    let parts = rig.parts(12)?;
    parts[0].set_priority(Priority::High);
    rig.touch(&parts[..3])?;
    parts[2].set_priority(Priority::Low);
    rig.touch(&parts[3..4])?;
    assert_eq!(on_device(&parts), [0, 1, 3]);
    rig.touch(&parts[4..])?;
    assert!(parts[0].is_in(Tier::Device));
    Ok(())
}

on_both_drivers!(an_object_never_goes_below_its_lowest_tier);
fn an_object_never_goes_below_its_lowest_tier(gpu: &Gpu) -> Result<()> {
    let rig = Rig::tiered(gpu, [2, 2, 2])?;
    let tiers = [Tier::Device, Tier::Pinned, Tier::Host];
    let kept = rig.parts(3)?;
    for (part, tier) in kept.iter().zip(tiers) {
        part.set_lowest_tier(tier);
        rig.increase(part, 1)?;
    }
    let others = rig.parts(10)?;
    others.iter().try_for_each(|part| rig.increase(part, 1))?;
    assert!(kept.iter().zip(tiers).all(|(part, tier)| part.tier() <= Some(tier)));
    refused(kept[1].evict_to(Tier::Host), ErrorKind::InvalidInput);

    kept[0].set_lowest_tier(Tier::Disk);
    let pair = [others[0].shared(), others[1].shared()];
    drop(rig.storage.acquire(pair, &rig.stream).wait()?);
    assert_patterns(&kept, 1)
}

on_both_drivers!(a_prefetch_leaves_an_object_that_is_being_written);
fn a_prefetch_leaves_an_object_that_is_being_written(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 1)?;
    let part = rig.storage.insert(&pattern(0))?;
    let mut written = part.write_host()?;
    part.prefetch(&rig.stream)?;
    gpu.context.synchronize()?;
    written.copy_from_slice(&pattern(1));
    drop(written);
    assert!(rig.download(&part)? == pattern(1));
    Ok(())
}
