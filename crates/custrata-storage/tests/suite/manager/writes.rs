//! A write is kept, or it is an error.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use custrata_driver::{
    DeviceBuffer, ErrorKind, Result, Slice, SliceMut, Stream, TextureDescriptor,
};
use custrata_pool::DevicePool;
use custrata_storage::{Storable, StoredValue, Tier, WriteCheck};
use custrata_testkit::{Gpu, on_both_drivers};

use super::acquiring::await_a_waiter;
use super::futures::drive;
use super::{LEN, PART, Rig, pattern, refused};

/// A value whose every part can change through `&self`.
struct Table {
    rows: Mutex<DeviceBuffer<u32>>,
    edition: AtomicU32,
}

impl Storable for Table {
    type Layout = u32;

    fn layout(&self) -> u32 {
        self.edition.load(Ordering::Relaxed)
    }

    fn size(&self) -> usize {
        PART
    }

    fn save(&self, stream: &Stream, bytes: SliceMut<'_, u8>) -> Result<()> {
        stream.copy(&*self.rows.lock().unwrap(), &mut bytes.cast::<u32>()?)
    }

    fn load(&edition: &u32, stream: &Stream, bytes: Slice<'_, u8>) -> Result<Self> {
        let mut rows = stream.alloc(LEN)?;
        stream.copy(&bytes.cast::<u32>()?, &mut rows)?;
        Ok(Self { rows: rows.into(), edition: edition.into() })
    }
}

impl Rig {
    fn table(&self) -> Result<StoredValue<Table>> {
        let table = Table { rows: self.stream.zeros(LEN)?.into(), edition: 0.into() };
        Ok(self.storage.adopt_value(table)?)
    }
}

fn first_row(table: &StoredValue<Table>, stream: &Stream) -> Result<u32> {
    Ok(stream.download(&*table.read(stream)?.rows.lock().unwrap())?[0])
}

on_both_drivers!(any_change_through_a_shared_value_guard_is_kept);
fn any_change_through_a_shared_value_guard_is_kept(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 1)?;
    let (table, stream) = (rig.table()?, &rig.stream);
    for (round, tier) in (1..).zip([Tier::Pinned, Tier::Pinned, Tier::Host, Tier::Disk]) {
        stream.fill(&mut *table.read(stream)?.rows.lock().unwrap(), round)?;
        table.evict_to(tier)?;
        assert_eq!(first_row(&table, stream)?, round);

        *table.read(stream)?.rows.lock().unwrap() = stream.upload(&pattern(10 * round))?;
        table.read(stream)?.edition.store(round, Ordering::Relaxed);
        table.evict()?;
        assert_eq!((first_row(&table, stream)?, table.read(stream)?.layout()), (10 * round, round));
    }
    Ok(())
}

on_both_drivers!(a_frozen_value_is_saved_once);
fn a_frozen_value_is_saved_once(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 1)?;
    let table = rig.table()?;
    table.freeze();
    (0..3).try_for_each(|_| first_row(&table, &rig.stream).and_then(|_| table.evict()))?;
    assert_eq!(rig.storage.stats().device.bytes_out, PART as u64);
    Ok(())
}

on_both_drivers!(a_value_is_lent_on_two_devices_at_once_only_if_it_is_frozen);
fn a_value_is_lent_on_two_devices_at_once_only_if_it_is_frozen(gpu: &Gpu) -> Result<()> {
    let Some(context) = gpu.second_context()? else { return Ok(()) };
    let (rig, pool) = (Rig::new(gpu, 1)?, DevicePool::new(&context)?);
    let (table, there) = (rig.table()?, pool.new_stream()?);
    rig.storage.add_device(&pool, PART)?;
    let here = table.read(&rig.stream)?;
    assert!(refused(table.read(&there), ErrorKind::Busy).to_string().contains("`freeze`"));
    table.prefetch(&there)?;
    rig.stream.fill(&mut *here.rows.lock().unwrap(), 3)?;
    drop(here);
    assert_eq!(first_row(&table, &there)?, 3);
    there.fill(&mut *table.read(&there)?.rows.lock().unwrap(), 4)?;
    table.freeze();
    let _there = table.read(&there)?;
    assert_eq!(first_row(&table, &rig.stream)?, 4);
    Ok(())
}

on_both_drivers!(a_graph_keeps_a_value_on_the_device);
fn a_graph_keeps_a_value_on_the_device(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 1)?;
    let (table, other) = (rig.table()?, rig.storage.zeros::<u32>(LEN)?);
    let guard = table.write(&rig.stream)?;
    let graph = rig.stream.capture(|stream| stream.fill(&mut *guard.rows.lock().unwrap(), 7))?;
    drop(guard);
    refused(other.read(&rig.stream), ErrorKind::OutOfMemory);
    refused(table.evict(), ErrorKind::Busy);
    rig.stream.replay(&graph)?;
    drive(rig.storage.acquire(other.shared(), &rig.stream), || {
        await_a_waiter(&rig.storage);
        drop(graph);
    })?;
    assert_eq!(first_row(&table, &rig.stream)?, 7);
    Ok(())
}

on_both_drivers!(a_graph_on_a_second_device_refuses_to_read_a_stale_replica);
fn a_graph_on_a_second_device_refuses_to_read_a_stale_replica(gpu: &Gpu) -> Result<()> {
    let Some(context) = gpu.second_context()? else { return Ok(()) };
    let (rig, pool) = (Rig::new(gpu, 1)?, DevicePool::new(&context)?);
    let (part, there) = (rig.storage.insert(&pattern(0))?, pool.new_stream()?);
    rig.storage.add_device(&pool, PART)?;
    let mut out = there.zeros(LEN)?;
    let mut guard = part.write(&rig.stream)?;
    let writer = rig.stream.capture(|stream| rig.kernels.increase(stream, &mut guard, 1))?;
    drop(guard);
    for replays in 0..2 {
        let guard = part.read(&there)?;
        let reader = there.capture(|stream| stream.copy(&guard, &mut out))?;
        drop(guard);
        there.replay(&reader)?;
        assert!(there.download(&out)? == pattern(replays));
        rig.stream.replay(&writer)?;
        assert!(
            refused(there.replay(&reader), ErrorKind::NotAllowed).to_string().contains("again")
        );
    }
    Ok(())
}

