//! The disk tier's files, with no GPU.

mod damage;
mod deletions;
mod failures;
mod format;
mod objects;
mod processes;
mod read_only;
mod segments;
mod sharing;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, thread};

use custrata_driver::Result;
use custrata_storage::TypeTag;
use custrata_storage::disk::{ALIGN, Blob, Fault, FaultHook, Folder, Operation, Options};
use tempfile::TempDir;

const MIB: usize = 1 << 20;

fn new_folder() -> Result<(TempDir, Folder)> {
    let root = tempfile::tempdir()?;
    let folder = Folder::open(root.path(), Options::default())?;
    Ok((root, folder))
}

/// For tests that sync thousands of times and do not depend on the device.
fn folder_in_memory() -> Result<TempDir> {
    Ok(tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir())?)
}

fn open_with_faults(
    path: &Path,
    decide: impl Fn(Operation) -> Option<Fault> + Send + Sync + 'static,
) -> Result<Folder> {
    Folder::open(path, Options { faults: Some(FaultHook::new(decide)), ..Options::default() })
}

/// Bytes that differ from seed to seed and from place to place, and are quick to make unoptimised.
fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    for (index, run) in bytes.chunks_mut(509).enumerate() {
        let stamp = ((seed as u64) << 32 | index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        run.fill((stamp >> 56) as u8 | 1);
        let len = run.len().min(8);
        run[..len].copy_from_slice(&stamp.to_be_bytes()[..len]);
    }
    bytes
}

/// `len` bytes of `memory` that start `skew` bytes after an aligned address.
fn placed(memory: &mut Vec<u8>, skew: usize, len: usize) -> &mut [u8] {
    *memory = vec![0xee; len + skew + ALIGN];
    let start = memory.as_ptr().addr().wrapping_neg() % ALIGN + skew;
    &mut memory[start..][..len]
}

fn spill(folder: &Folder, bytes: &[u8]) -> Result<Blob> {
    let writer = folder.create("object 7", bytes.len())?;
    writer.write_at(0, bytes)?;
    writer.finish()
}

fn put(folder: &Folder, key: &str, bytes: &[u8]) -> Result<Blob> {
    let writer = folder.create_persistent(key, bytes.len(), TypeTag::default())?;
    writer.write_at(0, bytes)?;
    writer.finish()
}

fn read(blob: &Blob) -> Result<Vec<u8>> {
    let mut bytes = vec![0xee; blob.len()];
    blob.read_at(0, &mut bytes)?;
    Ok(bytes)
}

fn value(folder: &Folder, key: &str) -> Result<Option<Vec<u8>>> {
    folder.get(key)?.as_ref().map(read).transpose()
}

#[track_caller]
fn eventually(holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(60), "it never came to hold");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Every file and folder under `root`, in order.
fn tree(root: &Path) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(root).unwrap().map(Result::unwrap) {
        paths.push(entry.path());
        if entry.file_type().unwrap().is_dir() {
            paths.extend(tree(&entry.path()));
        }
    }
    paths.sort();
    paths
}

fn files(root: &Path, extension: &str) -> Vec<PathBuf> {
    tree(root).into_iter().filter(|path| path.extension() == Some(extension.as_ref())).collect()
}

fn only_file(root: &Path, extension: &str) -> PathBuf {
    let [path] = files(root, extension).try_into().expect("exactly one such file");
    path
}

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}
