//! A folder that others use too. Locks belong to open files, so each `Folder` stands for a process.

use std::os::unix::fs::symlink;
use std::thread;

use custrata_driver::ErrorKind;
use custrata_storage::disk::inspect;

use super::*;

/// Leaves in `root` what a killed process with two temporary files would, and returns its folder.
fn dead_session(root: &Path) -> Result<PathBuf> {
    let (source, folder) = new_folder()?;
    let _blobs = (spill(&folder, b"a")?, spill(&folder, b"b")?);
    let copy_of = |path: &Path| root.join(path.strip_prefix(&source).unwrap());
    let paths = tree(source.path());
    fs::create_dir(copy_of(&paths[0]))?;
    for path in &paths[1..] {
        fs::copy(path, copy_of(path))?;
    }
    Ok(copy_of(&paths[0]))
}

#[test]
fn opening_removes_the_files_of_the_dead_and_not_of_the_living() -> Result<()> {
    let (root, living) = new_folder()?;
    let blobs = [spill(&living, b"abc")?, put(&living, "key", b"abc")?];
    let before = tree(root.path());
    dead_session(root.path())?;

    let inspect::Contents { in_use, garbage, .. } = inspect::list(&root)?;
    assert_eq!((in_use.sessions, in_use.files, in_use.bytes), (1, 2, 4096));
    assert_eq!((garbage.sessions, garbage.files, garbage.bytes), (1, 2, 8192));
    drop(Folder::open(root.path(), Options::default())?);
    assert_eq!(tree(root.path()), before);
    assert!(blobs.iter().all(|blob| read(blob).unwrap() == b"abc"));
    Ok(())
}

/// Leaves in `root` a session with one temporary file, whose lock is free as seen from here.
fn session_numbered(root: &Path, number: u128) -> Result<()> {
    let name = |prefix: &str, suffix: &str| {
        let check = crc32fast::hash(format!("custrata/{prefix}{number:032x}{suffix}").as_bytes());
        format!("{prefix}{number:032x}-{check:08x}{suffix}")
    };
    let session = root.join(name("session-", ""));
    fs::create_dir(&session)?;
    fs::write(session.join(name("", ".lock")), "")?;
    Ok(fs::write(session.join(name("", ".spill")), [1; 4096])?)
}

#[test]
fn a_session_that_may_live_on_another_machine_goes_only_by_force() -> Result<()> {
    let (root, living) = new_folder()?;
    let blob = spill(&living, b"abc")?;
    let of_the_living = tree(root.path());
    // A session from another machine's mount, and a session with the wholly random number of version 0.1.
    session_numbered(root.path(), 0x0000_0000_5eed_1234_abcd_0000_0000_0001)?;
    session_numbered(root.path(), 0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c834)?;
    let before = tree(root.path());

    drop(Folder::open(root.path(), Options::default())?);
    assert_eq!(inspect::collect_garbage(&root)?.sessions, 0);
    assert_eq!(tree(root.path()), before);
    let inspect::Contents { in_use, garbage, unproven, .. } = inspect::list(&root)?;
    assert_eq!((in_use.sessions, garbage.sessions), (1, 0));
    assert_eq!((unproven.sessions, unproven.files, unproven.bytes), (2, 2, 8192));

    assert_eq!(inspect::force_collect_garbage(&root)?, unproven);
    assert_eq!((tree(root.path()), read(&blob)?), (of_the_living, b"abc".into()));
    Ok(())
}

#[test]
fn a_session_from_before_a_restart_is_dead_on_a_local_file_system() -> Result<()> {
    let root = folder_in_memory()?;
    session_numbered(root.path(), 0x10ca_1f50_5eed_1234_abcd_0000_0000_0001)?;
    drop(Folder::open(root.path(), Options::default())?);
    assert_eq!(tree(root.path()), [] as [PathBuf; 0]);
    Ok(())
}

