//! Objects that the storage packs by itself.

mod both_forms;

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use custrata_driver::{Error, ErrorKind, LaunchConfig, Result};
use custrata_pool::{DevicePool, HostPool, PinnedPool};
use custrata_storage::{
    DeviceGuard, ElementType, Storage, StorageBuilder, Stored, Tier, WriteCheck,
};
use custrata_testkit::{Gpu, KIB, LATE, Stall, on_both_drivers};

use super::futures::drive;
use super::on_disk::spill_files;
use super::{LEN, PART, Rig, eventually, loading, refused};

/// Random in their low 16 bits, so that a part packs into a little over half.
fn values(seed: u32) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed.into());
    (0..LEN).map(|_| random.u32(..1 << 16)).collect()
}

impl Rig {
    /// With room for this many raw parts on the device. It packs objects as small as these.
    fn packing(
        gpu: &Gpu,
        parts: usize,
        set: impl FnOnce(StorageBuilder) -> StorageBuilder,
    ) -> Result<Self> {
        Self::with(gpu, |it| set(it.device_budget(parts * PART).least_packed(PART)))
    }

    fn packable(&self, count: u32) -> Result<Vec<Stored<u32>>> {
        (0..count).map(|i| self.storage.insert(&values(i))).collect()
    }

    /// The bytes that `work` uploads.
    fn uploaded_by(&self, work: impl FnOnce() -> Result<()>) -> Result<usize> {
        let before = self.storage.stats().uploaded_bytes;
        work().map(|()| (self.storage.stats().uploaded_bytes - before) as usize)
    }

    /// Checks each part on the device, and returns the bytes uploaded.
    fn check(&self, parts: &[Stored<u32>], scans: bool) -> Result<usize> {
        let check = |(i, guard): (u32, Result<_>)| {
            assert!(self.stream.download(&guard?)? == values(i), "part {i}");
            Ok(())
        };
        self.uploaded_by(|| match scans {
            true => (0..).zip(self.storage.scan(parts, &self.stream)).try_for_each(check),
            false => (0..).zip(parts.iter().map(|it| it.read(&self.stream))).try_for_each(check),
        })
    }

    /// Uploads the part twice, and leaves it off the device.
    fn pack(&self, part: &Stored<u32>) -> Result<()> {
        (0..2).try_for_each(|_| part.read(&self.stream).map(drop).and_then(|()| part.evict()))
    }

    fn is_packed_in(&self, tier: Tier) -> bool {
        let stats = *self.storage.stats().tier(tier);
        stats.bytes * 10 < stats.logical_bytes * 6
    }
}

on_both_drivers!(the_third_upload_is_packed_and_so_is_the_copy_on_the_host);
fn the_third_upload_is_packed_and_so_is_the_copy_on_the_host(gpu: &Gpu) -> Result<()> {
    for tier in [Tier::Pinned, Tier::Host] {
        let pinned = if tier == Tier::Pinned { PART } else { 0 };
        let rig = Rig::packing(gpu, 2, |it| it.pinned_budget(2 * pinned))?;
        let parts = rig.packable(1)?;
        let mut uploads = (0..3).map(|_| parts[0].evict().and_then(|()| rig.check(&parts, false)));
        assert_eq!(uploads.next().unwrap()?, PART);
        assert!(!rig.is_packed_in(tier));
        assert_eq!(uploads.next().unwrap()?, PART);
        assert!(rig.is_packed_in(tier));
        assert_eq!(uploads.next().unwrap()?, rig.storage.stats().tier(tier).bytes);
        rig.assert_within_budgets();
    }
    Ok(())
}

on_both_drivers!(compression_is_on_by_default_for_large_objects_and_can_be_turned_off);
fn compression_is_on_by_default_for_large_objects_and_can_be_turned_off(gpu: &Gpu) -> Result<()> {
    for (bytes, is_off, packs) in [(256, false, true), (255, false, false), (256, true, false)] {
        let rig = Rig::with(gpu, |it| if is_off { it.compression(false) } else { it })?;
        let part = rig.storage.insert(&vec![7; bytes * KIB / 4])?;
        rig.pack(&part)?;
        assert_eq!(rig.is_packed_in(Tier::Pinned), packs);
        assert!(part.read_host()?.iter().all(|&value| value == 7));
    }
    Ok(())
}

