//! A folder that cannot be written still gives its objects.

use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use custrata_driver::ErrorKind;
use custrata_storage::disk::{CHUNK, inspect};
use custrata_testkit::in_own_process;

use super::*;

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
        // Permissions do not bind the superuser. For any other user this fails, and need not work.
        // SAFETY: `seteuid` takes an integer.
        unsafe { libc::seteuid(65534) };
        let root = folder_in_memory().unwrap();
        let set_writable = |writable| {
            for path in tree(root.path()).into_iter().chain([root.path().into()]) {
                let mode =
                    if path.is_dir() { 0o500 } else { 0o400 } | if writable { 0o200 } else { 0 };
                fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
            }
        };
        stays_readable(root.path(), || Folder::open(root.path(), Options::default()), set_writable)
            .unwrap();
    });
}
