//! The disk tier under the manager: policies, persistence, and a disk that misbehaves.

use std::fs;
use std::path::{Path, PathBuf};
use std::thread;

use custrata_driver::{ErrorKind, Result};
use custrata_storage::TypeTag;
use custrata_storage::disk::{CHUNK, Fault, FaultHook, Operation, Options};
use custrata_storage::{DiskFull, Tier};
use custrata_testkit::{Gpu, KIB, MIB, on_both_drivers};

use super::{LEN, PART, Rig, assert_patterns, pattern, pattern_of, refused};

pub(super) fn spill_files(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let within = |path: PathBuf| if path.is_dir() { spill_files(&path) } else { vec![path] };
    entries.flat_map(within).filter(|path| path.extension() == Some("spill".as_ref())).collect()
}

fn with_faults(decide: impl Fn(Operation) -> Option<Fault> + Send + Sync + 'static) -> Options {
    Options { faults: Some(FaultHook::new(decide)), ..Options::default() }
}

on_both_drivers!(a_file_is_written_once_for_each_value_and_goes_with_its_object);
fn a_file_is_written_once_for_each_value_and_goes_with_its_object(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 1)?;
    let part = rig.storage.insert(&pattern(0))?;
    for value in 1..=2 {
        rig.increase(&part, 1)?;
        super::eventually(|| spill_files(rig.folder.path()).is_empty());
        for _ in 0..2 {
            part.evict_to(Tier::Disk)?;
            assert!(rig.download(&part)? == pattern(value));
        }
        assert_eq!(rig.storage.stats().disk.bytes_in, u64::from(value) * PART as u64);
    }
    assert_eq!(spill_files(rig.folder.path()).len(), 1);
    drop(part);
    super::eventually(|| rig.storage.stats().disk.bytes == 0);
    assert_eq!(spill_files(rig.folder.path()).len(), 0);
    Ok(())
}

on_both_drivers!(a_full_disk_gives_up_spare_files_but_not_an_immutable_objects);
fn a_full_disk_gives_up_spare_files_but_not_an_immutable_objects(gpu: &Gpu) -> Result<()> {
    let rig = Rig::with(gpu, |builder| builder.disk_budget(2 * PART))?;
    let parts = rig.parts(3)?;
    parts[0].freeze();
    refused(parts[0].write(&rig.stream), ErrorKind::NotAllowed);
    refused(parts[0].write_host(), ErrorKind::NotAllowed);
    for part in [0, 1, 2, 1, 2, 0].map(|i| &parts[i]) {
        part.evict_to(Tier::Disk)?;
        drop(part.read_host()?);
        assert!(parts[0].is_in(Tier::Disk));
    }
    assert_eq!(rig.storage.stats().disk.bytes_in, 5 * PART as u64);
    rig.assert_within_budgets();
    assert_patterns(&parts, 0)
}

on_both_drivers!(a_spill_that_finds_the_disk_full_loses_nothing_and_works_later);
fn a_spill_that_finds_the_disk_full_loses_nothing_and_works_later(gpu: &Gpu) -> Result<()> {
    let rig = Rig::with(gpu, |builder| {
        builder.disk_budget(10 * PART).pinned_budget(4 * PART).host_budget(0)
    })?;
    let insert = |i| rig.storage.insert(&pattern_of(i, 4 * LEN));
    let mut parts = (0..3).map(insert).collect::<Result<Vec<_>>>()?;
    for error in [parts[2].evict_to(Tier::Disk).err(), insert(3).err()].map(Option::unwrap) {
        let (full, text) = (error.detail::<DiskFull>().unwrap(), error.to_string());
        assert!(
            full.asked_bytes() >= 4 * PART as u64 && text.contains(full.folder().to_str().unwrap())
        );
    }
    assert_eq!((parts[2].tier(), rig.storage.stats().disk.bytes), (Some(Tier::Pinned), 8 * PART));
    let sizes = spill_files(rig.folder.path()).into_iter().map(|it| it.metadata().unwrap().len());
    assert_eq!(sizes.sum::<u64>(), 8 * PART as u64);
    for (i, part) in (0..).zip(&parts) {
        assert!(rig.download(part)? == pattern_of(i, 4 * LEN));
    }
    parts.swap_remove(0);
    parts[0].evict_to(Tier::Disk)?;
    assert!(*parts[0].read_host()? == pattern_of(2, 4 * LEN));
    Ok(())
}