on_both_drivers!(a_loop_that_fits_only_when_packed_comes_to_upload_nothing);
fn a_loop_that_fits_only_when_packed_comes_to_upload_nothing(gpu: &Gpu) -> Result<()> {
    for scans in [true, false] {
        let rig = Rig::packing(gpu, 10, |it| it)?;
        let parts = rig.packable(14)?;
        let uploads = (0..7).map(|_| rig.check(&parts, scans)).collect::<Result<Vec<_>>>()?;
        assert_eq!(uploads[4..], [0; 3], "{uploads:?}");
        assert!(rig.storage.stats().device.logical_bytes == 14 * PART);
        rig.assert_within_budgets();
    }
    Ok(())
}

on_both_drivers!(one_long_scan_plans_again_once_its_objects_are_packed);
fn one_long_scan_plans_again_once_its_objects_are_packed(gpu: &Gpu) -> Result<()> {
    // The budget is large enough for small steps to be decoded in batches.
    let rig = Rig::packing(gpu, 48, |it| it)?;
    let parts = rig.packable(96)?;
    let mut scan = (0..96).cycle().zip(rig.storage.scan(&parts, &rig.stream).passes(7));
    let mut pass = || {
        scan.by_ref().take(96).try_for_each(|(i, guard)| {
            assert!(rig.stream.download(&guard?)? == values(i), "part {i}");
            Ok(())
        })
    };
    let uploads = (0..6).map(|_| rig.uploaded_by(&mut pass)).collect::<Result<Vec<_>>>()?;
    // Raw, over 48 parts would be uploaded in each pass. Packed, the list takes about 49.
    assert!(uploads[5] < 12 * PART, "{uploads:?}");
    rig.assert_within_budgets();
    Ok(())
}

on_both_drivers!(objects_that_fit_raw_again_are_no_longer_decoded);
fn objects_that_fit_raw_again_are_no_longer_decoded(gpu: &Gpu) -> Result<()> {
    for scans in [true, false] {
        let rig = Rig::packing(gpu, 10, |it| it)?;
        let parts = rig.packable(14)?;
        (0..5).try_for_each(|_| rig.check(&parts, scans).map(drop))?;
        // The others are not dropped, and must give way all the same.
        (0..40).try_for_each(|_| rig.check(&parts[..8], scans).map(drop))?;
        let launches = || gpu.sim.as_ref().map(|sim| sim.calls_to("cuLaunchKernel"));
        let before = launches();
        assert_eq!(rig.check(&parts[..8], scans)?, 0);
        assert_eq!(launches(), before);
    }
    Ok(())
}

on_both_drivers!(objects_that_are_rewritten_or_used_on_the_host_or_random_stay_raw);
fn objects_that_are_rewritten_or_used_on_the_host_or_random_stay_raw(gpu: &Gpu) -> Result<()> {
    let rig = Rig::packing(gpu, 2, |it| it)?;
    let parts = rig.packable(2)?;
    let mut random = fastrand::Rng::with_seed(1);
    let noise = rig.storage.insert(&Vec::from_iter((0..LEN).map(|_| random.u32(..))))?;
    let mut launches = Vec::new();
    for _ in 0..6 {
        rig.download(&parts[0]).and_then(|_| parts[0].write(&rig.stream).map(drop))?;
        rig.download(&parts[1]).and_then(|_| parts[1].read_host().map(drop))?;
        rig.download(&noise)?;
        parts.iter().chain([&noise]).try_for_each(|part| part.evict())?;
        let stats = rig.storage.stats().pinned;
        assert_eq!((stats.bytes, stats.logical_bytes), (3 * PART, 3 * PART));
        launches.push(gpu.sim.as_ref().map(|sim| sim.calls_to("cuLaunchKernel")));
    }
    assert_eq!(launches[1], launches[5], "the noise is measured once");
    Ok(())
}

