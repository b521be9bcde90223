//! `xtask/mutants.txt`, and the offsets in the product that it must cover.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use super::CRATES;
use crate::folder::tree_files;
use crate::{Result, root};

/// What code that waits, hands pending work on or computes a checksum looks like, without spaces.
const SITES: [&str; 13] = [
    ".wait_for_pending(",
    ".join(self",
    ".wait(",
    "Point::wait",
    ".wait_for(",
    ".wait_for_event(",
    "ynchronize(",
    "cuStreamWait",
    "CaptureDependencies(",
    ".inherit(",
    ".defer(",
    "destroy_after(",
    "crc32fast::",
];

pub struct Entry {
    pub file: PathBuf,
    text: String,
    /// The test that catches a removal, or why a site has none.
    pub note: String,
    /// The whole text that the entry matches, as a range of [`Source::code`].
    context: Range<usize>,
    /// The expression to remove, as a range of [`Source::code`], and its replacement.
    removal: Option<(Range<usize>, String)>,
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.file.display(), self.text)
    }
}

struct Source {
    text: String,
    /// The text without spaces, comment lines and tests, so that formatting does not matter.
    code: String,
    /// For each byte of `code`, its place in `text`.
    offsets: Vec<usize>,
}

fn without_spaces(text: &str) -> String {
    text.replace(|c: char| c.is_ascii_whitespace(), "")
}

impl Source {
    fn new(text: String) -> Self {
        let (mut code, mut offsets, mut start) = (String::new(), Vec::new(), 0);
        let product = text.split("#[cfg(test)]\nmod tests {").next().unwrap_or_default();
        for line in product.split_inclusive('\n') {
            if !line.trim_start().starts_with("//") {
                code += &without_spaces(line);
                let kept = line.bytes().zip(start..).filter(|(it, _)| !it.is_ascii_whitespace());
                offsets.extend(kept.map(|(_, place)| place));
            }
            start += line.len();
        }
        Self { text, code, offsets }
    }

    /// Where each wait or check starts. Definitions, cleanups that wait for no work, and waits on
    /// condition variables do not count.
    fn sites(&self) -> impl Iterator<Item = usize> {
        let found = SITES.iter().flat_map(|site| self.code.match_indices(site));
        found.filter_map(|(start, site)| {
            let line = self.text[..self.offsets[start]].rsplit('\n').next()?;
            let is_definition = line.contains("fn ");
            let arguments = self.code[start + site.len()..].trim_start_matches("context,");
            let is_idle = ["Pending::new(),", "&mut"].iter().any(|it| arguments.starts_with(it));
            (!is_definition && !is_idle).then_some(start)
        })
    }

    fn find(&self, file: &Path, text: &str, note: &str) -> Result<Entry> {
        let (pattern, replacement) = text.split_once(" ==> ").unwrap_or((text, ""));
        let parts = Vec::from_iter(pattern.split(['«', '»']).map(without_spaces));
        let wanted = parts.concat();
        let [(start, _)] = Vec::from_iter(self.code.match_indices(&wanted))[..] else {
            return Err(format!("{}: `{pattern}` must occur exactly once", file.display()).into());
        };
        let removal = match (&parts[..], replacement) {
            ([_], "") => None,
            ([before, removed, _], replacement) if !replacement.is_empty() => {
                let start = start + before.len();
                Some((start..start + removed.len(), replacement.to_owned()))
            }
            _ => return Err(format!("`{text}` needs both «…» and ==>, or neither").into()),
        };
        let (file, context) = (file.to_owned(), start..start + wanted.len());
        Ok(Entry { file, text: text.to_owned(), note: note.to_owned(), context, removal })
    }
}

pub struct Table {
    entries: Vec<Entry>,
    sources: BTreeMap<PathBuf, Source>,
}

impl Table {
    pub fn read() -> Result<Self> {
        let mut sources = BTreeMap::new();
        for name in CRATES {
            for file in tree_files(root(), &Path::new("crates").join(name).join("src"))? {
                let is_for_tests = file.iter().any(|part| part == "tests.rs" || part == "modelled");
                if file.extension().is_some_and(|it| it == "rs") && !is_for_tests {
                    let text = fs::read_to_string(root().join(&file))?;
                    sources.insert(file, Source::new(text));
                }
            }
        }
        Self::parse(&fs::read_to_string(root().join("xtask/mutants.txt"))?, sources)
    }

