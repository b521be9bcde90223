//! Files are deleted in the background, and whoever needs their space waits for that.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, RwLock};
use std::time::Duration;
use std::{process, thread};

use custrata_driver::ErrorKind;
use custrata_storage::disk::CHUNK;
use custrata_testkit::{child_process, child_role};

use super::*;

/// Deleting takes long enough here for a test to get ahead of it.
fn slow_to_delete(path: &Path, quota: u64, each: Duration) -> Result<Folder> {
    let faults = FaultHook::new(move |operation| {
        if operation == Operation::Remove {
            thread::sleep(each);
        }
        None
    });
    Folder::open(path, Options { quota, faults: Some(faults), ..Options::default() })
}

fn spills(folder: &Folder, count: usize) -> Result<Vec<Blob>> {
    (0..count).map(|_| spill(folder, b"x")).collect()
}

#[test]
fn a_drop_leaves_all_file_operations_to_the_background_and_files_count_until_then() -> Result<()> {
    let root = folder_in_memory()?;
    let (gate, own_calls) = (Arc::new(RwLock::new(())), Arc::new(AtomicUsize::new(0)));
    let (caller, shared) = (thread::current().id(), (gate.clone(), own_calls.clone()));
    let folder = open_with_faults(root.path(), move |_| {
        match thread::current().id() == caller {
            true => _ = shared.1.fetch_add(1, SeqCst),
            false => drop(shared.0.read()),
        }
        None
    })?;
    let handles = (spills(&folder, 100)?, put(&folder, "key", b"x")?, folder.create("part", 1)?);
    folder.remove("key")?;

    let (closed, calls) = (gate.write(), own_calls.load(SeqCst));
    drop(handles);
    assert_eq!((files(root.path(), "spill").len(), folder.used()), (102, 103 * 4096));
    drop(closed);
    eventually(|| folder.used() == 0);
    assert_eq!((files(root.path(), "spill").len(), own_calls.load(SeqCst)), (0, calls));
    Ok(())
}

#[test]
fn writers_cannot_outrun_the_deletions() -> Result<()> {
    let root = folder_in_memory()?;
    let folder = slow_to_delete(root.path(), u64::MAX, Duration::from_millis(2))?;
    (0..300).try_for_each(|_| spills(&folder, 1).map(drop))?;
    assert!(folder.peak() <= 20 * 4096, "{} files at once", folder.peak() / 4096);
    Ok(())
}

#[test]
fn closing_the_folder_finishes_its_deletions() -> Result<()> {
    let root = folder_in_memory()?;
    let folder = slow_to_delete(root.path(), u64::MAX, Duration::from_millis(5))?;
    drop(spills(&folder, 20)?);
    drop(folder);
    assert_eq!(tree(root.path()), [] as [PathBuf; 0]);
    Ok(())
}

#[test]
fn a_normal_exit_leaves_only_the_keys_however_long_that_takes() -> Result<()> {
    if let Some(path) = child_role() {
        // Longer in all than the five seconds that exit gives a background job.
        let folder = slow_to_delete(path.as_ref(), u64::MAX, Duration::from_millis(100))?;
        drop(spills(&folder, 60)?);
        let _held = (spill(&folder, b"x")?, put(&folder, "key", b"x")?);
        process::exit(0);
    }
    let root = folder_in_memory()?;
    assert!(child_process(root.path().to_str().unwrap()).output()?.status.success());
    assert_eq!(tree(root.path()), [only_file(root.path(), "object")]);
    Ok(())
}

#[test]
fn a_write_at_the_quota_waits_for_deletions() -> Result<()> {
    let (root, quota) = (folder_in_memory()?, 4 * 4096);
    let folder = slow_to_delete(root.path(), quota, Duration::from_millis(2))?;
    let write = || (0..25).try_for_each(|_| spill(&folder, b"x").map(drop));
    thread::scope(|scope| {
        let writers = [(); 4].map(|()| scope.spawn(write));
        writers.into_iter().try_for_each(|writer| writer.join().unwrap())
    })?;
    let whole = spill(&folder, &[1; 4 * 4096])?;
    assert_eq!((files(root.path(), "spill").len(), folder.peak()), (1, quota));
    assert_eq!(spill(&folder, b"x").unwrap_err().kind(), ErrorKind::OutOfMemory);
    read(&whole).map(drop)
}

#[test]
fn a_write_to_a_full_disk_waits_for_deletions() -> Result<()> {
    for refused in [Operation::Allocate, Operation::Write { direct: false }] {
        let (root, is_full) = (folder_in_memory()?, Arc::new(AtomicBool::new(false)));
        let (full, was_refused) = (is_full.clone(), AtomicBool::new(false));
        // The disk has room again after the first deletion, which waits for the first refusal.
        let faults = Some(FaultHook::new(move |operation| {
            while operation == Operation::Remove && !was_refused.load(SeqCst) {
                thread::yield_now();
            }
            let is_refused = operation == refused && full.load(SeqCst);
            was_refused.fetch_or(is_refused, SeqCst);
            full.fetch_and(operation != Operation::Remove, SeqCst);
            is_refused.then_some(Fault::Errno(libc::ENOSPC))
        }));
        let folder =
            Folder::open(root.path(), Options { direct: false, faults, ..Options::default() })?;
        let (old, bytes) = (spill(&folder, b"x")?, pattern(1, CHUNK));
        is_full.store(true, SeqCst);
        drop(old);
        assert!(read(&spill(&folder, &bytes)?)? == bytes);
    }
    Ok(())
}

#[test]
fn a_file_that_cannot_be_deleted_counts_until_it_can() -> Result<()> {
    let (root, is_stuck) = (folder_in_memory()?, Arc::new(AtomicBool::new(true)));
    let stuck = is_stuck.clone();
    let faults = Some(FaultHook::new(move |operation| {
        (operation == Operation::Remove && stuck.load(SeqCst)).then_some(Fault::Errno(libc::EROFS))
    }));
    let folder = Folder::open(root.path(), Options { quota: 8192, faults, ..Options::default() })?;
    drop(spills(&folder, 2)?);
    assert_eq!(spill(&folder, b"x").unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!((files(root.path(), "spill").len(), folder.used()), (2, 8192));
    is_stuck.store(false, SeqCst);
    let _whole = spill(&folder, &[1; 8192])?;
    assert_eq!((files(root.path(), "spill").len(), folder.used()), (1, 8192));
    Ok(())
}