on_both_drivers!(a_write_puts_the_next_packing_off_only_if_the_last_was_in_vain);
fn a_write_puts_the_next_packing_off_only_if_the_last_was_in_vain(gpu: &Gpu) -> Result<()> {
    for (uploads, expected) in [(12, [2, 2, 2]), (5, [2, 4, 5])] {
        let rig = Rig::packing(gpu, 2, |it| it)?;
        let parts = rig.packable(1)?;
        for raw in expected {
            parts[0].write_host()?;
            let upload = |_| parts[0].evict().and_then(|()| rig.check(&parts, false));
            let bytes = (0..uploads).map(upload).collect::<Result<Vec<_>>>()?;
            assert_eq!(bytes.iter().filter(|&&it| it == PART).count(), raw, "{bytes:?}");
        }
    }
    Ok(())
}

on_both_drivers!(a_packed_object_can_be_read_written_and_persisted_from_any_tier);
fn a_packed_object_can_be_read_written_and_persisted_from_any_tier(gpu: &Gpu) -> Result<()> {
    type Use = fn(&Rig, &Stored<u32>, &mut Vec<u32>) -> Result<()>;
    let uses: [Use; 6] = [
        |_, _, _| Ok(()),
        |_, part, values| part.write_host().map(|mut it| (it[3], values[3]) = (9, 9)),
        |rig, part, values| {
            values.iter_mut().for_each(|value| *value += 1);
            rig.increase(part, 1)
        },
        |rig, part, values| {
            values.fill(5);
            let mut guard = rig.storage.acquire(part.unique().overwriting(), &rig.stream).wait()?;
            rig.stream.fill(&mut guard, 5)
        },
        |rig, part, values| {
            values.fill(6);
            rig.storage.acquire_on_host(part.unique().overwriting()).wait().map(|mut it| it.fill(6))
        },
        |rig, part, values| {
            part.persist("key")?;
            assert!(*rig.storage.open::<u32>("key")?.unwrap().read_host()? == **values);
            Ok(())
        },
    ];
    let rig = Rig::packing(gpu, 4, |it| it)?;
    for tier in [Tier::Device, Tier::Pinned, Tier::Host, Tier::Disk] {
        for using in uses {
            let mut expected = values(0);
            // An object that is made on the device and packed there has no other copy.
            let part = match tier {
                Tier::Device => packed_in_place(&rig)?,
                _ => rig.packable(1)?.remove(0),
            };
            if tier != Tier::Device {
                rig.pack(&part).and_then(|()| part.evict_to(tier))?;
            }
            using(&rig, &part, &mut expected)?;
            assert!(*part.read_host()? == expected && rig.download(&part)? == expected, "{tier}");
        }
    }
    Ok(())
}

/// An object that the device alone has, and has only packed.
fn packed_in_place(rig: &Rig) -> Result<Stored<u32>> {
    let part = rig.storage.adopt(rig.stream.upload(&values(0))?)?;
    let other = rig.storage.insert(&[1_u8; 16])?;
    for _ in 0..3 {
        other.read(&rig.stream).map(drop).and_then(|()| other.evict())?;
        part.read(&rig.stream)?;
    }
    rig.storage.zeros::<u32>(3 * LEN)?.read(&rig.stream)?;
    assert!(rig.is_packed_in(Tier::Device) && !part.is_in(Tier::Pinned));
    Ok(part)
}

on_both_drivers!(the_cpu_decodes_only_once_the_packed_copy_has_arrived);
fn the_cpu_decodes_only_once_the_packed_copy_has_arrived(gpu: &Gpu) -> Result<()> {
    let rig = Rig::packing(gpu, 4, |it| it)?;
    let (part, late) = (packed_in_place(&rig)?, rig.storage.zeros(16)?);
    // Its download queues behind that of an object which a slow kernel writes.
    rig.kernels.delay(&rig.stream, LATE)?;
    rig.increase(&late, 1).and_then(|()| late.evict()).and_then(|()| part.evict())?;
    assert!(*part.read_host()? == values(0));
    Ok(())
}