on_both_drivers!(a_write_that_fails_part_way_leaves_the_object_and_no_file);
fn a_write_that_fails_part_way_leaves_the_object_and_no_file(gpu: &Gpu) -> Result<()> {
    let writes = std::sync::atomic::AtomicU32::new(0);
    let options = with_faults(move |operation| {
        let is_second = matches!(operation, Operation::Write { .. })
            && writes.fetch_add(1, std::sync::atomic::Ordering::Relaxed) == 1;
        is_second.then_some(Fault::Errno(libc::ENOSPC))
    });
    let rig = Rig::with(gpu, |builder| builder.disk_options(options).staging_piece(CHUNK))?;
    let part = rig.storage.adopt(rig.stream.upload(&pattern_of(0, 160 * KIB))?)?;
    assert!(
        refused(part.evict_to(Tier::Disk), ErrorKind::OutOfMemory).detail::<DiskFull>().is_some()
    );
    assert_eq!(part.tier(), Some(Tier::Device));
    super::eventually(|| spill_files(rig.folder.path()).is_empty());
    part.evict_to(Tier::Disk)?;
    assert_patterns(&[part], 0)
}

on_both_drivers!(refused_direct_io_falls_back_and_says_so);
fn refused_direct_io_falls_back_and_says_so(gpu: &Gpu) -> Result<()> {
    for refused in [Operation::Open { direct: true }, Operation::Write { direct: true }] {
        let options = with_faults(move |it| (it == refused).then_some(Fault::Errno(libc::EINVAL)));
        let rig = Rig::with(gpu, |builder| builder.disk_options(options))?;
        for len in [1, 4097, MIB] {
            let bytes = Vec::from_iter(b"custrata!".iter().copied().cycle().take(len));
            let stored = rig.storage.insert(&bytes)?;
            stored.evict_to(Tier::Disk)?;
            assert!(rig.stream.download(&stored.read(&rig.stream)?)? == bytes);
        }
        assert!(!rig.storage.uses_direct_io());
    }
    Ok(())
}

