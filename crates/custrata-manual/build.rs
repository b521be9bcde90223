//! Completes the Rust examples in the README and the manual, so that they run as doctests.
//!
//! As the guide tells its readers, an example with no `main` is the body of a `main` that has a
//! runtime `gpu` and its `stream`. Here the runtime is simulated, and must see no violation.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs};

const BEFORE: &str = "let folder_ = tempfile::tempdir()?; std::env::set_current_dir(&folder_)?; \
    let simulator_ = custrata::sim::Simulator::new(); \
    let gpu = custrata::Runtime::builder().driver(&simulator_.driver()).build()?; \
    let stream = gpu.stream();";
const AFTER: &str =
    "assert_eq!(simulator_.take_violations(), []); Ok::<(), Box<dyn std::error::Error>>(())";

/// The files that the pages tell readers to copy next to their program.
const KERNELS: [&str; 2] =
    ["crates/custrata-driver/examples/saxpy/saxpy.ptx", "crates/custrata/tests/suite/reverse.ptx"];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let root = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("../..");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    for input in ["README.md", "docs"].iter().chain(&KERNELS) {
        println!("cargo::rerun-if-changed={}", root.join(input).display());
    }
    for kernel in KERNELS.map(|kernel| root.join(kernel)) {
        fs::copy(&kernel, out.join(kernel.file_name().unwrap_or_default()))?;
    }

    let mut pages = vec![root.join("README.md")];
    for entry in fs::read_dir(root.join("docs"))? {
        pages.push(entry?.path());
    }
    let mut modules = String::new();
    for page in pages.iter().filter(|page| page.extension().is_some_and(|it| it == "md")) {
        let name = page.file_stem().unwrap_or_default().to_string_lossy();
        let module = name.to_lowercase().replace('-', "_");
        fs::write(out.join(format!("{name}.md")), complete(&fs::read_to_string(page)?))?;
        writeln!(modules, "#[doc = include_str!(\"{name}.md\")] mod {module} {{}}")?;
    }
    Ok(fs::write(out.join("pages.rs"), modules)?)
}

/// Puts each short example between `BEFORE` and `AFTER`.
fn complete(page: &str) -> String {
    let pieces = page.split("```").enumerate().map(|(index, piece)| {
        let is_rust = index % 2 == 1 && piece.starts_with("rust");
        let is_whole = piece.contains("fn main(") || piece.contains("#[test]");
        match piece.split_once('\n') {
            Some((tags, code)) if is_rust && !is_whole => {
                format!("{tags}\n{BEFORE} {}\n{AFTER}\n", code.trim_end())
            }
            _ => piece.to_owned(),
        }
    });
    pieces.collect::<Vec<_>>().join("```")
}