    /// Fails unless each entry has its place, and each site its entry.
    fn parse(table: &str, sources: BTreeMap<PathBuf, Source>) -> Result<Self> {
        let (mut entries, mut problems, mut file) = (Vec::new(), Vec::new(), PathBuf::new());
        let mut lines =
            table.lines().filter(|it| !it.is_empty() && !it.starts_with('#')).peekable();
        while let Some(line) = lines.next() {
            if line.starts_with("crates/") {
                file = line.into();
                continue;
            }
            let source = sources.get(&file).ok_or_else(|| format!("there is no {file:?}"))?;
            let note = lines.next_if(|it| it.starts_with("    "));
            let note = note.ok_or_else(|| format!("`{line}` needs its test or reason below it"))?;
            match source.find(&file, line.trim(), note.trim()) {
                Ok(entry) => entries.push(entry),
                Err(problem) => problems.push(problem.to_string()),
            }
        }
        for (file, source) in &sources {
            let is_listed = |site: &usize| {
                entries.iter().any(|it| it.file == *file && it.context.contains(site))
            };
            for site in source.sites().filter(|site| !is_listed(site)) {
                let line = source.text[..source.offsets[site]].matches('\n').count() + 1;
                problems
                    .push(format!("{}:{line}: this wait or check is not listed", file.display()));
            }
        }
        if problems.is_empty() {
            return Ok(Self { entries, sources });
        }
        Err(format!("xtask/mutants.txt is out of date:\n{}", problems.join("\n")).into())
    }

    /// The entries that remove something, each with its number.
    pub fn removals(&self) -> impl Iterator<Item = (usize, &Entry)> {
        self.entries.iter().enumerate().filter(|(_, entry)| entry.removal.is_some())
    }

    /// A source file in which each removal applies while `switches` has a file of its number.
    pub fn mutate(&self, file: &Path, switches: &Path) -> Option<String> {
        let (source, mut insertions) = (self.sources.get(file)?, Vec::new());
        for (number, entry) in self.removals().filter(|(_, entry)| entry.file == file) {
            let ((range, instead), switch) =
                (entry.removal.as_ref()?, switches.join(number.to_string()));
            let opening =
                format!("(if ::std::path::Path::new({switch:?}).exists() {{ {instead} }} else {{");
            // Of two that start together, the longer opens first.
            insertions.push((source.offsets[range.start], usize::MAX - range.len(), opening));
            insertions.push((source.offsets[range.end - 1] + 1, 0, "})".to_owned()));
        }
        insertions.sort();
        let mut text = source.text.clone();
        insertions.iter().rev().for_each(|(place, _, code)| text.insert_str(*place, code));
        Some(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CODE: &str = "fn f() {\n    // a.wait()\n    first\n        .wait()?;\n    b.wait()\n}\n";

    fn parse(table: &str) -> Result<Table> {
        let sources = [("crates/a.rs".into(), Source::new(CODE.into()))];
        Table::parse(&format!("crates/a.rs\n{table}"), sources.into())
    }

    #[test]
    fn the_table_matches_the_product_and_lists_every_site() {
        Table::read().map(drop).unwrap_or_else(|problems| panic!("{problems}"));
    }

    #[test]
    fn a_missing_site_and_a_stale_entry_are_both_reported() {
        let problems =
            parse("  first.wait()\n    why\n  c.wait()\n    why").err().unwrap().to_string();
        assert!(problems.contains("a.rs:5: this wait") && problems.contains("`c.wait()` must"));
    }

    #[test]
    fn a_removal_wraps_its_expression() {
        let table = parse("  «first.wait()»? ==> Ok(())\n    test\n  b.wait()\n    why").unwrap();
        let text = table.mutate(Path::new("crates/a.rs"), Path::new("on")).unwrap();
        assert!(
            without_spaces(&text)
                .contains(r#"("on/0").exists(){Ok(())}else{first.wait()})?;b.wait()"#)
        );
    }
}
