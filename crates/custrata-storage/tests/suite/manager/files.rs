//! Objects that are ranges of users' files.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::{io, ptr};

use custrata_driver::{ErrorKind, Result};
use custrata_storage::{ElementType, Stored, Tier};
use custrata_testkit::{Gpu, on_both_drivers, run_simulated};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use super::{LEN, PART, Rig, assert_patterns, pattern, pattern_of, refused};

/// No element is aligned in the file.
const HEADER: usize = 3;

impl Rig {
    fn write_file(&self, name: &str, elements: &[u32]) -> Result<PathBuf> {
        let path = self.folder.path().join(name);
        fs::write(&path, [&[0xff; HEADER], bytemuck::cast_slice(elements)].concat())?;
        Ok(path)
    }

    /// A file, and its parts. Part `i` holds `pattern(i)`.
    fn file_parts(&self, count: u32) -> Result<(PathBuf, Vec<Stored<u32>>)> {
        let path = self.write_file("parts.bin", &Vec::from_iter((0..count).flat_map(pattern)))?;
        let file = self.storage.open_file(&path)?;
        let part = |i| file.range((HEADER + i as usize * PART) as u64, LEN);
        Ok((path, (0..count).map(part).collect::<Result<_>>()?))
    }

    fn assert_on_device(&self, parts: &[Stored<u32>]) -> Result<()> {
        for (i, part) in (0..).zip(parts) {
            assert!(self.download(part)? == pattern(i), "part {i}");
        }
        Ok(())
    }

    fn bytes_below_the_device(&self) -> [usize; 3] {
        let stats = self.storage.stats();
        [stats.pinned, stats.host, stats.disk].map(|tier| tier.peak_bytes)
    }
}

on_both_drivers!(a_range_takes_no_memory_until_it_is_acquired_and_is_dropped_on_eviction);
fn a_range_takes_no_memory_until_it_is_acquired_and_is_dropped_on_eviction(
    gpu: &Gpu,
) -> Result<()> {
    let rig = Rig::new(gpu, 2)?;
    let (_, parts) = rig.file_parts(6)?;
    assert_eq!((parts[0].tier(), parts[0].element_type()), (None, Some(ElementType::U32)));
    assert_eq!(rig.storage.stats().device.peak_bytes, 0);
    rig.assert_on_device(&parts)?;
    assert_eq!(rig.bytes_below_the_device(), [0; 3]);
    assert_eq!(rig.storage.stats().uploaded_bytes, 6 * PART as u64);
    assert_patterns(&parts, 0)
}

on_both_drivers!(ranges_that_are_read_again_take_only_the_hosts_free_memory);
fn ranges_that_are_read_again_take_only_the_hosts_free_memory(gpu: &Gpu) -> Result<()> {
    let rig = Rig::tiered(gpu, [1, 3, 2])?;
    let (other, (_, parts)) = (rig.storage.insert(&pattern(9))?, rig.file_parts(8)?);
    (0..4).try_for_each(|_| rig.assert_on_device(&parts))?;
    let stats = rig.storage.stats();
    assert_eq!(rig.bytes_below_the_device(), [3 * PART, 2 * PART, 0]);
    assert_eq!((stats.pinned.evictions, stats.host.evictions), (0, 0));
    assert_eq!(other.tier(), Some(Tier::Pinned));
    Ok(())
}

on_both_drivers!(large_small_and_empty_ranges_arrive_whole_in_one_set);
fn large_small_and_empty_ranges_arrive_whole_in_one_set(gpu: &Gpu) -> Result<()> {
    let rig = Rig::with(gpu, |it| it)?;
    let all = pattern_of(1, 1 << 20);
    let file = rig.storage.open_file(rig.write_file("all.bin", &all)?)?;
    let neighbours = (0..1500).map(|i| i * 7..i * 7 + 7);
    let scattered = (0..40).map(|i| i * 20_011..i * 20_011 + i * 1500);
    let spans = Vec::from_iter(neighbours.chain(scattered).chain([5..all.len(), 9..9]));
    let open = || -> Result<Vec<Stored<u32>>> {
        spans.iter().map(|it| file.range((HEADER + 4 * it.start) as u64, it.len())).collect()
    };
    let set = Vec::from_iter(open()?.iter().map(Stored::shared));
    for (guard, span) in rig.storage.acquire(set, &rig.stream).wait()?.iter().zip(&spans) {
        assert!(rig.stream.download(guard)? == all[span.clone()], "{span:?}");
    }
    for (part, span) in open()?.iter().zip(&spans).rev().take(50) {
        assert!(*part.read_host()? == all[span.clone()], "{span:?}");
    }
    Ok(())
}

