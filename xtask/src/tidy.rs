//! Rules about the repository's layout.

use std::fs;
use std::path::Path;

use crate::folder::tree_files;
use crate::{Result, root};

/// Whether a line has a `path` attribute that leaves the folder of its file.
fn leaves_folder(line: &str) -> bool {
    let line = line.trim_start();
    line.starts_with("#[") && line.contains("path = \"") && line.contains("../")
}

#[test]
fn no_module_is_borrowed_from_another_crate_or_example() -> Result<()> {
    let mut offenders = Vec::new();
    for file in tree_files(root(), Path::new(""))? {
        if file.extension().is_some_and(|extension| extension == "rs")
            && fs::read_to_string(root().join(&file))?.lines().any(leaves_folder)
        {
            offenders.push(file);
        }
    }
    assert!(offenders.is_empty(), "share code through a crate, not with #[path]: {offenders:?}");
    Ok(())
}

#[test]
fn only_a_path_attribute_that_goes_up_is_refused() {
    let lines = [r#"  #[path = "../a.rs"]"#, r#"#[path = "generated/a.rs"]"#, r#"path = "../a""#];
    assert_eq!(lines.map(leaves_folder), [true, false, false]);
}
