//! Writing, reading, keys and the quota.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use custrata_driver::ErrorKind;
use custrata_storage::disk::{CHUNK, DiskFull};

use super::*;

#[test]
fn any_length_and_alignment_reads_back() -> Result<()> {
    let (_root, folder) = new_folder()?;
    let mut memory = Vec::new();
    for len in [0, 1, 4096, 4097, 65_537, CHUNK, CHUNK + ALIGN, 2 * CHUNK - 1, 4 * MIB + 5] {
        for skew in [0, 1] {
            let bytes = pattern(len, len);
            let source = placed(&mut memory, skew, len);
            source.copy_from_slice(&bytes);
            for blob in [spill(&folder, source)?, put(&folder, "key", source)?] {
                let target = placed(&mut memory, skew, len);
                blob.read_at(0, target)?;
                assert!(*target == bytes, "{len} bytes, {skew} past alignment");
            }
        }
    }
    Ok(())
}

#[test]
fn any_range_reads_back() -> Result<()> {
    let (_root, folder) = new_folder()?;
    let bytes = pattern(1, 2 * CHUNK + 5000);
    let blob = put(&folder, "key", &bytes)?;
    let edges = [0, 1, ALIGN, CHUNK, CHUNK + 1, 2 * CHUNK, 2 * CHUNK + ALIGN, bytes.len()];
    let mut memory = Vec::new();
    for (index, &start) in edges.iter().enumerate() {
        for &end in &edges[index..] {
            let target = placed(&mut memory, 0, end - start);
            blob.read_at(start, target)?;
            assert!(*target == bytes[start..end], "{start}..{end}");
        }
    }
    for offset in [bytes.len(), usize::MAX] {
        assert_eq!(blob.read_at(offset, &mut [0]).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    Ok(())
}

#[test]
fn threads_write_chunks_in_any_order() -> Result<()> {
    let (_root, folder) = new_folder()?;
    let bytes = pattern(2, 5 * CHUNK + 17);
    let writer = folder.create("parts", bytes.len())?;
    thread::scope(|scope| {
        for (index, chunk) in bytes.chunks(CHUNK).enumerate().rev() {
            let writer = &writer;
            scope.spawn(move || writer.write_at(index * CHUNK, chunk).unwrap());
        }
    });
    assert!(read(&writer.finish()?)? == bytes);
    Ok(())
}

#[test]
fn long_reads_from_several_threads_all_wait_for_the_disk_at_once() -> Result<()> {
    let (root, waiting) = (folder_in_memory()?, AtomicUsize::new(0));
    let faults = Some(FaultHook::new(move |operation| {
        if matches!(operation, Operation::Read { .. }) {
            waiting.fetch_add(1, Relaxed);
            eventually(|| waiting.load(Relaxed) >= 5 * 4);
        }
        None
    }));
    let folder = Folder::open(root.path(), Options { threads: 4, faults, ..Options::default() })?;
    let bytes = pattern(4, 5 * MIB);
    let blob = spill(&folder, &bytes)?;
    thread::scope(|scope| {
        for _ in 0..5 {
            scope.spawn(|| assert!(read(&blob).unwrap() == bytes));
        }
    });
    Ok(())
}

#[test]
fn an_incomplete_write_is_refused_and_leaves_the_old_value() -> Result<()> {
    let (root, folder) = new_folder()?;
    put(&folder, "key", b"old")?;
    let writer = folder.create_persistent("key", CHUNK + 1, TypeTag::default())?;
    for (offset, len) in [(1, CHUNK), (0, 5), (CHUNK, 2), (2 * CHUNK, 0), (usize::MAX, 2)] {
        let refused = writer.write_at(offset, &vec![0; len]).unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::InvalidInput, "{len} bytes at {offset}");
    }
    writer.write_at(CHUNK, &[1])?;
    assert_eq!(writer.finish().unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(value(&folder, "key")?.unwrap(), b"old");
    folder.finish_deletions();
    assert!(files(root.path(), "spill").is_empty());
    Ok(())
}

#[test]
fn a_temporary_file_goes_with_its_handle_which_may_outlive_the_folder() -> Result<()> {
    let (root, folder) = new_folder()?;
    let (first, second) = (spill(&folder, b"first")?, spill(&folder, b"second")?);
    drop(first);
    folder.finish_deletions();
    drop(folder);
    assert_eq!(files(root.path(), "spill").len(), 1);
    assert_eq!(read(&second)?, b"second");
    drop(second);
    assert_eq!(tree(root.path()), [] as [PathBuf; 0]);
    Ok(())
}

#[test]
fn any_text_is_a_key_and_survives_reopening() -> Result<()> {
    let outer = folder_in_memory()?;
    let path = outer.path().join("made/on demand");
    let longest = "k".repeat(64 << 10);
    let mut keys = ["", ".", "../../up", "/etc/x", "a\0b", "A", "a", "ключ 🔑\n", &longest];
    keys.sort_unstable();
    let tag = TypeTag { element_size: 4, name: "f32".into() };
    let folder = Folder::open(&path, Options::default())?;
    for key in keys {
        let writer = folder.create_persistent(key, key.len(), tag.clone())?;
        writer.write_at(0, key.as_bytes())?;
        writer.finish()?;
    }
    drop(folder);
    assert_eq!(tree(outer.path()).len(), 2 + keys.len());

    let folder = Folder::open(&path, Options::default())?;
    assert_eq!(folder.keys()?, keys);
    for key in keys {
        let blob = folder.get(key)?.unwrap();
        assert_eq!((blob.key(), blob.tag()), (Some(key), Some(&tag)));
        assert_eq!(read(&blob)?, key.as_bytes());
        assert!(folder.remove(key)? && !folder.remove(key)? && folder.get(key)?.is_none());
    }
    folder.finish_deletions();
    assert_eq!(folder.used(), 0);
    Ok(())
}

#[test]
fn what_is_past_the_limits_is_refused() -> Result<()> {
    let (_root, folder) = new_folder()?;
    let long = "k".repeat((64 << 10) + 1);
    for error in [
        folder.create_persistent(&long, 1, TypeTag::default()).unwrap_err(),
        folder
            .create_persistent("key", 1, TypeTag { element_size: 1, name: long.clone() })
            .unwrap_err(),
        folder.get(&long).unwrap_err(),
        folder.create("huge", usize::MAX).unwrap_err(),
    ] {
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains("the limit is") && error.to_string().len() < 500);
    }
    Ok(())
}

#[test]
fn a_handle_keeps_its_value_when_its_key_is_replaced_or_removed() -> Result<()> {
    for links_work in [true, false] {
        let root = tempfile::tempdir()?;
        let folder = open_with_faults(root.path(), move |operation| {
            (operation == Operation::Link && !links_work).then_some(Fault::Errno(libc::EPERM))
        })?;
        let written = put(&folder, "key", b"one")?;
        let opened = folder.get("key")?.unwrap();
        let replacement = put(&folder, "key", b"three")?;
        assert_eq!(value(&folder, "key")?.unwrap(), b"three");
        folder.remove("key")?;
        assert_eq!([read(&written)?, read(&opened)?], [b"one", b"one"]);
        assert_eq!(read(&replacement)?, b"three");
        folder.finish_deletions();
        assert_eq!(folder.used(), 2 * 8192, "each file counts once, while it is held");
    }
    Ok(())
}

#[test]
fn handles_hold_no_descriptors() -> Result<()> {
    let root = folder_in_memory()?;
    let folder = Folder::open(root.path(), Options::default())?;
    let mut blobs = Vec::new();
    for index in 0..200 {
        let key = index.to_string();
        blobs.extend([spill(&folder, b"x")?, put(&folder, &key, b"x")?]);
        blobs.extend(folder.get(&key)?);
    }
    assert!(blobs.iter().all(|blob| read(blob).unwrap() == b"x"));
    let targets = fs::read_dir("/proc/self/fd")?.flatten().flat_map(|fd| fs::read_link(fd.path()));
    assert_eq!(targets.filter(|path| path.starts_with(root.path())).count(), 1, "just the lock");
    Ok(())
}

#[test]
fn files_and_folders_are_private() -> Result<()> {
    let outer = tempfile::tempdir()?;
    let folder = Folder::open(&outer.path().join("a/b"), Options::default())?;
    let _held = (spill(&folder, b"x")?, put(&folder, "key", b"x")?);
    for path in tree(outer.path()) {
        let mode = fs::metadata(&path)?.permissions().mode() & 0o777;
        assert_eq!(mode, if path.is_dir() { 0o700 } else { 0o600 }, "{path:?}");
    }
    Ok(())
}

#[test]
fn a_path_that_is_a_file_is_refused_and_kept() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let error = Folder::open(file.path(), Options::default()).unwrap_err().to_string();
    assert!(error.contains(file.path().to_str().unwrap()) && error.contains("Not a directory"));
    assert!(file.path().is_file());
    Ok(())
}

