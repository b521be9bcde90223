//! `custrata store`.

use std::fs;
use std::path::Path;

use custrata::Result;
use custrata::storage::TypeTag;
use custrata::storage::disk::{Fault, FaultHook, Folder, Operation, Options};
use serde_json::json;
use tempfile::TempDir;

use crate::{Run, custrata};

fn store(command: &str, dir: &Path, flags: &[&str]) -> Run {
    custrata(["store", command, dir.to_str().unwrap()].iter().chain(flags))
}

fn folder_with(keys: &[&str]) -> Result<TempDir> {
    let root = tempfile::tempdir()?;
    let folder = Folder::open(root.path(), Options::default())?;
    for key in keys {
        let writer =
            folder.create_persistent(key, 2048, TypeTag { element_size: 4, name: "f32".into() })?;
        writer.write_at(0, &[7; 2048])?;
        writer.finish()?;
    }
    Ok(root)
}

#[test]
fn ls_prints_a_table_in_key_order() -> Result<()> {
    let root = folder_with(&["weights", "bias"])?;
    let run = store("ls", root.path(), &[]);
    let expected = r#"KEY        SIZE   TYPE  STATE
"bias"     2 KiB  f32   ok
"weights"  2 KiB  f32   ok
listed 2 objects, 4 KiB
"#;
    assert_eq!((run.code, &*run.stdout), (Some(0), expected));
    Ok(())
}

#[test]
fn keys_stay_text() -> Result<()> {
    let key = "a\n\x1b[2J\u{202e}\"b\\";
    let root = folder_with(&[key])?;
    assert_eq!(store("ls", root.path(), &["--json"]).json()["objects"][0]["key"], key);
    let text = store("ls", root.path(), &[]).stdout;
    assert!(text.contains(r#""a\n\u{1b}[2J\u{202e}\"b\\""#), "{text}");
    Ok(())
}

#[test]
fn verify_names_the_damaged_object_and_exits_with_1() -> Result<()> {
    let root = folder_with(&["bad", "good"])?;
    let sound = store("verify", root.path(), &["--json"]).json();
    assert_eq!((&sound["damaged"], &sound["bytes"]), (&json!(0), &json!(4096)));
    let path = sound["objects"][0]["file"].as_str().unwrap();
    let mut bytes = fs::read(path)?;
    bytes[5000] ^= 1;
    fs::write(path, bytes)?;

    assert_eq!(store("ls", root.path(), &[]).code, Some(0), "ls reads only headers");
    let run = store("verify", root.path(), &["--json"]);
    assert_eq!(run.error(), "error: 1 object cannot be read\n");
    let report: serde_json::Value = serde_json::from_str(&run.stdout).unwrap();
    let error = report["objects"][0]["error"].as_str().unwrap();
    assert!(error.contains("\"bad\"") && error.contains("checksum"), "{error}");
    assert!(report["objects"][1]["error"].is_null());

    fs::write(path, "")?;
    let run = store("ls", root.path(), &[]);
    assert!(run.code == Some(1) && run.stdout.contains("truncated") && run.stdout.contains("good"));
    Ok(())
}

#[test]
fn gc_removes_only_the_files_of_dead_processes() -> Result<()> {
    let root = folder_with(&["kept"])?;
    fs::write(root.path().join("notes.txt"), "the user's")?;
    let living = Folder::open(root.path(), Options::default())?;
    let _in_use = living.create("living", 0)?;
    let keep_files = FaultHook::new(|it| (it == Operation::Remove).then_some(Fault::Errno(5)));
    let dead =
        Folder::open(root.path(), Options { faults: Some(keep_files), ..Options::default() })?;
    dead.create("dead", 3)?.write_at(0, b"abc")?;
    drop(dead);

    let garbage = json!({"sessions": 1, "files": 1, "bytes": 4096});
    assert_eq!(store("ls", root.path(), &["--json"]).json()["garbage"], garbage);
    assert!(
        store("ls", root.path(), &[]).stdout.contains("garbage: 1 temporary file of 1 session")
    );
    assert_eq!(store("gc", root.path(), &["--json"]).json()["removed"], garbage);
    assert_eq!(
        store("gc", root.path(), &[]).stdout,
        "removed 0 temporary files of 0 sessions, 0 B\n"
    );

    let after = store("verify", root.path(), &["--json"]).json();
    assert_eq!(
        (&after["objects"][0]["key"], &after["in_use"]["files"]),
        (&json!("kept"), &json!(1))
    );
    assert!(root.path().join("notes.txt").exists());
    Ok(())
}

#[test]
fn only_a_forced_gc_removes_what_cannot_be_proved_dead() -> Result<()> {
    let root = folder_with(&["kept"])?;
    let folder = Folder::open(root.path(), Options::default())?;
    let _writer = folder.create("unlocked", 0)?;
    let entries = |path: &Path| fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path());
    let session = entries(root.path()).find(|path| path.is_dir()).unwrap();
    fs::remove_file(entries(&session).find(|path| path.extension().unwrap() == "lock").unwrap())?;

    let unproven = json!({"sessions": 1, "files": 1, "bytes": 0});
    assert_eq!(store("gc", root.path(), &["--json"]).json()["removed"]["sessions"], 0);
    assert_eq!(store("ls", root.path(), &["--json"]).json()["unproven"], unproven);
    assert!(store("ls", root.path(), &[]).stdout.contains("gc --force"));
    assert_eq!(store("gc", root.path(), &["--json", "--force"]).json()["removed"], unproven);
    assert_eq!(entries(root.path()).count(), 1);
    Ok(())
}

#[test]
fn a_missing_folder_is_an_error_and_is_not_created() -> Result<()> {
    let root = tempfile::tempdir()?;
    let dir = root.path().join("absent");
    for command in ["ls", "verify", "gc"] {
        assert!(store(command, &dir, &[]).error().contains("absent"));
        assert!(!dir.exists());
    }
    Ok(())
}