on_both_drivers!(packing_in_the_background_does_not_make_a_try_fail);
fn packing_in_the_background_does_not_make_a_try_fail(gpu: &Gpu) -> Result<()> {
    for needs_its_room in [false, true] {
        let rig = Rig::packing(gpu, 2, |it| it)?;
        let (part, large) = (rig.packable(1)?.remove(0), rig.storage.zeros::<u32>(2 * LEN)?);
        for _ in 0..2 {
            part.evict()?;
            rig.storage.acquire(part.shared(), &rig.stream).try_now()?;
        }
        let next = if needs_its_room { &large } else { &part };
        rig.storage.acquire(next.unique(), &rig.stream).try_now()?;
    }
    Ok(())
}

/// Notes that it was waited for, which would have taken as long as its borrower's work.
#[derive(Default)]
struct Unwritten(AtomicBool);

impl WriteCheck for Unwritten {
    fn poll(&self) -> Option<bool> {
        None
    }

    fn wait(&self) -> bool {
        self.0.store(true, Ordering::Relaxed);
        false
    }
}

on_both_drivers!(packing_checks_a_suspected_write_only_once_the_work_on_it_has_ended);
fn packing_checks_a_suspected_write_only_once_the_work_on_it_has_ended(gpu: &Gpu) -> Result<()> {
    let rig = Rig::packing(gpu, 4, |it| it)?;
    let (part, other) = (rig.packable(1)?.remove(0), rig.storage.insert(&[1_u8; 16])?);
    let (check, borrower) = (Arc::new(Unwritten::default()), gpu.stream()?);
    let use_both = || {
        other.read(&rig.stream).map(drop).and_then(|()| other.evict())?;
        part.read(&rig.stream).map(drop)
    };
    let mut guard = part.write(&borrower)?;
    let stall = Stall::new(&borrower)?;
    rig.kernels.increase(&borrower, &mut guard, 0)?;
    drop(guard);
    part.pin(&rig.stream)?.mark_dirty_if(check.clone());
    (0..4).try_for_each(|_| use_both())?;
    assert!(!check.0.load(Ordering::Relaxed));
    drop(stall);
    borrower.synchronize().and_then(|()| use_both())?;
    assert!(check.0.load(Ordering::Relaxed) && rig.storage.stats().device.bytes > PART);
    Ok(())
}

on_both_drivers!(an_object_that_a_graph_writes_on_another_device_stays_raw);
fn an_object_that_a_graph_writes_on_another_device_stays_raw(gpu: &Gpu) -> Result<()> {
    let Some(second) = gpu.second_context()? else { return Ok(()) };
    let (rig, pool) = (Rig::packing(gpu, 4, |it| it)?, DevicePool::new(&second)?);
    let (other, stream) = (rig.storage.add_device(&pool, 2 * PART)?, pool.new_stream()?);
    let (part, large) = (rig.packable(1)?.remove(0), other.zeros::<u32>(2 * LEN)?);
    let _graph = rig.capture_increase(&part)?;
    for _ in 0..4 {
        part.read(&stream).map(drop).and_then(|()| large.read(&stream).map(drop))?;
    }
    assert_eq!(rig.storage.stats().pinned.bytes, PART);
    Ok(())
}

on_both_drivers!(a_temporary_file_is_packed_and_its_damage_is_an_error);
fn a_temporary_file_is_packed_and_its_damage_is_an_error(gpu: &Gpu) -> Result<()> {
    let rig = Rig::packing(gpu, 2, |it| it.pinned_budget(0).host_budget(0))?;
    let part = rig.storage.adopt(rig.stream.upload(&values(0))?)?;
    part.evict().and_then(|()| rig.pack(&part))?;
    assert!(rig.check(std::slice::from_ref(&part), false)? * 10 < PART * 6);
    part.evict()?;
    for file in spill_files(rig.folder.path()) {
        // The raw copy's file may be being deleted.
        _ = fs::read(&file).map(|bytes| fs::write(&file, vec![1; bytes.len()]));
    }
    refused(part.read(&rig.stream), ErrorKind::Corrupt);
    Ok(())
}

