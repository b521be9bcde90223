//! The files on disk that a source may include, which are part of its key in the cache.
//!
//! NVRTC does not say which files it read. So this scans the text for includes, ignoring
//! conditionals and comments, and takes every file that each one could name. A file too many only
//! costs the time to read it.

use std::collections::BTreeMap;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use super::CudaSource;

/// A hash of the paths and contents of all files that `source` may include, directly or not. It is
/// `None` if they cannot be told, because a macro names one.
pub(super) fn fingerprint(source: &CudaSource) -> Option<u64> {
    let values = |prefixes: [&'static str; 2]| {
        source.options.iter().map(|option| option.trim()).filter_map(move |option| {
            let value = prefixes.iter().find_map(|prefix| option.strip_prefix(prefix));
            // An option's value can also be the next option.
            let value = value.or((!option.starts_with('-')).then_some(option))?;
            Some(value.trim_start_matches(['=', ' ']).trim_matches('"'))
        })
    };
    let folder_of = |file: &Path| file.parent().map(PathBuf::from).unwrap_or_default();
    let mut search_path: Vec<_> = values(["-I", "--include-path"]).map(PathBuf::from).collect();
    search_path.extend([PathBuf::new(), folder_of(source.file_name.as_ref())]);

    let forced = values(["-include", "--pre-include"]).map(|name| format!("#include \"{name}\"\n"));
    let mut unscanned = vec![(PathBuf::new(), forced.collect::<String>() + &source.text)];
    let headers = source.headers.iter();
    unscanned.extend(headers.map(|(name, text)| (folder_of(name.as_ref()), text.clone())));
    // The hash of each file that was found, by its path.
    let mut files = BTreeMap::new();
    while let Some((own_folder, text)) = unscanned.pop() {
        for name in included_names(&text)? {
            for path in search_path.iter().chain([&own_folder]).map(|folder| folder.join(name)) {
                // Resolving the folder gives each file one path, so that include loops end.
                let Some((folder, name)) =
                    folder_of(&path).join(".").canonicalize().ok().zip(path.file_name())
                else {
                    continue;
                };
                let file = folder.join(name);
                if files.contains_key(&file) || !file.is_file() {
                    continue;
                }
                let bytes = fs::read(&file).ok()?;
                files.insert(file, hash_of(&bytes));
                unscanned.push((folder, String::from_utf8_lossy(&bytes).into_owned()));
            }
        }
    }
    Some(hash_of(&files))
}

fn hash_of(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// The names in `#include`, `#include_next` and `__has_include`, or `None` if a macro gives one.
fn included_names(text: &str) -> Option<Vec<&str>> {
    let mut names = Vec::new();
    for line in text.lines() {
        let before = line.split("include").next().unwrap_or_default();
        let is_directive = before.trim_start_matches('\u{feff}').trim() == "#";
        for (at, word) in line.match_indices("include") {
            let rest = line[at + word.len()..].trim_start_matches("_next");
            let quoted = rest.trim_start_matches([' ', '\t', '(']).strip_prefix(['"', '<']);
            match quoted.and_then(|quoted| quoted.split_once(['"', '>'])) {
                Some((name, _)) => names.push(name),
                None if is_directive && at == before.len() => return None,
                None => {}
            }
        }
    }
    Some(names)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_to_any_included_file_changes_the_fingerprint() {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().display();
        let write = |name: &str, text: &str| fs::write(root.path().join(name), text).unwrap();
        fs::create_dir(root.path().join("sub")).unwrap();
        write("outer.h", "  #  include \"sub/include.h\"\r\n#include \"sub/../outer.h\"\n");
        let source = CudaSource::new("#include <outer.h>");
        for source in [
            source.clone().option(format!("-I{folder}")),
            source.clone().option(format!("--include-path={folder}")),
            source.clone().option("-I").option(folder.to_string()),
            source.file_name(format!("{folder}/main.cu")),
            CudaSource::new("").header("h", format!("#include \"{folder}/outer.h\"")),
            CudaSource::new("").option(format!("--pre-include={folder}/outer.h")),
        ] {
            _ = fs::remove_file(root.path().join("sub/include.h"));
            let absent = fingerprint(&source).unwrap();
            write("sub/include.h", "#define N 1");
            let first = fingerprint(&source).unwrap();
            write("unrelated.h", &format!("{source:?}"));
            assert_eq!(fingerprint(&source), Some(first), "{source:?}");
            write("sub/include.h", "#define N 2");
            let second = fingerprint(&source).unwrap();
            assert!(absent != first && first != second, "{source:?}");
        }
    }

    #[test]
    fn a_source_whose_include_is_a_macro_has_none() {
        assert_eq!(fingerprint(&CudaSource::new("#define H \"a.h\"\n#include H")), None);
        assert!(fingerprint(&CudaSource::new("// These include nothing.")).is_some());
    }
}
