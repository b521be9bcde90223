//! Small temporary objects, which share files; and batches of keys.

use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use custrata_driver::ErrorKind;
use custrata_storage::disk::{DiskFull, SMALL, inspect};
use proptest::prelude::*;

use super::*;

const PAGE: usize = 16 << 10;

fn pages(count: usize) -> Vec<Vec<u8>> {
    (0..count).map(|seed| pattern(seed, PAGE)).collect()
}

fn try_spill_all(folder: &Folder, values: &[Vec<u8>]) -> Vec<Result<Blob>> {
    folder.spill_all(&Vec::from_iter((0..).zip(values.iter().map(Vec::as_slice))))
}

fn spill_all(folder: &Folder, values: &[Vec<u8>]) -> Result<Vec<Blob>> {
    try_spill_all(folder, values).into_iter().collect()
}

/// Also checks that each failed read leaves zeros.
fn read_all<'a>(folder: &Folder, blobs: impl Iterator<Item = &'a Blob>) -> Vec<Result<Vec<u8>>> {
    let (blobs, mut values): (Vec<_>, Vec<_>) = blobs.map(|it| (it, vec![0xee; it.len()])).unzip();
    let outcomes = folder.read_all(blobs.into_iter().zip(values.iter_mut().map(Vec::as_mut_slice)));
    let checked = |(outcome, value): (Result<()>, Vec<u8>)| {
        assert!(outcome.is_ok() || value.iter().all(|&byte| byte == 0));
        outcome.map(|()| value)
    };
    outcomes.into_iter().zip(values).map(checked).collect()
}

#[track_caller]
fn assert_hold(folder: &Folder, blobs: &[Blob], values: &[Vec<u8>]) {
    assert!(read_all(folder, blobs.iter()).iter().map(|it| it.as_ref().unwrap()).eq(values));
}

fn allocated(root: &Path) -> u64 {
    files(root, "spill").iter().map(|path| fs::metadata(path).unwrap().blocks() * 512).sum()
}

fn with_quota(root: &Path, quota: usize, faults: Option<FaultHook>) -> Result<Folder> {
    Folder::open(root, Options { quota: quota as u64, faults, ..Options::default() })
}

type Log = Arc<Mutex<Vec<Operation>>>;

fn recording(root: &Path) -> Result<(Folder, Log)> {
    let log = Log::default();
    let sink = log.clone();
    let record = move |operation| {
        sink.lock().unwrap().push(operation);
        None
    };
    Ok((open_with_faults(root, record)?, log))
}

fn count(log: &Log, chosen: fn(&Operation) -> bool) -> usize {
    log.lock().unwrap().iter().filter(|it| chosen(it)).count()
}

#[test]
fn a_batch_shares_a_file_and_its_reads_and_writes() -> Result<()> {
    let root = folder_in_memory()?;
    let ((folder, log), values) = (recording(root.path())?, pages(256));
    let mut blobs = spill_all(&folder, &values[..255])?;
    blobs.extend(spill_all(&folder, &values[255..])?);
    assert_eq!((files(root.path(), "spill").len(), folder.used()), (1, 256 * PAGE as u64));
    let backwards = read_all(&folder, blobs.iter().rev());
    assert!(backwards.iter().map(|it| it.as_ref().unwrap()).eq(values.iter().rev()));
    assert_eq!(count(&log, |it| matches!(it, Operation::Write { .. })), 5);
    assert_eq!(count(&log, |it| matches!(it, Operation::Read { .. })), 4);
    Ok(())
}

#[test]
fn dropped_objects_give_their_blocks_back_and_the_last_takes_the_file() -> Result<()> {
    let root = folder_in_memory()?;
    let (folder, values) = (with_quota(root.path(), 64 * PAGE, None)?, pages(64));
    let kept = Vec::from_iter(spill_all(&folder, &values)?.into_iter().step_by(4));
    eventually(|| folder.used() == 16 * PAGE as u64);
    assert_eq!(allocated(root.path()), folder.used());
    assert_eq!(inspect::list(&root)?.in_use.bytes, folder.used());

    // The second time, the write has to wait for the holes.
    for _ in 0..2 {
        assert_hold(&folder, &spill_all(&folder, &values[..48])?, &values[..48]);
    }
    assert_hold(&folder, &kept, &Vec::from_iter(values.into_iter().step_by(4)));
    drop(kept);
    eventually(|| folder.used() == 0);
    assert_eq!((files(root.path(), "spill").len(), folder.peak()), (0, 64 * PAGE as u64));
    Ok(())
}