on_both_drivers!(a_host_reader_does_not_wait_for_its_own_outdated_guard);
fn a_host_reader_does_not_wait_for_its_own_outdated_guard(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 1)?;
    let part = rig.storage.insert(&pattern(0))?;
    let graph = rig.stream.capture(|it| rig.kernels.increase(it, &mut part.write(it)?, 1))?;
    let before = part.read_host()?;
    rig.stream.replay(&graph)?;
    assert!(*part.read_host()? == pattern(1) && *before == pattern(0));
    drop(before);
    assert_eq!(rig.storage.stats().pinned.bytes, PART);
    Ok(())
}

on_both_drivers!(an_array_that_a_texture_or_a_surface_reaches_is_handed_back);
fn an_array_that_a_texture_or_a_surface_reaches_is_handed_back(gpu: &Gpu) -> Result<()> {
    let rig = Rig::with(gpu, |builder| builder)?;
    let mut array = rig.stream.upload_array(&pattern(0), [32, 32])?;
    let objects: [Box<dyn Send>; 2] =
        [Box::new(array.surface()?), Box::new(array.texture(&TextureDescriptor::new())?)];
    for object in objects {
        let refusal = rig.storage.adopt_array(array).unwrap_err();
        assert_eq!(refusal.error().kind(), ErrorKind::Busy);
        array = refusal.into_inner();
        drop(object);
    }
    Ok(rig.storage.adopt_array(array).map(drop)?)
}

on_both_drivers!(after_a_flush_the_key_holds_the_object);
fn after_a_flush_the_key_holds_the_object(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 1)?;
    let (storage, parts) = (&rig.storage, rig.parts(2)?);
    parts[0].persist("key")?;
    let changes: [&dyn Fn() -> Result<()>; 4] = [
        &|| parts[1].persist("key"),
        &|| storage.remove("key").map(drop),
        &|| parts[0].evict_to(Tier::Disk).and(parts[1].persist("key")),
        &|| parts[0].read_host().and_then(|_| Ok(std::fs::remove_dir_all(rig.folder.path())?)),
    ];
    for change in changes {
        change().and_then(|()| parts[0].flush())?;
        assert!(*storage.open::<u32>("key")?.unwrap().read_host()? == pattern(0));
    }
    parts[0].evict_to(Tier::Disk)?;
    std::fs::remove_dir_all(rig.folder.path())?;
    refused(parts[0].flush(), ErrorKind::NotFound);
    Ok(())
}

on_both_drivers!(what_a_loader_or_a_fill_leaves_out_is_zeros);
fn what_a_loader_or_a_fill_leaves_out_is_zeros(gpu: &Gpu) -> Result<()> {
    let first_only = |elements: &mut [u32]| {
        elements[0] = 5;
        Ok(())
    };
    for budgets in [[1, 1, 0], [1, 0, 1], [1, 0, 0]] {
        let (rig, mut expected) = (Rig::tiered(gpu, budgets)?, vec![0; LEN]);
        first_only(&mut expected)?;
        rig.download(&rig.storage.lazy(LEN, super::loading(pattern(1)))?)?;
        assert!(rig.download(&rig.storage.lazy(LEN, first_only)?)? == expected);
        if budgets != [1, 0, 0] {
            drop(rig.parts(1)?);
            assert!(rig.download(&rig.storage.insert_with(LEN, first_only)?)? == expected);
        }
    }
    Ok(())
}

struct Answer(bool);

impl WriteCheck for Answer {
    fn poll(&self) -> Option<bool> {
        Some(self.0)
    }

    fn wait(&self) -> bool {
        self.0
    }
}

on_both_drivers!(only_a_suspected_write_that_was_made_is_written_back);
fn only_a_suspected_write_that_was_made_is_written_back(gpu: &Gpu) -> Result<()> {
    for (was_written, written_back) in [(false, 0), (true, 3)] {
        let rig = Rig::new(gpu, 1)?;
        let parts = rig.parts(2)?;
        parts[0].persist("key")?;
        let rely: [&dyn Fn() -> Result<()>; 3] =
            [&|| parts[0].read_host().map(drop), &|| parts[0].flush(), &|| {
                parts[1].read(&rig.stream).map(drop)
            }];
        for rely in rely {
            parts[0].pin(&rig.stream)?.mark_dirty_if(Arc::new(Answer(was_written)));
            rely()?;
        }
        let flushes = u64::from(was_written);
        let stats = rig.storage.stats();
        assert_eq!(stats.device.bytes_out, written_back * PART as u64);
        assert_eq!(stats.disk.bytes_in, (1 + flushes) * PART as u64);
    }
    Ok(())
}

on_both_drivers!(suspected_writes_in_two_places_at_once_are_an_error);
fn suspected_writes_in_two_places_at_once_are_an_error(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 1)?;
    let part = rig.storage.insert(&pattern(0))?;
    let pin = part.pin(&rig.stream)?;
    part.write_host()?[0] = 1;
    pin.mark_dirty_if(Arc::new(Answer(true)));
    assert!(refused(part.read_host(), ErrorKind::InvalidInput).to_string().contains("one place"));
    part.read_host().map(drop)
}
