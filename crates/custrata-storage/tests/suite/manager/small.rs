//! Small objects move in batches below the device, and many keys take one call.

use std::fs;
use std::sync::{Arc, Mutex};

use custrata_driver::{ErrorKind, Result};
use custrata_storage::{DiskFull, Move, Stored, Tier, inspect};
use custrata_testkit::{Gpu, on_both_drivers};

use super::futures::drive;
use super::on_disk::spill_files;
use super::{LEN, PART, Rig, assert_patterns, loading, pattern, pattern_of, refused};

/// The source, the target and the number of objects of each move.
type Log = Vec<(Option<Tier>, Tier, usize)>;

#[derive(Default)]
struct Moves(Arc<Mutex<Log>>);

impl Moves {
    fn of(rig: &Rig) -> Self {
        let moves = Self::default();
        let log = moves.0.clone();
        rig.storage.set_observer(Some(Arc::new(move |it: &Move| {
            log.lock().unwrap().push((it.from, it.to, it.objects));
            Box::new(())
        })));
        moves
    }

    fn batches(&self, from: Tier, to: Tier) -> Vec<usize> {
        let log = self.0.lock().unwrap();
        log.iter().filter(|it| (it.0, it.1) == (Some(from), to)).map(|it| it.2).collect()
    }
}

fn keys(count: usize) -> Vec<String> {
    (0..count).map(|i| format!("page/{i}")).collect()
}

on_both_drivers!(inserts_into_full_host_tiers_spill_in_batches);
fn inserts_into_full_host_tiers_spill_in_batches(gpu: &Gpu) -> Result<()> {
    for (budgets, last) in [([1, 256, 0], Tier::Pinned), ([1, 16, 256], Tier::Host)] {
        let rig = Rig::tiered(gpu, budgets)?;
        let moves = Moves::of(&rig);
        let parts = rig.parts((budgets[1] + budgets[2] + 160) as u32)?;
        assert_eq!(moves.batches(last, Tier::Disk), [16; 10]);
        assert_patterns(&parts, 0)?;
        rig.assert_within_budgets();
    }
    Ok(())
}

on_both_drivers!(batches_fill_the_quota_to_the_last_object);
fn batches_fill_the_quota_to_the_last_object(gpu: &Gpu) -> Result<()> {
    let rig = Rig::with(gpu, |builder| {
        builder.pinned_budget(256 * PART).host_budget(0).disk_budget(37 * PART)
    })?;
    let parts = rig.parts(256 + 37)?;
    let error = refused(rig.storage.insert(&pattern(0)), ErrorKind::OutOfMemory);
    assert!(error.detail::<DiskFull>().is_some(), "{error}");
    for (i, part) in (0..).zip(&parts) {
        assert!(rig.download(part)? == pattern(i));
    }
    rig.assert_within_budgets();
    Ok(())
}

on_both_drivers!(a_set_crosses_the_link_in_one_batch_from_and_to_pageable_memory_and_the_disk);
fn a_set_crosses_the_link_in_one_batch_from_and_to_pageable_memory_and_the_disk(
    gpu: &Gpu,
) -> Result<()> {
    for (host, below) in [(1000, Tier::Host), (0, Tier::Disk)] {
        let rig = Rig::tiered(gpu, [50, 0, host])?;
        // Uneven, so that no object's place in a buffer follows from its index.
        let zeros = |i: usize| rig.storage.zeros::<u32>(LEN - i % 50);
        let parts = (0..100).map(zeros).collect::<Result<Vec<_>>>()?;
        let acquire = |set: &[Stored<u32>]| {
            rig.storage.acquire(Vec::from_iter(set.iter().map(Stored::unique)), &rig.stream).wait()
        };
        for (first, set) in [0, 50].into_iter().zip(parts.chunks(50)) {
            for (i, mut guard) in (first..).zip(acquire(set)?) {
                rig.stream.copy_from_host(&pattern_of(i, guard.len()), &mut guard)?;
            }
        }
        let moves = Moves::of(&rig);
        // Each launch of the gather kernel uploads its table.
        let copies = |sim: &custrata_sim::Simulator| {
            sim.calls_to("cuMemcpyAsync") - sim.calls_to("cuLaunchKernelEx")
        };
        let before = gpu.sim.as_ref().map(copies);
        let guards = acquire(&parts[..50])?;
        assert_eq!(gpu.sim.as_ref().map(copies), before);
        let (down, up) = (moves.batches(Tier::Device, below), moves.batches(below, Tier::Device));
        assert!(matches!((&down[..], &up[..]), ([48..=50], [48..=50])), "{down:?}, {up:?}");
        drop(guards);
        for (i, part) in (0..).zip(&parts) {
            assert!(rig.download(part)? == pattern_of(i, part.len()), "part {i}");
        }
    }
    Ok(())
}

on_both_drivers!(a_damaged_object_fails_alone_in_its_batch);
fn a_damaged_object_fails_alone_in_its_batch(gpu: &Gpu) -> Result<()> {
    for pinned in [0, 16] {
        let rig = Rig::tiered(gpu, [16, pinned, 0])?;
        let adopt = |i| Ok(rig.storage.adopt(rig.stream.upload(&pattern(i))?)?);
        let parts = (0..8).map(adopt).collect::<Result<Vec<_>>>()?;
        parts[0].evict_to(Tier::Disk)?;
        let path = spill_files(rig.folder.path()).remove(0);
        parts[1..].iter().try_for_each(|part| part.evict_to(Tier::Disk))?;
        let mut bytes = fs::read(&path)?;
        bytes[7] ^= 1;
        fs::write(path, bytes)?;

        let set = Vec::from_iter(parts.iter().map(Stored::shared));
        let error = refused(rig.storage.acquire(set, &rig.stream).wait(), ErrorKind::Corrupt);
        assert!(error.to_string().contains("object 1 "), "{error}");
        for (i, part) in (1..).zip(&parts[1..]) {
            assert!(part.tier() < Some(Tier::Disk) && rig.download(part)? == pattern(i));
        }
    }
    Ok(())
}