#[test]
fn the_quota_refuses_with_the_sizes_and_a_retry_works() -> Result<()> {
    let root = tempfile::tempdir()?;
    let quota = 10 * CHUNK as u64;
    let folder = Folder::open(root.path(), Options { quota, ..Options::default() })?;
    let bytes = pattern(3, 4 * CHUNK);
    let (first, _second) = (spill(&folder, &bytes)?, spill(&folder, &bytes)?);
    let error = spill(&folder, &bytes).unwrap_err();
    let full = error.detail::<DiskFull>().unwrap();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert_eq!(
        (full.folder(), full.asked_bytes(), full.quota()),
        (root.path(), 1 << 20, Some(quota))
    );
    drop(first);
    assert!(read(&spill(&folder, &bytes)?)? == bytes);
    folder.finish_deletions();
    assert_eq!((folder.used(), folder.peak()), (1 << 20, 2 << 20));
    Ok(())
}

#[test]
fn the_quota_counts_persistent_objects_until_anyone_removes_them() -> Result<()> {
    let (root, other) = new_folder()?;
    put(&other, "key", &[1; 8192])?;
    let folder = Folder::open(root.path(), Options { quota: 12_288, ..Options::default() })?;
    assert_eq!(spill(&folder, b"x").unwrap_err().kind(), ErrorKind::OutOfMemory);
    other.remove("key")?;
    spill(&folder, &[1; 12_288])?;
    Ok(())
}

