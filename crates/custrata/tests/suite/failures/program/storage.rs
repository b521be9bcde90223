//! Stored objects. However a run ends, each of them is then checked against a plain copy.

use std::collections::HashSet;
use std::fs;
use std::path::Path;

use custrata::pool::{DevicePool, PinnedPool};
use custrata::sim::Simulator;
use custrata::storage::disk::{FaultHook, Options};
use custrata::storage::{Storable, Storage, Stored, Tier};
use custrata::{Context, Device, DeviceBuffer, ErrorKind, KIB, Result, Slice, SliceMut, Stream};
use tempfile::TempDir;

use super::Fixture;

const LEN: usize = 256;

fn pattern(seed: u32, len: usize) -> Vec<u32> {
    let mut values = vec![seed; len];
    values[len - 1] = !seed;
    values
}

/// A storage with room for this many parts of `LEN` in device, pinned and pageable memory.
fn open(
    context: &Context,
    folder: &Path,
    parts: [usize; 3],
    faults: Option<FaultHook>,
) -> Result<Storage> {
    let [device, pinned, host] = parts.map(|parts| parts * LEN * size_of::<u32>());
    // A small limit keeps the pool from clearing huge pages in every run.
    let pinned_pool = ok!(PinnedPool::builder(context).limit(1024 * KIB).build());
    let builder = Storage::builder(&ok!(DevicePool::new(context)), &pinned_pool);
    let builder = builder.device_budget(device).pinned_budget(pinned).host_budget(host);
    let builder = builder.cache_dir(folder).staging_piece(256 * KIB);
    Ok(ok!(builder
        .clone()
        .disk_options(Options { faults: faults.clone(), ..Options::default() })
        .build()))
}

struct ExpectedValues {
    storage: Storage,
    stream: Stream,
    objects: Vec<Stored<u32>>,
    /// What each object holds, by the writes that were accepted.
    values: Vec<Vec<u32>>,
    /// The objects that were ever asked for on the device.
    on_device: HashSet<usize>,
    /// What the key may hold: two things while a change is under way, or if it failed.
    persisted: Vec<Option<Vec<u32>>>,
}

const KEY: &str = "key";

impl ExpectedValues {
    fn add(&mut self, object: Stored<u32>, values: Vec<u32>) {
        self.objects.push(object);
        self.values.push(values);
    }

    fn insert(&mut self, values: Vec<u32>) -> Result<()> {
        let object = ok!(self.storage.insert(&values));
        self.add(object, values);
        Ok(())
    }

    fn write(&mut self, index: usize, value: u32) -> Result<()> {
        self.on_device.insert(index);
        let mut guard = ok!(self.objects[index].write(&self.stream));
        ok!(self.stream.fill(&mut guard.slice_mut(..2)?, value));
        self.values[index][..2].fill(value);
        Ok(())
    }

    fn change_key(
        &mut self,
        to: Option<usize>,
        change: impl Fn(&Self) -> Result<()>,
    ) -> Result<()> {
        self.persisted.push(to.map(|index| self.values[index].clone()));
        ok!(change(self));
        self.persisted.remove(0);
        Ok(())
    }

    /// After a fault, only what had no copy off the device may be lost, and never silently.
    fn audit(&self, has_faulted: bool) {
        let lower = |it: &Stored<u32>| it.is_in(Tier::Host) || it.is_in(Tier::Disk);
        let is_safe = |(index, it)| !has_faulted || !self.on_device.contains(&index) || lower(it);
        let is_safe = Vec::from_iter(self.objects.iter().enumerate().map(is_safe));
        for (index, object) in self.objects.iter().enumerate() {
            match object.read_host() {
                Ok(values) => assert!(*values == self.values[index], "object {index} changed"),
                Err(error) if !is_safe[index] && error.kind() == ErrorKind::DeviceFault => {}
                Err(error) => panic!("object {index} is lost: {error:?}"),
            }
        }
        let stats = self.storage.stats();
        for tier in [stats.device, stats.pinned, stats.host] {
            assert!(tier.peak_bytes <= tier.budget, "{stats:#?}");
        }
    }
}

fn audited(
    fixture: &Fixture,
    parts: [usize; 3],
    work: fn(&mut ExpectedValues) -> Result<()>,
) -> Result<()> {
    let root = TempDir::new_in("/dev/shm").or_else(|_| TempDir::new())?;
    let (folder, injector) = (root.path().join("cache"), &fixture.injector);
    let mut model = ExpectedValues {
        storage: open(&fixture.context, &folder, parts, Some(injector.file_hook()))?,
        stream: ok!(fixture.stream()),
        objects: Vec::new(),
        values: Vec::new(),
        on_device: HashSet::new(),
        persisted: vec![None],
    };
    let outcome = work(&mut model);
    injector.paused(|| model.audit(injector.has_faulted()));
    let persisted = std::mem::take(&mut model.persisted);
    drop(model);
    wait_until_closed(&folder);

    // Open the folder as the next process would. That removes any file whose removal failed.
    let context = Device::new(&Simulator::new().driver(), 0)?.primary_context()?;
    let next = open(&context, &folder, [0, 0, 1024], None)?;
    let value = next.open::<u32>(KEY)?.map(|object| object.read_host().unwrap().to_vec());
    assert!(persisted.contains(&value), "the key holds something else");
    assert_eq!(fs::read_dir(&folder)?.count(), 1 + usize::from(value.is_some()), "a file is left");
    outcome
}