on_both_drivers!(a_key_keeps_its_raw_file_and_a_loader_is_not_called_for_a_packed_copy);
fn a_key_keeps_its_raw_file_and_a_loader_is_not_called_for_a_packed_copy(gpu: &Gpu) -> Result<()> {
    let rig = Rig::packing(gpu, 2, |it| it)?;
    rig.storage.insert(&values(0))?.persist("key")?;
    let parts = [rig.storage.open("key")?.unwrap(), rig.storage.lazy(LEN, loading(values(1)))?];
    parts.iter().try_for_each(|part| rig.pack(part))?;
    assert!(rig.is_packed_in(Tier::Pinned) && rig.check(&parts, false)? * 10 < 2 * PART * 6);
    assert_eq!(rig.storage.stats().disk.logical_bytes, PART);
    drop(parts);
    assert!(*rig.storage.open::<u32>("key")?.unwrap().read_host()? == values(0));
    Ok(())
}

on_both_drivers!(floats_come_back_bit_for_bit);
fn floats_come_back_bit_for_bit(gpu: &Gpu) -> Result<()> {
    let rig = Rig::packing(gpu, 8, |it| it)?;
    let mut random = fastrand::Rng::with_seed(2);
    let mut bits = Vec::from_iter((0..4 * LEN + 3).map(|_| 0x3c00 | random.u16(..) & 0x81ff));
    bits[..4].copy_from_slice(&[0x8000, 0x7fc1, 0xffff, 0x0001]);
    let part = rig.storage.insert(&bits)?;
    part.set_element_type(Some(ElementType::Bf16));
    let upload = || part.evict().and_then(|()| rig.stream.download(&part.read(&rig.stream)?));
    assert!(upload()? == bits && upload()? == bits);
    assert!(rig.uploaded_by(|| upload().map(|got| assert!(got == bits)))? < part.bytes() * 3 / 4);
    assert!(*part.read_host()? == bits);
    Ok(())
}

on_both_drivers!(a_stalled_stream_only_puts_packing_off);
fn a_stalled_stream_only_puts_packing_off(gpu: &Gpu) -> Result<()> {
    let rig = Rig::packing(gpu, 2, |it| it)?;
    let parts = rig.packable(4)?;
    let mut copy = rig.stream.alloc::<u32>(LEN)?;
    let stall = Stall::new(&rig.stream)?;
    for part in parts.iter().cycle().take(16) {
        rig.stream.copy(&part.read(&rig.stream)?, &mut copy)?;
    }
    drop(stall);
    assert!(rig.stream.download(&copy)? == values(3));
    (0..4).try_for_each(|_| rig.check(&parts, false).map(drop))?;
    assert!(rig.is_packed_in(Tier::Pinned));
    Ok(())
}

on_both_drivers!(awaited_objects_are_packed_in_the_background);
fn awaited_objects_are_packed_in_the_background(gpu: &Gpu) -> Result<()> {
    let rig = Rig::packing(gpu, 2, |it| it)?;
    let parts = rig.packable(1)?;
    for _ in 0..2 {
        parts[0].evict()?;
        drive(rig.storage.acquire(parts[0].shared(), &rig.stream), || {})?;
    }
    eventually(|| rig.is_packed_in(Tier::Pinned));
    parts[0].evict().and_then(|()| rig.check(&parts, false).map(drop))
}

on_both_drivers!(a_graphs_write_outdates_the_packed_copies);
fn a_graphs_write_outdates_the_packed_copies(gpu: &Gpu) -> Result<()> {
    let rig = Rig::packing(gpu, 3, |it| it)?;
    let part = rig.packable(1)?.remove(0);
    let graph = rig.capture_increase(&part)?;
    for replays in 1..4 {
        rig.stream.replay(&graph)?;
        assert!(part.read_host()?.iter().zip(values(0)).all(|(&got, it)| got == it + replays));
    }
    drop(graph);
    rig.pack(&part).and_then(|()| rig.pack(&part))?;
    assert!(rig.is_packed_in(Tier::Pinned));
    assert!(rig.download(&part)?.iter().zip(values(0)).all(|(&got, it)| got == it + 3));
    Ok(())
}

