//! Damaged files give errors that name the object, and never wrong bytes.

use custrata_driver::ErrorKind;
use custrata_storage::disk::{CHUNK, inspect};

use super::*;

const LEN: usize = 2 * CHUNK + 100;
const HEADER: usize = 4096;

type Change = fn(&mut Vec<u8>);

#[test]
fn a_damaged_persistent_object_is_named_and_can_be_replaced() -> Result<()> {
    let cases: [(Change, ErrorKind, &str); 11] = [
        (|file| file[0] ^= 1, ErrorKind::Corrupt, "signature"),
        (|file| file[8] = 2, ErrorKind::Unsupported, "version 2"),
        (|file| file[36] ^= 1, ErrorKind::Corrupt, "header fails"),
        (|file| file[HEADER - 1] ^= 1, ErrorKind::Corrupt, "table fails"),
        (|file| file[HEADER + CHUNK] ^= 1, ErrorKind::Corrupt, "chunk 1"),
        (|file| file[HEADER + LEN - 1] ^= 1, ErrorKind::Corrupt, "chunk 2"),
        (|file| file[HEADER + LEN] ^= 1, ErrorKind::Corrupt, "padding"),
        (|file| file[HEADER..][..2 * CHUNK].rotate_left(CHUNK), ErrorKind::Corrupt, "chunk 0"),
        (|file| file.truncate(HEADER + CHUNK), ErrorKind::Corrupt, "truncated"),
        (|file| file.truncate(10), ErrorKind::Corrupt, "truncated"),
        (Vec::clear, ErrorKind::Corrupt, "truncated"),
    ];
    let (root, folder) = new_folder()?;
    let bytes = pattern(1, LEN);
    put(&folder, "weights", &bytes)?;
    let path = only_file(root.path(), "object");
    put(&folder, "other", b"sound")?;
    for (change, kind, cause) in cases {
        edit(&path, change);
        let error = value(&folder, "weights").map(drop).unwrap_err();
        let message = error.to_string();
        assert_eq!(error.kind(), kind, "{message}");
        assert!(message.contains("\"weights\"") && message.contains(cause), "{message}");

        let objects = inspect::verify(&root)?.objects;
        let found: Vec<_> = objects.iter().flat_map(|it| it.error.as_ref()).collect();
        assert!(matches!(found[..], [one] if one.to_string().contains(cause)), "{found:?}");
        assert_eq!(value(&folder, "other")?.unwrap(), b"sound");
        assert!(folder.keys()?.contains(&"other".into()));
        put(&folder, "weights", &bytes)?;
    }
    edit(&path, Vec::clear);
    assert!(folder.remove("weights")? && !path.exists());
    Ok(())
}

#[test]
fn a_damaged_temporary_file_is_named_and_yields_only_zeros() -> Result<()> {
    let cases: [(Option<Change>, ErrorKind, &str); 4] = [
        (Some(|file| file[CHUNK + 9] ^= 0x80), ErrorKind::Corrupt, "chunk 1"),
        (Some(|file| file.truncate(CHUNK + 9)), ErrorKind::Corrupt, "truncated"),
        (Some(|file| *file = pattern(2, file.len())), ErrorKind::Corrupt, "chunk 0"),
        (None, ErrorKind::NotFound, "missing"),
    ];
    let (root, folder) = new_folder()?;
    let mut memory = Vec::new();
    for (change, kind, cause) in cases {
        folder.finish_deletions();
        let blob = spill(&folder, &pattern(1, LEN))?;
        let path = only_file(root.path(), "spill");
        match change {
            Some(change) => edit(&path, change),
            None => fs::remove_file(path)?,
        }
        for skew in [0, 1] {
            let target = placed(&mut memory, skew, LEN);
            let error = blob.read_at(0, target).unwrap_err();
            let message = error.to_string();
            assert_eq!(error.kind(), kind, "{message}");
            assert!(message.contains("object 7") && message.contains(cause), "{message}");
            assert!(*target == vec![0; LEN]);
        }
    }
    Ok(())
}

#[test]
fn another_value_is_never_taken_for_this_one() -> Result<()> {
    let (root, folder) = new_folder()?;
    put(&folder, "key", b"old")?;
    let path = only_file(root.path(), "object");
    let old = fs::read(&path)?;

    let blob = put(&folder, "key", b"new")?;
    edit(&path, |file| file[HEADER..].copy_from_slice(&old[HEADER..]));
    assert_eq!(value(&folder, "key").unwrap_err().kind(), ErrorKind::Corrupt);
    fs::write(&path, &old)?;
    assert_eq!(read(&blob).unwrap_err().kind(), ErrorKind::Corrupt);

    folder.remove("key")?;
    put(&folder, "another key", b"abc")?;
    fs::rename(only_file(root.path(), "object"), path)?;
    assert_eq!(value(&folder, "key").unwrap_err().kind(), ErrorKind::Corrupt);
    Ok(())
}

#[test]
fn new_objects_work_after_someone_removes_the_whole_folder() -> Result<()> {
    let (root, folder) = new_folder()?;
    let lost = put(&folder, "key", b"old")?;
    fs::remove_dir_all(&root)?;
    assert_eq!(read(&lost).unwrap_err().kind(), ErrorKind::NotFound);
    let blob = spill(&folder, b"new")?;
    assert_eq!(inspect::list(&root)?.in_use.files, 1);
    assert_eq!((read(&blob)?, value(&folder, "key")?), (b"new".into(), None));
    Ok(())
}

#[test]
fn a_persistent_write_works_or_fails_with_its_cause_when_a_folder_goes() -> Result<()> {
    let outer = tempfile::tempdir()?;
    let root = outer.path().join("store");
    let folder = Folder::open(&root, Options::default())?;
    let session = only_file(&root, "lock").parent().unwrap().to_owned();
    for removed in [&session, &root] {
        let old = put(&folder, "key", b"old")?;
        let writer = folder.create_persistent("key", 0, TypeTag::default())?;
        fs::remove_dir_all(removed)?;
        let error = writer.finish().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NotFound);
        assert!(error.to_string().contains("store the object again"), "{error}");
        assert!(!old.is_under_its_key()?);
        assert!(put(&folder, "key", b"new")?.is_under_its_key()?);
        assert_eq!(value(&folder, "key")?.unwrap(), b"new");
    }

    let blob = folder.get("key")?.unwrap();
    fs::remove_dir_all(&root)?;
    fs::write(&root, "the user's")?;
    assert!(!blob.is_under_its_key()?);
    assert_eq!(put(&folder, "key", b"new").unwrap_err().kind(), ErrorKind::Io);
    Ok(())
}

#[test]
fn each_file_that_is_left_out_of_the_keys_is_named() -> Result<()> {
    let (root, folder) = new_folder()?;
    ["a", "b", "c", "d"].into_iter().try_for_each(|key| put(&folder, key, b"x").map(drop))?;
    let paths = files(root.path(), "object");
    edit(&paths[0], |bytes| bytes[20] ^= 1);
    edit(&paths[1], |bytes| bytes.truncate(100));
    fs::remove_file(&paths[2])?;
    std::os::unix::fs::symlink(&paths[3], &paths[2])?;
    let (keys, left_out) = folder.keys_and_errors()?;
    assert_eq!((keys.len(), left_out.len()), (1, 3));
    for ((error, path), cause) in left_out.iter().zip(&paths).zip(["corrupt", "truncated", "link"])
    {
        let (error, name) = (error.to_string(), path.file_name().unwrap().to_str().unwrap());
        assert!(error.contains(name) && error.contains(cause), "{error}");
    }
    Ok(())
}
