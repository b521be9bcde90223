//! A folder that cannot be written, or is another user's, still gives its objects.

use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use custrata_driver::ErrorKind;
use custrata_storage::disk::{CHUNK, inspect};
use custrata_testkit::in_own_process;

use super::*;

const NOBODY: u32 = 65534;

/// Changes the effective user, and says whether the process was allowed to.
fn act_as(user: u32) -> bool {
    // SAFETY: `seteuid` takes an integer.
    unsafe { libc::seteuid(user) == 0 }
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}

fn stays_readable(
    root: &Path,
    open: impl Fn() -> Result<Folder>,
    set_writable: impl Fn(bool),
) -> Result<()> {
    set_writable(false);
    assert_eq!(open().unwrap_err().kind(), ErrorKind::Io, "there is nothing to read");
    set_writable(true);

    let (early, bytes) = (open()?, pattern(1, CHUNK + 1));
    let blobs = [spill(&early, &bytes)?, put(&early, "key", &bytes)?];
    let used = early.used();
    set_writable(false);
    let late = open()?;
    for folder in [&early, &late] {
        for error in [spill(folder, b"x"), put(folder, "key", b"x")].map(Result::unwrap_err) {
            assert_eq!(error.kind(), ErrorKind::Io);
            assert!(error.to_string().contains("check the folder's permissions"), "{error}");
        }
        assert!(folder.remove("key").is_err());
        assert_eq!(folder.keys()?, ["key"]);
        let opened = folder.get("key")?.unwrap();
        assert!(read(&opened)? == bytes && opened.is_under_its_key()?);
    }
    assert!(blobs.iter().all(|blob| read(blob).unwrap() == bytes));
    assert!(inspect::verify(root)?.objects[0].error.is_none());

    set_writable(true);
    let spilled = spill(&late, b"again")?;
    assert_eq!(inspect::collect_garbage(root)?.sessions, 0);
    assert_eq!(read(&spilled)?, b"again");
    eventually(|| {
        early.finish_deletions();
        early.used() == used
    });
    drop((blobs, spilled, early, late));
    assert_eq!(tree(root), [only_file(root, "object")]);
    Ok(())
}

#[test]
fn objects_are_readable_on_a_read_only_file_system() -> Result<()> {
    use Operation::{Allocate, Link, MakeFolder, Remove, RemoveFolder, Rename, Write};
    let (root, is_writable) = (tempfile::tempdir()?, Arc::new(AtomicBool::new(true)));
    let open = || {
        let is_writable = is_writable.clone();
        open_with_faults(root.path(), move |operation| {
            let writes = matches!(
                operation,
                MakeFolder | RemoveFolder | Allocate | Write { .. } | Link | Rename | Remove
            );
            (writes && !is_writable.load(SeqCst)).then_some(Fault::Errno(libc::EROFS))
        })
    };
    stays_readable(root.path(), open, |writable| is_writable.store(writable, SeqCst))
}

#[test]
fn objects_are_readable_without_permission_to_write() {
    in_own_process(|| {
        // Permissions do not bind root. For any other user this call fails, and is not needed.
        act_as(NOBODY);
        let root = folder_in_memory().unwrap();
        let set_writable = |writable| {
            for path in tree(root.path()).into_iter().chain([root.path().into()]) {
                let mode =
                    if path.is_dir() { 0o500 } else { 0o400 } | if writable { 0o200 } else { 0 };
                set_mode(&path, mode);
            }
        };
        stays_readable(root.path(), || Folder::open(root.path(), Options::default()), set_writable)
            .unwrap();
    });
}

/// Runs `test` as another user than the one who wrote `count` keys, each with itself as its value.
/// The key "private" is the writer's alone. Only the superuser can arrange this.
fn with_anothers_keys(count: usize, mode: u32, test: impl Fn(&Path) -> Result<()>) -> Result<()> {
    if !act_as(0) {
        println!("skipped: only the superuser can act as two users");
        return Ok(());
    }
    let root = folder_in_memory()?;
    let folder = Folder::open(root.path(), Options::default())?;
    for key in (0..count).map(|key| key.to_string()) {
        put(&folder, &key, key.as_bytes())?;
    }
    files(root.path(), "object").iter().for_each(|path| set_mode(path, 0o644));
    put(&folder, "private", b"x")?;
    drop(folder);
    set_mode(root.path(), mode);
    assert!(act_as(NOBODY));
    let outcome = test(root.path());
    assert!(act_as(0));
    outcome
}

