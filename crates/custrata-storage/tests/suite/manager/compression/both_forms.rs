//! Packed objects whose budget or pool cannot hold the packed and the raw form at once.

use super::*;

on_both_drivers!(whatever_fits_the_budgets_raw_fits_them_packed);
fn whatever_fits_the_budgets_raw_fits_them_packed(gpu: &Gpu) -> Result<()> {
    for count in [2, 3, 8] {
        let rig = Rig::packing(gpu, count, |it| {
            it.pinned_budget(count * PART).host_budget(0).disk_budget(0)
        })?;
        let parts = rig.packable(count as u32)?;
        parts.iter().try_for_each(|part| rig.pack(part))?;
        assert!(rig.is_packed_in(Tier::Pinned));
        for _ in 0..2 {
            let all = || Vec::from_iter(parts.iter().map(Stored::shared));
            for (i, guard) in (0..).zip(rig.storage.acquire(all(), &rig.stream).try_now()?) {
                assert!(rig.stream.download(&guard)? == values(i));
            }
            parts.iter().try_for_each(|part| part.evict())?;
            for (i, guard) in (0..).zip(rig.storage.acquire_on_host(all()).wait()?) {
                assert!(*guard == values(i));
            }
        }
        rig.assert_within_budgets();
    }
    Ok(())
}

on_both_drivers!(an_overwriting_acquire_that_fails_keeps_the_packed_value);
fn an_overwriting_acquire_that_fails_keeps_the_packed_value(gpu: &Gpu) -> Result<()> {
    let rig = Rig::packing(gpu, 4, |it| it)?;
    let part = packed_in_place(&rig)?;
    let broken = rig.storage.lazy::<u32>(3 * LEN, |_| Err(Error::new(ErrorKind::Io, "broken")))?;
    // The set fills the budget, so the packed replica has to go first.
    let set = (part.unique().overwriting(), broken.shared());
    refused(rig.storage.acquire(set, &rig.stream).wait(), ErrorKind::Io);
    assert!(rig.download(&part)? == values(0));
    Ok(())
}

on_both_drivers!(a_packed_object_that_cannot_leave_a_full_device_is_decoded_there);
fn a_packed_object_that_cannot_leave_a_full_device_is_decoded_there(gpu: &Gpu) -> Result<()> {
    for (has_lowest_tier, overwrites) in [(true, false), (false, false), (true, true)] {
        let rig = Rig::packing(gpu, 4, |it| match has_lowest_tier {
            true => it,
            false => it.pinned_budget(16).host_budget(0).disk_budget(0),
        })?;
        let (part, rest) = (packed_in_place(&rig)?, rig.storage.zeros::<u32>(3 * LEN)?);
        if has_lowest_tier {
            part.set_lowest_tier(Tier::Device);
        }
        let _rest = rest.read(&rig.stream)?;
        if overwrites {
            let mut guard = rig.storage.acquire(part.unique().overwriting(), &rig.stream).wait()?;
            rig.stream.copy_from_host(&values(0), &mut guard)?;
        }
        assert!(rig.download(&part)? == values(0));
        assert_eq!(rig.storage.stats().device.bytes, 4 * PART);
        rig.assert_within_budgets();
    }
    Ok(())
}

on_both_drivers!(the_cpu_decodes_whatever_the_pools_limits);
fn the_cpu_decodes_whatever_the_pools_limits(gpu: &Gpu) -> Result<()> {
    const WORDS: usize = 512 * KIB;
    let (pool, folder) = (DevicePool::new(&gpu.context)?, tempfile::tempdir()?);
    let pinned = PinnedPool::builder(&gpu.context).limit(WORDS * 4).build()?;
    let storage = Storage::builder(&pool, &pinned)
        .host_pool(&HostPool::builder().limit(0).build())
        .device_budget(2 * WORDS * 4)
        .cache_dir(folder.path())
        .build()?;
    let (part, rest) = (storage.insert(&vec![7_u32; WORDS])?, storage.zeros::<u32>(WORDS)?);
    let stream = pool.new_stream()?;
    (0..2).try_for_each(|_| part.read(&stream).map(drop).and_then(|()| part.evict()))?;
    assert!(storage.stats().pinned.bytes < WORDS);
    let _rest = rest.read(&stream)?;
    assert!(stream.download(&part.read(&stream)?)? == vec![7; WORDS]);
    part.evict().and_then(|()| part.persist("key"))
}

