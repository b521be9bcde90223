//! Processes that are killed or forked.

use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use custrata_driver::{Device, ErrorKind, Stream};
use custrata_pool::{DevicePool, PinnedPool};
use custrata_sim::Simulator;
use custrata_storage::Storage;
use custrata_storage::disk::{CHUNK, inspect};
use custrata_testkit::{child_process, child_role};

use super::*;

const KEYS: [&str; 3] = ["a", "b", "c"];

/// A way to keep values under keys.
trait Store: Sized {
    /// A process is killed at each of its first file operations, up to this many.
    const OPERATIONS: usize;

    fn open(path: &Path, options: Options) -> Result<Self>;
    fn put(&self, key: &str, bytes: &[u8]) -> Result<()>;
    fn value(&self, key: &str) -> Result<Option<Vec<u8>>>;
}

impl Store for Folder {
    const OPERATIONS: usize = 83;

    fn open(path: &Path, options: Options) -> Result<Self> {
        Self::open(path, options)
    }

    fn put(&self, key: &str, bytes: &[u8]) -> Result<()> {
        put(self, key, bytes).map(drop)
    }

    fn value(&self, key: &str) -> Result<Option<Vec<u8>>> {
        value(self, key)
    }
}

impl Store for (Storage, Stream) {
    const OPERATIONS: usize = 101;

    fn open(path: &Path, options: Options) -> Result<Self> {
        let context = Device::new(&Simulator::new().driver(), 0)?.primary_context()?;
        let pinned = PinnedPool::builder(&context).limit(MIB).build()?;
        let builder = Storage::builder(&DevicePool::new(&context)?, &pinned).staging_piece(CHUNK);
        Ok((builder.cache_dir(path).disk_options(options).build()?, context.new_stream()?))
    }

    /// Changes the key's object on the device, or replaces it if its length differs.
    fn put(&self, key: &str, bytes: &[u8]) -> Result<()> {
        let (storage, stream) = self;
        let Some(object) = storage.open(key)?.filter(|it| it.len() == bytes.len()) else {
            return storage.insert(bytes)?.persist(key);
        };
        stream.copy_from_host(bytes, &mut object.write(stream)?)?;
        object.flush()
    }

    fn value(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.0.open(key)?.map(|object| Ok(object.read_host()?.to_vec())).transpose()
    }
}

/// A key's values come in pairs of one length.
fn version(number: usize) -> Vec<u8> {
    let pair = number / (2 * KEYS.len());
    pattern(number, if pair.is_multiple_of(16) { CHUNK + pair } else { 8 + pair * 997 % 9000 })
}

/// Writes versions in turn, and prints a `#` when each is durable. Its arguments are its first
/// version, the operation that it dies at, and its folder. With no number for the operation, it
/// dies between its first rename and the sync that follows.
fn victim<S: Store>(orders: &str) -> Result<()> {
    let [first, last_call, path] = orders.splitn(3, ' ').collect::<Vec<_>>().try_into().unwrap();
    let (first, last_call): (usize, _) = (first.parse().unwrap(), last_call.parse().ok());
    let (calls, has_renamed) = (AtomicUsize::new(0), AtomicBool::new(false));
    let faults = Some(FaultHook::new(move |operation| {
        let call = calls.fetch_add(1, Relaxed);
        let is_unsynced = has_renamed.fetch_or(operation == Operation::Rename, Relaxed)
            && operation == Operation::Sync;
        if last_call.map_or(is_unsynced, |last_call| call == last_call) {
            // SAFETY: `raise` takes an integer.
            unsafe { libc::raise(libc::SIGKILL) };
        }
        // Tears the last write, if that is what comes before the kill.
        (Some(call + 1) == last_call).then_some(Fault::Short(40))
    }));
    let store = S::open(path.as_ref(), Options { faults, ..Options::default() })?;
    (first..).try_for_each(|number| {
        store.put(KEYS[number % KEYS.len()], &version(number))?;
        Ok(std::io::stderr().write_all(b"#")?)
    })
}

fn kill_1000_times<S: Store>() -> Result<()> {
    if let Some(orders) = child_role() {
        return victim::<S>(&orders);
    }
    let root = folder_in_memory()?;
    let store = S::open(root.path(), Options::default())?;
    let mut held = KEYS.map(|_| None);
    let (mut next, mut kept_old, mut took_new, mut swept) = (0, 0, 0, 0);
    for point in 0..1000 {
        // Few operations fall after a rename, so every tenth kill is aimed there.
        let last_call =
            if point % 10 == 9 { "-".into() } else { (point % S::OPERATIONS).to_string() };
        let orders = format!("{next} {last_call} {}", root.path().display());
        let output = child_process(&orders).output()?;
        assert_eq!(output.status.signal(), Some(libc::SIGKILL), "{output:?}");
        for _ in output.stderr.iter().filter(|&&byte| byte == b'#') {
            held[next % KEYS.len()] = Some(version(next));
            next += 1;
        }

        let (interrupted, new) = (next % KEYS.len(), Some(version(next)));
        if store.value(KEYS[interrupted])? == new {
            held[interrupted] = new;
            took_new += 1;
        } else {
            kept_old += 1;
        }
        next += 1;
        for (key, expected) in KEYS.iter().zip(&held) {
            assert!(store.value(key)? == *expected, "key {key} after kill {point}");
        }
        // At other times the next victim sweeps, and may die doing so.
        if point % 3 == 0 {
            swept += inspect::collect_garbage(&root)?.files;
            // This process's own links go in the background.
            eventually(|| tree(root.path()).len() == held.iter().flatten().count() + 2);
        }
    }
    assert!(kept_old > 50 && took_new > 50 && swept > 50, "{kept_old} {took_new} {swept}");
    Ok(())
}

#[test]
fn a_kill_at_any_of_1000_points_leaves_each_key_whole() -> Result<()> {
    kill_1000_times::<Folder>()
}

#[test]
fn a_kill_at_any_of_1000_points_leaves_each_flushed_object_whole() -> Result<()> {
    kill_1000_times::<(Storage, Stream)>()
}

#[test]
fn a_forked_child_deletes_nothing_and_writes_nothing() -> Result<()> {
    let (root, folder) = new_folder()?;
    let blobs = [spill(&folder, b"abc")?, put(&folder, "key", b"abc")?];
    let writer = folder.create("unfinished", 3)?;
    let before = tree(root.path());

    // SAFETY: the child takes no lock but the allocator's, which `fork` resets, and then exits.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let errors = [
            folder.remove("key").err(),
            folder.get("key").err(),
            blobs[1].is_under_its_key().err(),
            spill(&folder, b"x").err(),
            writer.write_at(0, b"xyz").err(),
            writer.finish().err(),
        ];
        let refused = errors.iter().flatten().filter(|it| it.kind() == ErrorKind::ShutDown).count();
        drop((blobs, folder));
        // SAFETY: `_exit` takes an integer.
        unsafe { libc::_exit((refused != errors.len()).into()) };
    }
    let mut status = -1;
    // SAFETY: `status` is a live integer.
    assert_eq!((unsafe { libc::waitpid(child, &raw mut status, 0) }, status), (child, 0));

    assert_eq!(inspect::collect_garbage(&root)?.sessions, 0, "the parent still has its lock");
    assert_eq!(tree(root.path()), before);
    assert!(blobs.iter().all(|blob| read(blob).unwrap() == b"abc"));
    Ok(())
}