#[test]
fn another_users_files_are_read_and_never_changed() {
    let test = |root: &Path| {
        let folder = Folder::open(root, Options::default())?;
        let (keys, left_out) = folder.keys_and_errors()?;
        assert_eq!((keys, left_out.len()), (vec!["0".into()], 1));
        for error in [&left_out[0], &folder.get("private").unwrap_err()] {
            assert!(error.to_string().contains("chmod -R a+rX"), "{error}");
        }
        assert!(put(&folder, "0", b"mine").is_err() && folder.remove("0").is_err());
        assert_eq!(value(&folder, "0")?.unwrap(), b"0");
        folder.finish_deletions();
        assert_eq!(folder.used(), 0);
        let objects = inspect::verify(root)?.objects;
        assert_eq!(Vec::from_iter(objects.iter().map(|it| it.error.is_some())), [true, false]);
        Ok(())
    };
    // This process stays in the writer's group, which may write to the second folder.
    in_own_process(|| {
        [0o755, 0o775].into_iter().for_each(|it| with_anothers_keys(1, it, test).unwrap())
    });
}

/// No sweep would remove a link to another user's file that a crash or an exit had left.
#[test]
fn another_users_file_gets_no_second_name_even_if_it_is_writable() {
    let test = |root: &Path| {
        assert!(act_as(0));
        files(root, "object").iter().for_each(|path| set_mode(path, 0o664));
        assert!(act_as(NOBODY));
        let blob = Folder::open(root, Options::default())?.get("0")?.unwrap();
        assert!(read(&blob)? == b"0" && files(root, "spill").is_empty());
        Ok(())
    };
    in_own_process(|| with_anothers_keys(1, 0o775, test).unwrap());
}

#[test]
fn another_users_files_are_refused_where_anyone_could_have_put_them() {
    let test = |root: &Path| {
        let folder = Folder::open(root, Options::default())?;
        put(&folder, "mine", b"x")?;
        let (keys, left_out) = folder.keys_and_errors()?;
        assert_eq!((keys, left_out.len()), (vec!["mine".into()], 2));
        for error in left_out.iter().chain([&folder.get("0").unwrap_err()]) {
            assert!(error.to_string().contains("anyone can write"), "{error}");
        }
        assert!(put(&folder, "0", b"mine").is_err() && folder.remove("0").is_err());
        Ok(())
    };
    in_own_process(|| {
        [0o777, 0o1777].into_iter().for_each(|it| with_anothers_keys(1, it, test).unwrap())
    });
}

#[test]
fn more_objects_can_be_open_to_read_than_the_process_has_descriptors() {
    const COUNT: usize = 100;
    let test = |root: &Path| {
        let limit = libc::rlimit { rlim_cur: 64, rlim_max: 64 };
        // SAFETY: the pointer is to a live local.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &raw const limit) }, 0);
        let folder = Folder::open(root, Options::default())?;
        let open = |key: usize| folder.get(&key.to_string()).map(Option::unwrap);
        let blobs = (0..COUNT).map(open).collect::<Result<Vec<_>>>()?;
        for (key, blob) in blobs.iter().enumerate() {
            assert!(read(blob)? == key.to_string().as_bytes() && blob.is_under_its_key()?);
        }

        assert!(act_as(0));
        let writer = Folder::open(root, Options::default())?;
        ["0", "99"].into_iter().try_for_each(|key| put(&writer, key, b"no").map(drop))?;
        assert_eq!(read(&blobs[0])?, b"0");
        assert!(read(&blobs[99]).is_err() && !blobs[99].is_under_its_key()?);
        Ok(())
    };
    in_own_process(|| with_anothers_keys(COUNT, 0o755, test).unwrap());
}