#[test]
fn other_files_stay_however_much_they_look_like_ours() -> Result<()> {
    let (root, outside) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let session = dead_session(root.path())?;
    let [ours, replaced] = files(&session, "spill").try_into().unwrap();
    let lock = only_file(&session, "lock");
    let elsewhere = dead_session(outside.path())?;

    let digits = format!("{:032x}-{:08x}", 1, 2);
    let fake_session = root.path().join(format!("session-{digits}"));
    fs::create_dir(&fake_session)?;
    for path in [
        root.path().join("notes.txt"),
        root.path().join(format!("{digits}.object")),
        root.path().join(ours.file_name().unwrap()),
        fake_session.join(ours.file_name().unwrap()),
        fake_session.join(format!("{digits}.lock")),
        session.join(format!("{digits}.spill")),
        ours.with_extension("spill.bak"),
    ] {
        fs::write(path, "the user's")?;
    }
    fs::remove_file(&replaced)?;
    symlink(root.path().join("notes.txt"), &replaced)?;
    symlink(&elsewhere, root.path().join(elsewhere.file_name().unwrap()))?;
    let mut expected = [tree(root.path()), tree(outside.path())].concat();
    expected.retain(|path| ![&ours, &lock].contains(&path));

    assert_eq!(inspect::collect_garbage(&root)?.files, 1);
    assert!(Folder::open(root.path(), Options::default())?.keys()?.is_empty());
    assert!(inspect::verify(&root)?.objects.is_empty());
    assert_eq!([tree(root.path()), tree(outside.path())].concat(), expected);
    Ok(())
}

#[test]
fn a_link_under_a_keys_name_is_neither_followed_nor_replaced() -> Result<()> {
    let (root, folder) = new_folder()?;
    put(&folder, "key", b"value")?;
    let (path, target) = (only_file(root.path(), "object"), root.path().join("moved"));
    fs::rename(&path, &target)?;
    symlink(&target, &path)?;
    let errors =
        [folder.get("key").err(), put(&folder, "key", b"x").err(), folder.remove("key").err()];
    assert_eq!(errors.map(|error| error.unwrap().kind()), [ErrorKind::Io; 3]);
    assert_eq!(fs::read_link(&path)?, target);
    assert!(target.is_file());
    Ok(())
}

#[test]
fn writers_readers_and_sweepers_share_a_key() -> Result<()> {
    let root = folder_in_memory()?;
    let user = |id: u8| -> Result<()> {
        for _ in 0..50 {
            let folder = Folder::open(root.path(), Options::default())?;
            let mine = vec![id; 3000 * usize::from(id)];
            let blobs = [spill(&folder, &mine)?, put(&folder, "key", &mine)?];
            inspect::collect_garbage(&root)?;
            assert!(inspect::verify(&root)?.objects.iter().all(|object| object.error.is_none()));
            let seen = value(&folder, "key")?.unwrap();
            assert!(seen == vec![seen[0]; 3000 * usize::from(seen[0])]);
            assert!(read(&blobs[0])? == mine && read(&blobs[1])? == mine);
        }
        Ok(())
    };
    thread::scope(|scope| {
        let users = [1, 2, 3, 4].map(|id| scope.spawn(move || user(id)));
        users.into_iter().try_for_each(|user| user.join().unwrap())
    })?;
    assert_eq!(tree(root.path()), [only_file(root.path(), "object")]);
    Ok(())
}

#[test]
fn inspecting_never_creates_the_folder() -> Result<()> {
    let root = tempfile::tempdir()?;
    let path = root.path().join("absent");
    let errors = [
        inspect::list(&path).err(),
        inspect::verify(&path).err(),
        inspect::collect_garbage(&path).err(),
    ];
    assert_eq!(errors.map(|error| error.unwrap().kind()), [ErrorKind::NotFound; 3]);
    assert!(!path.exists());
    Ok(())
}

#[test]
fn a_blob_knows_whether_its_key_still_names_it() -> Result<()> {
    for links_work in [true, false] {
        let (root, other) = new_folder()?;
        let folder = open_with_faults(root.path(), move |operation| {
            (operation == Operation::Link && !links_work).then_some(Fault::Errno(libc::EPERM))
        })?;
        let changes: [&dyn Fn() -> Result<()>; 5] = [
            &|| put(&folder, "key", b"same").map(drop),
            &|| put(&other, "key", b"same").map(drop),
            &|| folder.remove("key").map(drop),
            &|| other.remove("key").map(drop),
            &|| Ok(fs::remove_dir_all(&root)?),
        ];
        for change in changes.iter().cycle().take(6) {
            let blobs = [put(&folder, "key", b"same")?, folder.get("key")?.unwrap()];
            assert!(blobs.iter().all(|blob| blob.is_under_its_key().unwrap()));
            folder.finish_deletions();
            other.finish_deletions();
            change()?;
            assert!(blobs.iter().all(|blob| !blob.is_under_its_key().unwrap()));
        }
        assert!(!spill(&folder, b"same")?.is_under_its_key()?);
    }
    Ok(())
}
