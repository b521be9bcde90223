//! Processes that are killed or forked.

use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use custrata_driver::ErrorKind;
use custrata_storage::disk::{CHUNK, inspect};

use super::*;

const KEYS: [&str; 3] = ["a", "b", "c"];
/// Holds a victim's first version, the operation that it dies at, and its folder.
const ORDERS: &str = "CUSTRATA_TEST_VICTIM";

fn version(number: usize) -> Vec<u8> {
    pattern(number, if number.is_multiple_of(16) { CHUNK + number } else { number * 997 % 9000 })
}

/// Writes versions in turn, and prints a `#` when each is durable.
fn victim(orders: &str) -> Result<()> {
    let [first, last_call, path] = orders.splitn(3, ' ').collect::<Vec<_>>().try_into().unwrap();
    let (first, last_call): (usize, usize) = (first.parse().unwrap(), last_call.parse().unwrap());
    let calls = AtomicUsize::new(0);
    let folder = open_with_faults(path.as_ref(), move |_| {
        let call = calls.fetch_add(1, Relaxed);
        if call == last_call {
            // SAFETY: `raise` takes an integer.
            unsafe { libc::raise(libc::SIGKILL) };
        }
        // Tears the last write, if that is what comes before the kill.
        (call + 1 == last_call).then_some(Fault::Short(40))
    })?;
    (first..).try_for_each(|number| {
        put(&folder, KEYS[number % KEYS.len()], &version(number))?;
        Ok(std::io::stderr().write_all(b"#")?)
    })
}

#[test]
fn a_kill_at_any_of_1000_points_leaves_each_key_whole() -> Result<()> {
    if let Ok(orders) = std::env::var(ORDERS) {
        return victim(&orders);
    }
    let root = folder_in_memory()?;
    let folder = Folder::open(root.path(), Options::default())?;
    let mut held = KEYS.map(|_| None);
    let (mut next, mut kept_old, mut took_new, mut swept) = (0, 0, 0, 0);
    for point in 0..1000 {
        let output = Command::new(std::env::current_exe()?)
            .args([
                "--exact",
                "disk::processes::a_kill_at_any_of_1000_points_leaves_each_key_whole",
            ])
            .env(ORDERS, format!("{next} {} {}", point % 83, root.path().display()))
            .output()?;
        assert_eq!(output.status.signal(), Some(libc::SIGKILL), "{output:?}");
        for _ in output.stderr.iter().filter(|&&byte| byte == b'#') {
            held[next % KEYS.len()] = Some(version(next));
            next += 1;
        }

        let (interrupted, new) = (next % KEYS.len(), Some(version(next)));
        if value(&folder, KEYS[interrupted])? == new {
            held[interrupted] = new;
            took_new += 1;
        } else {
            kept_old += 1;
        }
        next += 1;
        for (key, expected) in KEYS.iter().zip(&held) {
            assert!(value(&folder, key)? == *expected, "key {key} after kill {point}");
        }
        // At other times the next victim sweeps, and may die doing so.
        if point % 3 == 0 {
            swept += inspect::collect_garbage(&root)?.files;
            assert_eq!(tree(root.path()).len(), held.iter().flatten().count() + 2);
        }
    }
    assert!(kept_old > 50 && took_new > 50 && swept > 50, "{kept_old} {took_new} {swept}");
    Ok(())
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