#[test]
fn a_batch_at_the_quota_writes_all_that_fit() -> Result<()> {
    let root = folder_in_memory()?;
    let (folder, mut values) = (with_quota(root.path(), 11 * PAGE + ALIGN, None)?, pages(40));
    values.push(vec![1]);
    let outcomes = try_spill_all(&folder, &values);
    for (index, (outcome, value)) in outcomes.iter().zip(&values).enumerate() {
        match outcome {
            Ok(blob) => assert!(read(blob)? == *value),
            Err(error) => assert!(error.detail::<DiskFull>().is_some(), "{error}"),
        }
        assert_eq!(outcome.is_ok(), index < 11 || index == 40);
    }
    assert_eq!(allocated(root.path()), folder.peak());
    Ok(())
}

#[test]
fn damage_to_a_segment_fails_only_the_objects_that_it_touches() -> Result<()> {
    let ((root, folder), values) = (new_folder()?, pages(8));
    let blobs = spill_all(&folder, &values)?;
    let path = only_file(root.path(), "spill");
    edit(&path, |bytes| {
        bytes[PAGE + 5] ^= 1;
        bytes.copy_within(2 * PAGE..3 * PAGE, 3 * PAGE);
    });
    for (len, damaged) in [(8 * PAGE, &[1, 3][..]), (7 * PAGE + 1, &[1, 3, 7])] {
        edit(&path, |bytes| bytes.truncate(len));
        for (index, outcome) in read_all(&folder, blobs.iter()).into_iter().enumerate() {
            assert_eq!(outcome.is_err(), damaged.contains(&index));
            match outcome {
                Ok(value) => assert!(value == values[index]),
                Err(error) => {
                    assert_eq!(error.kind(), ErrorKind::Corrupt);
                    assert!(error.to_string().contains(&format!("object {index} ")), "{error}");
                }
            }
        }
    }
    fs::remove_file(path)?;
    assert_hold(&folder, &spill_all(&folder, &values)?, &values);
    assert_eq!(read(&blobs[0]).unwrap_err().kind(), ErrorKind::NotFound);
    Ok(())
}

#[test]
fn a_file_system_without_holes_gets_a_file_for_each_object() -> Result<()> {
    let root = folder_in_memory()?;
    let refuse =
        |operation| (operation == Operation::Punch).then_some(Fault::Errno(libc::EOPNOTSUPP));
    let (folder, values) = (open_with_faults(root.path(), refuse)?, pages(8));
    let mut blobs = spill_all(&folder, &values)?;
    blobs.truncate(3);
    folder.finish_deletions();
    assert_eq!((files(root.path(), "spill").len(), folder.used()), (3, 3 * PAGE as u64));
    assert_hold(&folder, &blobs, &values[..3]);
    Ok(())
}

#[test]
fn blocks_that_cannot_be_freed_count_until_they_can() -> Result<()> {
    let (root, is_stuck) = (folder_in_memory()?, Arc::new(AtomicBool::new(false)));
    let stuck = is_stuck.clone();
    let faults = FaultHook::new(move |operation| {
        (operation == Operation::Punch && stuck.load(SeqCst)).then_some(Fault::Errno(libc::EIO))
    });
    let (folder, values) = (with_quota(root.path(), 2 * PAGE, Some(faults))?, pages(2));
    let mut blobs = spill_all(&folder, &values)?;
    is_stuck.store(true, SeqCst);
    blobs.pop();
    assert_eq!(spill_all(&folder, &values[1..]).unwrap_err().kind(), ErrorKind::OutOfMemory);
    is_stuck.store(false, SeqCst);
    blobs.extend(spill_all(&folder, &values[1..])?);
    assert_hold(&folder, &blobs, &values);
    Ok(())
}

fn persist_all(folder: &Folder, values: &[Vec<u8>]) -> Vec<Result<Blob>> {
    let (keys, tag) =
        (Vec::from_iter((0..values.len()).map(|i| i.to_string())), TypeTag::default());
    let entries = keys.iter().zip(values).map(|(key, value)| (&**key, &tag, &**value));
    folder.persist_all(&Vec::from_iter(entries))
}