on_both_drivers!(a_written_range_is_an_ordinary_object_and_its_file_stays_as_it_was);
fn a_written_range_is_an_ordinary_object_and_its_file_stays_as_it_was(gpu: &Gpu) -> Result<()> {
    let rig = Rig::tiered(gpu, [1, 1, 1])?;
    let (path, parts) = rig.file_parts(5)?;
    let before = fs::read(&path)?;
    parts[4].persist("unwritten")?;
    parts.iter().try_for_each(|part| rig.increase(part, 7))?;
    assert!(fs::read(&path)? == before);
    File::create(&path)?;
    assert!(*rig.storage.open::<u32>("unwritten")?.unwrap().read_host()? == pattern(4));
    assert_patterns(&parts, 7)
}

on_both_drivers!(a_file_that_is_changed_in_place_is_named_and_never_mixed_in);
fn a_file_that_is_changed_in_place_is_named_and_never_mixed_in(gpu: &Gpu) -> Result<()> {
    type Change = fn(&File) -> io::Result<()>;
    let changes: [(Change, _); 3] = [
        (|file| file.set_len(2 * PART as u64), "cut short"),
        (|file| file.write_all_at(&[1], PART as u64 + 9), "changed"),
        (|file| file.write_all_at(&[1], 9 * PART as u64), "changed"),
    ];
    for (change, cause) in changes {
        let rig = Rig::new(gpu, 4)?;
        let (path, parts) = rig.file_parts(3)?;
        rig.assert_on_device(&parts[..1])?;
        change(&File::options().write(true).open(&path)?)?;
        for part in &parts[1..] {
            for outcome in [part.read(&rig.stream).map(drop), part.read_host().map(drop)] {
                let message = refused(outcome, ErrorKind::Corrupt).to_string();
                assert!(message.contains("parts.bin") && message.contains(cause), "{message}");
            }
        }
        rig.assert_on_device(&parts[..1])?;
        assert_eq!(rig.storage.stats().device.bytes, PART);
    }
    Ok(())
}

on_both_drivers!(a_file_that_is_replaced_or_deleted_keeps_serving_its_bytes);
fn a_file_that_is_replaced_or_deleted_keeps_serving_its_bytes(gpu: &Gpu) -> Result<()> {
    let rig = Rig::tiered(gpu, [1, 0, 0])?;
    let (path, parts) = rig.file_parts(3)?;
    fs::rename(rig.write_file("new.bin", &[0; 3 * LEN])?, &path)?;
    rig.assert_on_device(&parts)?;
    fs::remove_file(&path)?;
    rig.assert_on_device(&parts)
}

/// The first page of a file, mapped for writing.
struct Map(*mut u8);

impl Map {
    fn new(file: &File) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address.
        Ok(Self(unsafe { mmap(ptr::null_mut(), 1, access, MapFlags::SHARED, file, 0) }?.cast()))
    }

    fn write(&self, at: u8, byte: u8) {
        // SAFETY: the page is mapped, and no reference points into it.
        unsafe { self.0.wrapping_add(at.into()).write_volatile(byte) };
    }
}

impl Drop for Map {
    fn drop(&mut self) {
        // SAFETY: the page is this map's own.
        unsafe { munmap(self.0.cast(), 1) }.unwrap();
    }
}

fn open_to_write(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).open(path)
}

type PathChange = fn(&Path) -> io::Result<()>;

/// Each moves the inode's change time, and leaves the bytes as they are.
const HARMLESS: [PathChange; 6] = [
    |path| fs::rename(path, path.with_extension("moved")),
    |path| {
        fs::rename(path, path.with_extension("moved"))?;
        fs::rename(path.with_extension("moved"), path)
    },
    |path| {
        fs::hard_link(path, path.with_extension("link"))?;
        fs::remove_file(path.with_extension("link"))
    },
    |path| fs::remove_file(path),
    |path| fs::set_permissions(path, fs::Permissions::from_mode(0o400)),
    |path| fs::set_permissions(path, fs::metadata(path)?.permissions()),
];