/// A part of this size fills one of a pool's chunks.
const CHUNK_WORDS: usize = 512 * KIB;

impl Rig {
    /// A device whose pool has a limit of four large parts.
    fn with_pool_limit(
        gpu: &Gpu,
        set: impl FnOnce(StorageBuilder) -> StorageBuilder,
    ) -> Result<Self> {
        Self::on(gpu, DevicePool::builder(&gpu.context).limit(16 * CHUNK_WORDS).build()?, set)
    }

    /// A large part that only the device has, and a guard on the rest of the pool. With compression
    /// on, the part is only packed.
    fn fill_the_pool(&self, elements: &[u32]) -> Result<(Stored<u32>, DeviceGuard<u32>)> {
        let (part, other) = (self.storage.zeros(CHUNK_WORDS)?, self.storage.insert(&[1_u8; 16])?);
        part.set_lowest_tier(Tier::Device);
        self.stream.copy_from_host(elements, &mut part.write(&self.stream)?)?;
        for _ in 0..3 {
            other.read(&self.stream).map(drop).and_then(|()| other.evict())?;
            part.read(&self.stream)?;
        }
        Ok((part, self.storage.zeros(3 * CHUNK_WORDS)?.read(&self.stream)?))
    }
}

on_both_drivers!(a_packed_object_that_cannot_leave_a_full_pool_is_decoded);
fn a_packed_object_that_cannot_leave_a_full_pool_is_decoded(gpu: &Gpu) -> Result<()> {
    let (expected, limit) = (values(0).repeat(CHUNK_WORDS / LEN), 16 * CHUNK_WORDS);
    for (compression, budget) in [(false, limit), (true, limit), (true, usize::MAX)] {
        let rig = Rig::with_pool_limit(gpu, |it| {
            let it = it.device_budget(budget).compression(compression);
            it.pinned_budget(16).host_budget(0).disk_budget(0)
        })?;
        let (part, _rest) = rig.fill_the_pool(&expected)?;
        let uploaded = rig.uploaded_by(|| rig.download(&part).map(|it| assert!(it == expected)))?;
        assert_eq!(uploaded, if compression { part.bytes() } else { 0 });
        assert_eq!(rig.storage.stats().device.bytes, limit);
        rig.assert_within_budgets();
    }
    Ok(())
}

on_both_drivers!(a_packed_object_that_was_swapped_out_in_vain_keeps_its_value);
fn a_packed_object_that_was_swapped_out_in_vain_keeps_its_value(gpu: &Gpu) -> Result<()> {
    let expected = values(0).repeat(CHUNK_WORDS / LEN);
    for tier in [Tier::Device, Tier::Pinned, Tier::Host, Tier::Disk] {
        let rig = Rig::with_pool_limit(gpu, |it| it)?;
        let (part, rest) = rig.fill_the_pool(&expected)?;
        let in_the_way = rig.stream.alloc::<u8>(256 * KIB)?;
        refused(part.read(&rig.stream), ErrorKind::OutOfMemory);
        assert_eq!(rig.pool.stats().requested_bytes, 3 * part.bytes() + in_the_way.len());
        part.set_lowest_tier(Tier::Disk);
        part.evict_to(tier)?;
        part.persist("key")?;
        assert!(*rig.storage.open::<u32>("key")?.unwrap().read_host()? == expected, "{tier}");
        drop((rest, in_the_way));
        assert!(*part.read_host()? == expected && rig.download(&part)? == expected, "{tier}");
    }
    Ok(())
}