on_both_drivers!(many_keys_are_persisted_from_any_tier_and_opened_in_one_call);
fn many_keys_are_persisted_from_any_tier_and_opened_in_one_call(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 64)?;
    let (mut parts, storage) = (rig.parts(160)?, &rig.storage);
    for (i, part) in parts.iter().enumerate().take(30) {
        match i % 3 {
            0 => rig.increase(part, 0)?,
            1 => part.evict_to(Tier::Host)?,
            _ => part.evict_to(Tier::Disk)?,
        }
    }
    parts.push(storage.lazy(LEN, loading(pattern(160)))?);
    parts.push(storage.insert(&pattern_of(161, 100 * LEN))?);
    parts.push(storage.insert(&[])?);
    let (keys, moves) = (keys(parts.len() + 1), Moves::of(&rig));
    storage.persist_all(keys.iter().zip(&parts))?;
    for tier in [Tier::Device, Tier::Host, Tier::Disk] {
        assert_eq!(moves.batches(tier, Tier::Disk), [10], "{tier}");
    }
    assert_eq!(inspect::verify(rig.folder.path())?.objects.len(), parts.len());

    let mut opened = storage.open_all::<u32>(&keys)?;
    assert!(opened.pop().is_some_and(|missing| missing.is_none()));
    assert_patterns(&Vec::from_iter(opened.into_iter().map(Option::unwrap)), 0)?;
    refused(storage.open_all::<f32>(&keys), ErrorKind::InvalidInput);

    rig.increase(&parts[5], 1).and_then(|()| parts[5].flush())?;
    assert!(*storage.open::<u32>(&keys[5])?.unwrap().read_host()? == pattern(6));
    Ok(())
}

on_both_drivers!(many_keys_are_replaced_with_quota_for_only_one_more);
fn many_keys_are_replaced_with_quota_for_only_one_more(gpu: &Gpu) -> Result<()> {
    // A file is a header and a part.
    let rig = Rig::with(gpu, |builder| builder.disk_budget(9 * 2 * PART))?;
    let (parts, keys) = (rig.parts(8)?, keys(8));
    for is_written in [false, false, true] {
        parts.iter().filter(|_| is_written).try_for_each(|part| rig.increase(part, 1))?;
        rig.storage.persist_all(keys.iter().zip(&parts))?;
    }
    rig.assert_within_budgets();
    let opened = rig.storage.open_all::<u32>(&keys)?;
    assert_patterns(&Vec::from_iter(opened.into_iter().map(Option::unwrap)), 1)
}

on_both_drivers!(an_awaited_persist_waits_for_a_writer_and_outlives_the_handles);
fn an_awaited_persist_waits_for_a_writer_and_outlives_the_handles(gpu: &Gpu) -> Result<()> {
    let (rig, keys) = (Rig::new(gpu, 1)?, keys(8));
    let mut parts = rig.parts(7)?;
    parts.push(rig.storage.zeros(LEN)?);
    // Another thread's guard is waited for longer than the caller's own.
    let mut guard = std::thread::scope(|it| it.spawn(|| parts[7].write_host()).join().unwrap())?;
    let persisting = rig.storage.persist_all_async(keys.iter().zip(&parts));
    drop(parts);
    drive(persisting, move || guard.copy_from_slice(&pattern(7)))?;
    let opened = drive(rig.storage.open_all_async::<u32>(&keys), || {})?;
    assert_patterns(&Vec::from_iter(opened.into_iter().map(Option::unwrap)), 0)
}

on_both_drivers!(a_list_with_a_flaw_persists_nothing);
fn a_list_with_a_flaw_persists_nothing(gpu: &Gpu) -> Result<()> {
    let (rig, other) = (Rig::new(gpu, 1)?, Rig::new(gpu, 1)?);
    let (parts, foreign, scratch) = (rig.parts(2)?, other.parts(1)?, rig.storage.scratch(1)?);
    let long = "k".repeat(1 << 17);
    for second in [
        ("a", &parts[1]),
        ("b", &parts[0]),
        ("b", &foreign[0]),
        ("b", &scratch),
        (&long, &parts[1]),
    ] {
        let entries = [("a", &parts[0]), second];
        refused(rig.storage.persist_all(entries), ErrorKind::InvalidInput);
        refused(rig.storage.persist_all_async(entries).wait(), ErrorKind::InvalidInput);
    }
    let _own = parts[1].write_host()?;
    let entries = [("a", &parts[0]), ("b", &parts[1])];
    refused(rig.storage.persist_all_async(entries).wait(), ErrorKind::Busy);
    rig.storage.persist_all(entries.into_iter().take(0))?;
    assert_eq!(rig.storage.keys()?, [""; 0]);
    Ok(())
}

on_both_drivers!(two_opens_of_one_key_share_only_its_file);
fn two_opens_of_one_key_share_only_its_file(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 2)?;
    rig.parts(1)?[0].persist("key")?;
    let opened = Vec::from_iter(rig.storage.open_all::<u32>(["key"; 2])?.into_iter().flatten());
    assert_eq!(rig.storage.stats().disk.bytes, 2 * PART);
    let mut guard = opened[0].write_host()?;
    guard.fill(9);
    assert!(*opened[1].read_host()? == pattern(0));
    Ok(())
}
