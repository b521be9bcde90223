//! Paths that no shell has expanded.

use std::env;
use std::path::{Path, PathBuf};

use super::{Invalid, Result};

/// Replaces a leading `~` with the home folder.
///
/// Other text that was meant for a shell or another system, such as `$USER` or `s3://`, is refused
/// unless a file really has that name. It would otherwise become the name of a new folder.
pub fn path(given: impl AsRef<Path>) -> Result<PathBuf> {
    let given = given.as_ref();
    let refusal = |problem| Invalid::new(given, problem);
    if given.as_os_str().is_empty() {
        return Err(refusal("is empty; name a file or a folder"));
    }
    let path = match given.strip_prefix("~") {
        Ok(rest) => env::home_dir()
            .ok_or_else(|| refusal("needs a home folder; set HOME, or write the path in full"))?
            .join(rest),
        Err(_) => given.to_owned(),
    };
    let mut missing = path.ancestors().take_while(|part| part.symlink_metadata().is_err());
    missing.find_map(unexpanded_syntax).map(refusal).map_or(Ok(path), Err)
}

/// The problem, if the last component of `path` was meant for a shell or another system.
fn unexpanded_syntax(path: &Path) -> Option<&'static str> {
    let name = path.file_name()?.to_string_lossy();
    let variable = name.strip_prefix('$').map(|name| name.trim_matches(['{', '}']));
    let is_word = |name: &str| name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_');
    if variable.is_some_and(|name| !name.is_empty() && is_word(name)) {
        return Some("holds a variable, which only a shell expands; write its value");
    }
    match name {
        _ if path.parent() != Some(Path::new("")) => None,
        _ if name.starts_with('~') => Some("names a user's home; write the path in full"),
        _ if name.starts_with(['"', '\'']) => Some("starts with a quote; leave the quotes out"),
        _ if name.ends_with(':') || name.contains(":\\") => {
            Some("is a URL or a Windows path; name a local path, like /data/cache")
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_leading_tilde_is_the_home_folder() {
        let home = env::home_dir().unwrap();
        assert_eq!((path("~"), path("~/kv")), (Ok(home.clone()), Ok(home.join("kv"))));
        for text in ["./~/kv", "a/~b", "kv~", "/tmp/a $b; 'c'", "$5 each", "a:b", " kv "] {
            assert_eq!(path(text), Ok(text.into()));
        }
    }

    #[test]
    fn text_for_a_shell_or_another_system_is_refused() {
        let shell = ["", "~ann/kv", "$HOME/kv", "/scratch/${USER}/kv", "~/$JOB", "\"/data/kv\""];
        for text in shell.into_iter().chain(["s3://bucket/kv", "file:///kv", r"C:\kv"]) {
            assert!(path(text).unwrap_err().0.starts_with(&format!("{text:?}")));
        }
    }
}
