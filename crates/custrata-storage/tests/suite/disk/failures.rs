//! A file system that fails, fills up, or refuses direct I/O.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use custrata_driver::ErrorKind;
use custrata_storage::disk::{CHUNK, DiskFull, inspect};

use super::*;

/// Uses every feature, noting in `possible` what the key may hold if it stops there.
fn program(folder: &Folder, possible: &mut Vec<Option<Vec<u8>>>) -> Result<()> {
    let bytes = pattern(1, 70_000);
    let spilled = spill(folder, &bytes)?;
    assert!(read(&spilled)? == bytes);
    let old = folder.get("key")?.expect("the old value");

    possible.push(Some(bytes.clone()));
    let new = put(folder, "key", &bytes)?;
    possible.remove(0);
    assert!(read(&new)? == bytes && value(folder, "key")? == Some(bytes));
    assert_eq!(read(&old)?, b"old");
    assert_eq!(folder.keys()?, ["key"]);

    possible.push(None);
    assert!(folder.remove("key")?);
    possible.remove(0);
    Ok(())
}

#[test]
fn each_file_operation_may_fail() -> Result<()> {
    let errors = [libc::EIO, libc::ENOSPC, libc::EINVAL, libc::EINTR].map(Fault::Errno);
    let once = errors.into_iter().chain([Fault::Short(0), Fault::Short(33)]).map(|it| (it, 1));
    for (fault, times) in once.chain([(Fault::Errno(libc::EIO), usize::MAX)]) {
        let root = folder_in_memory()?;
        let mut failures = 0;
        for nth in 0.. {
            put(&Folder::open(root.path(), Options::default())?, "key", b"old")?;
            let calls = Arc::new(AtomicUsize::new(0));
            let counter = Arc::clone(&calls);
            let mut possible = vec![Some(b"old".to_vec())];
            let outcome = open_with_faults(root.path(), move |_| {
                let since = counter.fetch_add(1, Relaxed).checked_sub(nth)?;
                (since < times).then_some(fault)
            })
            .and_then(|folder| program(&folder, &mut possible));
            if let Err(error) = &outcome {
                assert!(error.to_string().contains(root.path().to_str().unwrap()), "{error}");
                failures += 1;
            }

            let folder = Folder::open(root.path(), Options::default())?;
            let held = value(&folder, "key")?;
            assert!(possible.contains(&held), "{fault:?} at call {nth}");
            drop(folder);
            assert_eq!(tree(root.path()).len(), held.iter().len(), "{fault:?} at call {nth}");
            if calls.load(Relaxed) <= nth {
                outcome?;
                break;
            }
        }
        assert_eq!(failures == 0, fault == Fault::Short(33), "{fault:?}");
    }
    Ok(())
}

#[test]
fn a_disk_that_fills_part_way_loses_nothing_and_a_retry_works() -> Result<()> {
    let root = tempfile::tempdir()?;
    let room = Arc::new(AtomicUsize::new(10));
    let left = Arc::clone(&room);
    let folder = open_with_faults(root.path(), move |operation| {
        matches!(operation, Operation::Write { .. }).then(|| {
            match left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)) {
                Ok(_) => Fault::Short(CHUNK),
                Err(_) => Fault::Errno(libc::ENOSPC),
            }
        })
    })?;
    let [a, b, c] = [1, 2, 3].map(|seed| pattern(seed, 4 * CHUNK));
    let (first, second) = (spill(&folder, &a)?, spill(&folder, &b)?);

    let error = spill(&folder, &c).unwrap_err();
    let full = error.detail::<DiskFull>().unwrap();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert_eq!((full.folder(), full.asked_bytes(), full.quota()), (root.path(), 1 << 20, None));
    folder.finish_deletions();
    assert_eq!((files(root.path(), "spill").len(), folder.used()), (2, 2 << 20));
    assert!(read(&first)? == a && read(&second)? == b);

    drop(first);
    room.store(4, Relaxed);
    assert!(read(&spill(&folder, &c)?)? == c);
    Ok(())
}

#[test]
fn refused_direct_io_falls_back_to_buffered_and_says_so() -> Result<()> {
    use Operation::{Open, Read, Write};
    for refused in [Open { direct: true }, Write { direct: true }, Read { direct: true }] {
        let root = tempfile::tempdir()?;
        let folder = open_with_faults(root.path(), move |operation| {
            (operation == refused).then_some(Fault::Errno(libc::EINVAL))
        })?;
        assert!(folder.is_direct());
        for len in [1, 4097, 1_048_576, 1_048_577] {
            let bytes = pattern(len, len);
            assert!(read(&spill(&folder, &bytes)?)? == bytes, "{refused:?}, {len} bytes");
        }
        assert!(!folder.is_direct(), "{refused:?}");
    }
    Ok(())
}

fn recording(root: &Path) -> Result<(Folder, Arc<Mutex<Vec<Operation>>>)> {
    let log = Arc::new(Mutex::new(Vec::new()));
    let sink = Arc::clone(&log);
    let folder = open_with_faults(root, move |operation| {
        sink.lock().unwrap().push(operation);
        None
    })?;
    Ok((folder, log))
}

#[test]
fn odd_lengths_and_addresses_keep_direct_io() -> Result<()> {
    let root = tempfile::tempdir()?;
    let (folder, log) = recording(root.path())?;
    let mut memory = Vec::new();
    read(&spill(&folder, placed(&mut memory, 0, CHUNK))?)?;
    let supported = folder.is_direct();
    for skew in [0, 1] {
        let bytes = placed(&mut memory, skew, CHUNK + 1);
        put(&folder, "key", bytes)?.read_at(0, bytes)?;
    }
    assert_eq!(folder.is_direct(), supported);
    assert_eq!(log.lock().unwrap().contains(&Operation::Write { direct: false }), !supported);
    Ok(())
}

#[test]
fn a_value_is_synced_before_it_gets_its_name_and_the_folder_after() -> Result<()> {
    use Operation::{Link, Rename, Sync, Write};
    let root = tempfile::tempdir()?;
    let (folder, log) = recording(root.path())?;
    for naming in [Link, Rename] {
        put(&folder, "key", b"value")?;
        let mut log = std::mem::take(&mut *log.lock().unwrap());
        log.retain(|&operation| matches!(operation, Write { .. } | Sync) || operation == naming);
        log.dedup();
        assert_eq!(log, [Write { direct: false }, Sync, naming, Sync]);
    }
    assert_eq!(inspect::list(&root)?.objects.len(), 1);
    Ok(())
}