#[test]
fn a_refusal_lists_the_folder_only_if_it_has_changed() -> Result<()> {
    let outer = folder_in_memory()?;
    let (root, link) = (outer.path().join("store"), outer.path().join("link"));
    let other = Folder::open(&root, Options::default())?;
    symlink(&root, &link)?;
    (0..50).try_for_each(|key| put(&other, &key.to_string(), &[1; 8192]).map(drop))?;

    let calls = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&calls);
    let faults = Some(FaultHook::new(move |_| {
        counter.fetch_add(1, Relaxed);
        None
    }));
    let folder =
        Folder::open(&link, Options { quota: other.used(), faults, ..Options::default() })?;
    let mut held = Vec::new();
    let changes: [&dyn Fn() -> Result<()>; 3] =
        [&|| other.remove("0").map(drop), &|| put(&other, "1", b"shorter").map(drop), &|| {
            Ok(fs::remove_dir_all(&root).and_then(|()| fs::create_dir(&root))?)
        }];
    for change in changes {
        while let Ok(blob) = spill(&folder, b"x") {
            held.push(blob);
        }
        eventually(|| {
            let before = calls.load(Relaxed);
            let kinds = [(); 100].map(|()| spill(&folder, b"x").unwrap_err().kind());
            assert_eq!(kinds, [ErrorKind::OutOfMemory; 100]);
            calls.load(Relaxed) - before == 100
        });
        change()?;
        held.push(spill(&folder, b"x")?);
    }
    Ok(())
}