/// A background thread may be the last to release the folder.
fn wait_until_closed(folder: &Path) {
    while custrata::storage::inspect::list(folder).unwrap().in_use.sessions > 0 {
        std::thread::yield_now();
    }
}

pub fn tiers(fixture: &Fixture) -> Result<()> {
    audited(fixture, [2, 1, 1], |model| {
        // The last one never goes to the device.
        (0..6).try_for_each(|seed| model.insert(pattern(seed, LEN)))?;
        model.on_device.extend(0..5);
        let ExpectedValues { storage, stream, objects, values, .. } = model;
        for (index, guard) in storage.scan_mut(&objects[..5], stream).enumerate() {
            let mut scanned = Some(guard);
            let mut guard = ok!(scanned.take().unwrap_or_else(|| objects[index].write(stream)));
            ok!(stream.fill(&mut guard.slice_mut(..2)?, 77));
            values[index][..2].fill(77);
        }
        ok!(objects[4].evict_to(Tier::Disk));
        ok!(objects[3].write_host())[9] = 5;
        values[3][9] = 5;
        let set = || [objects[0].shared(), objects[4].shared()];
        let executor = tokio::runtime::Builder::new_current_thread().build()?;
        let [_, last] = ok!(executor.block_on(storage.acquire(set(), stream).into_future()));
        assert!(ok!(stream.download(&last)) == values[4]);
        Ok(())
    })
}

struct Row(DeviceBuffer<u32>);

impl Storable for Row {
    type Layout = ();

    fn layout(&self) {}

    fn size(&self) -> usize {
        self.0.len() * size_of::<u32>()
    }

    fn save(&self, stream: &Stream, bytes: SliceMut<'_, u8>) -> Result<()> {
        stream.copy(&self.0, &mut bytes.cast()?)
    }

    fn load((): &(), stream: &Stream, bytes: Slice<'_, u8>) -> Result<Self> {
        let saved = bytes.cast()?;
        let mut row = stream.alloc(saved.len())?;
        stream.copy(&saved, &mut row).map(|()| Self(row))
    }
}

pub fn kinds(fixture: &Fixture) -> Result<()> {
    audited(fixture, [4096, 1, 1], |model| {
        let (storage, stream) = (model.storage.clone(), model.stream.clone());
        let load = |values: &mut [u32]| {
            values.copy_from_slice(&pattern(1, LEN));
            Ok(())
        };
        model.add(ok!(storage.lazy(LEN, load)), pattern(1, LEN));
        model.add(ok!(storage.zeros(LEN)), vec![0; LEN]);
        model.on_device.insert(2);
        model.add(ok!(storage.adopt(ok!(stream.upload(&pattern(2, LEN))))), pattern(2, LEN));
        (0..2).try_for_each(|index| model.write(index, 8))?;

        let array = ok!(storage.adopt_array(ok!(stream.upload_array(&[3_u32; 4], [2, 2]))));
        let row = ok!(storage.adopt_value(Row(ok!(stream.upload(&[4; 2])))));
        ok!(array.evict_to(Tier::Disk));
        ok!(row.evict());
        assert_eq!(ok!(stream.download_array(&ok!(array.read(&stream)))), [3; 4]);
        assert_eq!(ok!(stream.download(&ok!(row.read(&stream)).0)), [4; 2]);
        Ok(())
    })
}

pub fn persistence(fixture: &Fixture) -> Result<()> {
    audited(fixture, [128, 0, 128], |model| {
        // Large enough for direct I/O.
        model.insert(pattern(1, 64 * LEN))?;
        model.change_key(Some(0), |model| model.objects[0].persist(KEY))?;
        model.write(0, 2)?;
        model.change_key(Some(0), |model| model.objects[0].flush())?;
        let opened = ok!(model.storage.open(KEY)).expect("the key");
        model.add(opened, model.values[0].clone());
        assert_eq!(ok!(model.storage.keys()), [KEY]);
        model.change_key(None, |model| model.storage.remove(KEY).map(drop))?;
        model.write(1, 3)?;
        model.change_key(Some(1), |model| model.objects[1].persist(KEY))
    })
}
