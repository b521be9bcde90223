//! Every link in the Markdown, and every page that the source names, leads somewhere.

use std::fs;
use std::path::{Path, PathBuf};

use pulldown_cmark::{Event, Parser, Tag, TagEnd};
use walkdir::{DirEntry, WalkDir};

const SOURCE_EXTENSIONS: [&str; 9] = ["rs", "py", "pyi", "h", "cu", "cuh", "cpp", "toml", "md"];

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// The repository's source and Markdown files, with their text.
fn sources() -> Vec<(PathBuf, String)> {
    let tops = ["README.md", "CHANGELOG.md", "benches", "crates", "docs", "xtask"];
    let is_ours = |entry: &DirEntry| {
        let name = entry.file_name().to_string_lossy();
        name != "target" && !name.starts_with('.')
    };
    let walk = |top| WalkDir::new(root().join(top)).into_iter().filter_entry(is_ours);
    let paths = tops.into_iter().flat_map(walk).map(|entry| entry.unwrap().into_path());
    paths
        .filter(|path| SOURCE_EXTENSIONS.iter().any(|it| path.extension() == Some(it.as_ref())))
        .map(|path| (path.clone(), fs::read_to_string(path).unwrap()))
        .collect()
}

/// The anchors that GitHub gives a page's headings.
fn anchors(page: &str) -> Vec<String> {
    let (mut anchors, mut heading) = (Vec::new(), String::new());
    for event in Parser::new(page) {
        match event {
            Event::Start(Tag::Heading { .. }) => heading.clear(),
            Event::Text(text) | Event::Code(text) => heading += &text,
            Event::End(TagEnd::Heading(_)) => {
                heading.retain(|it| it.is_alphanumeric() || " -_".contains(it));
                anchors.push(heading.to_lowercase().replace(' ', "-"));
            }
            _ => {}
        }
    }
    anchors
}

/// Whether `link` exists, read as a link on the page `from`.
fn exists(from: &Path, link: &str) -> bool {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { from.to_owned() } else { from.with_file_name(file) };
    let has_anchor = |page: String| anchors(&page).iter().any(|it| it == anchor);
    target.exists() && (anchor.is_empty() || fs::read_to_string(target).is_ok_and(has_anchor))
}

fn assert_all_exist(links: &[(&PathBuf, PathBuf, String)]) {
    assert!(!links.is_empty());
    let broken = links.iter().filter(|(_, from, link)| !exists(from, link));
    let broken: Vec<_> = broken.map(|(file, _, link)| format!("{file:?}: {link}")).collect();
    assert!(broken.is_empty(), "these lead nowhere:\n{}", broken.join("\n"));
}

#[test]
fn every_relative_link_in_the_markdown_exists() {
    let (sources, mut links) = (sources(), Vec::new());
    for (path, text) in sources.iter().filter(|(path, _)| path.extension().unwrap() == "md") {
        for event in Parser::new(text) {
            if let Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) = event
                && !dest_url.contains("://")
            {
                links.push((path, path.clone(), dest_url.to_string()));
            }
        }
    }
    assert_all_exist(&links);
}

#[test]
fn every_page_that_the_source_names_exists() {
    let (sources, mut links) = (sources(), Vec::new());
    for (path, text) in &sources {
        for (start, _) in text.match_indices("docs/") {
            let ends_link = |it: char| !it.is_alphanumeric() && !"/.-_#".contains(it);
            let link = text[start..].split(ends_link).next().unwrap().trim_end_matches('.');
            if link.contains(".md") {
                links.push((path, root().join("README.md"), link.to_owned()));
            }
        }
    }
    assert_all_exist(&links);
}