#[test]
fn a_batch_syncs_each_value_before_it_names_it_and_the_folder_once() -> Result<()> {
    use Operation::{Link, Rename, Sync};
    let root = folder_in_memory()?;
    let ((folder, log), values) = (recording(root.path())?, pages(20));
    for naming in [Link, Rename] {
        log.lock().unwrap().clear();
        assert!(persist_all(&folder, &values).iter().all(Result::is_ok));
        let mut log = log.lock().unwrap().clone();
        log.retain(|&operation| operation == Sync || operation == naming);
        assert_eq!(log.pop(), Some(Sync));
        let unnamed = log.iter().try_fold(0_u32, |unnamed, &operation| match operation {
            Sync => Some(unnamed + 1),
            _ => unnamed.checked_sub(1),
        });
        assert_eq!((unnamed, log.len()), (Some(0), 40), "{log:?}");
    }
    Ok(())
}

#[test]
fn a_small_value_of_a_batch_takes_one_write() -> Result<()> {
    use Operation::{Link, Open, Stat, Sync, Write};
    let root = folder_in_memory()?;
    let ((folder, log), values) = (recording(root.path())?, [pattern(1, 16 << 10)]);
    log.lock().unwrap().clear();
    let blobs = persist_all(&folder, &values);
    let expected = [Open { direct: false }, Write { direct: false }, Sync, Stat, Link, Sync];
    assert_eq!(*log.lock().unwrap(), expected);
    assert!(blobs[0].is_ok() && value(&folder, "0")?.as_ref() == Some(&values[0]));
    Ok(())
}

#[test]
fn each_file_operation_of_a_batch_may_fail() -> Result<()> {
    let (old, new) = (pattern(9, 10), [1, 5000, 70_000].map(|len| pattern(len, len)));
    for times in [1, usize::MAX] {
        for nth in 0.. {
            let (root, calls) = (folder_in_memory()?, Arc::new(AtomicUsize::new(0)));
            put(&Folder::open(root.path(), Options::default())?, "0", &old)?;
            let counter = calls.clone();
            let Ok(folder) = open_with_faults(root.path(), move |_| {
                let since = counter.fetch_add(1, SeqCst).checked_sub(nth)?;
                (since < times).then_some(Fault::Errno(libc::EIO))
            }) else {
                continue;
            };
            let (spilled, persisted) = (try_spill_all(&folder, &new), persist_all(&folder, &new));
            for (blob, value) in spilled.iter().chain(&persisted).zip(new.iter().cycle()) {
                let read = read_all(&folder, blob.iter()).pop();
                assert!(read.and_then(Result::ok).is_none_or(|read| read == *value));
            }
            let (is_last, succeeded) =
                (calls.load(SeqCst) <= nth, Vec::from_iter(persisted.iter().map(Result::is_ok)));
            drop((spilled, persisted, folder));

            let folder = Folder::open(root.path(), Options::default())?;
            for (index, succeeded) in succeeded.into_iter().enumerate() {
                let (held, before) =
                    (value(&folder, &index.to_string())?, (index == 0).then_some(&old));
                let is_new = held.as_ref() == Some(&new[index]);
                assert!(is_new || !succeeded && held.as_ref() == before, "at call {nth}");
                assert!(succeeded || !is_last);
            }
            if is_last {
                break;
            }
        }
    }
    Ok(())
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(24))]

    #[test]
    fn any_mix_of_sizes_reads_back_and_takes_only_its_own_blocks(
        rounds in prop::collection::vec(
            prop::collection::vec(
                (prop_oneof![8 => 0..9000_usize, 2 => 60_000..70_000_usize, 1 => SMALL - 1..SMALL + 2], any::<bool>()),
                0..24,
            ),
            1..4,
        ),
    ) {
        let root = folder_in_memory()?;
        let (folder, mut blobs, mut kept) = (Folder::open(root.path(), Options::default())?, Vec::new(), Vec::new());
        for (round, objects) in rounds.into_iter().enumerate() {
            let values = Vec::from_iter(objects.iter().zip(round * 100..).map(|(it, seed)| pattern(seed, it.0)));
            for ((blob, value), (_, stays)) in spill_all(&folder, &values)?.into_iter().zip(values).zip(objects) {
                if stays {
                    blobs.push(blob);
                    kept.push(value);
                }
            }
            folder.finish_deletions();
            assert_hold(&folder, &blobs, &kept);
            let bytes = kept.iter().map(|it| it.len().next_multiple_of(ALIGN) as u64).sum::<u64>();
            assert_eq!((folder.used(), allocated(root.path())), (bytes, bytes));
        }
    }
}