on_both_drivers!(sixteen_threads_spill_and_reload_through_four_staging_buffers);
fn sixteen_threads_spill_and_reload_through_four_staging_buffers(gpu: &Gpu) -> Result<()> {
    let rig =
        Rig::with(gpu, |builder| builder.pinned_budget(0).host_budget(0).staging_piece(CHUNK))?;
    let (values, all_ready) = (pattern_of(0, 2 * CHUNK / 4 + 1), std::sync::Barrier::new(16));
    let work = |first: usize| {
        let stream = rig.pool.new_stream()?;
        let part = rig.storage.adopt(stream.upload(&values[first..])?)?;
        all_ready.wait();
        part.evict()?;
        assert_eq!(part.tier(), Some(Tier::Disk));
        stream.download(&part.read(&stream)?).map(|back| assert!(back == values[first..]))
    };
    thread::scope(|scope| {
        let threads = Vec::from_iter((0..16).map(|first| scope.spawn(move || work(first))));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}

on_both_drivers!(a_damaged_file_fails_its_own_object_and_no_other);
fn a_damaged_file_fails_its_own_object_and_no_other(gpu: &Gpu) -> Result<()> {
    type Damage = fn(&Path) -> std::io::Result<()>;
    let cases: [(Damage, _); 3] = [
        (|file| fs::write(file, [1; PART]), ErrorKind::Corrupt),
        (|file| fs::write(file, []), ErrorKind::Corrupt),
        (|file| fs::remove_file(file), ErrorKind::NotFound),
    ];
    for (damage, kind) in cases {
        let rig = Rig::tiered(gpu, [2, 3, 0])?;
        let mut parts = rig.parts(3)?;
        parts[2].evict_to(Tier::Disk)?;
        damage(&spill_files(rig.folder.path())[0])?;
        assert!(refused(parts[2].read_host(), kind).to_string().contains("object 3"));
        let scan = rig.storage.scan(&parts, &rig.stream).passes(2);
        let failures = Vec::from_iter(scan.map(|part| part.err().map(|error| error.kind())));
        assert_eq!(failures, [None, None, Some(kind)].repeat(2));
        parts.pop();
        assert_patterns(&parts, 0)?;
    }
    Ok(())
}

on_both_drivers!(a_key_holds_the_last_flushed_value_after_a_restart);
fn a_key_holds_the_last_flushed_value_after_a_restart(gpu: &Gpu) -> Result<()> {
    const KEY: &str = "../weights/ä\n1";
    let folder = tempfile::tempdir()?;
    let start = || Rig::with(gpu, |builder| builder.cache_dir(folder.path()));
    let rig = start()?;
    let part = rig.storage.insert(&pattern(0))?;
    refused(part.flush(), ErrorKind::InvalidInput);
    part.persist(KEY)?;
    rig.increase(&part, 1)?;
    part.flush().and(part.flush())?;
    assert_eq!(rig.storage.stats().disk.bytes_in, 2 * PART as u64);
    rig.increase(&part, 1)?;
    part.evict_to(Tier::Disk)?;
    rig.storage.zeros::<u8>(3)?.persist("zeros")?;
    drop((part, rig));

    let rig = start()?;
    assert_eq!(rig.storage.keys()?, [KEY, "zeros"]);
    assert!(rig.storage.open::<u32>("other")?.is_none());
    refused(rig.storage.open::<u64>(KEY), ErrorKind::InvalidInput);
    assert_eq!(*rig.storage.open::<u8>("zeros")?.unwrap().read_host()?, [0; 3]);
    let (old, new) = (rig.storage.open(KEY)?.unwrap(), rig.storage.open(KEY)?.unwrap());
    assert_eq!((old.len(), old.tier()), (LEN, Some(Tier::Disk)));

    rig.increase(&new, 5)?;
    new.evict_to(Tier::Disk).and(new.flush())?;
    assert!(rig.download(&rig.storage.open(KEY)?.unwrap())? == pattern(6));
    assert!(rig.storage.remove(KEY)? && rig.storage.open::<u32>(KEY)?.is_none());
    assert!(rig.download(&old)? == pattern(1));
    Ok(())
}

on_both_drivers!(isolated a_forked_child_drops_a_storage_and_harms_nothing);
fn a_forked_child_drops_a_storage_and_harms_nothing(gpu: &Gpu) -> Result<()> {
    let rig = Rig::tiered(gpu, [2, 1, 1])?;
    let parts = rig.parts(5)?;
    rig.storage.scan_mut(&parts, &rig.stream).try_for_each(|part| part.map(drop))?;
    let held = (parts[0].read(&rig.stream)?, parts[0].pin(&rig.stream)?);
    // SAFETY: the child only drops handles, and leaves by `_exit`.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let is_refused = parts[1].read_host().is_err_and(|it| it.kind() == ErrorKind::ShutDown);
        let Rig { storage, stream, pool, .. } = rig;
        drop((held, parts, storage, stream, pool));
        // SAFETY: it takes an integer.
        unsafe { libc::_exit((!is_refused).into()) };
    }
    let mut status = -1;
    // SAFETY: `status` is a live integer.
    assert_eq!((unsafe { libc::waitpid(child, &raw mut status, 0) }, status), (child, 0));
    assert_patterns(&parts, 0)
}

on_both_drivers!(a_shape_in_the_tag_is_ignored_and_kept);
fn a_shape_in_the_tag_is_ignored_and_kept(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 1)?;
    let storage = &rig.storage;
    let tag = TypeTag { element_size: 4, name: "f32[2,3]".into() };
    let persist = |len| storage.persist_all_bytes([("grid", &storage.zeros(len)?, tag.clone())]);
    refused(persist(23), ErrorKind::InvalidInput);
    persist(24)?;
    refused(storage.open::<i32>("grid"), ErrorKind::InvalidInput);
    let grid = storage.open::<f32>("grid")?.unwrap();
    grid.write_host()?[5] = 1.0;
    grid.flush()?;
    let (bytes, found) = storage.open_bytes("grid")?.unwrap();
    assert_eq!((&bytes.read_host()?[20..], found), (&1.0_f32.to_le_bytes()[..], tag));
    Ok(())
}