on_both_drivers!(a_second_device_decodes_what_the_first_has_packed);
fn a_second_device_decodes_what_the_first_has_packed(gpu: &Gpu) -> Result<()> {
    let Some(second) = gpu.second_context()? else { return Ok(()) };
    let (rig, pool) = (Rig::packing(gpu, 4, |it| it)?, DevicePool::new(&second)?);
    let (other, stream) = (rig.storage.add_device(&pool, 2 * PART)?, pool.new_stream()?);
    let part = packed_in_place(&rig)?;
    assert!(stream.download(&part.read(&stream)?)? == values(0));
    assert!(other.stats().uploaded_bytes * 10 < PART as u64 * 6);
    Ok(())
}

on_both_drivers!(a_full_pool_without_a_budget_comes_to_hold_the_loop_packed);
fn a_full_pool_without_a_budget_comes_to_hold_the_loop_packed(gpu: &Gpu) -> Result<()> {
    const WORDS: usize = 256 * KIB;
    let pool = DevicePool::builder(&gpu.context).limit(4 * WORDS * 4).build()?;
    let rig = Rig::on(gpu, pool, |it| it)?;
    let parts = (0..6).map(|i| rig.storage.insert(&vec![i; WORDS])).collect::<Result<Vec<_>>>()?;
    let pass = || {
        (0..).zip(&parts).try_for_each(|(i, part)| {
            assert_eq!(rig.stream.download(&part.read(&rig.stream)?.slice(WORDS - 1..)?)?, [i]);
            Ok(())
        })
    };
    let uploads = (0..6).map(|_| rig.uploaded_by(pass)).collect::<Result<Vec<_>>>()?;
    assert!(uploads[5] < WORDS / 4, "{uploads:?}");
    Ok(())
}

// The usual harness would go on to use the faulted context.
on_both_drivers!(
    packed_copies_outlive_a_kernel_faulting,
    custrata_testkit::in_own_process(|| {
        let device = custrata_driver::Device::new(&custrata_driver::Driver::load().unwrap(), 0);
        let gpu = super::Gpu { context: device.unwrap().primary_context().unwrap(), sim: None };
        super::packed_copies_outlive_a_kernel_faulting(&gpu).unwrap();
    })
);
fn packed_copies_outlive_a_kernel_faulting(gpu: &Gpu) -> Result<()> {
    let rig = Rig::packing(gpu, 2, |it| it)?;
    let parts = rig.packable(3)?;
    rig.pack(&parts[0]).and_then(|()| parts[0].evict_to(Tier::Disk))?;
    rig.pack(&parts[1]).and_then(|()| rig.download(&parts[2])).and_then(|_| parts[2].evict())?;
    // SAFETY: the kernel touches no memory.
    unsafe {
        rig.stream.launch(&rig.kernels.module.function("trap")?, LaunchConfig::new(1, 1), ())
    }?;
    // The last part is due to be packed, and the fault may come at any point of that.
    _ = parts[2].read(&rig.stream);
    refused(rig.stream.synchronize(), ErrorKind::DeviceFault);
    for (i, part) in (0..).zip(&parts) {
        part.persist("rescued")?;
        assert!(*rig.storage.open::<u32>("rescued")?.unwrap().read_host()? == values(i));
        assert!(*part.read_host()? == values(i));
    }
    Ok(())
}

on_both_drivers!(packing_gives_the_pinned_memory_of_raw_copies_back);
fn packing_gives_the_pinned_memory_of_raw_copies_back(gpu: &Gpu) -> Result<()> {
    const BYTES: usize = 2048 * KIB;
    let (pool, pinned) = (DevicePool::new(&gpu.context)?, PinnedPool::new(&gpu.context)?);
    let storage = Storage::builder(&pool, &pinned).pinned_budget(100 * BYTES).build()?;
    let stream = pool.new_stream()?;
    let parts =
        (0..8).map(|i| storage.insert(&vec![i; BYTES])).collect::<Result<Vec<Stored<u8>>>>()?;
    for part in parts.iter().cycle().take(2 * parts.len()) {
        part.read(&stream).map(drop).and_then(|()| part.evict())?;
    }
    assert!(storage.stats().pinned.bytes < BYTES);
    assert!(pinned.stats().reserved_bytes <= 2 * BYTES, "{:?}", pinned.stats());
    Ok(())
}