on_both_drivers!(a_rewrite_that_keeps_the_size_and_the_modification_time_is_refused);
fn a_rewrite_that_keeps_the_size_and_the_modification_time_is_refused(gpu: &Gpu) -> Result<()> {
    assert_rewrite_is_refused(gpu, |file| file.write_all_at(&[7], 9))
}

/// Not on both drivers: it needs file leases, and a GPU host's sandbox may have none.
#[test]
fn a_rewrite_through_a_map_that_keeps_the_modification_time_is_refused() {
    let rewrite = |file: &File| Map::new(file).map(|map| map.write(9, 7));
    run_simulated(|gpu| assert_rewrite_is_refused(gpu, rewrite));
}

fn assert_rewrite_is_refused(gpu: &Gpu, rewrite: fn(&File) -> io::Result<()>) -> Result<()> {
    let rig = Rig::new(gpu, 4)?;
    for disguise in HARMLESS.into_iter().chain([(|_| Ok(())) as PathChange]) {
        let (path, parts) = rig.file_parts(1)?;
        let (modified, file) = (fs::metadata(&path)?.modified()?, open_to_write(&path)?);
        rewrite(&file)?;
        file.set_modified(modified)?;
        drop(file);
        disguise(&path)?;
        let error = refused(parts[0].read_host(), ErrorKind::Corrupt);
        assert!(error.to_string().contains("changed"), "{error}");
        _ = fs::remove_file(&path);
    }
    Ok(())
}

on_both_drivers!(renames_links_and_permissions_leave_a_file_readable);
fn renames_links_and_permissions_leave_a_file_readable(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 4)?;
    for (change, has_writer) in HARMLESS.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        // A temporary file's writer closes it only after the storage has opened it.
        let writer =
            Some(File::create(rig.folder.path().join("parts.bin"))?).filter(|_| has_writer);
        let (path, parts) = rig.file_parts(2)?;
        drop(writer);
        change(&path)?;
        assert_patterns(&parts, 0)?;
        _ = fs::remove_file(&path);
    }
    Ok(())
}

on_both_drivers!(a_rewritten_file_can_be_opened_again_beside_its_old_objects);
fn a_rewritten_file_can_be_opened_again_beside_its_old_objects(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 4)?;
    let ((_, old), (path, new)) = (rig.file_parts(2)?, rig.file_parts(2)?);
    fs::remove_file(path)?;
    assert_patterns(&new[..1], 0)?;
    refused(old[0].read_host(), ErrorKind::Corrupt);
    drop(old);
    assert_patterns(&new, 0)
}

#[test]
fn a_write_through_a_map_from_before_the_opening_is_refused() {
    run_simulated(write_through_an_older_map);
}

fn write_through_an_older_map(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 1)?;
    // The system's temporary folder may be a tmpfs, whose pages are never clean.
    let file = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR"))?;
    fs::write(&file, [0; 16])?;
    let map = Map::new(file.as_file())?;
    map.write(0, 1);
    let opened = rig.storage.open_file(&file)?;
    assert_eq!(*opened.range::<u8>(0, 2)?.read_host()?, [1, 0]);
    map.write(1, 1);
    refused(opened.range::<u8>(0, 2)?.read_host(), ErrorKind::Corrupt);
    Ok(())
}

on_both_drivers!(a_link_to_a_read_only_file_opens_and_what_is_no_file_is_refused);
fn a_link_to_a_read_only_file_opens_and_what_is_no_file_is_refused(gpu: &Gpu) -> Result<()> {
    let rig = Rig::new(gpu, 1)?;
    let (path, link) = (rig.write_file("blob", &pattern(0))?, rig.folder.path().join("link"));
    fs::set_permissions(&path, fs::Permissions::from_mode(0o444))?;
    symlink("blob", &link)?;
    let file = rig.storage.open_file(&link)?;
    rig.assert_on_device(&[file.range(HEADER as u64, LEN)?])?;
    for offset in [HEADER as u64 + 1, u64::MAX] {
        refused(file.range::<u32>(offset, LEN), ErrorKind::OutOfBounds);
    }
    refused(rig.storage.open_file(rig.folder.path()), ErrorKind::InvalidInput);
    fs::remove_file(&path)?;
    assert!(
        refused(rig.storage.open_file(&link), ErrorKind::NotFound).to_string().contains("link")
    );
    Ok(())
}
