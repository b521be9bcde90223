//! Regenerates every checked-in generated file. Run it as `cargo xtask codegen [--check]`.

mod bindings;
mod header;
mod ptx;
mod toolkit;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, fs};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> ExitCode {
    let check = env::args().any(|argument| argument == "--check");
    match run(check) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(check: bool) -> Result<()> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").canonicalize()?;
    let toolkit = toolkit::Toolkit::locate(&root)?;
    let mut files: Vec<(PathBuf, String)> = bindings::generate(&root, &toolkit)?;
    files.extend(ptx::generate(&root, &toolkit)?);
    files.push(header::generate(&root)?);
    files.retain(|(path, text)| fs::read_to_string(path).ok().as_ref() != Some(text));

    for (path, text) in &files {
        let shown = path.strip_prefix(&root)?.display();
        if check {
            eprintln!("stale: {shown}");
        } else {
            fs::write(path, text)?;
            eprintln!("wrote {shown}");
        }
    }
    if check && !files.is_empty() {
        return Err("generated files are stale; run `cargo xtask codegen`".into());
    }
    Ok(())
}
